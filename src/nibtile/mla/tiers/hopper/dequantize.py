"""The warpgroup that turns FP8 stages into 16-bit ones, for the wide consumers.

It takes each piece into registers, and so frees its bytes' room for the next copy, before it waits for room of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.tiers.hopper.storage import GROUP, take_job
from nibtile.runtime.kernels.pipeline import (
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
    stage_of,
)

# A thread has one key. Eight lanes then meet eight different banks, in the codes and in the values.
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [2, 2], [1, 0]))


@gluon.jit
def dequantized(codes: gl.tensor, scales: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return (codes.to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32) * scales).to(DTYPE)


@gluon.jit
def _read_half(codes: gl.shared_memory_descriptor) -> gl.tuple:
    groups: gl.tuple = ()
    for group in gl.static_range(codes.shape[1] // GROUP):
        groups += (codes.slice(group * GROUP, GROUP, 1).load(_CODES),)
    return groups


@gluon.jit
def _write_half(target: gl.shared_memory_descriptor, groups: gl.tuple, scales: gl.tuple) -> None:
    for group in gl.static_range(len(groups)):
        target.slice(group * GROUP, GROUP, 1).store(dequantized(groups[group], scales[group], target.dtype))


@gluon.jit
def _dequantize_tile(fp8_smem: gl.tuple, kv_smem: gl.tuple, count: gl.tensor, CFG: gl.constexpr) -> None:
    IN_HALF: gl.constexpr = CFG.half // GROUP
    source, phase = stage_of(fp8_smem.left, count)
    consumer_wait(fp8_smem.front, source, phase)
    scales: gl.tuple = ()
    for group in gl.static_range(2 * IN_HALF):
        scales += (fp8_smem.scales.index(source).slice(group, 1, 1).load(_CODES),)
    positions = fp8_smem.positions.index(source).load(gl.SliceLayout(1, _CODES))
    if CFG.rope:
        rope = fp8_smem.rope.index(source).load(_CODES)
    left = _read_half(fp8_smem.left.index(source))
    consumer_release(fp8_smem.front, source)

    target, target_phase = stage_of(kv_smem.left, count)
    producer_acquire(kv_smem.front, target, target_phase)
    kv_smem.positions.index(target).store(positions)
    if CFG.rope:
        kv_smem.rope.index(target).store(rope)
    _write_half(kv_smem.left.index(target), left, scales[:IN_HALF])
    producer_commit(kv_smem.front, target)

    consumer_wait(fp8_smem.back, source, phase)
    right = _read_half(fp8_smem.right.index(source))
    consumer_release(fp8_smem.back, source)
    producer_acquire(kv_smem.back, target, target_phase)
    _write_half(kv_smem.right.index(target), right, scales[IN_HALF:])
    producer_commit(kv_smem.back, target)


@gluon.jit
def dequantizer(q_smem: gl.tuple, fp8_smem: gl.tuple, kv_smem: gl.tuple, CFG: gl.constexpr) -> None:
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(q_smem, jobs)
    while job.steps > 0:
        consumer_release(q_smem.pipeline, 0)
        for _ in range(job.steps):
            _dequantize_tile(fp8_smem, kv_smem, count, CFG)
            count += 1
        jobs += 1
        job = take_job(q_smem, jobs)
