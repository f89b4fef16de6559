"""The same values in awkward places."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nibtile.runtime.integers import ceil_div, round_up

FAR = 2**31 + 2**24  # elements


def _poisoned(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0xFF if like.dtype == torch.uint8 else 2**30)


def scattered(tensor: Tensor) -> Tensor:
    """At an odd address, with the axes' order in memory reversed and poison in the gaps."""
    room = _poisoned(tensor, [2 * size + 1 for size in reversed(tensor.shape)])
    return room[(slice(1, None, 2),) * tensor.ndim].permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor)


def padded(tensor: Tensor) -> Tensor:
    """With poison after each row, which stays as aligned as it was."""
    if tensor.ndim < 2:
        return tensor
    return _poisoned(tensor, (*tensor.shape[:-1], tensor.shape[-1] + 16))[..., :-16].copy_(tensor)


def framed(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Between two margins of poison, each of its own size or more. Also returns these, as `[2, margin]`."""
    size, margin = tensor.numel(), round_up(tensor.numel() + 1, 4096)
    room = _poisoned(tensor, [size + 2 * margin])
    return room[margin:-margin].view(tensor.shape).copy_(tensor), room.as_strided((2, margin), (size + margin, 1))


class FarViews:
    """Stretches one axis of each of some tensors past 2^31 elements. They interleave in one buffer."""

    def __init__(self, tensors: Sequence[Tensor], axis: int) -> None:
        self._axis, self._used = axis, 0
        stretched = [each for each in tensors if self._stretches(each)]
        self._period = sum(map(self._slab_bytes, stretched))
        self.bytes = max([each.shape[axis] * self._stride_bytes(each) for each in stretched], default=0)

    def _stretches(self, tensor: Tensor) -> bool:
        """With two entries the stride itself would need 64 bits, and hide a product that overflows."""
        return tensor.ndim > max(self._axis, 0) and tensor.shape[self._axis] > 2 and 0 < tensor.itemsize <= 4

    def _slab_bytes(self, tensor: Tensor) -> int:
        return round_up(tensor.nbytes // tensor.shape[self._axis] + 1, 256)

    def _stride_bytes(self, tensor: Tensor) -> int:
        return round_up(ceil_div(FAR, tensor.shape[self._axis] - 1) * tensor.itemsize, self._period)

    def place(self, buffer: Tensor, tensor: Tensor) -> Tensor:
        if not self._stretches(tensor):
            return tensor
        moved, start = tensor.movedim(self._axis, 0), self._used // tensor.itemsize
        strides = [math.prod(moved.shape[axis + 1 :]) for axis in range(1, moved.ndim)]
        self._used += self._slab_bytes(tensor)
        view = buffer.view(tensor.dtype).as_strided(
            moved.shape, (self._stride_bytes(tensor) // tensor.itemsize, *strides), start
        )
        return view.copy_(moved).movedim(0, self._axis)
