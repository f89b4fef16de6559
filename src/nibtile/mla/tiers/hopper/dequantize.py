"""The warpgroup that turns FP8 stages into 16-bit ones, for the wide multipliers.

It takes each piece into registers, and so frees its bytes' room for the next copy, before it waits for room of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nibtile.mla.tiers.hopper.storage import GROUP, signal, stage_of, take_job

# A thread has one key. Eight lanes then meet eight different banks, in the codes and in the values.
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [2, 2], [1, 0]))


@gluon.jit
def decoded(codes: gl.tensor, scales: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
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
        target.slice(group * GROUP, GROUP, 1).store(decoded(groups[group], scales[group], target.dtype))


@gluon.jit
def _decode_tile(coded: gl.tuple, ring: gl.tuple, count: gl.tensor, KIND: gl.constexpr) -> None:
    IN_HALF: gl.constexpr = KIND.half // GROUP
    source, lap = stage_of(coded.left, count)
    mbarrier.wait(coded.front_filled.index(source), lap)
    scales: gl.tuple = ()
    for group in gl.static_range(2 * IN_HALF):
        scales += (coded.scales.index(source).slice(group, 1, 1).load(_CODES),)
    positions = coded.positions.index(source).load(gl.SliceLayout(1, _CODES))
    if KIND.rope:
        rope = coded.rope.index(source).load(_CODES)
    left = _read_half(coded.left.index(source))
    signal(coded.front_emptied.index(source))

    target, target_lap = stage_of(ring.left, count)
    mbarrier.wait(ring.front_emptied.index(target), target_lap ^ 1)
    ring.positions.index(target).store(positions)
    if KIND.rope:
        ring.rope.index(target).store(rope)
    _write_half(ring.left.index(target), left, scales[:IN_HALF])
    signal(ring.front_filled.index(target))

    mbarrier.wait(coded.back_filled.index(source), lap)
    right = _read_half(coded.right.index(source))
    signal(coded.back_emptied.index(source))
    mbarrier.wait(ring.back_emptied.index(target), target_lap ^ 1)
    _write_half(ring.right.index(target), right, scales[IN_HALF:])
    signal(ring.back_filled.index(target))


@gluon.jit
def decode(desk: gl.tuple, coded: gl.tuple, ring: gl.tuple, KIND: gl.constexpr) -> None:
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(desk, jobs)
    while job.steps > 0:
        signal(desk.emptied)
        for _ in range(job.steps):
            _decode_tile(coded, ring, count, KIND)
            count += 1
        jobs += 1
        job = take_job(desk, jobs)
