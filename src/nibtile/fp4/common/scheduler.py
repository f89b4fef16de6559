"""The stream-K tile scheduler. Each warp of a CTA works out its steps for itself.

Whole tiles are dealt out in turn while there is one for every CTA. The steps of the remaining tiles are then laid
end to end and cut into equal runs, so a run touches at most two tiles. The CTA that has a tile's last step
owns the tile, and adds the others' partial accumulators to its own, as `fixup` describes. A CTA does the part that
it does not own first, so those sums are ready by the time that they are wanted.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.gluon import from_lane, special_register
from nibtile.runtime.kernels.pdl import pdl_wait_only

# Neighbouring CTAs walk this many row tiles before the next feature tile, so that both operands stay in L2.
_BAND = gl.constexpr(4)


class Problem(NamedTuple):
    """`table` is None for matrices of `m` rows each. For experts it is `common/routing.py`'s list of row tiles."""

    table: gl.tensor
    matrices: gl.tensor
    m: gl.tensor
    n: gl.tensor
    k: gl.tensor
    splits: gl.tensor


class Work(NamedTuple):
    """One CTA's work, in `segments` runs of steps. The first `rounds` of them are whole tiles."""

    m_tiles: gl.tensor
    steps: gl.tensor  # of a tile
    rounds: gl.tensor
    segments: gl.tensor
    start: gl.tensor  # among the steps that are shared
    end: gl.tensor
    shared_steps: gl.tensor
    peers: gl.tensor


class Segment(NamedTuple):
    """A run of one tile's steps. Rows count among those of all matrices."""

    first: gl.tensor
    end: gl.tensor
    is_whole: gl.tensor
    first_cta: gl.tensor  # that has a part of the tile
    matrix: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor  # of the matrix, or of a routed tile
    panel: gl.tensor  # the first, of 16 features


@gluon.jit
def assign_work(problem: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    cta, ctas = gl.program_id(0), gl.num_programs(0)
    if CFG.grouped:
        pdl_wait_only(CFG.waits_for_routing)
        m_tiles = gl.load(problem.table, cache_modifier=".cg")
    else:
        m_tiles = problem.matrices * gl.cdiv(problem.m, CFG.block_m)
    tiles, steps = m_tiles * gl.cdiv(problem.n, CFG.block_n), gl.cdiv(problem.k, CFG.block_k)
    rounds = divide(tiles, ctas)
    remaining = tiles - rounds * ctas
    shared_steps, peers = remaining * steps, gl.maximum(gl.minimum(remaining * problem.splits, ctas), 1)
    start = divide(gl.minimum(cta, peers) * shared_steps, peers)
    end = divide(gl.minimum(cta + 1, peers) * shared_steps, peers)
    touched = gl.where(end > start, 1 + (divide(end - 1, steps) * steps > start).to(gl.int32), 0)
    return Work(m_tiles, steps, rounds, rounds + touched, start, end, shared_steps, peers)


@gluon.jit
def _steps_of(work: gl.tuple, segment: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A segment's tile, its first and end steps, and the first CTA that has a part of that tile."""
    cta = gl.program_id(0)
    tile, first, end, first_cta = segment * gl.num_programs(0) + cta, 0, work.steps, cta
    if segment >= work.rounds:
        shared_tile = divide(work.end - 1, work.steps) - (segment - work.rounds)
        origin = shared_tile * work.steps
        tile = work.rounds * gl.num_programs(0) + shared_tile
        first, end = gl.maximum(work.start - origin, 0), gl.minimum(work.end - origin, work.steps)
        first_cta = divide((origin + 1) * work.peers - 1, gl.maximum(work.shared_steps, 1))
    return tile, first, end, first_cta


@gluon.jit
def request_segment(problem: gl.tuple, work: gl.tuple, number: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """For `receive_segment`. Past the last segment it gives the first tile's place."""
    exists = number < work.segments
    tile, first, end, first_cta = _steps_of(work, number)
    tile = gl.where(exists, tile, 0)
    band_tiles = _BAND * gl.cdiv(problem.n, CFG.block_n)
    band = divide(tile, band_tiles)
    within, height = tile - band * band_tiles, gl.maximum(gl.minimum(work.m_tiles - band * _BAND, _BAND), 1)
    block_n = divide(within, height)
    block_m = band * _BAND + within - block_n * height
    if CFG.grouped:
        # Each lane loads one field. ptxas would wait for a uniform load at once, to move it to a uniform register.
        lane = special_register("laneid")
        matrix = gl.load(problem.table + 1 + 3 * block_m + lane, exists & (lane < 3), 0, cache_modifier=".cg")
        first_row, end_row = matrix, matrix
    else:
        per_matrix = gl.cdiv(problem.m, CFG.block_m)
        matrix = divide(block_m, per_matrix)
        first_row = matrix * problem.m + (block_m - matrix * per_matrix) * CFG.block_m
        end_row = (matrix + 1) * problem.m
    return Segment(
        first, end, end - first == work.steps, first_cta, matrix, first_row, end_row, block_n * (CFG.block_n // 16)
    )


@gluon.jit
def receive_segment(requested: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Callers leave a segment's time in between, which hides the table's latency."""
    first, end, is_whole, first_cta, matrix, first_row, end_row, panel = requested
    if CFG.grouped:
        matrix, first_row, end_row = from_lane(matrix, 0), from_lane(matrix, 1), from_lane(matrix, 2)
    return Segment(first, end, is_whole, first_cta, matrix, first_row, end_row, panel)


@gluon.jit
def rows_of(segment: gl.tuple, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Its first and end rows of the A operand. The table counts a row's terms as one."""
    TERMS: gl.constexpr = CFG.terms if CFG.grouped else 1
    return segment.first_row * TERMS, segment.end_row * TERMS


@gluon.jit
def stored_feature(feature: gl.tensor, problem: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """Its row of the weight. Under a gate, a panel is eight of the gate's features and the eight that they multiply."""
    if CFG.gated:
        return feature // 16 * 8 + feature % 8 + feature // 8 % 2 * (problem.n // 2)
    else:
        return feature
