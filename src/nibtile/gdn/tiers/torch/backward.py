"""The rule's backward, by the formulas of `gdn.tiers.triton.backward`.

A first walk keeps the state before each pass of chunks. The passes are then taken from the last to the first.
"""

import torch
from torch import Tensor

from nibtile.gdn.params import LEAST_BETA, NORM_EPSILON, Gradients, Rule, RuleBackwardParams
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
    targets = grads.q, grads.k, grads.v, grads.gate[..., None], grads.beta[..., None]
    for target, values in zip(targets, (d_q, d_k, *others), strict=True):
        tiles.add_into(target.flatten(0, 1), values.flatten(1, 2).transpose(1, 2))
    return d_states


def _gradients(
    chunks: Chunks, d_out: Tensor, states: Tensor, d_states: Tensor, updates: Tensor, d_v: Tensor
) -> tuple[Tensor, ...]:
    """Of the normalised q and k, of v, of the gate and of beta."""
    q, k, v, beta, decays, from_start = chunks
    asked, recalled = d_out @ states.mT * from_start, d_v @ states.mT * -from_start
    written = updates @ d_states.mT * decays[..., -1:, :].mT
    pairs, pulls = d_out @ updates.mT * decays, (d_v @ updates.mT * -decays).tril_(-1)
    answered, corrected = (pairs * (q @ k.mT)).tril_(-1), pulls * (k @ k.mT)
    by_key = _dot(recalled, k) + corrected.sum(-1, keepdim=True)
    reads = _dot(asked, q) + answered.sum(-1, keepdim=True) + by_key - (answered + corrected).sum(-2)[..., None]
    d_gate = reads.flip(-2).cumsum(-2).flip(-2) + from_start[..., -1:, :] * _dot(states, d_states).sum(-2, keepdim=True)
    d_gate[..., 1:, :] += _dot(written, k)[..., :-1, :].cumsum(-2)

    pairs, pulls = pairs.sum(2, keepdim=True), pulls.sum(2, keepdim=True)
    d_q = asked.sum(2, keepdim=True) + pairs @ k
    d_k = (recalled + written).sum(2, keepdim=True) + pairs.mT @ q + (pulls + pulls.mT) @ k
    return d_q, d_k, d_v, d_gate, (_dot(d_v, v) + by_key) / beta


def _through_norm(rule: Rule, given: Tensor, tiles: Tiles, d_units: Tensor) -> Tensor:
    if not rule.l2norm:
        return d_units
    vectors = by_head(given, tiles, given.shape[2])
    scales = (_dot(vectors, vectors) + NORM_EPSILON).rsqrt_()
    return (d_units - vectors * scales * _dot(vectors * scales, d_units)) * scales


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
