"""How the Hopper attention kernel shares out a call."""

import functools

from nibtile.mla.params import AttentionParams
from nibtile.runtime.integers import ceil_div, round_up

_LARGEST_TEAM = 12
_REUSE = {1: 0.5, 2: 0.9, 3: 0.97}  # the speed of small teams, which wait for memory


def hopper_tiles(params: AttentionParams) -> tuple[int, int]:
    """The Hopper kernel's rows in a tile, and how many tiles of a request to plan a team for.

    A packed batch that cannot be even is taken to hold decoding requests, on which most of a large team would idle, and
    a long one, for which a tile of 64 is twice as quick as one of 32.
    """
    tokens, heads = params.out.shape[0] * params.out.shape[1], params.out.shape[2]
    rows, uneven = heads * params.busy_queries, tokens % params.busy_requests
    tile = 16 if rows <= 16 else 32 if rows <= 32 and not uneven else 64
    tiles = ceil_div(rows, tile)
    return tile, min(tiles, max(2, ceil_div(heads, tile))) if uneven else tiles


def scanned_requests(params: AttentionParams) -> int:
    """How many the Hopper kernel's schedule reads at once. The shorter round starts the first copy 0.2 us sooner."""
    return 32 if params.requests + 2 * (params.cu_seqlens_q is not None) <= 32 else 128


@functools.lru_cache(maxsize=4096)
def team_size(num_sms: int, row_tiles: int) -> int:
    """How many of the Hopper kernel's CTAs take the same keys: the most that leaves the fewest idle."""

    def busy_share(team: int) -> float:
        return row_tiles / round_up(row_tiles, team) * (num_sms // team * team)

    return max(range(min(row_tiles, _LARGEST_TEAM), 0, -1), key=lambda team: busy_share(team) * _REUSE.get(team, 1.0))
