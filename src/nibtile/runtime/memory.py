"""Allocating tensors, and judging how they lie in memory."""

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


def is_far(tensor: Tensor) -> bool:
    """Whether its elements lie 2^31 or more apart. cuBLAS fails on some such views."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) >= 2**31


def for_cublas(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if is_far(tensor) else tensor


def likeness_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tests others for these tensors' classes, dtypes, devices, shapes, strides and dispatch, and keeps none of them.

    It is the guard of `torch.compile`'s own code, which takes a sixth of the time that Python does.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check
