"""Reading a batch's tokens, and reading and writing its states. On a GPU none of it waits for a value."""

from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.gdn.params import Batch
from nibtile.runtime.slots import redirected


class Spans(NamedTuple):
    """One entry for each of some sequences."""

    numbers: Tensor
    starts: Tensor  # among the B * T rows
    lengths: Tensor  # 0 for one that is skipped
    sources: Tensor  # where its first state is, or -1 if it is skipped

    def pick(self, which: Tensor | slice) -> "Spans":
        return Spans(*(field[which] for field in self))


def boundaries_of(cu_seqlens: Tensor | None, out: Tensor) -> Tensor:
    """A dense batch counts as B packed sequences."""
    batch, tokens = out.shape[:2]
    if cu_seqlens is None:
        return torch.arange(batch + 1, device=out.device) * tokens
    return cu_seqlens.long().clamp(0, tokens).cummax(0).values


def spans_of(batch: Batch) -> Spans:
    edges, numbers = boundaries_of(batch.cu_seqlens, batch.out), torch.arange(batch.sequences, device=batch.out.device)
    if batch.slots is None or batch.final is None:
        return Spans(numbers, edges[:-1], edges.diff(), numbers)
    slots, lengths = batch.slots.long(), edges.diff()
    if batch.drafts:
        columns = 0 if batch.accepted is None else batch.accepted.long().clamp(1, batch.drafts) - 1
        slots, lengths = slots[numbers, columns], lengths.clamp(max=batch.drafts)
    valid = (slots >= 0) & (slots < len(batch.final))
    return Spans(numbers, edges[:-1], lengths * valid, slots.where(valid, -1))


def gather(source: Tensor, rows: Tensor, live: Tensor) -> Tensor:
    """Rows of `[B, T, ...]` in float32, and zeros where they are not live."""
    values = source[rows // source.shape[1], rows % source.shape[1]].float()
    if source.is_cuda or not live.all():
        values.masked_fill_(~live.view(*live.shape, *[1] * (source.ndim - 2)), 0)
    return values


def first_states(batch: Batch, spans: Spans, shape: tuple[int, ...]) -> Tensor:
    """New, contiguous and float32. That of a skipped sequence may hold anything."""
    if batch.source is None or len(batch.source) == 0:
        return torch.zeros(len(spans.numbers), *shape, dtype=torch.float32, device=batch.out.device)
    return batch.source.index_select(0, spans.sources.clamp(min=0)).float().contiguous()


def keep_states(batch: Batch, spans: Spans, states: Tensor, token: int | None = None) -> None:
    """Store the sequences' last states, or those after one `token` of a draft."""
    if batch.final is None or len(batch.final) == 0:
        return
    states = states.to(batch.final.dtype)
    if batch.slots is None:
        batch.final.index_copy_(0, spans.numbers, states)
        return
    slots = spans.sources if token is None else batch.slots[spans.numbers, token].where(spans.lengths > token, -1)
    source, slots, any_valid = redirected(slots, len(batch.final))
    batch.final[slots] = states[source].where(any_valid, batch.final[slots[:1]])
