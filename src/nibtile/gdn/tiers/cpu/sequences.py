"""Where a kernel finds a sequence's tokens and its states."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nibtile.gdn.params import Batch
from nibtile.gdn.tiers.torch.sequences import boundaries_of
from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import clamp, minimum
from nibtile.runtime.cpu.language import Value, constant, when


class Span(NamedTuple):
    entry: Any  # on the batch axis
    start: Any
    end: Any
    first_state: Array | None


def ready(batch: Batch) -> Batch:
    """With zeros in the rows that no sequence may reach, and boundaries that rise."""
    if batch.cu_seqlens is not None or batch.slots is not None:
        batch.out.zero_()
    return batch if batch.cu_seqlens is None else batch._replace(cu_seqlens=boundaries_of(batch.cu_seqlens, batch.out))


def span_of(batch: Any, sequence: Value) -> Iterator[Span]:
    """A loop that runs once, or not at all for a sequence that is skipped."""
    entry, start, end = sequence, constant(0, "i64"), batch.out.shape[1]
    if batch.cu_seqlens is not None:
        entry, start, end = constant(0, "i64"), batch.cu_seqlens.index(sequence), batch.cu_seqlens.index(sequence + 1)
    if batch.slots is None:
        yield Span(entry, start, end, None if batch.initial is None else batch.initial[sequence])
        return
    if _has_drafts(batch):
        drafts = batch.slots.shape[1]
        column = 0 if batch.accepted is None else clamp(batch.accepted.index(sequence), 1, drafts) - 1
        slot, end = batch.slots[sequence].index(column), minimum(end, start + drafts)
    else:
        slot = batch.slots.index(sequence)
    for state in _in_pool(batch, slot):
        yield Span(entry, start, end, state)


def state_after_token(batch: Any, sequence: Value, token: Value) -> Iterator[Array]:
    """Where it is to be kept, if anywhere."""
    if _has_drafts(batch):
        yield from _in_pool(batch, batch.slots[sequence].index(token))


def last_state(batch: Any, sequence: Value, span: Span) -> Array | None:
    if batch.final is None or _has_drafts(batch):
        return None
    return batch.final[sequence] if batch.slots is None else span.first_state


def _has_drafts(batch: Any) -> bool:
    return batch.slots is not None and len(batch.slots.shape) == 2


def _in_pool(batch: Any, slot: Value) -> Iterator[Array]:
    with when((slot >= 0) & (slot < batch.final.shape[0])):
        yield batch.final[slot]
