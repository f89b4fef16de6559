"""Weights made ready for one device's kernels."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from nibtile.fp4.fragments import from_fragments, to_fragments
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tensor import FP4Tensor
from nibtile.runtime.plans import CONTAINERS
from nibtile.runtime.tiers import GLUON_TIERS, best_tier


def takes_fragments(device: torch.device) -> bool:
    return best_tier(device, "fp4") in GLUON_TIERS


class PackedFP4Tensor:
    """A weight `[N, K]` or `[experts, N, K]` from `pack`. Its layout is private, and differs between devices.

    Pickling and `torch.save` store the plain layout.
    """

    def __init__(self, weight: FP4Tensor) -> None:
        if not isinstance(weight, FP4Tensor):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be an FP4Tensor")
        if len(weight.shape) not in (2, 3):
            raise ValueError(f"weight has shape {list(weight.shape)}, but must have [N, K] or [E, N, K]")
        # A compiled graph could put the copies right in front of a GEMM: see `weight_fence`.
        if not torch.compiler.is_compiling() and takes_fragments(weight.device) and weight.codes.numel():
            layout, (codes, scales) = "fragments", to_fragments(weight.codes, weight.scales, weight.format)
        else:  # a view with other strides would be copied at every call, and one at an odd address read byte by byte
            layout = "plain"
            codes, scales = (
                data.clone(memory_format=torch.contiguous_format) for data in (weight.codes, weight.scales)
            )
        global_scale = None if weight.global_scale is None else weight.global_scale.clone()
        self._shape, self._operand = weight.shape, FP4Operand(codes, scales, weight.format, layout, global_scale)
        weight_fence(codes)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def format(self) -> str:
        return self._operand.format

    @property
    def device(self) -> torch.device:
        return self._operand.codes.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the bytes that hold it."""
        return torch.uint8

    @property
    def data(self) -> NoReturn:
        """What code that takes this for a parameter asks for."""
        raise AttributeError("an FP4 weight has no dense data to change, so dequantize the model first")

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._operand if isinstance(each, Tensor))

    def to(self, device: torch.device | str | int) -> "PackedFP4Tensor":
        """The same weight, packed for another device."""
        return pack(unpack(self).to(device))

    def __reduce__(self) -> tuple[Callable[[FP4Tensor], "PackedFP4Tensor"], tuple[FP4Tensor]]:
        return pack, (unpack(self),)

    def __repr__(self) -> str:
        return f"PackedFP4Tensor(shape={list(self.shape)}, format={self.format!r}, device={str(self.device)!r})"


CONTAINERS[PackedFP4Tensor] = lambda packed: (packed._shape, *packed._operand)


def pack(weight: FP4Tensor | PackedFP4Tensor) -> PackedFP4Tensor:
    """Copy a weight `[N, K]`, or experts' weights `[E, N, K]`, once, into the layout that its device reads fastest."""
    return weight if isinstance(weight, PackedFP4Tensor) else PackedFP4Tensor(weight)


def unpack(packed: PackedFP4Tensor) -> FP4Tensor:
    """The bytes that `pack` was given. They may share memory with `packed`."""
    if not isinstance(packed, PackedFP4Tensor):
        raise TypeError(f"packed is a {type(packed).__name__}, but must be a result of fp4.pack")
    codes, scales, format, layout, global_scale = packed._operand
    if layout == "fragments":
        codes, scales = from_fragments(codes, scales, *packed.shape[-2:])
    return FP4Tensor(codes, scales, format, global_scale)


def operand_of(weight: FP4Tensor | PackedFP4Tensor) -> FP4Operand:
    if isinstance(weight, PackedFP4Tensor):
        return weight._operand
    return FP4Operand(weight.codes, weight.scales, weight.format, "plain", weight.global_scale)


def as_packed(shape: torch.Size, data: FP4Operand) -> PackedFP4Tensor:
    """The inverse of `operand_of`."""
    packed = object.__new__(PackedFP4Tensor)
    packed._shape, packed._operand = shape, data
    return packed


def weight_fence(written: Tensor) -> None:
    """Follow a write of packed bytes with one more kernel.

    The Hopper GEMM starts to read its weight while the kernel in front of it still runs.
    """
    written.new_ones(1)
