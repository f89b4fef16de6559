"""Both operands' rounding under FP8 activations, as `formats.py` defines it."""

import torch
from torch import Tensor

from nibtile.fp4.formats import E4M3_MAX, FP8_LEAST_MXFP4_BYTE, FP8_TIES_AWAY, FP8_TOP, LEAST_GLOBAL_SCALE
from nibtile.fp4.tiers.torch.minifloats import round_minifloat, scale_values


def _to_e4m3(values: Tensor) -> Tensor:
    return round_minifloat(values.abs(), 3, -6)[0].copysign_(values)


def fp8_rows(x: Tensor) -> tuple[Tensor, Tensor | None]:
    if x.shape[1] == 0:
        return x.float(), None
    amax = x.abs().amax(1, keepdim=True).float()
    scale = (amax / amax.new_full((), E4M3_MAX)).clamp_(min=LEAST_GLOBAL_SCALE).where(amax.isfinite(), torch.nan)
    return _to_e4m3(x.float() * (1 / scale)), scale


def fp8_scales(scales: Tensor, format: str) -> Tensor:
    """`[..., N, 1]`, from a weight's scale bytes `[..., N, blocks]`. Each is exact in bf16."""
    is_nvfp4 = format == "nvfp4"
    byte = (scales & 127 if is_nvfp4 else scales).amax(-1, keepdim=True)
    largest = scale_values(byte.clamp_(min=1 if is_nvfp4 else FP8_LEAST_MXFP4_BYTE), format)
    power = ((largest.view(torch.int32) >> 23) - FP8_TOP[format] << 23).view(torch.float32)
    return (6 * power if is_nvfp4 else power).where(largest.isfinite(), torch.nan)


def fp8_weight(values: Tensor, scales: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """From float32 `values [rows, K]` and their scale bytes."""
    scale = fp8_scales(scales, format)
    return _to_e4m3(values * (FP8_TIES_AWAY / scale)), scale
