"""From scores to the next tokens, with no sort.

A draw is the largest `score / temperature - log(noise)` under exponential noise, which is how `torch.multinomial` draws
too. Top-k, top-p and min-p come down to one least score, which a search over its bits finds among few candidates.
A program takes 4,096 of a row's scores, and the row's last one to finish does the rest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.counting import arrives_last
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.plans import planned

FINISHED, UNFINISHED, INVALID = 0, 1, 2
MOST_TOP_K, LARGEST_VOCABULARY = 64, 2**19
_BLOCK, _RUN, _KEPT, _INVALID = (tl.constexpr(each) for each in (4096, 64, MOST_TOP_K, INVALID))


class Cut(NamedTuple):
    """Applied in this order, after the temperature."""

    top_k: int
    top_p: float = 1.0
    min_p: float = 0.0


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """Float32 to int32 in the same order, and with `_unordered` back."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _unordered(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, key ^ 0x7FFFFFFF, key).to(tl.float32, bitcast=True)


@triton.jit
def _largest_with(keys: tl.tensor, weights: tl.tensor, needed: tl.tensor) -> tl.tensor:
    """The largest key at which the weights of it and those above reach `needed`."""
    found, one = tl.full((), -(2**31), tl.int32), tl.full((), 1, tl.int32)
    for bit in range(32):
        tried = found ^ (one << (31 - bit))
        found = tl.where(tl.sum(tl.where(keys >= tried, weights, 0.0), 0) >= needed, tried, found)
    return found


@triton.jit(do_not_specialize=["top_k"])
def _cut_kernel(
    scores: tl.tensor,
    maxima: tl.tensor,
    chosen: tl.tensor,
    counters: tl.tensor,
    cuts: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The k largest scores lie in the k runs of 64 with the largest maxima."""
    pdl_wait(PDL)
    row, members = tl.program_id(0).to(tl.int64), tl.arange(0, _RUN)[None, :]
    scores, maxima, chosen = scores + row * stride, maxima + row * RUNS, chosen + row * _KEPT
    own = tl.program_id(1) * (_BLOCK // _RUN) + tl.arange(0, _BLOCK // _RUN)
    tokens = own[:, None] * _RUN + members
    tl.store(maxima + own, tl.max(tl.load(scores + tokens, mask=tokens < SIZE, other=-float("inf")), 1))
    if arrives_last(counters + row, tl.num_programs(1)):
        runs, places = tl.arange(0, RUNS), tl.arange(0, _KEPT)[:, None]
        keys = _ordered(tl.load(maxima + runs, mask=runs * _RUN < SIZE, other=-float("inf"), cache_modifier=".cg"))
        least = _largest_with(keys, 1.0, top_k)
        above, equal = (keys > least).to(tl.int32), (keys == least).to(tl.int32)
        order = tl.where(keys > least, tl.cumsum(above, 0), tl.sum(above, 0) + tl.cumsum(equal, 0)) - 1
        tl.store(chosen + order, runs, mask=(keys >= least) & (order < _KEPT))
        tl.debug_barrier()
        kept = tl.load(chosen + places, mask=places < tl.sum(above + equal, 0), other=RUNS, cache_modifier=".cg")
        candidates = kept * _RUN + members
        values = tl.load(scores + candidates, mask=candidates < SIZE, other=-float("inf"))
        values = tl.reshape(values, (_KEPT * _RUN,))
        ranks, largest = _ordered(values), tl.max(values, 0)
        cut = _largest_with(ranks, 1.0, top_k)
        if top_p < 1:
            chances = tl.where(ranks >= cut, tl.exp((values - largest) / temperature), 0.0)
            needed = tl.maximum(top_p * tl.sum(chances, 0), 1.0)  # the best alone has 1
            cut = tl.maximum(cut, _largest_with(ranks, chances, needed))
        tl.store(cuts + row, tl.minimum(tl.maximum(_unordered(cut), largest + temperature * tl.log(min_p)), largest))


@triton.jit(do_not_specialize=["end_count", "pad"])
def _choose_kernel(
    scores: tl.tensor,
    noise: "tl.tensor | None",
    cuts: "tl.tensor | None",
    ends: tl.tensor,
    best: tl.tensor,
    places: tl.tensor,
    counters: tl.tensor,
    state: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    end_count: tl.tensor,
    pad: tl.tensor,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(scores + row * stride + tokens, mask=tokens < SIZE, other=-float("inf"))
    if cuts is not None:
        values = tl.where(values < tl.load(cuts + row), -float("inf"), values)
    if noise is not None:
        drawn = tl.load(noise + row * SIZE + tokens, mask=tokens < SIZE, other=1.0)
        values = values / temperature - tl.log(tl.maximum(drawn, 1e-30))
    largest, place = tl.max(tl.where(values == values, values, float("inf")), 0, return_indices=True)
    tl.store(best + row * BLOCKS + block, largest)
    tl.store(places + row * BLOCKS + block, block * _BLOCK + place)
    if arrives_last(counters + row, tl.num_programs(1)):
        blocks = tl.arange(0, BLOCKS)
        live = blocks < tl.num_programs(1)
        bests = tl.load(best + row * BLOCKS + blocks, mask=live, other=-float("inf"), cache_modifier=".cg")
        found = tl.load(places + row * BLOCKS + blocks, mask=live, other=SIZE, cache_modifier=".cg")
        flag, top = tl.load(state + tl.num_programs(0) + row), tl.max(bests, 0)
        token = tl.min(tl.where(bests == top, found, SIZE), 0).to(tl.int64)
        token = tl.where((flag == 0) & (end_count > 0), pad, token)
        for end in range(end_count):
            flag = tl.where(token == tl.load(ends + end), 0, flag)
        if noise is not None:
            flag = tl.where(tl.abs(top) < float("inf"), flag, _INVALID)
        tl.debug_barrier()  # every thread has read the old flag
        tl.store(state + row, token)
        tl.store(state + tl.num_programs(0) + row, flag)


@planned
def least_scores(
    scores: Tensor, counters: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    """For each row, the score below which a `Cut` removes a token. Those that tie with it stay."""
    batch, size = scores.shape
    runs = tile_for(ceil_div(size, _RUN.value), _KEPT.value, 2**30)
    maxima, cuts = scores.new_empty(batch, runs), scores.new_empty(batch)
    launch(
        _cut_kernel,
        (batch, ceil_div(size, _BLOCK.value)),
        *(scores, maxima, scores.new_empty((batch, _KEPT.value), dtype=torch.int32), counters, cuts, scores.stride(0)),
        *(float(temperature), min(top_k, size), float(top_p), float(min_p), size, runs),
        num_warps=8,
    )
    return cuts


@planned
def choose(
    scores: Tensor,
    noise: Tensor | None,
    cuts: Tensor | None,
    temperature: float,
    ends: Tensor,
    pad: int,
    counters: Tensor,
    state: Tensor,
) -> None:
    """Updates int64 `state [2, B]`: the tokens, and how each row stands. A row that has finished gets `pad`.

    `scores` are float32 `[B, vocabulary]`. Without noise it takes the first of the largest, and NaN counts as that.
    """
    batch, size = scores.shape
    blocks = ceil_div(size, _BLOCK.value)
    tile = tile_for(blocks, 2, 2**30)
    best, places = (scores.new_empty((batch, tile), dtype=each) for each in (torch.float32, torch.int32))
    launch(
        _choose_kernel,
        (batch, blocks),
        *(scores, noise, cuts, ends, best, places, counters, state, scores.stride(0), float(temperature)),
        *(len(ends), pad, size, tile),
        num_warps=8,
    )
