"""What the WY kernel does first for KDA: the decayed vectors, and their products by `gdn.common.channels`.

A level's exponents are a mask's product with the gates. That sums no gate that does not count, so nothing cancels.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.channels import (
    KEYS,
    QUERIES,
    RISING_LOG,
    WRITTEN,
    bias_of,
    channel_logs,
    floored,
    products_by_columns,
    rate_of,
)
from nibtile.gdn.common.gates import running_sums
from nibtile.gdn.common.inverse import positions
from nibtile.gdn.tiers.triton.scan import chunk_tile


@triton.jit
def chunk_logs(
    g: tl.tuple, gates: tl.tuple, head: tl.tensor, live: tl.tensor, channels: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """The logs `[tokens, channels]`, and g."""
    given = chunk_tile(g, 0, channels, live[:, None] & (channels < K))
    logs = channel_logs(given, rate_of(gates, head), bias_of(gates, head, channels, K), live[:, None], gates)
    return floored(logs), given


@triton.jit
def _columns_within(first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Ones and zeros, from a column of bounds. Two additions make each, where comparisons would take ten steps."""
    _, varying, fixed = positions(first.shape[0])
    offset = varying.to(tl.float32) - (first + end - 1).to(tl.float32) * 0.5
    return tl.clamp((end - first + 1).to(tl.float32) * 0.5 - tl.abs(offset + fixed.to(tl.float32)), 0.0, 1.0)


@triton.jit
def level_masks(level: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which rows are in a later half, which tokens' gates each row's factor has, and which pairs meet."""
    rows, half = tl.arange(0, CHUNK)[:, None], 1 << level
    is_later, start = (rows & half) != 0, rows & -half
    spans = _columns_within(tl.where(is_later, start, rows + 1), tl.where(is_later, rows + 1, start + half))
    return is_later, spans, _columns_within(start ^ half, (start ^ half) + half)


@triton.jit
def level_factors(spans: tl.tensor, logs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.dot(spans.to(logs.dtype), logs, input_precision=PRECISION))


@triton.jit
def in_blocks(rows: tl.tensor) -> tl.tensor:
    """Levels 0 to 3 stay within 16 tokens. As a batch of those, their dots skip the zeros around them."""
    return tl.reshape(rows, (rows.shape[0] // 16, 16, rows.shape[1]))


@triton.jit
def _add_levels(
    products: tl.tuple, query: tl.tensor, key: tl.tensor, logs: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr
) -> tl.tuple:
    scores, overlaps = products
    for level in range(FIRST, END):
        spans, meet = level_masks(level, scores.shape[len(scores.shape) - 1])[1:]
        factors = level_factors(tl.broadcast(spans, scores)[0], logs, "ieee").to(tl.float16)
        keys = key * factors
        scores += meet * tl.dot(query * factors, tl.trans(keys))
        overlaps += meet * tl.dot(keys, tl.trans(keys))
    return scores, overlaps


@triton.jit
def store_decayed(
    sources: tl.tuple, targets: tl.tuple, head: tl.tensor, live: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """Returns whether a gate rises."""
    q, k, g, gates = sources
    vectors, decays = targets
    vectors += tl.arange(0, CFG.chunk)[:, None] * (3 * CFG.K)
    highest = 0.0
    for start in range(0, CFG.K, CFG.channels):
        channels = start + tl.arange(0, CFG.channels)[None, :]
        exists, logs = live[:, None] & (channels < CFG.K), chunk_logs(g, gates, head, live, channels, CFG.K)[0]
        coarse, fine, to_end = running_sums(logs, tl.bfloat16 != vectors.dtype.element_ty)
        from_start, key = tl.exp2(coarse + fine), chunk_tile(k, 0, channels, exists)
        tl.store(vectors + QUERIES * CFG.K + channels, chunk_tile(q, 0, channels, exists) * from_start, exists)
        tl.store(vectors + KEYS * CFG.K + channels, key * from_start, exists)
        tl.store(vectors + WRITTEN * CFG.K + channels, key * tl.exp2(to_end), exists)
        tl.store(decays + channels, tl.exp2(tl.sum(logs, 0, keep_dims=True)), channels < CFG.K)
        highest = tl.maximum(highest, tl.max(logs))
    return highest > RISING_LOG


@triton.jit
def decayed_cosines(
    cosines: tl.tuple, sources: tl.tuple, head: tl.tensor, count: tl.tensor, CFG: tl.constexpr, BY_LEVELS: tl.constexpr
) -> tl.tuple:
    """The `cosines` of `gdn.tiers.triton.wy`, with the decays in them."""
    scores, _, of_queries, of_keys = cosines
    rows, columns = tl.arange(0, CFG.chunk)[:, None], tl.arange(0, CFG.chunk)[None, :]
    if BY_LEVELS:
        q, k, g, gates = sources
        live, overlaps = tl.arange(0, CFG.chunk) < count, tl.zeros_like(scores)
        BLOCKS: tl.constexpr = CFG.chunk // 16
        scores, squares = tl.where(rows == columns, scores, 0.0), tl.zeros((BLOCKS, 16, 16), tl.float32)
        whole, within = (scores, overlaps), (squares, squares)
        for start in tl.range(0, CFG.K, CFG.channels, disable_licm=True):
            channels = start + tl.arange(0, CFG.channels)[None, :]
            exists = live[:, None] & (channels < CFG.K)
            logs = chunk_logs(g, gates, head, live, channels, CFG.K)[0].to(tl.float16)
            query = (chunk_tile(q, 0, channels, exists) * of_queries[:, None]).to(tl.float16)
            key = (chunk_tile(k, 0, channels, exists) * of_keys[:, None]).to(tl.float16)
            within = _add_levels(within, in_blocks(query), in_blocks(key), in_blocks(logs), 0, 4)
            if BLOCKS > 1:
                whole = _add_levels(whole, query, key, logs, 4, CFG.levels)
        is_diagonal = tl.arange(0, BLOCKS)[:, None, None, None] == tl.arange(0, BLOCKS)[None, None, :, None]
        scores = whole[0] + tl.reshape(tl.where(is_diagonal, within[0][:, :, None, :], 0.0), scores.shape)
        overlaps = whole[1] + tl.reshape(tl.where(is_diagonal, within[1][:, :, None, :], 0.0), scores.shape)
    else:
        scores, overlaps = products_by_columns(sources, head, count, (rows, columns, tl.arange(0, 32)[None, :]), CFG)
        scores *= of_queries[:, None] * of_keys[None, :]
        overlaps *= of_keys[:, None] * of_keys[None, :]
    return scores, overlaps, of_queries, of_keys
