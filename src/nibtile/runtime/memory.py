"""Allocation for calls whose host time counts."""

import torch
from torch import Tensor

# What `torch.compile`'s own code calls: the caching allocator, on the current device, without the dispatcher.
_empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def quick_empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`, whose strides the caller knows, in less than half the time. No torch mode sees it."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return _empty_on_current_device(shape, strides, like.dtype)
    return like.new_empty(shape)
