"""The whole rule. What needs no state is done for many chunks at once, and then the chunks are walked in order."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nibtile.gdn.call import GATE_GRID, LEAST_GATE, NORM_EPSILON, Batch, Rule, rule_and_batch
from nibtile.gdn.portable.sequences import Spans, first_states, gather, keep_states, spans_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.library import plain_torch
from nibtile.runtime.packing import Tiles, cut_tiles

_CHUNK = 64
_FAINTEST = -60.0  # A smaller decay counts as 0, since its products would be subnormal, which a CPU is slow at.


class _Factors(NamedTuple):
    """With G the running sum of the gate. The first axis counts chunks and heads."""

    queries: Tensor  # diag(e^G) Q
    keys: Tensor  # diag(e^G) K
    values: Tensor
    inverse: Tensor  # (I + A)^-1 diag(beta)
    scores: Tensor  # decayed causal Q K^T
    written_keys: Tensor  # K^T diag(e^(G_last - G))
    decay: Tensor  # e^G_last

    def split(self, size: int) -> list["_Factors"]:
        return [_Factors(*part) for part in zip(*(each.split(size) for each in self), strict=True)]


@plain_torch
def chunked_rule(*arguments: Any) -> None:
    rule, batch = rule_and_batch(arguments)
    batch.out.zero_()
    if 0 in (*_state_shape(rule), batch.sequences):
        return
    if batch.cu_seqlens is None and batch.out.shape[1] == 1 and not batch.drafts:
        _take_one_token(rule, batch)
    elif batch.cu_seqlens is not None and rule.q.is_cuda and not batch.drafts:
        _walk_in_single_file(rule, batch)
    else:
        _walk_side_by_side(rule, batch)


def _state_shape(rule: Rule) -> tuple[int, int, int]:
    return rule.v.shape[2], rule.k.shape[3], rule.v.shape[3]


def _chunks_a_pass(rule: Rule, chunk: int) -> int:
    heads, *widths = _state_shape(rule)
    elements = 2**24 if rule.q.is_cuda else 2**19  # in the widest temporary: a CPU wants them in its cache
    return max(1, elements // (heads * chunk * max(*widths, chunk)))


def _take_one_token(rule: Rule, batch: Batch) -> None:
    """Decode, for which a chunk's factors would take longer than the rule itself."""
    spans, (heads, key_width, _) = spans_of(batch), _state_shape(rule)
    q, k = _normalised(rule, *(each[:, 0].float().repeat_interleave(heads // each.shape[2], 1) for each in rule[:2]))
    gate, beta = _gates(rule, lambda given: given[:, 0].float(), q.shape[:2])
    together = _chunks_a_pass(rule, key_width)
    for first in range(0, batch.sequences, together):
        at = slice(first, first + together)
        some, keys = spans.pick(at), k[at, :, None]
        states = first_states(batch, some, _state_shape(rule)).mul_(gate[at, :, None, None].exp())
        states.addcmul_(keys.mT, (rule.v[at, 0, :, None] - keys @ states) * beta[at, :, None, None])
        batch.out[at, 0] = (q[at, :, None] @ states)[:, :, 0].where(some.lengths[:, None, None] > 0, 0)
        keep_states(batch, some, states)


def _walk_side_by_side(rule: Rule, batch: Batch) -> None:
    """Sequences of like lengths go together. Drafts take chunks of one token, to have a state after each."""
    (spans, lengths), shape, done = _longest_first(batch), _state_shape(rule), 0
    while done < len(lengths):
        chunk = 1 if batch.drafts else tile_for(lengths[done], 1, _CHUNK)
        together = min(_chunks_a_pass(rule, max(chunk, shape[1])), len(lengths) - done)
        some = spans.pick(slice(done, done + together))
        states = first_states(batch, some, shape)
        steps = 1 if batch.drafts else _chunks_a_pass(rule, chunk) // together
        for token, tiles in enumerate(_abreast(some, lengths[done], chunk, steps)):
            factors = _factors(rule, tiles)
            for step in factors.split(together * shape[0]):
                _advance(states.flatten(0, 1), step)
            _store(factors, tiles, batch.out)
            if batch.drafts:
                keep_states(batch, some, states, token)
        if not batch.drafts:
            keep_states(batch, some, states)
        done += together


def _longest_first(batch: Batch) -> tuple[Spans, list[int]]:
    """The sequences, and a bound on each one's length."""
    spans, tokens = spans_of(batch), batch.out.shape[1]
    if batch.cu_seqlens is None or batch.out.is_cuda:
        return spans, [min(tokens, batch.drafts or tokens)] * batch.sequences
    spans = spans.pick(spans.lengths.argsort(descending=True, stable=True))
    return spans, spans.lengths.tolist()


def _abreast(spans: Spans, longest: int, chunk: int, steps: int) -> Iterator[Tiles]:
    """A few `steps` at a time, where a step has one chunk of each sequence."""
    count = ceil_div(longest, chunk)
    for first in range(0, count, steps):
        positions = torch.arange(first * chunk, min(first + steps, count) * chunk, device=spans.starts.device)
        positions = positions.view(-1, 1, chunk)
        live = (positions < spans.lengths[:, None]).flatten(0, 1)
        rows = (positions + spans.starts[:, None]).flatten(0, 1) * live
        yield Tiles(spans.numbers, rows, live, live, spans.starts + spans.lengths)


def _walk_in_single_file(rule: Rule, batch: Batch) -> None:
    """One chunk after another, each with its sequence's state, so that the host needs no length."""
    assert batch.cu_seqlens is not None
    spans, tokens, shape = spans_of(batch), batch.out.shape[1], _state_shape(rule)
    states, chunk = first_states(batch, spans, shape), tile_for(tokens // batch.sequences, 1, _CHUNK)
    if tokens:
        slots = cut_tiles(batch.cu_seqlens, tokens, chunk)
        live = slots.live & (spans.lengths[slots.sequence] > 0)[:, None]
        slots, count = slots._replace(owned=live, live=live), _chunks_a_pass(rule, chunk)
        for first in range(0, len(slots.rows), count):
            tiles = slots.part(first, count)
            factors = _factors(rule, tiles)
            steps = zip(tiles.sequence.split(1), tiles.live.any(1), factors.split(shape[0]), strict=True)
            for sequence, is_used, step in steps:
                _advance((state := states[sequence])[0], step)
                states[sequence] = state.where(is_used, states[sequence])
            _store(factors, tiles, batch.out)
    keep_states(batch, spans, states)


def _normalised(rule: Rule, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """In place. The queries are also scaled."""
    for each in (q, k) if rule.l2norm else ():
        each *= torch.linalg.vector_norm(each, dim=-1, keepdim=True).square_().add_(NORM_EPSILON).rsqrt_()
    return q.mul_(rule.scale), k


def _gates(rule: Rule, read: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The gate and beta of some tokens, which `read` takes from a tensor. `shape` ends with the heads."""
    gate = rule.q.new_zeros(shape, dtype=torch.float32) if rule.g is None else read(rule.g)
    if rule.A_log is not None:
        gate = -rule.A_log.float().exp() * softplus(gate if rule.dt_bias is None else gate + rule.dt_bias)
    beta = torch.ones_like(gate) if rule.beta is None else read(rule.beta)
    return gate.clamp(min=LEAST_GATE), rule.beta_range * beta.sigmoid() if rule.beta_range else beta


def _exp_(logs: Tensor) -> Tensor:
    faint = logs < _FAINTEST
    return logs.clamp_(min=_FAINTEST).exp_().masked_fill_(faint, 0)


def _factors(rule: Rule, tiles: Tiles) -> _Factors:
    q, k, v = (gather(each, tiles.rows, tiles.live).transpose(1, 2).contiguous() for each in rule[:3])
    q, k = _normalised(rule, q[:, :, None], k[:, :, None])  # value heads go on the new axis
    gates = _gates(rule, lambda given: gather(given, tiles.rows, tiles.live), (*tiles.rows.shape, v.shape[1]))
    gate, beta = (each.where(tiles.live[..., None], 0).mT.contiguous() for each in gates)
    gate, beta = (each.unflatten(1, (k.shape[1], -1))[..., None] for each in (gate, beta))

    coarse = (gate * GATE_GRID).round_() / GATE_GRID
    coarse, fine = coarse.cumsum(3), (gate - coarse).cumsum(3)
    decays = _exp_((coarse - coarse.mT).add_(fine).sub_(fine.mT).tril_()).tril_()
    from_start = _exp_(coarse + fine)
    lower = (k @ k.mT * decays).mul_(beta)
    inverse = torch.linalg.solve_triangular(lower, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True)
    inverse.masked_fill_(decays == 0, 0)
    written_keys = (k * decays[..., -1:, :].mT).mT
    factors = q * from_start, k * from_start, v, inverse, q @ k.mT * decays, written_keys, from_start[..., -1:, :]
    return _Factors(*(each.flatten(0, -3) for each in factors))


def _advance(states: Tensor, chunk: _Factors) -> None:
    """Updates `states`, and leaves the chunk's result in its `values`."""
    updates = chunk.inverse @ chunk.values.baddbmm_(chunk.keys, states, alpha=-1)
    torch.bmm(chunk.queries, states, out=chunk.values).baddbmm_(chunk.scores, updates)
    states.mul_(chunk.decay).baddbmm_(chunk.written_keys, updates)


def _store(factors: _Factors, tiles: Tiles, out: Tensor) -> None:
    tiles.add_into(out.flatten(0, 1), factors.values.unflatten(0, (len(tiles.rows), -1)).transpose(1, 2))
