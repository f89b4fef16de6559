"""Allocating and comparing tensors, for calls whose host time counts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# What `torch.compile`'s own code calls: the caching allocator, on the current device, without the dispatcher.
_empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def quick_empty(
    like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype | None = None
) -> Tensor:
    """`like.new_empty`, with strides that the caller knows, in less than half the time. No torch mode sees it."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return _empty_on_current_device(shape, strides, dtype or like.dtype)
    return like.new_empty(shape, dtype=dtype)


def likeness_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tests others for these tensors' classes, dtypes, devices, shapes, strides and dispatch, and keeps none of them.

    It is the guard of `torch.compile`'s own code, which takes a sixth of the time that Python does.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check
