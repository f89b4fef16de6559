"""What programmatic dependent launch (PDL) asks of a kernel."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one start up meanwhile.

    With PDL a kernel starts while its predecessor still runs, so it must touch no memory before this.
    docs/design/architecture.md lists the exceptions.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """In place of `pdl_wait`, for a kernel that learns by other means what the one before it has written.

    That one must open with `pdl_wait`, so all earlier ones have ended. This one must close with `pdl_wait_at_exit`.
    """
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait_at_exit(PDL: tl.constexpr) -> None:
    """Later kernels wait only for this one, so its last program outlasts the kernel before."""
    if PDL and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()
