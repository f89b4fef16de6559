"""The split-KV scheduler, which runs on the device.

A request's rows (queries times heads) go in tiles, and a *team* of adjacent CTAs takes a *group* of adjacent
tiles over the same keys, so that those come from memory once. Every group of every request is laid on one line, as
long as its tiles of keys plus a fixed cost, and each team takes an equal split-KV range of the line. So only a split-KV
range's first and last groups can be shared with other teams. If there are teams enough to start every group on a
split-KV range of its own, they are laid so, and no team has a second job.

With packed queries, the rows before the first boundary and past the last are requests -1 and B, which have no keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.mla.common.paging import key_range, read_count
from nibtile.runtime.kernels.counting import add, divide

KEYS = gl.constexpr(64)  # in a tile
FIXED_COST = gl.constexpr(1)  # of a job, in tiles
LONGEST_LINE = gl.constexpr(2**30)


class Problem(NamedTuple):
    """Under a `causal` mask, a request's first query sits at no position before `earliest`."""

    lengths: gl.tensor
    first_keys: gl.tensor
    boundaries: gl.tensor
    requests: gl.tensor
    queries: gl.tensor
    capacity: gl.tensor
    causal: gl.tensor
    earliest: gl.tensor
    team: gl.tensor  # its size
    teams: gl.tensor


class Request(NamedTuple):
    first_row: gl.tensor
    end_row: gl.tensor
    first_key: gl.tensor
    length: gl.tensor
    groups: gl.tensor
    tiles: gl.tensor  # at least one, so that empty rows are written as any others are


class KvRange(NamedTuple):
    size: gl.tensor  # of every team's
    begin: gl.tensor
    end: gl.tensor
    request: gl.tensor  # the first that reaches into it
    start: gl.tensor  # of that request
    aligned: gl.tensor


@gluon.jit
def _divide_up(count: gl.tensor, size: gl.tensor) -> gl.tensor:
    return divide(count + size - 1, size)


@gluon.jit
def team_of(problem: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """With `single`, every request is known to be one tile of rows."""
    return gl.to_tensor(1) if CFG.single else problem.team


@gluon.jit
def describe(problem: gl.tuple, request: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """For one request, or a vector of them."""
    real, zero = (request >= 0) & (request < problem.requests), request * 0
    if CFG.packed:
        first = read_count(problem.boundaries, request, (request >= 0) & (request <= problem.requests), problem.queries)
        end = read_count(problem.boundaries, request + 1, request < problem.requests, problem.queries)
        end = gl.maximum(gl.where(request == problem.requests, problem.queries, end), first)
    else:
        first, end = zero, gl.where(real, problem.queries, zero)
    first_key, length = key_range(problem.lengths, problem.first_keys, request, real, problem.capacity)
    groups = real.to(gl.int32) if CFG.single else _divide_up((end - first) * CFG.heads, problem.team * CFG.rows)
    tiles = gl.maximum(_divide_up(length, KEYS) - divide(first_key, KEYS), 1)
    return Request(first * CFG.heads, end * CFG.heads, first_key, length, groups, tiles)


@gluon.jit
def _groups_and_tiles(problem: gl.tuple, first: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each warp holds all the requests of a round, so a scan needs no barrier."""
    steps = gl.arange(0, CFG.scanned, gl.BlockedLayout([CFG.scanned // 32], [32], [4], [0]))
    each = describe(problem, first + steps, CFG)
    return each.groups, each.tiles


@gluon.jit
def find_kv_range(problem: gl.tuple, own_team: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    FIRST: gl.constexpr = -1 if CFG.packed else 0
    last, teams = problem.requests + CFG.packed, problem.teams
    groups, tiles = _groups_and_tiles(problem, FIRST, CFG)
    costs = groups * (tiles + FIXED_COST)
    totals, rough_totals = costs, groups.to(gl.float32) * (tiles + FIXED_COST)
    for later in range(FIRST + CFG.scanned, last, CFG.scanned):
        more_groups, more_tiles = _groups_and_tiles(problem, later, CFG)
        totals += more_groups * (more_tiles + FIXED_COST)
        rough_totals += more_groups.to(gl.float32) * (more_tiles + FIXED_COST)
    total = gl.sum(totals, 0)
    if CFG.packed:  # only disordered boundaries can make the line too long to count
        total = gl.where(gl.sum(rough_totals, 0) < 1.5 * LONGEST_LINE, total, 0)
    size = gl.maximum(_divide_up(total, teams), 1)

    ranges = groups * _divide_up(tiles, size)
    needed = gl.sum(ranges, 0)
    aligned = (needed <= teams) & (last <= FIRST + CFG.scanned) & (total > 0)
    costs, total = gl.where(aligned, ranges * size, costs), gl.where(aligned, needed * size, total)

    begin = own_team * size
    request, start, first = gl.to_tensor(FIRST), gl.to_tensor(0), gl.to_tensor(FIRST)
    while (request == first) & (first < last):
        passed = start + gl.associative_scan(costs, 0, add) <= begin
        request += gl.sum(passed.to(gl.int32), 0)
        start += gl.sum(gl.where(passed, costs, 0), 0)
        first += CFG.scanned
        if request == first:
            groups, tiles = _groups_and_tiles(problem, first, CFG)
            costs = groups * (tiles + FIXED_COST)
    end = gl.where(begin < total, gl.minimum(begin + size, total), -(2**31))
    return KvRange(size, begin, end, request, start, aligned)


@gluon.jit
def cost_of(kv_range: gl.tuple, tiles: gl.tensor) -> gl.tensor:
    """A group's length on the line."""
    return gl.where(kv_range.aligned, _divide_up(tiles, kv_range.size) * kv_range.size, tiles + FIXED_COST)


@gluon.jit
def group_at(turn: gl.tensor, groups: gl.tensor) -> gl.tensor:
    """Late and early groups take turns: under a causal mask their keys then add up to the same in every range."""
    return gl.where(turn & 1 == 0, groups - 1 - (turn >> 1), turn >> 1)
