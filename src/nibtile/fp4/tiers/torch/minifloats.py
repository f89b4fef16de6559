"""Conversions between float32 and the small formats, by arithmetic that every device has."""

import functools

import torch
from torch import Tensor


def scale_of_rows(scale: Tensor, rows: slice) -> Tensor:
    """A tensor scale, shaped to multiply `[rows, ...]` of a matrix."""
    return scale if scale.ndim == 0 else scale[rows, None]


def round_minifloat(magnitudes: Tensor, mantissa_bits: int, least_exponent: int) -> tuple[Tensor, Tensor]:
    """Round to a small format's grid, ties to even. Returns the values and their int32 codes.

    Adding a power of two whose last place is the grid's step rounds, and leaves the step count in the low bits.
    """
    exponent = (magnitudes.view(torch.int32) >> 23).clamp_(min=127 + least_exponent)
    magic_bits = (exponent + (23 - mantissa_bits)) << 23
    shifted = magnitudes + magic_bits.view(torch.float32)
    codes = shifted.view(torch.int32) - magic_bits + ((exponent - (127 + least_exponent)) << mantissa_bits)
    return shifted - magic_bits.view(torch.float32), codes


def minifloat_values(codes: Tensor, mantissa_bits: int, least_exponent: int) -> Tensor:
    """The inverse: float32 values of int32 codes that have no sign bit."""
    exponent, mantissa = codes >> mantissa_bits, codes & ((1 << mantissa_bits) - 1)
    step = ((exponent.clamp(min=1) + (126 + least_exponent - mantissa_bits)) << 23).view(torch.float32)
    return (mantissa + (exponent.clamp(max=1) << mantissa_bits)) * step


def scale_values(scales: Tensor, format: str) -> Tensor:
    """The float32 values of scale bytes."""
    byte = scales.int()
    if format == "mxfp4":
        return (byte << 23).clamp_(min=1 << 22).view(torch.float32).masked_fill_(byte == 255, torch.nan)
    magnitudes = minifloat_values(byte & 127, 3, -6).masked_fill_(byte & 127 == 127, torch.nan)
    return magnitudes.where(byte < 128, -magnitudes)


class Dequantizer:
    """Turns codes and scales of one format into values, by table look-up."""

    def __init__(self, format: str, device: torch.device) -> None:
        byte = torch.arange(256, dtype=torch.int32, device=device)
        nibbles = torch.stack([byte & 15, byte >> 4], -1)
        magnitudes = minifloat_values(nibbles & 7, 1, 0)
        # A byte's two float32 values move as one 64-bit item.
        self._pairs = magnitudes.where(nibbles < 8, -magnitudes).view(torch.int64).flatten()
        self._scales = scale_values(byte, format)

    def __call__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """`[rows, K]`, without the tensor scale."""
        values = self._pairs.index_select(0, codes.flatten().int()).view(torch.float32).to(dtype)
        if values.numel():
            values.view(scales.numel(), -1).mul_(self._scales.index_select(0, scales.flatten().int())[:, None])
        return values.view(codes.shape[0], 2 * codes.shape[1])


_kept_dequantizer = functools.cache(Dequantizer)


def dequantizer_for(format: str, device: torch.device) -> Dequantizer:
    """The tables take a CPU as long as a small GEMM does. A GPU's are not kept, since a graph could own them."""
    return (_kept_dequantizer if device.type == "cpu" else Dequantizer)(format, device)
