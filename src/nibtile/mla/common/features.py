"""Addressing a feature axis that may be two axes, `[width / LANES, LANES]`."""

import math

import triton
import triton.language as tl
from torch import Tensor


def lanes_of(tensor: Tensor, leading_axes: int) -> int:
    """The size of the inner feature axis, or 0 if the features are one axis."""
    return tensor.shape[-1] if tensor.ndim > leading_axes + 1 else 0


def is_vectorizable(tensor: Tensor) -> bool:
    """Whether the features lie in aligned runs of 16 bytes."""
    *outer, inner = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return inner == 1 and math.gcd(16, tensor.data_ptr(), *(each * tensor.element_size() for each in outer)) == 16


def lane_alignment(lanes: int, *tensors: Tensor) -> int:
    """A number of elements that divides the offset of every run of lanes."""
    if not lanes or any(tensor.stride(-1) != 1 for tensor in tensors):
        return 1
    return math.gcd(lanes, *(stride for tensor in tensors for stride in tensor.stride()[:-1]))


@triton.jit
def feature_offsets(features: tl.tensor, strides: tl.tuple, LANES: tl.constexpr) -> tl.tensor:
    """Element offsets of `features`, from a tensor's strides, whose last one or two are the features'."""
    LAST: tl.constexpr = len(strides) - 1
    if LANES:
        return (features // LANES).to(tl.int64) * strides[LAST - 1] + (features % LANES).to(tl.int64) * strides[LAST]
    else:
        return features.to(tl.int64) * strides[LAST]


@triton.jit
def feature_pointers(
    x: tl.tuple, rows: tl.tensor, features: tl.tensor, LANES: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """Pointers `[rows, features]`, where `rows` holds element offsets. Every stride but the last divides by ALIGN."""
    offsets = rows[:, None] + feature_offsets(features, x.strides, LANES)[None, :]
    if ALIGN > 1:  # Triton learns only of multiples of 16 by itself, and lanes of 8 would load one by one
        offsets = tl.multiple_of(offsets, (1, ALIGN))
    return x.ptr + offsets
