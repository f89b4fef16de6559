"""One token's grouped attention, with its heads' norms, rotary, the cache append, sinks and the output gate.

In the first kernel a CTA takes one key head's queries over a split-KV range of the old keys. The ranges follow the
lengths on the device, so one graph serves every length. In the second a program merges one query head's splits, in a
fixed order, with the new key and the sink. That took 4 us less than a merge by the last CTA to finish.

Both read the lengths before their wait, and the first its first keys too. So the kernel that writes those must be
followed by one that opens with `pdl_wait`. A cache shorter than the sequence is a ring, which must hold the window.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.layers.params import Heads, History
from nibtile.layers.triton.rotary import rotated
from nibtile.layers.triton.rows import prefetch_norm
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait_only

WIDEST, LARGEST_GROUP = 256, 64
_MOST_SPLITS, _BLOCK, _CTAS, _WARPS = 32, 64, 2, 4
_LOG2_E, _NO_SCORE = 1.4426950408889634, tl.constexpr(-1e30)


@triton.jit
def _range_of(length: tl.tensor, split: tl.tensor, splits: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """This split's first key and end, among those before the new one, and how many splits have work."""
    first = tl.maximum(length - CFG.window, 0) if CFG.window else length * 0
    tiles = tl.maximum(tl.cdiv(length - 1 - first, CFG.block), 1)
    each = tl.cdiv(tiles, splits)
    start = first + split * each * CFG.block
    return start, tl.minimum(start + each * CFG.block, length - 1), tl.cdiv(tiles, each)


