"""Where a sequence's tokens and states are. Whatever the device's indices hold, all of it lies inside the tensors."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.params import Batch


def index_vectors(batch: Batch) -> tuple[Tensor | None, ...]:
    """cu_seqlens, slots and accepted."""
    return tuple(None if each is None else each.contiguous() for each in (batch.cu_seqlens, *batch[2:4]))


@triton.jit
def boundary(cu_seqlens: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Entry -1 is 0, and the entry past the last is `tokens`."""
    edge = tl.load(cu_seqlens + index, mask=(index >= 0) & (index <= sequences), other=0)
    return tl.where(index > sequences, tokens, tl.minimum(tl.maximum(edge, 0), tokens).to(tl.int32))


@triton.jit
def span_of(
    cu_seqlens: "tl.tensor | None", sequences: tl.tensor, tokens: tl.tensor, sequence: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch entry, the first token and the one past the last. Packed sequences -1 and N are the rows in none."""
    if cu_seqlens is None:
        batch, first, end = sequence, 0, tokens
    else:
        batch, first = 0, boundary(cu_seqlens, sequences, tokens, sequence)
        end = tl.maximum(boundary(cu_seqlens, sequences, tokens, sequence + 1), first)
    return tl.cast(batch, tl.int64), first, end


@triton.jit
def slot_at(slots: tl.tensor, index: tl.tensor, pool: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """-1 unless it is `wanted` and in the pool."""
    slot = tl.load(slots + index, mask=wanted, other=-1).to(tl.int64)
    return tl.where((slot >= 0) & (slot < pool), slot, -1)


@triton.jit
def first_slot(
    slots: "tl.tensor | None",
    accepted: "tl.tensor | None",
    sequences: tl.tensor,
    columns: tl.tensor,
    pool: tl.tensor,
    sequence: tl.tensor,
) -> tl.tensor:
    """Where the sequence's first state is, or -1 if it is skipped."""
    exists = (sequence >= 0) & (sequence < sequences)
    if slots is None:
        slot = tl.where(exists, sequence, -1).to(tl.int64)
    else:
        index = tl.cast(sequence, tl.int64) * columns
        if accepted is not None:
            index += tl.minimum(tl.maximum(tl.load(accepted + sequence, mask=exists, other=1), 1), columns) - 1
        slot = slot_at(slots, index, pool, exists)
    return slot
