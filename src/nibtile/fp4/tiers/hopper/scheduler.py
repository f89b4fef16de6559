"""Which steps of which tiles a program computes. Its loader and its multipliers each work that out for themselves.

Whole tiles are dealt out in turn while there is one for every program. The steps of the remaining tiles are then laid
end to end and cut into equal shares, so a share touches at most two tiles. The program that has a tile's last step
owns the tile, and adds the others' partial sums to its own, as `partials` describes. A program does the part that it
does not own first, so those sums are ready by the time that they are wanted.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from nibtile.runtime.kernels.counting import divide

# Neighbouring programs walk this many row tiles before the next feature tile, so that both operands stay in L2.
_BAND = gl.constexpr(4)


class Problem(NamedTuple):
    """`table` is None for matrices of `rows` rows each. For experts it is `kernels/routing.py`'s list of row tiles."""

    table: gl.tensor
    matrices: gl.tensor
    rows: gl.tensor
    features: gl.tensor
    depth: gl.tensor
    splits: gl.tensor


class Share(NamedTuple):
    """One program's work, in `segments` runs of steps. The first `rounds` of them are whole tiles."""

    row_tiles: gl.tensor
    steps: gl.tensor  # of a tile
    rounds: gl.tensor
    segments: gl.tensor
    start: gl.tensor  # among the steps that are shared
    end: gl.tensor
    shared_steps: gl.tensor
    sharers: gl.tensor


@gluon.jit
def plan_share(problem: gl.tuple, KIND: gl.constexpr) -> gl.tuple:
    program, programs = gl.program_id(0), gl.num_programs(0)
    if KIND.grouped:
        if KIND.gathers:  # only an expert layer's first product comes right after the routing
            gdc_wait()
        row_tiles = gl.load(problem.table, cache_modifier=".cg")
    else:
        row_tiles = problem.matrices * gl.cdiv(problem.rows, KIND.row_tile)
    tiles, steps = row_tiles * gl.cdiv(problem.features, KIND.feature_tile), gl.cdiv(problem.depth, KIND.depth_tile)
    rounds = divide(tiles, programs)
    remaining = tiles - rounds * programs
    shared_steps, sharers = remaining * steps, gl.maximum(gl.minimum(remaining * problem.splits, programs), 1)
    start = divide(gl.minimum(program, sharers) * shared_steps, sharers)
    end = divide(gl.minimum(program + 1, sharers) * shared_steps, sharers)
    touched = gl.where(end > start, 1 + (divide(end - 1, steps) * steps > start).to(gl.int32), 0)
    return Share(row_tiles, steps, rounds, rounds + touched, start, end, shared_steps, sharers)


@gluon.jit
def segment_steps(share: gl.tuple, segment: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A segment's tile, its first and end steps, and the first program that has a part of that tile."""
    program = gl.program_id(0)
    tile, first, end, first_program = segment * gl.num_programs(0) + program, 0, share.steps, program
    if segment >= share.rounds:
        shared_tile = divide(share.end - 1, share.steps) - (segment - share.rounds)
        origin = shared_tile * share.steps
        tile = share.rounds * gl.num_programs(0) + shared_tile
        first, end = gl.maximum(share.start - origin, 0), gl.minimum(share.end - origin, share.steps)
        first_program = divide((origin + 1) * share.sharers - 1, share.shared_steps)
    return tile, first, end, first_program


@gluon.jit
def locate(
    problem: gl.tuple, share: gl.tuple, tile: gl.tensor, KIND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A tile's matrix, its first row and the matrix's end row among all rows, and its first panel of 16 features."""
    band_tiles = _BAND * gl.cdiv(problem.features, KIND.feature_tile)
    band = divide(tile, band_tiles)
    within, height = tile - band * band_tiles, gl.minimum(share.row_tiles - band * _BAND, _BAND)
    feature_tile = divide(within, height)
    row_tile = band * _BAND + within - feature_tile * height
    if KIND.grouped:
        entry = problem.table + 1 + 3 * row_tile
        matrix = gl.load(entry, cache_modifier=".cg")
        first_row = gl.load(entry + 1, cache_modifier=".cg") * KIND.terms
        end_row = gl.load(entry + 2, cache_modifier=".cg") * KIND.terms
    else:
        per_matrix = gl.cdiv(problem.rows, KIND.row_tile)
        matrix = divide(row_tile, per_matrix)
        first_row = matrix * problem.rows + (row_tile - matrix * per_matrix) * KIND.row_tile
        end_row = (matrix + 1) * problem.rows
    return matrix, first_row, end_row, feature_tile * (KIND.feature_tile // 16)


@gluon.constexpr_function
def part_start(parts: tuple[int, ...], part: int) -> int:
    return sum(parts[:part])


@gluon.jit
def first_read_row(first_row: gl.tensor, end_row: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """TMA is slow past a tensor's end, so a short last tile reaches back, over rows that it does not store."""
    return gl.maximum(gl.minimum(first_row, end_row - KIND.parts[0]), 0) if KIND.tma else first_row
