"""The warpgroups that attend, each for 64 of a job's queries.

They take turns at the tensor cores, so that one's softmax runs during the other's products. In its turn, each scores a
tile of keys and sums the values of the tile before.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from nibtile.mla.common.softmax import LN_2
from nibtile.mla.tiers.hopper.epilogue import reciprocal
from nibtile.mla.tiers.hopper.expanded.producer import row_addresses
from nibtile.mla.tiers.hopper.expanded.storage import KEYS, ROWS, Job
from nibtile.mla.tiers.hopper.keys import feature_addresses
from nibtile.mla.tiers.hopper.softmax import log_total, scales_for, weigh
from nibtile.mla.tiers.hopper.storage import only_tile, read_job, signal, stage_of

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class Results(NamedTuple):
    """With split keys, the merge's inputs. Strides count 16 bytes, from batch entry, query and head to the next."""

    out: gl.tensor
    lse: gl.tensor
    out_strides: gl.tuple
    queries: gl.tensor
    heads: gl.tensor
    splits: gl.tensor


@gluon.jit
def _start_scoring(
    desk: gl.tuple, ring: gl.tuple, count: gl.tensor, WHICH: gl.constexpr, KIND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Also returns whether the tile lacks any keys."""
    stage, lap = stage_of(ring.nope, count)
    mbarrier.wait(ring.keys_filled.index(stage), lap)
    has_gaps = gl.max(~ring.present.index(stage).load(gl.BlockedLayout([4], [32], [4], [0])) != 0, 0) != 0
    mbarrier.wait(ring.turns.index(WHICH), (count & 1) ^ (1 - WHICH))  # the first turn is free for multiplier 0
    scores, keys = gl.zeros([ROWS, KEYS], gl.float32, _SCORES), ring.nope.index(stage).permute((1, 0))
    scores = warpgroup_mma(only_tile(desk.nope), keys, scores, use_acc=False, is_async=True)
    if KIND.rope:
        scores = warpgroup_mma(only_tile(desk.rope), ring.rope.index(stage).permute((1, 0)), scores, is_async=True)
    return scores, has_gaps


@gluon.jit
def _visible(present: gl.shared_memory_descriptor, first_seen: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """Bits 1 and 2 of a key's number come from the lane. The others are constants, and take no registers."""
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES))
    by_word = keys.reshape([KEYS // 32, 32])
    words = present.load(gl.SliceLayout(1, by_word.type.layout))[:, None] >> (by_word & 6)
    visible = gl.convert_layout(((words >> (by_word & 25) & 1) != 0).reshape([KEYS]), keys.type.layout, True)[None, :]
    if KIND.causal:
        visible &= (keys & ~6)[None, :] <= (first_seen + gl.arange(0, ROWS, _ROWS))[:, None] - (keys & 6)[None, :]
    return visible


@gluon.jit
def _weigh(
    ring: gl.tuple,
    count: gl.tensor,
    scores: gl.tensor,
    has_gaps: gl.tensor,
    first_seen: gl.tensor,
    running_max: gl.tensor,
    scales: gl.tuple,
    KIND: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """As `weigh` does. `first_seen` is the tile's last key that the first row may see."""
    stage = stage_of(ring.nope, count)[0]
    if has_gaps | (first_seen < KEYS - 1) if KIND.causal else has_gaps:
        scores = gl.where(_visible(ring.present.index(stage), first_seen, KIND), scores, -float("inf"))
    signal(ring.keys_emptied.index(stage))
    return weigh(scores, running_max, scales)


@gluon.jit
def _await_values(ring: gl.tuple, count: gl.tensor) -> None:
    stage, lap = stage_of(ring.v, count)
    mbarrier.wait(ring.values_filled.index(stage), lap)


@gluon.jit
def _paired(weights: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """Rounded, two to a word. Carried round a loop as 16-bit values, they would be packed anew on every lap."""
    even, odd = gl.split(weights.reshape([ROWS, KEYS // 2, 2]))
    TYPE: gl.constexpr = "f16x2" if KIND.dtype == gl.float16 else "bf16x2"
    return gl.inline_asm_elementwise("cvt.rn." + TYPE + ".f32 $0, $2, $1;", "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def _start_summing(
    ring: gl.tuple, count: gl.tensor, pairs: gl.tensor, sums: gl.tensor, shrinks: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    twice = gl.convert_layout(gl.join(pairs, pairs).reshape([ROWS, KEYS]), OPERAND, True)
    operand = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], ring.v.dtype, True, 2)
    sums *= gl.convert_layout(shrinks, gl.SliceLayout(1, sums.type.layout), True)[:, None]
    return warpgroup_mma(operand, ring.v.index(stage_of(ring.v, count)[0]), sums, is_async=True), operand


@gluon.jit
def _finish_summing(ring: gl.tuple, count: gl.tensor, summing: gl.tuple) -> gl.tensor:
    sums = warpgroup_mma_wait(0, deps=summing)[0]
    signal(ring.values_emptied.index(stage_of(ring.v, count)[0]))
    return sums


@gluon.constexpr_function
def _in_runs(width: int) -> gl.DistributedLinearLayout:
    """A thread has 8 adjacent features, and a warp the rows that wgmma gave it."""
    registers = [[0, 1 << bit] for bit in (0, 1, 2, *range(5, width.bit_length() - 1))] + [[8, 0]]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, width])


@gluon.jit
def _store(
    results: gl.tuple, job: gl.tuple, first_row: gl.tensor, values: gl.tensor, logs: gl.tensor, KIND: gl.constexpr
) -> None:
    values = values.to(results.out.dtype.element_ty)
    if not KIND.split:
        values = gl.convert_layout(values, _in_runs(KIND.v))
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, values.type.layout))
    targets = row_addresses(results.out + job.split * KIND.v, results.out_strides, job, rows)
    gl.store(feature_addresses(targets, 1, 0, KIND.v, KIND), values, (rows < job.end_row)[:, None])
    if results.lse is not None:
        rows = first_row + gl.arange(0, ROWS, _ROWS)
        at = ((job.batch.to(gl.int64) * results.queries + rows) * results.heads + job.head) * results.splits + job.split
        gl.store(results.lse + at, logs * LN_2, rows < job.end_row)


@gluon.jit
def multiply(
    desk: gl.tuple, ring: gl.tuple, results: gl.tuple, log2_scale: gl.tensor, WHICH: gl.constexpr, KIND: gl.constexpr
) -> None:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KIND.v, 16])
    jobs, count, other = gl.to_tensor(0), gl.to_tensor(0), ring.turns.index(1 - WHICH)
    scales, job = scales_for(log2_scale), Job(*read_job(desk, jobs, 7))
    while job.steps > 0:
        fence_async_shared()  # wgmma reads the queries through another proxy than wrote them
        first_row, last = job.first_row + WHICH * ROWS, count + job.steps - 1
        first_seen = job.first_position + first_row
        scoring, has_gaps = _start_scoring(desk, ring, count, WHICH, KIND)
        mbarrier.arrive(other)
        scores, least = warpgroup_mma_wait(0, deps=[scoring]), gl.zeros([ROWS], gl.float32, _ROWS) + scales.least
        weights, _, running_max = _weigh(ring, count, scores, has_gaps, first_seen, least, scales, KIND)
        mbarrier.arrive(desk.emptied, pred=count == last)
        totals, shrinks = gl.sum(weights, 1), gl.zeros([ROWS], gl.float32, _ROWS)
        sums, pairs = gl.zeros([ROWS, KIND.v], gl.float32, SUMS), _paired(weights, KIND)
        _await_values(ring, count)

        for tile in range(count + 1, last + 1):
            scoring, has_gaps = _start_scoring(desk, ring, tile, WHICH, KIND)
            summing = _start_summing(ring, tile - 1, pairs, sums, shrinks)
            mbarrier.arrive(other)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            if tile == last:
                signal(desk.emptied)
            first_seen -= KEYS
            weights, shrinks, running_max = _weigh(ring, tile, scores, has_gaps, first_seen, running_max, scales, KIND)
            totals = totals * shrinks + gl.sum(weights, 1)
            sums = _finish_summing(ring, tile - 1, summing)
            pairs = _paired(weights, KIND)
            _await_values(ring, tile)

        sums = _finish_summing(ring, last, _start_summing(ring, last, pairs, sums, shrinks))
        factors = gl.convert_layout(reciprocal(totals), gl.SliceLayout(1, SUMS), True)
        _store(results, job, first_row, sums * factors[:, None], log_total(running_max, totals, scales), KIND)
        jobs, count = jobs + 1, last + 1
        job = Job(*read_job(desk, jobs, 7))
