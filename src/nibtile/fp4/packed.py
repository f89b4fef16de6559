"""Weights made ready for one device's kernels."""

from collections.abc import Callable

import torch

from nibtile.fp4.tensor import FP4Tensor


class PackedFP4Tensor:
    """A weight `[N, K]` from `pack`. Its layout is private, and may differ between devices and releases.

    Pickling and `torch.save` store the plain layout.
    """

    def __init__(self, weight: FP4Tensor) -> None:
        if not isinstance(weight, FP4Tensor):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be an FP4Tensor")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, but must have [N, K]")
        # Both tiers read dense rows. A view with other strides would be copied at every call, and one at
        # an odd address would be read byte by byte.
        codes, scales = (data.clone(memory_format=torch.contiguous_format) for data in (weight.codes, weight.scales))
        global_scale = None if weight.global_scale is None else weight.global_scale.clone()
        self._data = FP4Tensor(codes, scales, weight.format, global_scale)

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def format(self) -> str:
        return self._data.format

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def to(self, device: torch.device | str | int) -> "PackedFP4Tensor":
        """The same weight, packed for another device."""
        return pack(unpack(self).to(device))

    def __reduce__(self) -> tuple[Callable[[FP4Tensor], "PackedFP4Tensor"], tuple[FP4Tensor]]:
        return pack, (unpack(self),)

    def __repr__(self) -> str:
        return f"Packed{self._data!r}"


def pack(weight: FP4Tensor | PackedFP4Tensor) -> PackedFP4Tensor:
    """Copy a weight `[N, K]`, once, into the layout that its device reads fastest."""
    return weight if isinstance(weight, PackedFP4Tensor) else PackedFP4Tensor(weight)


def unpack(packed: PackedFP4Tensor) -> FP4Tensor:
    """The bytes that `pack` was given. They may share memory with `packed`."""
    if not isinstance(packed, PackedFP4Tensor):
        raise TypeError(f"packed is a {type(packed).__name__}, but must be a result of fp4.pack")
    return packed._data
