"""The whole rule. What needs no state is done for many chunks at once, and then the chunks are walked in order."""

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, Rule, RuleParams
from nibtile.gdn.tiers.torch.chunks import (
    CHUNK,
    WyTerms,
    abreast,
    chunks_a_pass,
    gates_of,
    longest_first,
    normalised,
    read_chunks,
    state_shape,
    wy_terms_of,
)
from nibtile.gdn.tiers.torch.sequences import first_states, keep_states, spans_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.varlen import Tiles, cut_tiles


def chunked_rule(params: RuleParams) -> None:
    rule, batch = params.keys_first()
    batch.out.zero_()
    if 0 in (*state_shape(rule), batch.sequences):
        return
    if batch.cu_seqlens is None and batch.out.shape[1] == 1 and not batch.drafts:
        _take_one_token(rule, batch)
    elif batch.cu_seqlens is not None and rule.q.is_cuda and not batch.drafts:
        _walk_in_single_file(rule, batch)
    else:
        _walk_side_by_side(rule, batch)


def _take_one_token(rule: Rule, batch: Batch) -> None:
    """Decode, for which a chunk's WY terms would take longer than the rule itself."""
    spans, (heads, key_width, _) = spans_of(batch), state_shape(rule)
    q, k = normalised(rule, *(each[:, 0].float().repeat_interleave(heads // each.shape[2], 1) for each in rule[:2]))
    gate, beta = gates_of(rule, lambda given: given[:, 0].float(), q.shape[:2])
    together = chunks_a_pass(rule, key_width)
    for first in range(0, batch.sequences, together):
        at = slice(first, first + together)
        some, keys = spans.pick(at), k[at, :, None]
        states = first_states(batch, some, state_shape(rule)).mul_(gate[at, :, :, None].exp())
        states.addcmul_(keys.mT, (rule.v[at, 0, :, None] - keys @ states) * beta[at, :, None, None])
        batch.out[at, 0] = (q[at, :, None] @ states)[:, :, 0].where(some.lengths[:, None, None] > 0, 0)
        keep_states(batch, some, states)


def _walk_side_by_side(rule: Rule, batch: Batch) -> None:
    """Sequences of like lengths go together. Drafts take chunks of one token, to have a state after each."""
    (spans, lengths), shape, done = longest_first(batch), state_shape(rule), 0
    while done < len(lengths):
        chunk = 1 if batch.drafts else tile_for(lengths[done], 1, CHUNK)
        together = min(chunks_a_pass(rule, max(chunk, shape[1])), len(lengths) - done)
        some = spans.pick(slice(done, done + together))
        states = first_states(batch, some, shape)
        steps = 1 if batch.drafts else chunks_a_pass(rule, chunk) // together
        for token, tiles in enumerate(abreast(some, lengths[done], chunk, steps)):
            wy = wy_terms_of(read_chunks(rule, tiles))
            for step in wy.split(together * shape[0]):
                _advance(states.flatten(0, 1), step)
            _store(wy, tiles, batch.out)
            if batch.drafts:
                keep_states(batch, some, states, token)
        if not batch.drafts:
            keep_states(batch, some, states)
        done += together


def _walk_in_single_file(rule: Rule, batch: Batch) -> None:
    """One chunk after another, each with its sequence's state, so that the host needs no length."""
    assert batch.cu_seqlens is not None
    spans, tokens, shape = spans_of(batch), batch.out.shape[1], state_shape(rule)
    states, chunk = first_states(batch, spans, shape), tile_for(tokens // batch.sequences, 1, CHUNK)
    if tokens:
        slots = cut_tiles(batch.cu_seqlens, tokens, chunk)
        live = slots.live & (spans.lengths[slots.sequence] > 0)[:, None]
        slots, count = slots._replace(owned=live, live=live), chunks_a_pass(rule, chunk)
        for first in range(0, len(slots.rows), count):
            tiles = slots.part(first, count)
            wy = wy_terms_of(read_chunks(rule, tiles))
            steps = zip(tiles.sequence.split(1), tiles.live.any(1), wy.split(shape[0]), strict=True)
            for sequence, is_used, step in steps:
                _advance((state := states[sequence])[0], step)
                states[sequence] = state.where(is_used, states[sequence])
            _store(wy, tiles, batch.out)
    keep_states(batch, spans, states)


def _advance(states: Tensor, chunk: WyTerms) -> None:
    """Updates `states`, and leaves the chunk's result in its `values`."""
    updates = chunk.inverse @ chunk.values.baddbmm_(chunk.keys, states, alpha=-1)
    torch.bmm(chunk.queries, states, out=chunk.values).baddbmm_(chunk.scores, updates)
    states.mul_(chunk.decay).baddbmm_(chunk.written_keys, updates)


def _store(wy: WyTerms, tiles: Tiles, out: Tensor) -> None:
    tiles.add_into(out.flatten(0, 1), wy.values.unflatten(0, (len(tiles.rows), -1)).transpose(1, 2))
