"""Which rows of which sequence a program's chunk covers."""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.varlen import find_tile
from nibtile.runtime.varlen import slot_count


def chunk_slots(out: Tensor, cu_seqlens: Tensor | None, chunk_size: int) -> tuple[int, tuple[Tensor | None, int, int]]:
    """The number of slots to launch for `out [B, T, ...]`, and the first three arguments of `locate_chunk`."""
    batch, tokens = out.shape[:2]
    if cu_seqlens is None:
        return batch * ceil_div(tokens, chunk_size), (None, batch, tokens)
    sequences = cu_seqlens.shape[0] - 1
    return slot_count(tokens, sequences, chunk_size), (cu_seqlens.contiguous(), sequences, tokens)


@triton.jit
def locate_chunk(
    cu_seqlens: "tl.tensor | None", sequences: tl.tensor, tokens: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the chunk's batch entry and first token, how many rows it writes, and how many of those it computes."""
    if cu_seqlens is None:
        chunks = tl.cdiv(tokens, CHUNK)
        batch, first = slot // chunks, slot % chunks * CHUNK
        owned = tokens - first
        live = owned
    else:
        sequence, first, end = find_tile(cu_seqlens, sequences, tokens, slot, 1, CHUNK)
        batch, owned = 0, end - first
        live = tl.where((sequence >= 0) & (sequence < sequences), owned, 0)
    return tl.cast(batch, tl.int64), first.to(tl.int64), owned, live


@triton.jit
def slot_of(
    cu_seqlens: "tl.tensor | None", tokens: tl.tensor, sequence: tl.tensor, first: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """Of the sequence's chunk whose first token is `first`. Its later chunks have the slots that follow."""
    return first // CHUNK + (sequence * tl.cdiv(tokens, CHUNK) if cu_seqlens is None else sequence + 1)


@triton.jit
def state_offsets(values: tl.tensor, keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Hopper's backward keeps S^T in squares of 8. One register of a warp holds one, so it is stored as it lies."""
    return (values // 8 * (8 * K) + values % 8 * 8) + (keys // 8 * 64 + keys % 8)
