"""`index_topk` on a GPU: passes of bounded workspace, each a kernel that scores and one that selects."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.mla.common.index_schedule import KEYS, PASS_TILES
from nibtile.mla.params import IndexParams
from nibtile.runtime.integers import ceil_div, round_up, row_passes
from nibtile.runtime.kernels.arguments import KernelConfig, kernel_config, unspecialized, unspecialized_strides
from nibtile.runtime.varlen import slot_count

_WORKSPACE_RANKS = 2**26


class Pass(NamedTuple):
    """`tensors` and `sizes` are for `problem_of`."""

    params: IndexParams
    tensors: tuple
    sizes: tuple[int, ...]
    ranks: Tensor  # int32 [tiles * queries in a tile, width]
    config: KernelConfig


def in_passes(params: IndexParams, queries: int, score: Callable[[Pass], None], select: Callable[[Pass], None]) -> None:
    """`queries` are in a tile."""
    if params.out.numel() == 0:
        return
    paging, (batch, tokens) = params.paging, params.out.shape[:2]
    lengths, first_key, edges = (
        None if each is None else each.contiguous() for each in (params.lengths, params.first_key, params.cu_seqlens_q)
    )
    tensors = lengths, first_key, edges, *map(unspecialized_strides, (params.key_starts, params.key_ends, params.table))
    tiles = batch * ceil_div(tokens, queries) if edges is None else slot_count(tokens, params.requests, queries)
    width = round_up(max(params.width, 1), KEYS.value)
    most = max(1, min(PASS_TILES.value, _WORKSPACE_RANKS // (queries * width)))
    size = ceil_div(tiles, ceil_div(tiles, most))
    ranks = params.out.new_empty((size * queries, width), dtype=torch.int32)
    config = kernel_config(
        queries=queries,
        mode=paging.mode,
        page_size=paging.page_size,
        packed=edges is not None,
        has_firsts=first_key is not None,
        has_starts=params.key_starts is not None,
        has_ends=params.key_ends is not None,
    )
    shared = params.requests, tokens, paging.capacity, int(params.causal), paging.pool_size, params.key_cache.shape[1]
    for some in row_passes(tiles, 1, size):
        count = some.stop - some.start
        sizes = unspecialized(*shared, some.start, count, width)
        each = Pass(params, tensors, sizes, ranks[: count * queries], config)
        score(each)
        select(each._replace(config=config.replace(returns_slots=params.returns_slots)))
