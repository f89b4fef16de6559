"""A run of one tile's steps: copying rows and weights through a ring in shared memory, and multiplying them.

Each slice of K has its own warps, its own part of a stage and its own barrier, so slices drift apart and fill each
other's gaps. That part holds the rows, in lines of 128 bytes with the usual swizzle. Then come the codes,
which each thread copies for itself, and the scales, which each warp does.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.scheduler import rows_of, stored_feature
from nibtile.fp4.tiers.ampere.dequantize import factors_of, fragment_of
from nibtile.runtime.kernels.gluon import barrier, from_lane, shared_start, thread_numbers
from nibtile.runtime.kernels.warps import (
    barrier_among,
    commit_copies,
    copy_async,
    flattened,
    ldmatrix,
    load_shared,
    mma,
    release_shared,
    reserve_shared,
    upto,
    wait_for_copies,
    zero_accumulators,
)


class Sources(NamedTuple):
    a: gl.tensor
    a_stride: gl.tensor  # in 16 bytes
    codes: gl.tensor
    scales: gl.tensor
    panels: gl.tensor  # of 64 features, in one matrix


class Copies(NamedTuple):
    """A thread's sources at the first unit of K, and how much of them exists."""

    rows: gl.tuple
    rows_left: gl.tensor  # from its first on
    row_units: gl.tensor
    codes: gl.tuple
    scales: gl.tensor
    units: gl.tensor


