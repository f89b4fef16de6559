"""The rule's backward, by the formulas of `gdn.tiers.triton.backward`.

A first walk keeps the state before each pass of chunks. The passes are then taken from the last to the first.
"""

import torch
from torch import Tensor

from nibtile.gdn.gating import through_gate
from nibtile.gdn.params import LEAST_BETA, NORM_EPSILON, Batch, Gradients, Rule, RuleBackwardParams
from nibtile.gdn.tiers.torch.chunks import (
    CHUNK,
    Chunks,
    WyTerms,
    abreast,
    by_head,
    chunks_a_pass,
    longest_first,
    read_chunks,
    state_shape,
    wy_terms_of,
)
from nibtile.gdn.tiers.torch.sequences import first_states
from nibtile.runtime.integers import tile_for
from nibtile.runtime.varlen import Tiles


def rule_backward(params: RuleBackwardParams) -> None:
    rule, batch, grads = params.keys_first()
    if not (rule.has_channel_gates and rule.has_raw_gate):
        _walk(rule, batch, grads)
        return
    assert grads.parameters is not None
    d_gate = torch.empty_like(grads.gate, dtype=torch.float32)
    _walk(rule, batch, grads._replace(gate=d_gate))
    for target, values in zip((grads.gate, grads.parameters), through_gate(rule, d_gate), strict=True):
        target.copy_(values)


def _walk(rule: Rule, batch: Batch, grads: Gradients) -> None:
    for each in grads.q, grads.k, grads.v, grads.gate, grads.beta:
        each.zero_()
    (spans, lengths), shape, done = longest_first(batch), state_shape(rule), 0
    while done < len(lengths):
        chunk = tile_for(lengths[done], 1, CHUNK)
        together = min(chunks_a_pass(rule, max(chunk, shape[1])), len(lengths) - done)
        some, steps = spans.pick(slice(done, done + together)), chunks_a_pass(rule, max(chunk, shape[1])) // together
        passes = list(abreast(some, lengths[done], chunk, steps))
        starts = [first_states(batch, some, shape).flatten(0, 1)]
        for tiles in passes[:-1]:
            starts.append(_forwards(wy_terms_of(_read(rule, tiles)), starts[-1])[0])
        d_states = first_states(batch._replace(initial=grads.final), some, shape).flatten(0, 1)
        for tiles in reversed(passes):
            d_states = _take_pass(rule, grads, tiles, starts.pop(), d_states)
        if grads.initial is not None:
            grads.initial.index_copy_(0, some.numbers, d_states.unflatten(0, (together, -1)))
        done += together


def _read(rule: Rule, tiles: Tiles) -> Chunks:
    chunks = read_chunks(rule, tiles)
    return chunks._replace(beta=chunks.beta.masked_fill(chunks.beta.abs() < LEAST_BETA, LEAST_BETA))


def _forwards(wy: WyTerms, states: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The last states, and each step's first states and updates."""
    before, updates = [], []
    for step in wy.split(len(states)):
        before.append(states)
        updates.append(step.inverse @ step.values.baddbmm(step.keys, states, alpha=-1))
        states = (states * step.decay).baddbmm_(step.written_keys, updates[-1])
    return states, before, updates


def _take_pass(rule: Rule, grads: Gradients, tiles: Tiles, states: Tensor, d_states: Tensor) -> Tensor:
    """Stores the gradients of the pass's tokens, and returns that of its first states."""
    chunks, d_out = _read(rule, tiles), by_head(grads.out, tiles, rule.k.shape[2])
    wy, after, d_values = wy_terms_of(chunks), list[Tensor](), list[Tensor]()
    _, before, updates = _forwards(wy, states)
    for step, given in zip(wy.split(len(states))[::-1], d_out.flatten(0, 2).split(len(states))[::-1], strict=True):
        after.insert(0, d_states)
        d_values.insert(0, step.inverse.mT @ (step.scores.mT @ given).baddbmm_(step.written_keys.mT, d_states))
        d_states = (d_states * step.decay).baddbmm_(step.queries.mT, given)
        d_states.baddbmm_(step.keys.mT, d_values[0], alpha=-1)
    found = (torch.cat(each).unflatten(0, d_out.shape[:3]) for each in (before, after, updates, d_values))
    d_q, d_k, *others = _gradients(chunks, d_out, *found)
    d_q, d_k = _through_norm(rule, rule.q, tiles, d_q * rule.scale), _through_norm(rule, rule.k, tiles, d_k)
    d_gate = grads.gate if rule.has_channel_gates else grads.gate[..., None]
    targets = grads.q, grads.k, grads.v, d_gate, grads.beta[..., None]
    for target, values in zip(targets, (d_q, d_k, *others), strict=True):
        tiles.add_into(target.flatten(0, 1), values.flatten(1, 2).transpose(1, 2))
    return d_states


def _gradients(
    chunks: Chunks, d_out: Tensor, states: Tensor, d_states: Tensor, updates: Tensor, d_v: Tensor
) -> tuple[Tensor, ...]:
    """Of the normalised q and k, of v, of the gate and of beta."""
    q, k, v, beta, decays = chunks
    from_start, pairs = decays.from_start, d_out @ updates.mT
    own, written = pairs.diagonal(0, -2, -1)[..., None], updates @ d_states.mT * decays.to_end
    asked, recalled, leaving = decays.product_gradients(q, k, pairs.tril(-1), (d_v @ updates.mT).neg_().tril_(-1))
    asked, recalled = asked + d_out @ states.mT * from_start, recalled - d_v @ states.mT * from_start

    d_gate = decays.for_each_gate(asked * q + (recalled - leaving) * k).flip(-2).cumsum(-2).flip(-2)
    d_gate += decays.for_each_gate(from_start[..., -1:, :] * _dot(states, d_states).mT)
    d_gate[..., 1:, :] += decays.for_each_gate(written * k)[..., :-1, :].cumsum(-2)
    d_q, d_k = (each.sum(2, keepdim=True) for each in (asked + own * k, recalled + leaving + written + own * q))
    return d_q, d_k, d_v, d_gate.masked_fill_(decays.is_cleared, 0), (_dot(d_v, v) + _dot(recalled, k)) / beta


def _through_norm(rule: Rule, given: Tensor, tiles: Tiles, d_units: Tensor) -> Tensor:
    if not rule.l2norm:
        return d_units
    vectors = by_head(given, tiles, given.shape[2])
    scales = (_dot(vectors, vectors) + NORM_EPSILON).rsqrt_()
    return (d_units - vectors * scales * _dot(vectors * scales, d_units)) * scales


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
