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
from nibtile.mla.tiers.triton.rows import load_rows
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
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
    q_nope: tl.tensor,
    q_rope: tl.tensor,
    expanded: tl.tensor,
    rope: tl.tensor,
    marks: tl.tensor,
    lengths: tl.tensor,
    first_keys: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    out: tl.tensor,
    lse: "tl.tensor | None",
    q_nope_strides: tl.tuple,
    q_rope_strides: tl.tuple,
    out_strides: tl.tuple,
    requests: tl.tensor,
    first_request: tl.tensor,
    end_request: tl.tensor,
    queries: tl.tensor,
    slots: tl.tensor,
    longest: tl.tensor,
    together: tl.tensor,
    splits: tl.tensor,
    log2_scale: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    CAUSAL: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NOPE_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    schedule = Schedule(requests, first_request, end_request, queries, slots, longest, together, splits)
    own, wanted = find_queries(schedule, cu_seqlens, tl.program_id(0), HEADS, BLOCK_M)
    if not wanted:
        return
    head, batch, first_row, end_row = own.head.to(tl.int64), own.batch.to(tl.int64), own.first_row, own.end_row
    rows = first_row + tl.arange(0, BLOCK_M)
    owned, query = rows < end_row, rows.to(tl.int64)
    q_rows = batch * q_nope_strides[0] + query * q_nope_strides[1] + head * q_nope_strides[2]
    q_nope_tile = load_rows((q_nope, q_rows, owned), q_nope_strides, 0, NOPE, NOPE_TILE)
    if ROPE:
        q_rows = batch * q_rope_strides[0] + query * q_rope_strides[1] + head * q_rope_strides[2]
        q_rope_tile = load_rows((q_rope, q_rows, owned), q_rope_strides, 0, ROPE, ROPE_TILE)

    # Every row sees all the tiles of keys before `diagonal`.
    found = find_keys(schedule, lengths, first_keys, own, tl.program_id(1), CAUSAL, BLOCK_M, BLOCK_N)
    origin, first_position, first_tile, end_tile = found
    diagonal = end_tile
    if CAUSAL:
        diagonal = tl.minimum(tl.maximum((first_position + first_row + 1) // BLOCK_N, first_tile), end_tile)

    STRIDE: tl.constexpr = HEADS * (NOPE + VALUE)
    step = tl.arange(0, BLOCK_N)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, VALUE_TILE), tl.float32)
    for masked in tl.static_range(1 + CAUSAL):
        for tile in range(diagonal if masked else first_tile, end_tile if masked else diagonal):
            start = origin.to(tl.int64) + tile * BLOCK_N
            keys = expanded + (start * STRIDE + head * (NOPE + VALUE)) + step * STRIDE
            scores = tl.dot(q_nope_tile, tl.trans(_load_tile(keys, NOPE, NOPE_TILE)))
            if ROPE:
                turned = _load_tile(rope + start * ROPE_TILE + step * ROPE_TILE, ROPE_TILE, ROPE_TILE)
                scores = tl.dot(q_rope_tile, tl.trans(turned), scores)
            visible = tl.load(marks + start + step)[None, :] != 0
            if masked:
                visible &= (tile * BLOCK_N + step)[None, :] <= (first_position + rows)[:, None]
            scores = tl.where(visible, scores * log2_scale, -float("inf"))  # a query in the padding may be NaN
            values = _load_tile(keys + NOPE, VALUE, VALUE_TILE)
            row_max, row_sum, acc = online_softmax(scores, values, row_max, row_sum, acc)

    features, flat_rows = tl.arange(0, VALUE_TILE)[None, :], (batch * queries + query) * HEADS + head
    if SPLIT:
        flat_rows = flat_rows * splits + tl.program_id(1)
        targets = out + flat_rows[:, None] * VALUE + features
    else:
        out_rows = batch * out_strides[0] + query * out_strides[1] + head * out_strides[2]
        targets = out + out_rows[:, None] + features.to(tl.int64) * out_strides[3]
    tl.store(
        targets, acc * tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None], mask=owned[:, None] & (features < VALUE)
    )
    if lse is not None:
        tl.store(lse + flat_rows, (row_max + tl.log2(row_sum)) * LN_2, mask=owned)


def expanded_attention(params: AttentionParams, expanded: Expanded) -> None:
    """Fill the rows of the requests that `expanded` holds."""
    out, lse = params.out, params.lse
    gpu, (heads, value), nope, rope = gpu_of(out.device), out.shape[2:], params.q_latent.shape[3], params.widths[1]
    tiles = tile_for(nope, 16, 256), expanded.rope.shape[2], tile_for(value, 16, 256)
    config = expanded_config(gpu, *tiles)
    schedule, jobs = schedule_jobs(params, expanded, config.block_m)
    parts, part_lses = split_results(out, lse, schedule.splits)
    launch(
        _expanded_attention_kernel,
        (jobs, schedule.splits),
        gpu,
        *(
            params.q_latent,
            params.q_rope,
            *expanded[:3],
            params.lengths,
            params.first_key,
            params.cu_seqlens_q,
            parts,
            part_lses,
        ),
        *(params.q_latent.stride(), params.q_rope.stride(), out.stride()),
        *(*schedule, params.scale / math.log(2)),
        HEADS=heads,
        NOPE=nope,
        ROPE=rope,
        VALUE=value,
        CAUSAL=params.causal,
        SPLIT=schedule.splits > 1,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        NOPE_TILE=tiles[0],
        ROPE_TILE=tiles[1],
        VALUE_TILE=tiles[2],
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if schedule.splits > 1:
        merge_splits(gpu, parts, part_lses, out, lse)