@gluon.jit
def _thread(CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Its slice, its number there, and its lane."""
    threads = thread_numbers()
    return threads // (32 * CFG.warps_n), threads % (32 * CFG.warps_n), threads % 32


@gluon.jit
def _place(problem: gl.tuple, sources: gl.tuple, segment: gl.tuple, feature: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """A feature's panel and its pair there. One past the last is never stored, so any may stand in for it."""
    stored = gl.where(feature < problem.n, stored_feature(feature, problem, CFG), feature & 6)
    return segment.matrix.to(gl.int64) * sources.panels + (stored >> 6), stored >> 1 & 31


@gluon.jit
def _copies(
    problem: gl.tuple, sources: gl.tuple, order: "gl.tensor | None", segment: gl.tuple, CFG: gl.constexpr
) -> gl.tuple:
    _, own, lane = _thread(CFG)
    units = (problem.k + 63) >> 6
    first_row, end_row = rows_of(segment, CFG)
    rows: gl.tuple = ()
    for start in gl.static_range(0, CFG.block_m, 4 * CFG.warps_n):
        row = first_row + start + own // 8
        if order is not None:
            row = gl.load(order + row // CFG.terms, row < end_row, 0) * CFG.terms + row % CFG.terms
        rows += (sources.a + (row.to(gl.int64) * sources.a_stride + own % 8) * 8,)

    first = segment.panel * 16 + own // 32 * 32
    codes: gl.tuple = ()
    for tile in gl.static_range(2):
        panel, pair = _place(problem, sources, segment, first + 16 * tile + lane // 4 * 2, CFG)
        codes += (sources.codes + panel * units * 2048 + (pair * 4 + lane % 4) * 16,)
    # A warp's scales are a few copies, of four or eight features each.
    FEATURES: gl.constexpr = 16 // CFG.blocks
    panel, pair = _place(problem, sources, segment, first + lane * FEATURES % 32, CFG)
    scales = sources.scales + panel * (units + 1) * (64 * CFG.blocks) + (pair * 2 * CFG.blocks & -16)
    return Copies(rows, end_row - first_row - own // 8, (problem.k - own % 8 * 8 + 63) >> 6, codes, scales, units)


@gluon.jit
def _parts(stage: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Where the slice's rows are, and the thread's codes and the warp's scales."""
    slice, own, _ = _thread(CFG)
    rows = shared_start() + slice * (CFG.stage_bytes // CFG.slices) + stage * CFG.stage_bytes
    codes = rows + CFG.block_m * 128
    return rows, codes + 16 * own, codes + CFG.block_n * 32 + own // 32 * 128


@gluon.jit
def _copy_step(copies: gl.tuple, step: gl.tensor, end: gl.tensor, stage: gl.tensor, CFG: gl.constexpr) -> None:
    """From the `end` on, and past K, it writes zeros."""
    slice, own, lane = _thread(CFG)
    rows, codes, scales = _parts(stage, CFG)
    unit = gl.where(step < end, step * CFG.slices + slice, copies.units)
    wide, exists = unit.to(gl.uint32).to(gl.int64), unit < copies.units
    for tile in gl.static_range(2):
        copy_async(codes + tile * 512 * CFG.warps_n, copies.codes[tile] + wide * 2048, exists)
    copy_async(scales + 16 * lane, copies.scales + wide * (64 * CFG.blocks), exists, lane < 2 * CFG.blocks)
    rows_left = gl.where(unit < copies.row_units, copies.rows_left, 0)
    for each in gl.static_range(len(copies.rows)):
        row = each * 4 * CFG.warps_n + own // 8
        target = rows + (own // 8 * 128 + (own ^ row) % 8 * 16) + each * 512 * CFG.warps_n
        copy_async(target, copies.rows[each] + wide * 64, each * 4 * CFG.warps_n < rows_left, row < CFG.block_m)
    commit_copies()


@gluon.jit
def _read_weights(stage: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """For each 16 features, a thread's words and one block's factors. A pair's four lanes share out the blocks."""
    _, _, lane = _thread(CFG)
    _, codes, scales = _parts(stage, CFG)
    scales += 2 * (lane // 4 * CFG.blocks + lane % CFG.blocks)
    ptx: gl.constexpr = "ld.shared.b16 $0, [$1];"
    own = [
        gl.inline_asm_elementwise(ptx, "=h,r", [scales + tile * 16 * CFG.blocks], gl.int16, False, 1)
        for tile in upto(2)
    ]
    return [load_shared(codes + tile * 512 * CFG.warps_n, 4) for tile in upto(2)], [
        factors_of(each, CFG) for each in own
    ]


@gluon.jit
def _read_rows(stage: gl.tensor, BLOCK: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """The B fragments of 16 of K, one after the other."""
    _, _, lane = _thread(CFG)
    first = _parts(stage, CFG)[0] + ((lane % 8 + lane // 16 * 8) * 128 + (2 * BLOCK + lane // 8 % 2 ^ lane % 8) * 16)
    if CFG.block_m == 8:
        return ldmatrix(first, False, 2)
    else:
        return flattened([ldmatrix(first + each * 2048) for each in upto(CFG.block_m // 16)])


@gluon.jit
def _multiply(acc: gl.tuple, operands: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Accumulators go by 8 rows, and then by 16 features."""
    weights, rows = operands
    summed: gl.tuple = ()
    for group in gl.static_range(CFG.block_m // 8):
        for tile in gl.static_range(2):
            summed += (mma(acc[group * 2 + tile], weights[tile], rows[2 * group : 2 * group + 2], CFG.dtype),)
    return summed


@gluon.jit
def _step(
    acc: gl.tuple,
    operands: gl.tuple,
    copies: gl.tuple,
    step: gl.tensor,
    end: gl.tensor,
    stage: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The `operands` of its last 16 of K are left to the next step, whose first loads they hide."""
    wait_for_copies(CFG.stages - 2)
    barrier_among(CFG.warps_n)
    words, own = _read_weights(stage, CFG)
    for block in gl.static_range(4):
        if block * CFG.blocks % 4 == 0:
            factors = [from_lane(each, (thread_numbers() & 28) + block * CFG.blocks // 4) for each in own]
        acc = _multiply(acc, operands, CFG)
        operands = (
            [fragment_of(words[tile][block], factors[tile], CFG) for tile in upto(2)],
            _read_rows(stage, block, CFG),
        )
        if block == 0:
            _copy_step(copies, step + CFG.stages - 1, end, gl.where(stage == 0, CFG.stages, stage) - 1, CFG)
    return acc, operands


@gluon.jit
def _no_operands(CFG: gl.constexpr) -> gl.tuple:
    zero = gl.zeros_like(thread_numbers())
    return [(zero, zero, zero, zero) for _ in upto(2)], [zero for _ in upto(CFG.block_m // 4)]


@gluon.jit
def mainloop(
    problem: gl.tuple, sources: gl.tuple, order: "gl.tensor | None", segment: gl.tuple, CFG: gl.constexpr
) -> gl.tuple:
    """A warp's accumulators. The epilogue gets the ring's memory afterwards."""
    copies = _copies(problem, sources, order, segment, CFG)
    ring = reserve_shared(CFG.stages * CFG.stage_bytes)
    barrier()
    for ahead in gl.static_range(CFG.stages - 1):
        _copy_step(copies, segment.first + ahead, segment.end, gl.to_tensor(ahead), CFG)
    acc, operands, stage = zero_accumulators(CFG.block_m // 8 * 2), _no_operands(CFG), 0
    for step in range(segment.first, segment.end):
        acc, operands = _step(acc, operands, copies, step, segment.end, stage, CFG)
        stage = gl.where(stage == CFG.stages - 1, 0, stage + 1)
    acc = _multiply(acc, operands, CFG)
    wait_for_copies(0)
    barrier()
    release_shared(ring)
    return acc
