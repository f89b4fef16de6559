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
from nibtile.mla.tiers.hopper.softmax import log_sum_exp, online_softmax, scales_for
from nibtile.mla.tiers.hopper.storage import only_tile, read_job
from nibtile.runtime.kernels.pipeline import consumer_release, consumer_wait, stage_of

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class EpilogueArgs(NamedTuple):
    """With split keys, the merge's inputs. Strides count 16 bytes, from batch entry, query and head to the next."""

    out: gl.tensor
    lse: gl.tensor
    out_strides: gl.tuple
    queries: gl.tensor
    heads: gl.tensor
    splits: gl.tensor


@gluon.jit
def _start_scoring(
    q_smem: gl.tuple, kv_smem: gl.tuple, count: gl.tensor, WHICH: gl.constexpr, CFG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Also returns whether the tile lacks any keys."""
    stage, phase = stage_of(kv_smem.nope, count)
    consumer_wait(kv_smem.k_pipeline, stage, phase)
    has_gaps = gl.max(~kv_smem.present.index(stage).load(gl.BlockedLayout([4], [32], [4], [0])) != 0, 0) != 0
    mbarrier.wait(kv_smem.turns.index(WHICH), (count & 1) ^ (1 - WHICH))  # the first turn is free for consumer 0
    scores, keys = gl.zeros([ROWS, KEYS], gl.float32, _SCORES), kv_smem.nope.index(stage).permute((1, 0))
    scores = warpgroup_mma(only_tile(q_smem.nope), keys, scores, use_acc=False, is_async=True)
    if CFG.rope:
        scores = warpgroup_mma(only_tile(q_smem.rope), kv_smem.rope.index(stage).permute((1, 0)), scores, is_async=True)
    return scores, has_gaps


@gluon.jit
def _visible(present: gl.shared_memory_descriptor, first_seen: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Bits 1 and 2 of a key's number come from the lane. The others are constants, and take no registers."""
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES))
    by_word = keys.reshape([KEYS // 32, 32])
    words = present.load(gl.SliceLayout(1, by_word.type.layout))[:, None] >> (by_word & 6)
    visible = gl.convert_layout(((words >> (by_word & 25) & 1) != 0).reshape([KEYS]), keys.type.layout, True)[None, :]
    if CFG.causal:
        visible &= (keys & ~6)[None, :] <= (first_seen + gl.arange(0, ROWS, _ROWS))[:, None] - (keys & 6)[None, :]
    return visible


@gluon.jit
def _masked_softmax(
    kv_smem: gl.tuple,
    count: gl.tensor,
    scores: gl.tensor,
    has_gaps: gl.tensor,
    first_seen: gl.tensor,
    row_max: gl.tensor,
    scales: gl.tuple,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """As `online_softmax` does. `first_seen` is the tile's last key that the first row may see."""
    stage = stage_of(kv_smem.nope, count)[0]
    if has_gaps | (first_seen < KEYS - 1) if CFG.causal else has_gaps:
        scores = gl.where(_visible(kv_smem.present.index(stage), first_seen, CFG), scores, -float("inf"))
    consumer_release(kv_smem.k_pipeline, stage)
    return online_softmax(scores, row_max, scales)


@gluon.jit
def _await_values(kv_smem: gl.tuple, count: gl.tensor) -> None:
    stage, phase = stage_of(kv_smem.v, count)
    consumer_wait(kv_smem.v_pipeline, stage, phase)


@gluon.jit
def _paired(probs: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Rounded, two to a word. Carried round a loop as 16-bit values, they would be packed anew on every pass."""
    even, odd = gl.split(probs.reshape([ROWS, KEYS // 2, 2]))
    TYPE: gl.constexpr = "f16x2" if CFG.dtype == gl.float16 else "bf16x2"
    return gl.inline_asm_elementwise("cvt.rn." + TYPE + ".f32 $0, $2, $1;", "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def _start_summing(
    kv_smem: gl.tuple, count: gl.tensor, pairs: gl.tensor, acc: gl.tensor, rescale: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    twice = gl.convert_layout(gl.join(pairs, pairs).reshape([ROWS, KEYS]), OPERAND, True)
    operand = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], kv_smem.v.dtype, True, 2)
    acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout), True)[:, None]
    return warpgroup_mma(operand, kv_smem.v.index(stage_of(kv_smem.v, count)[0]), acc, is_async=True), operand


@gluon.jit
def _finish_summing(kv_smem: gl.tuple, count: gl.tensor, summing: gl.tuple) -> gl.tensor:
    acc = warpgroup_mma_wait(0, deps=summing)[0]
    consumer_release(kv_smem.v_pipeline, stage_of(kv_smem.v, count)[0])
    return acc


@gluon.constexpr_function
def _vector_layout(width: int) -> gl.DistributedLinearLayout:
    """A thread has 8 adjacent features, and a warp the rows that wgmma gave it."""
    registers = [[0, 1 << bit] for bit in (0, 1, 2, *range(5, width.bit_length() - 1))] + [[8, 0]]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, width])


@gluon.jit
def _store(
    epilogue: gl.tuple, job: gl.tuple, first_row: gl.tensor, values: gl.tensor, logs: gl.tensor, CFG: gl.constexpr
) -> None:
    values = values.to(epilogue.out.dtype.element_ty)
    if not CFG.split:
        values = gl.convert_layout(values, _vector_layout(CFG.v))
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, values.type.layout))
    targets = row_addresses(epilogue.out + job.split * CFG.v, epilogue.out_strides, job, rows)
    gl.store(feature_addresses(targets, 1, 0, CFG.v, CFG), values, (rows < job.end_row)[:, None])
    if epilogue.lse is not None:
        rows = first_row + gl.arange(0, ROWS, _ROWS)
        at = (
            (job.batch.to(gl.int64) * epilogue.queries + rows) * epilogue.heads + job.head
        ) * epilogue.splits + job.split
        gl.store(epilogue.lse + at, logs * LN_2, rows < job.end_row)


@gluon.jit
def consumer(
    q_smem: gl.tuple,
    kv_smem: gl.tuple,
    epilogue: gl.tuple,
    log2_scale: gl.tensor,
    WHICH: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.v, 16])
    jobs, count, other = gl.to_tensor(0), gl.to_tensor(0), kv_smem.turns.index(1 - WHICH)
    scales, job = scales_for(log2_scale), Job(*read_job(q_smem, jobs, 7))
    while job.steps > 0:
        fence_async_shared()  # wgmma reads the queries through another proxy than wrote them
        first_row, last = job.first_row + WHICH * ROWS, count + job.steps - 1
        first_seen = job.first_position + first_row
        scoring, has_gaps = _start_scoring(q_smem, kv_smem, count, WHICH, CFG)
        mbarrier.arrive(other)
        scores, least = warpgroup_mma_wait(0, deps=[scoring]), gl.zeros([ROWS], gl.float32, _ROWS) + scales.least
        probs, _, row_max = _masked_softmax(kv_smem, count, scores, has_gaps, first_seen, least, scales, CFG)
        consumer_release(q_smem.pipeline, 0, count == last, SYNC=False)
        row_sum, rescale = gl.sum(probs, 1), gl.zeros([ROWS], gl.float32, _ROWS)
        acc, pairs = gl.zeros([ROWS, CFG.v], gl.float32, ACC), _paired(probs, CFG)
        _await_values(kv_smem, count)

        for tile in range(count + 1, last + 1):
            scoring, has_gaps = _start_scoring(q_smem, kv_smem, tile, WHICH, CFG)
            summing = _start_summing(kv_smem, tile - 1, pairs, acc, rescale)
            mbarrier.arrive(other)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            if tile == last:
                consumer_release(q_smem.pipeline, 0)
            first_seen -= KEYS
            probs, rescale, row_max = _masked_softmax(kv_smem, tile, scores, has_gaps, first_seen, row_max, scales, CFG)
            row_sum = row_sum * rescale + gl.sum(probs, 1)
            acc = _finish_summing(kv_smem, tile - 1, summing)
            pairs = _paired(probs, CFG)
            _await_values(kv_smem, tile)

        acc = _finish_summing(kv_smem, last, _start_summing(kv_smem, last, pairs, acc, rescale))
        factors = gl.convert_layout(reciprocal(row_sum), gl.SliceLayout(1, ACC), True)
        _store(epilogue, job, first_row, acc * factors[:, None], log_sum_exp(row_max, row_sum, scales), CFG)
        jobs, count = jobs + 1, last + 1
        job = Job(*read_job(q_smem, jobs, 7))
