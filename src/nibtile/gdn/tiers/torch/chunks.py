"""What both directions of the rule share: the order of the chunks, and all about them that needs no state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.gdn.gating import log_gate
from nibtile.gdn.params import LEAST_GATE, NORM_EPSILON, Batch, Rule
from nibtile.gdn.tiers.torch.decays import ChannelDecays, HeadDecays
from nibtile.gdn.tiers.torch.sequences import Spans, gather, spans_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.varlen import Tiles

CHUNK = 64


class Chunks(NamedTuple):
    """The axes are chunks, key heads, their value heads, tokens and features."""

    q: Tensor  # normalised and scaled
    k: Tensor
    v: Tensor
    beta: Tensor
    decays: HeadDecays | ChannelDecays


class WyTerms(NamedTuple):
    """With G the running sum of the gate. The first axis counts chunks and heads."""

    queries: Tensor  # Q e^G
    keys: Tensor  # K e^G
    values: Tensor
    inverse: Tensor  # (I + A)^-1 diag(beta)
    scores: Tensor  # decayed causal Q K^T
    written_keys: Tensor  # (K e^(G_last - G))^T
    decay: Tensor  # e^G_last, as a column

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
    """The gate and beta of some tokens, which `read` takes from a tensor.

    `shape` ends with the heads. The gate has one more axis, of K channels or of one.
    """
    beta = rule.q.new_ones(shape, dtype=torch.float32) if rule.beta is None else read(rule.beta)
    gate = torch.zeros_like(beta) if rule.g is None else log_gate(rule, read(rule.g))
    gate = (gate if rule.has_channel_gates else gate[..., None]).clamp(min=LEAST_GATE)
    return gate, rule.beta_range * beta.sigmoid() if rule.beta_range else beta


def by_head(source: Tensor, tiles: Tiles, key_heads: int) -> Tensor:
    """Rows of `[B, T, heads, features]` with the axes of `Chunks`."""
    return gather(source, tiles.rows, tiles.live).transpose(1, 2).contiguous().unflatten(1, (key_heads, -1))


def read_chunks(rule: Rule, tiles: Tiles) -> Chunks:
    q, k, v = (by_head(each, tiles, rule.k.shape[2]) for each in rule[:3])
    shape = *tiles.rows.shape, rule.v.shape[2]
    gate, beta = gates_of(rule, lambda given: gather(given, tiles.rows, tiles.live), shape)
    gate, beta = (each.where(tiles.live[..., None, None], 0).transpose(1, 2) for each in (gate, beta[..., None]))
    gate, beta = (each.contiguous().unflatten(1, (k.shape[1], -1)) for each in (gate, beta))
    return Chunks(*normalised(rule, q, k), v, beta, (ChannelDecays if rule.has_channel_gates else HeadDecays)(gate))


def wy_terms_of(chunks: Chunks) -> WyTerms:
    q, k, v, beta, decays = chunks
    scores, overlaps = decays.products(q, k)
    betas = torch.diag_embed(beta[..., 0])
    inverse = decays.flushed(torch.linalg.solve_triangular(overlaps.mul_(beta), betas, upper=False, unitriangular=True))
    from_start, written_keys = decays.from_start, (k * decays.to_end).mT
    wy = q * from_start, k * from_start, v, inverse, scores, written_keys, from_start[..., -1:, :].mT
    return WyTerms(*(each.flatten(0, -3) for each in wy))
