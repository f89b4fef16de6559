"""Split-KV attention. A task takes 16 heads of one query, which fill a vector, and one range of its keys.

Keys come 48 at a time into float32 on the stack. Both GEMMs broadcast their values, first against the queries and then
against the softmax's weights, so the cache needs no transposing and the softmax no sum across a vector.
"""

import math
from typing import Any

import torch

from nibtile.mla.params import SCALE_GROUP, AttentionParams
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import clamp, exp, fma, log, maximum, minimum
from nibtile.runtime.cpu.instruction_sets import InstructionSet
from nibtile.runtime.cpu.language import Value, Variable, constant, loop, when, where, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.microkernel import PANEL, accumulators, outer_product
from nibtile.runtime.cpu.minifloats import e4m3
from nibtile.runtime.integers import ceil_div

MOST_FEATURES = 768  # latent and rope, for the stack's sake
_UNREAD: Any = None  # for a field of the Params that is no argument of a kernel
_KEYS = 48
_LOWEST = -3e38
_TASKS, _LEAST_SPLIT = 32, 2 * _KEYS


def _row_of(call: Any, paging: Any, mode: str, request: Value, key: Value) -> tuple[Value, Value, Value]:
    """The key's place in the cache, and whether it is inside."""
    (pages, tokens), outer, inner = call.latent_cache.shape[:2], request, key
    if call.table is not None:
        entry, offset = call.table[request].index(key // paging), key % paging
        if mode == "slabs":
            inner = clamp(entry, -1, tokens) * paging + offset
        elif mode == "slots":
            outer, inner = where(entry < 0, -1, entry // tokens), entry % tokens
        else:
            outer, inner = entry, offset
    return outer, inner, (outer >= 0) & (outer < pages) & (inner >= 0) & (inner < tokens)


def _read_key(call: Any, place: tuple[Value, Value], out: Array, lanes: int) -> None:
    latent, rope = call.latent_cache[place], call.rope_cache[place]
    for at in loop(0, latent.shape[0], lanes):
        values = latent.load(at, lanes)
        if call.latent_scales is not None:  # rounded to the queries' dtype, as on every tier
            rounded = Array(out.shifted(at).address, rope.dtype, (lanes,), (1,))
            rounded.store(0, e4m3(values) * call.latent_scales[place].load(at // SCALE_GROUP))
            values = rounded.load(0, lanes)
        out.store(at, values)
    for at in loop(0, rope.shape[0], lanes):
        out.store(latent.shape[0] + at, rope.load(at, lanes))


def _attend(
    task: Value,
    call: Any,
    page_size: Value,
    capacity: Value,
    partials: Array,
    *,
    mode: str,
    lanes: int,
    isa: InstructionSet,
) -> None:
    """`partials [B * S, panels, splits, L + 2, 16]` gets the sums, the largest score and the weights' sum."""
    (_, queries, heads, latent), (panels, splits) = call.q_latent.shape, partials.shape[1:3]
    row, panel, split, together = task // splits // panels, task // splits % panels, task % splits, accumulators(isa)
    request, query, width = row // queries, row % queries, latent + call.q_rope.shape[3]
    length = capacity if call.lengths is None else clamp(call.lengths.index(request), 0, capacity)
    position = where(call.right_padded != 0, maximum(length - queries, 0), length - queries) + query
    end = where(call.causal != 0, clamp(position + 1, 0, length), length)
    start = constant(0, "i64") if call.first_key is None else clamp(call.first_key.index(request), 0, end)
    share = (end - start + splits * _KEYS - 1) // (splits * _KEYS) * _KEYS
    start, end = start + split * share, minimum(start + (split + 1) * share, end)

    q, acc = on_stack(MOST_FEATURES, PANEL), partials[row, panel, split]
    keys, weights = on_stack(_KEYS, MOST_FEATURES + 16), on_stack(_KEYS, PANEL)
    with when(start < end):
        for head in loop(0, PANEL):
            for given, first in (call.q_latent, 0), (call.q_rope, latent):
                for at in loop(0, given.shape[3]):
                    q[first + at].store(head, given[request, query, minimum(panel * PANEL + head, heads - 1)].load(at))
    for at in loop(0, latent):
        acc[at].store(0, zeros(PANEL))
    row_max, row_sum = Variable(constant(_LOWEST, "float", PANEL)), Variable(zeros(PANEL))

    for first in loop(start, end, _KEYS):
        count = Variable(constant(0, "i64"))
        for key in loop(first, minimum(first + _KEYS, end)):
            *place, is_present = _row_of(call, page_size, mode, request, key)
            with when(is_present):
                _read_key(call, (place[0], place[1]), keys[count], lanes)
                count.set(count + 1)
        for key in loop(0, count, together):
            scores, rows = (
                [Variable(zeros(PANEL)) for _ in range(together)],
                [keys[minimum(key + each, count - 1)] for each in range(together)],
            )
            for at in loop(0, width):
                outer_product(scores, [each.load(at) for each in rows], q[at].load(0, PANEL))
            for each, score in enumerate(scores):
                weights[key + each].store(0, score * call.scale)
        new_max = Variable(row_max)
        for key in loop(0, count):
            new_max.set(maximum(new_max, weights[key].load(0, PANEL)))
        rescale = exp(row_max - new_max)
        row_max.set(new_max)
        row_sum.set(row_sum * rescale)
        for key in loop(0, count):
            weights[key].store(0, weight := exp(weights[key].load(0, PANEL) - new_max))
            row_sum.set(row_sum + weight)
        for at in loop(0, latent, together):
            columns = [minimum(at + each, latent - 1) for each in range(together)]
            sums = [Variable(acc[each].load(0, PANEL) * rescale) for each in columns]
            for key in loop(0, count):
                outer_product(sums, [keys[key].load(each) for each in columns], weights[key].load(0, PANEL))
            for column, total in zip(columns, sums, strict=True):
                acc[column].store(0, total)
    acc[latent].store(0, row_max)
    acc[latent + 1].store(0, row_sum)


def _merge(task: Value, partials: Array, out: Array, lse: Array | None, sinks: Array | None) -> None:
    (_, queries, heads, latent), (panels, splits) = out.shape, partials.shape[1:3]
    row, panel = task // panels, task % panels
    parts, factors, place = partials[row, panel], on_stack(_TASKS, PANEL), (row // queries, row % queries)
    row_max, row_sum = Variable(constant(_LOWEST, "float", PANEL)), Variable(zeros(PANEL))
    for split in loop(0, splits):
        row_max.set(maximum(row_max, parts[split, latent].load(0, PANEL)))
    for split in loop(0, splits):
        factors[split].store(0, factor := exp(parts[split, latent].load(0, PANEL) - row_max))
        row_sum.set(fma(factor, parts[split, latent + 1].load(0, PANEL), row_sum))
    by_head, count = on_stack(PANEL), minimum(heads - panel * PANEL, PANEL)
    total = Variable(row_sum)
    if sinks is not None:
        for head in loop(0, PANEL):
            by_head.store(head, sinks.load(minimum(panel * PANEL + head, heads - 1)))
        total.set(row_sum + exp(by_head.load(0, PANEL) - row_max))
    for at in loop(0, latent):
        acc = Variable(zeros(PANEL))
        for split in loop(0, splits):
            acc.set(fma(factors[split].load(0, PANEL), parts[split, at].load(0, PANEL), acc))
        by_head.store(0, where(row_sum == 0, 0, acc / total))
        for head in loop(0, count):
            out[(*place, panel * PANEL + head)].store(at, by_head.load(head))
    if lse is not None:
        by_head.store(0, where(row_sum == 0, -math.inf, row_max + log(row_sum)))
        for head in loop(0, count):
            lse[place].store(panel * PANEL + head, by_head.load(head))


def attend(params: AttentionParams) -> None:
    (batch, queries, heads, latent), paging = params.out.shape, params.paging
    tiles = batch * queries * ceil_div(heads, PANEL)
    splits = max(1, min(_TASKS // tiles, paging.capacity // _LEAST_SPLIT))
    shape = batch * queries, ceil_div(heads, PANEL), splits, latent + 2, PANEL
    partials, call = (
        params.out.new_empty(shape, dtype=torch.float32),
        params._replace(scale=float(params.scale), addressing=_UNREAD, sinks=None),
    )
    constants = {"mode": paging.mode, "lanes": math.gcd(*params.widths, 16), "isa": host.instruction_set()}
    launch(_attend, tiles * splits, call, paging.page_size, paging.capacity, partials, **constants)
    launch(_merge, tiles, partials, params.out, params.lse, params.sinks)
