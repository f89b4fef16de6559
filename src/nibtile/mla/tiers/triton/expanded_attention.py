"""Attention of unabsorbed queries over the keys and values that `expand_cache` made.

A program takes one of `expanded_scheduler`. Only tiles on the diagonal pay for the causal mask.
"""

import math

import triton
import triton.language as tl

from nibtile.mla.common.expanded_cache import Expanded
from nibtile.mla.common.expanded_scheduler import Schedule, find_keys, find_queries, schedule_jobs
from nibtile.mla.common.merge_splits import merge_splits, split_results
from nibtile.mla.common.softmax import LN_2, online_softmax
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.triton.heuristics import expanded_config
from nibtile.mla.tiers.triton.rows import load_rows, rows_at
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.arguments import Strided, at, kernel_config, offset_of, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _load_tile(rows: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    features = tl.arange(0, TILE)[None, :]
    if WIDTH == TILE:
        return tl.load(rows[:, None] + features)
    else:
        return tl.load(rows[:, None] + features, mask=features < WIDTH, other=0.0)


@triton.jit(do_not_specialize=Schedule._fields)
def _expanded_attention_kernel(
    q_nope: tl.tuple,
    q_rope: tl.tuple,
    expanded: tl.tensor,
    rope: tl.tensor,
    marks: tl.tensor,
    lengths: tl.tensor,
    first_keys: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    out: tl.tuple,
    lse: "tl.tensor | None",
    requests: tl.tensor,
    first_request: tl.tensor,
    end_request: tl.tensor,
    queries: tl.tensor,
    slots: tl.tensor,
    longest: tl.tensor,
    together: tl.tensor,
    splits: tl.tensor,
    log2_scale: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    schedule = Schedule(requests, first_request, end_request, queries, slots, longest, together, splits)
    own, wanted = find_queries(schedule, cu_seqlens, tl.program_id(0), CFG.heads, CFG.block_m)
    if not wanted:
        return
    head, batch, first_row, end_row = own.head.to(tl.int64), own.batch.to(tl.int64), own.first_row, own.end_row
    rows = first_row + tl.arange(0, CFG.block_m)
    owned, query = rows < end_row, rows.to(tl.int64)
    q_nope_tile = load_rows(rows_at(q_nope, (batch, query, head), owned), 0, CFG.nope, CFG.nope_tile)
    if CFG.rope:
        q_rope_tile = load_rows(rows_at(q_rope, (batch, query, head), owned), 0, CFG.rope, CFG.rope_tile)

    # Every row sees all the tiles of keys before `diagonal`.
    found = find_keys(schedule, lengths, first_keys, own, tl.program_id(1), CFG.causal, CFG.block_m, CFG.block_n)
    origin, first_position, first_tile, end_tile = found
    diagonal = end_tile
    if CFG.causal:
        diagonal = tl.minimum(tl.maximum((first_position + first_row + 1) // CFG.block_n, first_tile), end_tile)

    STRIDE: tl.constexpr = CFG.heads * (CFG.nope + CFG.v)
    step = tl.arange(0, CFG.block_n)
    row_max = tl.full((CFG.block_m,), -float("inf"), tl.float32)
    row_sum = tl.zeros((CFG.block_m,), tl.float32)
    acc = tl.zeros((CFG.block_m, CFG.v_tile), tl.float32)
    for masked in tl.static_range(1 + CFG.causal):
        for tile in range(diagonal if masked else first_tile, end_tile if masked else diagonal):
            start = origin.to(tl.int64) + tile * CFG.block_n
            keys = expanded + (start * STRIDE + head * (CFG.nope + CFG.v)) + step * STRIDE
            scores = tl.dot(q_nope_tile, tl.trans(_load_tile(keys, CFG.nope, CFG.nope_tile)))
            if CFG.rope:
                turned = _load_tile(rope + start * CFG.rope_tile + step * CFG.rope_tile, CFG.rope_tile, CFG.rope_tile)
                scores = tl.dot(q_rope_tile, tl.trans(turned), scores)
            visible = tl.load(marks + start + step)[None, :] != 0
            if masked:
                visible &= (tile * CFG.block_n + step)[None, :] <= (first_position + rows)[:, None]
            scores = tl.where(visible, scores * log2_scale, -float("inf"))  # a query in the padding may be NaN
            values = _load_tile(keys + CFG.nope, CFG.v, CFG.v_tile)
            row_max, row_sum, acc = online_softmax(scores, values, row_max, row_sum, acc)

    features, flat_rows = tl.arange(0, CFG.v_tile)[None, :], (batch * queries + query) * CFG.heads + head
    if CFG.split:
        flat_rows = flat_rows * splits + tl.program_id(1)
        targets = out.ptr + flat_rows[:, None] * CFG.v + features
    else:
        targets = at(out, (batch, query, head))[:, None] + offset_of(out, (0, 0, 0, features))
    tl.store(
        targets, acc * tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None], mask=owned[:, None] & (features < CFG.v)
    )
    if lse is not None:
        tl.store(lse + flat_rows, (row_max + tl.log2(row_sum)) * LN_2, mask=owned)


def expanded_attention(params: AttentionParams, expanded: Expanded) -> None:
    """Fill the rows of the requests that `expanded` holds."""
    out, lse = params.out, params.lse
    gpu, (heads, value), nope, rope = gpu_of(out.device), out.shape[2:], params.q_latent.shape[3], params.widths[1]
    tiles = {
        "nope_tile": tile_for(nope, 16, 256),
        "rope_tile": expanded.rope.shape[2],
        "v_tile": tile_for(value, 16, 256),
    }
    sizes = {"heads": heads, "nope": nope, "rope": rope, "v": value}
    config = expanded_config(gpu, *tiles.values())
    schedule, jobs = schedule_jobs(params, expanded, config.block_m)
    parts, part_lses = split_results(out, lse, schedule.splits)
    launch(
        _expanded_attention_kernel,
        (jobs, schedule.splits),
        *(strided(params.q_latent), strided(params.q_rope), *expanded[:3], params.lengths, params.first_key),
        *(params.cu_seqlens_q, Strided(parts, out.stride()), part_lses, *schedule, params.scale / math.log(2)),
        kernel_config(**vars(config), **sizes, **tiles, causal=params.causal, split=schedule.splits > 1),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if schedule.splits > 1:
        merge_splits(gpu, parts, part_lses, out, lse)
