"""Choices that every tier makes alike. They depend on shapes alone, never on lengths held by the device."""

import functools
from dataclasses import dataclass

from nibtile.mla.params import AttentionParams
from nibtile.runtime.integers import ceil_div, round_up, tile_for

MAX_SPLITS = 256
EXPANDED_KEYS = 128  # are expanded together
# The time of an operation in prefill's expanded form, over that in the absorbed form, by the tiers that run them.
_EXPANDED_SLOWDOWN = {"hopper": 1.0, "triton over hopper": 1.4, "triton over ampere": 1.2, "triton": 0.8, "torch": 1.0}


@dataclass(frozen=True)
class AttentionConfig:
    block_m: int  # queries times heads
    block_n: int
    latent_tile: int
    rope_tile: int
    warps: int
    stages: int


@functools.lru_cache(maxsize=4096)
def split_count(slots: int, programs: int, key_tiles: int) -> int:
    """Into how many parts to cut each request's keys, so that `programs` fill `slots` in the least time.

    The estimate counts waves of programs, each as long as its key tiles plus a fixed cost for the queries and the
    partial result. At most three waves are tried, which bounds the workspace.
    """
    fixed_cost = 2
    most = max(1, min(MAX_SPLITS, key_tiles, 3 * slots // programs))
    return min(
        range(1, most + 1),
        key=lambda splits: ceil_div(programs * splits, slots) * (ceil_div(key_tiles, splits) + fixed_cost),
    )


def merge_tiles(splits: int, width: int) -> tuple[int, int]:
    """The merge's tile of splits by features. Four sizes serve all split counts, to keep compilations few."""
    split_tile = next(size for size in (4, 16, 64, MAX_SPLITS) if size >= splits)
    return split_tile, tile_for(width, 16, min(512, 8192 // split_tile))


def expanding_is_cheaper(tier: str, params: AttentionParams, most_queries: int, longest: int) -> bool:
    """Which form of prefill takes less time, if every request is as long as it may be."""
    longest = min(longest, params.paging.capacity)
    if params.addressing == "slots" or longest == 0 or params.requests == 0:
        return False
    (latent, rope), projected = params.widths, params.q_latent.shape[3] + params.out.shape[3]
    tokens = params.out.shape[0] * params.out.shape[1]
    pairs = tokens * (longest - min(most_queries, longest) / 2 if params.causal else longest)
    absorbed = pairs * (2 * latent + rope) + tokens * latent * projected
    keys = longest if tier == "torch" else round_up(longest, EXPANDED_KEYS)
    expanded = pairs * (projected + rope) + params.requests * keys * latent * projected
    return expanded * _EXPANDED_SLOWDOWN[tier] < absorbed
