"""FP4 data in the plain, row-major layout that checkpoints use."""

import math
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.params import DequantizeParams, FP4Operand, dequantize_op
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import FLOATS, check_choice, check_tensor
from nibtile.runtime.plans import CONTAINERS

CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = {"nvfp4": (torch.uint8, torch.float8_e4m3fn), "mxfp4": (torch.uint8, torch.float8_e8m0fnu)}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class FP4Tensor:
    """A tensor `[..., K]` whose values are code * block scale * global scale.

    Attributes:
        codes: uint8 `[..., K / 2]`. Element 2i is the low nibble of byte i.
        scales: uint8 `[..., K / block]`: e4m3 for blocks of 16 in "nvfp4", e8m0 for blocks of 32 in "mxfp4".
        format: "nvfp4" or "mxfp4".
        global_scale: for "nvfp4", float32 of shape `()` or `codes.shape[:-1]`. None is 1.

    Codes and scales may also be given in torch's FP4 and 8-bit float dtypes. They are viewed, never copied.
    """

    codes: Tensor
    scales: Tensor
    format: str
    global_scale: Tensor | None

    def __init__(self, codes: Tensor, scales: Tensor, format: str, global_scale: Tensor | float | None = None) -> None:
        format = check_format("format", format)
        check_tensor("codes", codes, None, CODE_DTYPES)
        check_blocks("codes", (*codes.shape[:-1], 2 * codes.shape[-1]) if codes.ndim else (), format)
        blocks = 2 * codes.shape[-1] // BLOCK_SIZES[format]
        check_tensor("scales", scales, (*codes.shape[:-1], blocks), SCALE_DTYPES[format], codes.device)
        object.__setattr__(self, "codes", as_bytes(codes))
        object.__setattr__(self, "scales", as_bytes(scales))
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "global_scale", check_global_scale("global_scale", global_scale, format, codes))

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, `[..., K]`."""
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes that codes and scales take."""
        return self.codes.nbytes + self.scales.nbytes + (0 if self.global_scale is None else self.global_scale.nbytes)

    def to(self, device: torch.device | str | int) -> "FP4Tensor":
        """The same data on another device."""
        device = torch.device(device)
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        return FP4Tensor(self.codes.to(device), self.scales.to(device), self.format, global_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values as a dense tensor. In float64 they are exact; other types are rounded from float32."""
        check_choice("dtype", dtype, (*FLOATS, torch.float64))
        out = self.codes.new_empty(self.shape, dtype=dtype)
        dequantize_op(DequantizeParams(as_matrix(self), as_rows(out)))
        return without_backward("fp4.FP4Tensor.dequantize", out, self.global_scale)

    def __reduce__(self) -> tuple[type["FP4Tensor"], tuple[object, ...]]:
        return FP4Tensor, (self.codes, self.scales, self.format, self.global_scale)

    def __repr__(self) -> str:
        return f"FP4Tensor(shape={list(self.shape)}, format={self.format!r}, device={str(self.device)!r})"


def check_format(name: str, format: str) -> str:
    """Return the format's name in lower case."""
    lowered = format.lower() if isinstance(format, str) else format
    check_choice(name, lowered, tuple(BLOCK_SIZES))
    return lowered


def check_activations(activations: str | None, of_experts: bool = False) -> str | None:
    if activations is None:
        return None
    activations = activations.lower() if isinstance(activations, str) else activations
    check_choice("activations", activations, ("fp8",) if of_experts else (*BLOCK_SIZES, "fp8"))
    return activations


def check_blocks(name: str, shape: tuple[int, ...], format: str) -> None:
    if not shape:
        raise ValueError(f"{name} has no axes, but must have shape [..., K]")
    if shape[-1] % BLOCK_SIZES[format]:
        raise ValueError(
            f"{name} has K = {shape[-1]}, but K must be a multiple of {format}'s block size, {BLOCK_SIZES[format]}"
        )


def check_global_scale(name: str, scale: Tensor | float | None, format: str | None, data: Tensor) -> Tensor | None:
    """Return a tensor scale for `data [..., K]` as float32 of shape `()` or `data.shape[:-1]`."""
    if scale is None:
        return None
    if format != "nvfp4":
        raise ValueError(f"{name} is given for the format {format!r}, but only 'nvfp4' has a tensor scale")
    if isinstance(scale, (float, int)):
        if not 0 < scale < math.inf:
            raise ValueError(f"{name} is {scale}, but must be positive and finite")
        return data.new_full((), scale, dtype=torch.float32)
    check_tensor(name, scale, None, (torch.float32,), data.device)
    if scale.ndim == 0 or scale.shape == data.shape[:-1]:
        return scale
    if scale.numel() != 1:
        raise ValueError(f"{name} has shape {list(scale.shape)}, but must have [] or {list(data.shape[:-1])}")
    return scale.reshape(())


def as_bytes(data: Tensor) -> Tensor:
    return data if data.dtype == torch.uint8 else data.view(torch.uint8)


def as_rows(data: Tensor) -> Tensor:
    """`[..., K]` as a matrix, also when it is empty."""
    return data if data.ndim == 2 else data.reshape(math.prod(data.shape[:-1]), data.shape[-1])


def flat(scale: Tensor | None) -> Tensor | None:
    """A tensor scale as the ops take it: of shape `()` or `[rows]`."""
    return scale if scale is None or scale.ndim < 2 else scale.flatten()


def as_matrix(tensor: FP4Tensor) -> FP4Operand:
    return FP4Operand(as_rows(tensor.codes), as_rows(tensor.scales), tensor.format, "plain", flat(tensor.global_scale))


CONTAINERS[FP4Tensor] = operator.attrgetter("codes", "scales", "format", "global_scale")
