"""Storing a job's accumulator: into the result, or into the workspace if other teams have the rest of the keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.softmax import LN_2, with_sinks
from nibtile.mla.tiers.hopper.keys import ROWWISE, feature_addresses
from nibtile.mla.tiers.hopper.partials import acc_of, pair_of

LEAST = gl.constexpr(-3.0e38)  # where a running maximum starts: -inf would be subtracted from itself


class EpilogueArgs(NamedTuple):
    out: gl.tensor
    lse: gl.tensor
    sinks: gl.tensor
    max_logits: gl.tensor
    workspace: gl.tensor
    out_strides: gl.tuple
    queries: gl.tensor


@gluon.jit
def row_addresses(
    base: gl.tensor, strides: gl.tuple, batch: gl.tensor, rows: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    return base + (batch * strides[0] + rows // CFG.heads * strides[1] + rows % CFG.heads * strides[2]) * 8


@gluon.jit
def store_lse(epilogue: gl.tuple, job: gl.tuple, logs: gl.tensor, CFG: gl.constexpr) -> None:
    index = gl.arange(0, CFG.rows, logs.type.layout)
    rows = job.first_row + index
    if job.slot >= 0:
        for half in gl.static_range(2):
            gl.store(pair_of(epilogue.workspace, job.slot, index, half), logs)
    elif CFG.returns_lse:
        gl.store(epilogue.lse + job.batch * epilogue.queries * CFG.heads + rows, logs * LN_2, rows < job.end_row)


@gluon.jit
def store_max(epilogue: gl.tuple, job: gl.tuple, maxima: gl.tensor, has_keys: gl.tensor, CFG: gl.constexpr) -> None:
    """From base 2. A maximum is the same in any order, so teams need no merge for it."""
    rows = job.first_row + gl.arange(0, CFG.rows, maxima.type.layout)
    targets = epilogue.max_logits + job.batch * epilogue.queries * CFG.heads + rows
    gl.atomic_max(targets, maxima * LN_2, (rows < job.end_row) & has_keys, sem="relaxed")


@gluon.jit
def denominators(
    epilogue: gl.tuple, job: gl.tuple, row_sum: gl.tensor, shift: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    """A partial result leaves the sinks to the merge."""
    if epilogue.sinks is not None:
        heads = (job.first_row + gl.arange(0, CFG.rows, row_sum.type.layout)) % CFG.heads
        row_sum = gl.where(job.slot < 0, with_sinks(row_sum, epilogue.sinks, heads, shift), row_sum)
    return row_sum


@gluon.jit
def targets_of(epilogue: gl.tuple, job: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """The addresses of the job's rows, the stride of their lanes, and which rows exist."""
    index = gl.arange(0, CFG.rows, gl.SliceLayout(1, ROWWISE))
    final = row_addresses(epilogue.out, epilogue.out_strides, job.batch, job.first_row + index, CFG)
    rows = gl.where(job.slot < 0, final, acc_of(epilogue.workspace, job.slot, CFG) + index * (2 * CFG.half))
    return rows, gl.where(job.slot < 0, epilogue.out_strides[3], 1), job.first_row + index < job.end_row


@gluon.jit
def reciprocal(row_sum: gl.tensor) -> gl.tensor:
    """Or 0. A row's total is 0 if it saw no key, and else at least 1, so the quick reciprocal is accurate."""
    factors = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [row_sum], gl.float32, True, 1)
    return gl.where(row_sum == 0, 0.0, factors)


@gluon.jit
def quick_log2(row_sum: gl.tensor) -> gl.tensor:
    """Good to about 2^-22, in one instruction where `log2` takes 40. It is the last step of a kernel."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [row_sum], gl.float32, True, 1)


@gluon.jit
def normalized(acc: gl.tensor, row_sum: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    return (acc * reciprocal(row_sum)).to(CFG.dtype)


@gluon.jit
def partial_factors(
    epilogue: gl.tuple,
    job: gl.tuple,
    bounds: gl.tensor,
    row_sum: gl.tensor,
    FIRST_HALF: gl.constexpr,
    END_HALF: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tensor:
    """The powers of two that bring `bounds` on rows' magnitudes below 2^15. Stores the scales that undo them.

    A sum of magnitudes is bound enough, and additions run at twice the rate of maxima.
    """
    exponents = gl.maximum(bounds.to(gl.int32, bitcast=True) >> 23 & 255, 15)
    scales = ((exponents - 14) << 23).to(gl.float32, bitcast=True) * reciprocal(row_sum)
    for half in gl.static_range(FIRST_HALF, END_HALF):
        gl.store(pair_of(epilogue.workspace, job.slot, gl.arange(0, CFG.rows, row_sum.type.layout), half) + 1, scales)
    return ((254 + 14 - exponents) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def as_partial(acc: gl.tensor, factors: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """The bits of fp16, typed as the output is."""
    return (acc * factors).to(gl.float16).to(CFG.dtype, bitcast=True)


@gluon.jit
def store_half(
    targets: gl.tuple, values: gl.tensor, HALF: gl.constexpr, STAYS_IN_L2: gl.constexpr, CFG: gl.constexpr
) -> None:
    rows, lane_stride, owned = targets
    addresses = feature_addresses(rows, lane_stride, HALF * CFG.half, CFG.half, CFG)
    gl.store(addresses, values, owned[:, None], eviction_policy="evict_last" if STAYS_IN_L2 else "")
