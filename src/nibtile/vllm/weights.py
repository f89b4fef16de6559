"""FP4 weights in a vLLM layer's own parameters, where sleep mode and reloading look for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from nibtile import fp4
from nibtile.fp4.packed import PackedFP4Tensor, as_packed, operand_of, weight_fence
from nibtile.fp4.params import FP4Operand


class Slot(NamedTuple):
    """A packed weight, but for its tensors. Those are the layer's `name`, `name_scale` and `name_row_scale`."""

    name: str
    shape: tuple[int, ...]
    format: str
    layout: str

    def tensors(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        name = self.name
        return getattr(layer, name), getattr(layer, f"{name}_scale"), getattr(layer, f"{name}_row_scale", None)

    def weight(self, layer: Any) -> PackedFP4Tensor:
        return packed(*self.tensors(layer), self.shape, self.format, self.layout)


def packed(
    codes: Tensor, scales: Tensor, row_scale: Tensor | None, shape: tuple[int, ...], format: str, layout: str
) -> PackedFP4Tensor:
    """Plans know only plain tensors, and vLLM's parameters have classes of their own."""
    row_scale = None if row_scale is None else row_scale.data
    return as_packed(torch.Size(shape), FP4Operand(codes.data, scales.data, format, layout, row_scale))


def store(layer: Any, name: str, weight: fp4.FP4Tensor) -> Slot:
    """Pack a weight in place of the loaded one. After a reload it lands at the same addresses, which graphs hold."""
    codes, scales, format, layout, row_scale = operand_of(fp4.pack(weight))
    replace_parameter(layer, name, codes)
    replace_parameter(layer, f"{name}_scale", scales)
    if row_scale is not None:
        replace_parameter(layer, f"{name}_row_scale", row_scale)
    weight_fence(codes)
    return Slot(name, tuple(weight.shape), format, layout)


def by_row(scales: Tensor, widths: list[int]) -> Tensor:
    """Each merged projection's tensor scale `[..., projections]` for its own rows. vLLM would use one for all."""
    return torch.cat([scales[..., at, None].expand(*scales.shape[:-1], width) for at, width in enumerate(widths)], -1)
