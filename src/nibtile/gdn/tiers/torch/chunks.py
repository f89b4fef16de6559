"""What both directions of the rule share: the order of the chunks, and all about them that needs no state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nibtile.gdn.params import GATE_GRID, LEAST_GATE, NORM_EPSILON, Batch, Rule
from nibtile.gdn.tiers.torch.sequences import Spans, gather, spans_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.varlen import Tiles

CHUNK = 64
_FAINTEST = -60.0  # A smaller decay counts as 0, since its products would be subnormal, which a CPU is slow at.


class Chunks(NamedTuple):
    """With G the running sum of the gate. The axes are chunks, key heads, their value heads, tokens and features."""

    q: Tensor  # normalised and scaled
    k: Tensor
    v: Tensor
    beta: Tensor
    decays: Tensor  # causal e^(G_i - G_j)
    from_start: Tensor  # e^G


class WyTerms(NamedTuple):
    """The first axis counts chunks and heads."""

    queries: Tensor  # diag(e^G) Q
    keys: Tensor  # diag(e^G) K
    values: Tensor
    inverse: Tensor  # (I + A)^-1 diag(beta)
    scores: Tensor  # decayed causal Q K^T
    written_keys: Tensor  # K^T diag(e^(G_last - G))
    decay: Tensor  # e^G_last

    def split(self, size: int) -> list["WyTerms"]:
        return [WyTerms(*part) for part in zip(*(each.split(size) for each in self), strict=True)]


def state_shape(rule: Rule) -> tuple[int, int, int]:
    return rule.v.shape[2], rule.k.shape[3], rule.v.shape[3]


def chunks_a_pass(rule: Rule, chunk: int) -> int:
    heads, *widths = state_shape(rule)
    elements = 2**24 if rule.q.is_cuda else 2**19  # in the widest temporary: a CPU wants them in its cache
    return max(1, elements // (heads * chunk * max(*widths, chunk)))


def longest_first(batch: Batch) -> tuple[Spans, list[int]]:
    """The sequences, and a bound on each one's length."""
    spans, tokens = spans_of(batch), batch.out.shape[1]
    if batch.cu_seqlens is None or batch.out.is_cuda:
        return spans, [min(tokens, batch.drafts or tokens)] * batch.sequences
    spans = spans.pick(spans.lengths.argsort(descending=True, stable=True))
    return spans, spans.lengths.tolist()


def abreast(spans: Spans, longest: int, chunk: int, steps: int) -> Iterator[Tiles]:
    """A few `steps` at a time, where a step has one chunk of each sequence."""
    count = ceil_div(longest, chunk)
    for first in range(0, count, steps):
        positions = torch.arange(first * chunk, min(first + steps, count) * chunk, device=spans.starts.device)
        positions = positions.view(-1, 1, chunk)
        live = (positions < spans.lengths[:, None]).flatten(0, 1)
        rows = (positions + spans.starts[:, None]).flatten(0, 1) * live
        yield Tiles(spans.numbers, rows, live, live, spans.starts + spans.lengths)


def normalised(rule: Rule, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """In place. The queries are also scaled."""
    for each in (q, k) if rule.l2norm else ():
        each *= torch.linalg.vector_norm(each, dim=-1, keepdim=True).square_().add_(NORM_EPSILON).rsqrt_()
    return q.mul_(rule.scale), k


def gates_of(rule: Rule, read: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The gate and beta of some tokens, which `read` takes from a tensor. `shape` ends with the heads."""
    gate = rule.q.new_zeros(shape, dtype=torch.float32) if rule.g is None else read(rule.g)
    if rule.A_log is not None:
        gate = -rule.A_log.float().exp() * softplus(gate if rule.dt_bias is None else gate + rule.dt_bias)
    beta = torch.ones_like(gate) if rule.beta is None else read(rule.beta)
    return gate.clamp(min=LEAST_GATE), rule.beta_range * beta.sigmoid() if rule.beta_range else beta


def _exp_(logs: Tensor) -> Tensor:
    faint = logs < _FAINTEST
    return logs.clamp_(min=_FAINTEST).exp_().masked_fill_(faint, 0)


def by_head(source: Tensor, tiles: Tiles, key_heads: int) -> Tensor:
    """Rows of `[B, T, heads, features]` with the axes of `Chunks`."""
    return gather(source, tiles.rows, tiles.live).transpose(1, 2).contiguous().unflatten(1, (key_heads, -1))


def read_chunks(rule: Rule, tiles: Tiles) -> Chunks:
    q, k, v = (by_head(each, tiles, rule.k.shape[2]) for each in rule[:3])
    gates = gates_of(rule, lambda given: gather(given, tiles.rows, tiles.live), (*tiles.rows.shape, rule.v.shape[2]))
    gate, beta = (each.where(tiles.live[..., None], 0).mT.contiguous() for each in gates)
    gate, beta = (each.unflatten(1, (k.shape[1], -1))[..., None] for each in (gate, beta))
    coarse = (gate * GATE_GRID).round_() / GATE_GRID
    coarse, fine = coarse.cumsum(3), (gate - coarse).cumsum(3)
    decays = _exp_((coarse - coarse.mT).add_(fine).sub_(fine.mT).tril_()).tril_()
    return Chunks(*normalised(rule, q, k), v, beta, decays, _exp_(coarse + fine))


def wy_terms_of(chunks: Chunks) -> WyTerms:
    q, k, v, beta, decays, from_start = chunks
    lower = (k @ k.mT * decays).mul_(beta)
    inverse = torch.linalg.solve_triangular(lower, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True)
    inverse.masked_fill_(decays == 0, 0)
    written_keys = (k * decays[..., -1:, :].mT).mT
    wy = q * from_start, k * from_start, v, inverse, q @ k.mT * decays, written_keys, from_start[..., -1:, :]
    return WyTerms(*(each.flatten(0, -3) for each in wy))