@triton.jit
def _load_tile(cache: tl.tuple, held: tl.tensor, start: tl.tensor, end: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    tokens, features = start + tl.arange(0, CFG.block), tl.arange(0, CFG.tile)[None, :]
    offsets = (tokens % held if CFG.window else tokens).to(tl.int64)[:, None] * CFG.width + features
    live = (tokens < end)[:, None] & (features < CFG.width)
    keys = tl.load(cache[0] + offsets, mask=live, other=0.0, cache_modifier=".cg")
    values = tl.load(cache[1] + offsets, mask=live, other=0.0, cache_modifier=".cg")
    return keys, values, tl.load(cache[2] + tokens, mask=tokens < end, other=-1, cache_modifier=".cg")


@triton.jit
def _turned(
    heads: tl.tensor,
    live: tl.tensor,
    norm: "tl.tensor | None",
    eps: tl.tensor,
    turns: tl.tensor,
    OFFSET: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    values = rotated(heads, live, norm, eps, turns, CFG.width, CFG.tile, CFG.angles, OFFSET, "halves")
    return values.to(heads.dtype.element_ty)


@triton.jit(do_not_specialize=["held", "capacity", "splits"])
def _grouped_attention_kernel(
    q: tl.tensor,
    q_norm: "tl.tensor | None",
    turns: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,
    held: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    q_eps: tl.tensor,
    scale: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    job, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    row, head = job // CFG.heads, job % CFG.heads
    start, end, active = _range_of(tl.load(lengths + row, cache_modifier=".cg"), split, splits, CFG)
    if split >= active:
        return
    cache = keys + job * held * CFG.width, values + job * held * CFG.width, slots + row * capacity
    old_keys, old_values, numbers = _load_tile(cache, held, start, end, CFG)
    prefetch_norm(q_norm, CFG.width, CFG.tile, PDL)
    pdl_wait_only(PDL)

    members, features = tl.arange(0, CFG.rows)[:, None], tl.arange(0, CFG.tile)[None, :]
    q += row * CFG.q_stride + (head * CFG.group + members) * CFG.by_head
    queries = _turned(q, members < CFG.group, q_norm, q_eps, turns + row * 2 * CFG.angles, CFG.q_offset, CFG)
    acc, total = tl.zeros((CFG.rows, CFG.tile), tl.float32), tl.zeros((CFG.rows, 1), tl.float32)
    largest = tl.full((CFG.rows, 1), _NO_SCORE, tl.float32)
    for done in range(start, end, CFG.block):
        upcoming = _load_tile(cache, held, done + CFG.block, end, CFG)
        scores = tl.dot(queries, tl.trans(old_keys), input_precision=CFG.precision) * scale
        scores = tl.where(numbers[None, :] >= 0, scores, -float("inf"))
        new = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        rescale, weights = tl.exp2(largest - new), tl.exp2(scores - new)
        largest, total = new, total * rescale + tl.sum(weights, 1, keep_dims=True)
        acc = tl.dot(weights.to(old_values.dtype), old_values, acc * rescale, input_precision=CFG.precision)
        old_keys, old_values, numbers = upcoming

    partials += ((job * CFG.group + members) * splits + split) * (CFG.tile + 16)
    tl.store(partials + features, acc, mask=members < CFG.group)
    tl.store(partials + CFG.tile, largest, mask=members < CFG.group)
    tl.store(partials + CFG.tile + 1, total, mask=members < CFG.group)


@triton.jit(do_not_specialize=["held", "splits"])
def _merge_and_append_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_norm: "tl.tensor | None",
    k_norm: "tl.tensor | None",
    sinks: "tl.tensor | None",
    turns: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    held: tl.tensor,
    splits: tl.tensor,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    scale: tl.tensor,
    SPLITS: tl.constexpr,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    number = tl.program_id(0).to(tl.int64)
    row, head = number // (CFG.heads * CFG.group), number % (CFG.heads * CFG.group)
    length = tl.load(lengths + row, cache_modifier=".cg")
    sink = -float("inf") if sinks is None else tl.load(sinks + head, cache_modifier=".cg").to(tl.float32) * CFG.log2_e
    prefetch_norm(k_norm, CFG.width, CFG.tile, PDL)
    each, features = tl.arange(0, SPLITS)[:, None], tl.arange(0, CFG.tile)[None, :]
    live, inside, one = each < _range_of(length, 0, splits, CFG)[2], features < CFG.width, tl.zeros((1, 1), tl.int32)
    pdl_wait_only(PDL)

    partials += (number * splits + each) * (CFG.tile + 16)
    sums = tl.load(partials + features, mask=live, other=0.0)
    maxima = tl.load(partials + CFG.tile, mask=live, other=_NO_SCORE)
    totals = tl.load(partials + CFG.tile + 1, mask=live, other=0.0)
    q, own = q + row * CFG.q_stride + head * CFG.by_head + one, head // CFG.group * CFG.width + one
    value = tl.load(v + row * CFG.v_stride + own + features, mask=inside, other=0.0)
    gate = tl.load(q + CFG.width + features, mask=inside).to(tl.float32) if CFG.by_head > CFG.width else 0.0
    turns += row * 2 * CFG.angles
    query = _turned(q, one == 0, q_norm, q_eps, turns, CFG.q_offset, CFG)
    key = _turned(k + row * CFG.k_stride + own, one == 0, k_norm, k_eps, turns, CFG.k_offset, CFG)

    score = tl.sum(query.to(tl.float32) * key.to(tl.float32)) * scale
    largest = tl.maximum(tl.maximum(score, sink), tl.max(maxima))
    weights, weight = tl.exp2(maxima - largest), tl.exp2(score - largest)
    total = tl.sum(totals * weights) + weight + tl.exp2(sink - largest)
    result = (tl.sum(sums * weights, 0, keep_dims=True) + weight * value.to(tl.float32)) / total
    if CFG.by_head > CFG.width:
        result *= tl.sigmoid(gate)
    tl.store(out + number * CFG.width + features, result, mask=inside)
    newest = (number // CFG.group * held + (length - 1) % held) * CFG.width + features
    tl.store(keys + newest, key, mask=inside & (head % CFG.group == 0))
    tl.store(values + newest, value, mask=inside & (head % CFG.group == 0))


def attend(q: Tensor, k: Tensor, v: Tensor, turns: Tensor, heads: Heads, is_gated: bool, history: History) -> Tensor:
    """For rows `[B, heads * D]` in the cache's dtype. With `is_gated`, each head of q is followed by its gate."""
    gpu, (keys, values, slots, lengths) = gpu_of(q.device), history
    batch, key_heads, held, width = keys.shape
    by_head, tile = width * (1 + is_gated), tile_for(width, 16, WIDEST)
    group, block = q.shape[1] // (key_heads * by_head), tile_for(2**8 * _BLOCK // (tile * keys.itemsize), 16, _BLOCK)
    most = _MOST_SPLITS if heads.window is None else min(_MOST_SPLITS, ceil_div(heads.window, block))
    splits, count = max(1, min(most, _CTAS * gpu.num_sms // (batch * key_heads))), batch * key_heads * group
    out, partials = (
        q.new_empty(batch, count // batch * width),
        q.new_empty((count * splits, tile + 16), dtype=torch.float32),
    )
    (q_norm, q_eps, q_offset), (k_norm, k_eps, k_offset) = (
        each or (None, 0, 0) for each in (heads.q_norm, heads.k_norm)
    )
    config = kernel_config(
        **{"heads": key_heads, "group": group, "rows": tile_for(group, 16, LARGEST_GROUP), "width": width},
        **{"by_head": by_head, "tile": tile, "block": block, "window": heads.window or 0, "log2_e": _LOG2_E},
        **{"q_stride": q.stride(0), "k_stride": k.stride(0), "v_stride": v.stride(0), "precision": gpu.float32_dot},
        **{"q_offset": q_offset, "k_offset": k_offset, "angles": turns.shape[2] if heads.rotates else 0},
    )
    scale, split_tile = heads.scale * _LOG2_E, 4 if splits <= 4 else _MOST_SPLITS
    launch(
        _grouped_attention_kernel,
        (batch * key_heads * splits,),
        *(q, q_norm, turns, *history, partials, held, slots.shape[1], splits, float(q_eps), scale, config),
        num_warps=_WARPS if group * tile <= 2**12 else 8,
        num_stages=1,
    )
    launch(
        _merge_and_append_kernel,
        (count,),
        *(q, k, v, q_norm, k_norm, heads.sinks, turns, keys, values, lengths, partials, out),
        *(held, splits, float(q_eps), float(k_eps), scale, split_tile, config),
        num_warps=tile_for(split_tile * tile // 1024, 1, 4),
    )
    return out
