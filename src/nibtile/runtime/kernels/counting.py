"""Integer steps that kernels of all families take."""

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


@triton.jit
def arrives_last(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether this is the last of `count` programs to get here. That one sees what all wrote, if it reads past L1.

    Nobody waits. The counter must start at 0, and is left so.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, mask=is_last)
    return is_last
