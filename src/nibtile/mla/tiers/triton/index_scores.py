"""The indexer's scores. Keys are on the GEMM's M axis and (query, head) pairs on N, so the sum over heads stays within
a few threads."""

import triton
import triton.language as tl

from nibtile.mla.common.index_passes import Pass
from nibtile.mla.common.index_schedule import (
    KEYS,
    PASS_TILES,
    find_share,
    has_work,
    locate,
    look_up,
    next_run,
    problem_of,
    rank_of,
    relu,
)
from nibtile.mla.params import IndexParams
from nibtile.mla.tiers.triton.rows import load_rows, rows_at
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.arguments import at, by_token, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import e4m3_values
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _values(tile: tl.tensor, CAPABILITY: tl.constexpr) -> tl.tensor:
    return e4m3_values(tile, CAPABILITY) if tile.dtype == tl.uint8 else tile


@triton.jit
def _entries(problem: tl.tuple, request: tl.tensor, start: tl.tensor, end: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    keys = start if CFG.page_size % KEYS.value == 0 else start + tl.arange(0, KEYS)
    return look_up(problem, request, keys, keys < end, CFG)


@triton.jit
def _index_scores_kernel(
    q: tl.tuple,
    weights: tl.tuple,
    key_cache: tl.tuple,
    key_scales: "tl.tuple | None",
    ranks: tl.tensor,
    tensors: tl.tuple,
    sizes: tl.tuple,
    CFG: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    problem = problem_of(tensors, sizes, CFG)
    columns, steps = tl.arange(0, CFG.queries * CFG.head_tile), tl.arange(0, KEYS)
    share = find_share(problem, tl.arange(0, PASS_TILES), CFG)
    while has_work(problem, share):
        rows = ranks + (share[0] * CFG.queries + tl.arange(0, CFG.queries)).to(tl.int64) * problem.width
        tile, start, end, share = next_run(problem, share, CFG)
        if start < end:
            index = tile.batch, tile.first + columns // CFG.head_tile, columns % CFG.head_tile
            exists = (index[1] < tile.end) & (index[2] < CFG.heads)
            q_tile = _values(load_rows(rows_at(q, index, exists), 0, CFG.width, CFG.feature_tile), CAPABILITY)
            factors = tl.load(at(weights, index), exists, 0.0).to(tl.float32)
            entries = _entries(problem, tile.request, start // KEYS * KEYS, end, CFG)
            for first in range(start // KEYS * KEYS, end, KEYS):
                outer, inner, present = locate(problem, tile.request, first, steps, entries, CFG)
                present &= (first + steps >= start) & (first + steps < end)
                entries = _entries(problem, tile.request, first + KEYS, end, CFG)
                keys = load_rows(rows_at(key_cache, (outer, inner), present), 0, CFG.width, CFG.feature_tile)
                products = tl.dot(_values(keys, CAPABILITY).to(q_tile.dtype), tl.trans(q_tile), input_precision="ieee")
                terms = relu(products) * factors[None, :]
                scores = tl.sum(terms.reshape(KEYS, CFG.queries, CFG.head_tile), 2)
                if key_scales is not None:
                    scores *= tl.load(at(key_scales, (outer, inner)), present, 0.0)[:, None]
                tl.store(rows[None, :] + first + steps[:, None], rank_of(scores, present[:, None]))


def tile_queries(params: IndexParams) -> int:
    """Up to 128 pairs make a tile, or 64 where float32, or FP8 beside mma.sync, takes more registers."""
    converts = params.key_scales is not None and gpu_of(params.q.device).has_only_mma_sync
    pairs = 64 if params.q.element_size() == 4 or converts else 128
    return tile_for(params.busy_queries, 1, max(1, pairs // tile_for(params.q.shape[2], 16, 128)))


def score(each: Pass) -> None:
    params = each.params
    (heads, width), gpu = params.q.shape[2:], gpu_of(params.q.device)
    sizes = {"heads": heads, "head_tile": tile_for(heads, 16, 128), "width": width}
    launch(
        _index_scores_kernel,
        (3 * gpu.num_sms,),
        *(strided(params.q), strided(params.weights), by_token(params.key_cache), strided(params.key_scales)),
        *(each.ranks, each.tensors, each.sizes, each.config.replace(**sizes, feature_tile=tile_for(width, 16, 128))),
        num_warps=4,
        num_stages=2 if params.q.element_size() == 4 else 3,
    )
