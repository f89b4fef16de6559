"""The stream-K tile scheduler. A CTA's producer and consumers each work out its steps for themselves.

Whole tiles are dealt out in turn while there is one for every CTA. The steps of the remaining tiles are then laid
end to end and cut into equal runs, so a run touches at most two tiles. The CTA that has a tile's last step
owns the tile, and adds the others' partial accumulators to its own, as `fixup` describes. A CTA does the part that
it does not own first, so those sums are ready by the time that they are wanted.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from nibtile.runtime.kernels.counting import divide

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


@gluon.jit
def assign_work(problem: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    cta, ctas = gl.program_id(0), gl.num_programs(0)
    if CFG.grouped:
        if CFG.gathers:  # only an expert layer's first GEMM comes right after the routing
            gdc_wait()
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
def segment_steps(work: gl.tuple, segment: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A segment's tile, its first and end steps, and the first CTA that has a part of that tile."""
    cta = gl.program_id(0)
    tile, first, end, first_cta = segment * gl.num_programs(0) + cta, 0, work.steps, cta
    if segment >= work.rounds:
        shared_tile = divide(work.end - 1, work.steps) - (segment - work.rounds)
        origin = shared_tile * work.steps
        tile = work.rounds * gl.num_programs(0) + shared_tile
        first, end = gl.maximum(work.start - origin, 0), gl.minimum(work.end - origin, work.steps)
        first_cta = divide((origin + 1) * work.peers - 1, work.shared_steps)
    return tile, first, end, first_cta


@gluon.jit
def locate(
    problem: gl.tuple, work: gl.tuple, tile: gl.tensor, CFG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A tile's matrix, its first row and the matrix's end row among all rows, and its first panel of 16 features."""
    band_tiles = _BAND * gl.cdiv(problem.n, CFG.block_n)
    band = divide(tile, band_tiles)
    within, height = tile - band * band_tiles, gl.minimum(work.m_tiles - band * _BAND, _BAND)
    block_n = divide(within, height)
    block_m = band * _BAND + within - block_n * height
    if CFG.grouped:
        entry = problem.table + 1 + 3 * block_m
        matrix = gl.load(entry, cache_modifier=".cg")
        first_row = gl.load(entry + 1, cache_modifier=".cg") * CFG.terms
        end_row = gl.load(entry + 2, cache_modifier=".cg") * CFG.terms
    else:
        per_matrix = gl.cdiv(problem.m, CFG.block_m)
        matrix = divide(block_m, per_matrix)
        first_row = matrix * problem.m + (block_m - matrix * per_matrix) * CFG.block_m
        end_row = (matrix + 1) * problem.m
    return matrix, first_row, end_row, block_n * (CFG.block_n // 16)


@gluon.constexpr_function
def part_start(parts: tuple[int, ...], part: int) -> int:
    return sum(parts[:part])


@gluon.jit
def first_read_row(first_row: gl.tensor, end_row: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """TMA is slow past a tensor's end, so a short last tile reaches back, over rows that it does not store."""
    return gl.maximum(gl.minimum(first_row, end_row - CFG.parts[0]), 0) if CFG.tma else first_row
