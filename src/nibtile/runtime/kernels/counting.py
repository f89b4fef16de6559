"""Integer steps that the Hopper kernels of all families take."""

import triton
import triton.language as tl


@triton.jit
def add(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """For a scan."""
    return left + right


@triton.jit
def divide(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """For numbers that are not negative, in fewer instructions. Nothing is loaded until a schedule is made."""
    return (count.to(tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)
