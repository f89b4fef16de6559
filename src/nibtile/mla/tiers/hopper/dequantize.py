"""The warpgroup that turns FP8 stages into 16-bit ones, for the wide consumers.

Shared memory has room for one tile of codes and three 16-bit halves. A tile's left half takes the room of an earlier
right half, and its right half that of the last tile's left. The codes wait for it in registers, so that the next copy
starts early. The warpgroup knows nothing of jobs, so it converts a job's first tile before the queries are there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.tiers.hopper.storage import GROUP, half_stage, only_tile
from nibtile.runtime.kernels.gluon import in_pairs
from nibtile.runtime.kernels.pipeline import consumer_release, consumer_wait, producer_acquire, producer_commit
from nibtile.runtime.kernels.warps import upto

# A thread has one key. Eight lanes then meet eight different banks, in the codes and in the values.
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [2, 2], [1, 0]))


@gluon.jit
def dequantized(codes: gl.tensor, scales: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return (codes.to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32) * scales).to(DTYPE)


@gluon.jit
def _read_half(codes: gl.shared_memory_descriptor, pipeline: gl.tuple) -> gl.tuple:
    groups = [only_tile(codes).slice(group * GROUP, GROUP, 1).load(_CODES) for group in upto(codes.shape[2] // GROUP)]
    consumer_release(pipeline, 0)
    return groups


@gluon.jit
def _write_half(
    kv_smem: gl.tuple, codes: gl.tuple, scales: gl.tuple, count: gl.tensor, HALF: gl.constexpr, CFG: gl.constexpr
) -> None:
    GROUPS: gl.constexpr = len(codes)
    stage, phase = half_stage(kv_smem, count, HALF, CFG)
    producer_acquire(kv_smem.front, stage, phase)
    groups = [dequantized(codes[group], scales[HALF * GROUPS + group], CFG.dtype) for group in upto(GROUPS)]
    groups = [in_pairs(each, False) for each in groups]
    values = groups[0]
    if GROUPS == 2:  # one store, as two would have a barrier between them
        values = gl.join(values, groups[1]).permute(0, 2, 1).reshape([values.shape[0], CFG.half])
    kv_smem.left.index(stage).store(values)
    producer_commit(kv_smem.front, stage)


@gluon.jit
def dequantizer(fp8_smem: gl.tuple, kv_smem: gl.tuple, CFG: gl.constexpr) -> None:
    count, has_tile = gl.to_tensor(0), gl.to_tensor(True)
    while has_tile:
        consumer_wait(fp8_smem.front, 0, count & 1)
        has_tile = gl.max(fp8_smem.has_tile.load(gl.BlockedLayout([1], [32], [4], [0])), 0) != 0
        scales = [only_tile(fp8_smem.scales).slice(group, 1, 1).load(_CODES) for group in upto(2 * CFG.half // GROUP)]
        left = _read_half(fp8_smem.left, fp8_smem.front)
        if has_tile:
            _write_half(kv_smem, left, scales, count, 0, CFG)
            consumer_wait(fp8_smem.back, 0, count & 1)
            _write_half(kv_smem, _read_half(fp8_smem.right, fp8_smem.back), scales, count, 1, CFG)
        count += 1
