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
    """Let the next kernel start before this one's wait, which is then `pdl_wait_only` or `pdl_wait_at_exit`.

    Any number of earlier kernels may still run, unless the one in front opens with `pdl_wait`.
    """
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait_only(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Draw memory into L2. It gives no value, so it may come before the wait."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_share(start: tl.tensor, size: tl.tensor) -> None:
    """The same for this program's share of `size` bytes, in one instruction of sm_90."""
    share = tl.cdiv(size // 16, tl.num_programs(0)) * 16
    first = share * tl.program_id(0)
    tl.inline_asm_elementwise(
        """{.reg .b32 thread; .reg .pred wanted; mov.u32 thread, %tid.x; setp.eq.u32 wanted, thread, 0;
        setp.gt.and.s32 wanted, $2, 0, wanted; @wanted cp.async.bulk.prefetch.L2.global [$1], $2;}""",
        "=r,l,r",
        [start.to(tl.int64) + first & -16, tl.minimum(share, size // 16 * 16 - first)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def pdl_wait_at_exit(PDL: tl.constexpr) -> None:
    """Later kernels wait only for this one, so its last program outlasts the kernel before."""
    if PDL and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()
