"""Finding a program's tile among packed sequences. `runtime.varlen` explains the slots."""

import triton
import triton.language as tl


@triton.jit
def _any(conditions: tl.tensor) -> tl.tensor:
    return tl.max(conditions.to(tl.int32), 0) != 0 if len(conditions.shape) else conditions


@triton.jit
def find_tile(
    boundaries: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    slot: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the slot's sequence, its first row, and the row past the sequence's last. `slot` may be a vector.

    The sequence is -1 before the first boundary and `sequences` past the last. An empty slot starts at or past its
    end. Whatever the boundaries hold, rows that lie before the end lie inside the tensor.
    """
    start = slot * 0
    low, high, end = start - 1, start + sequences + 1, start + tokens * ROWS_PER_TOKEN
    while _any(high - low > 1):
        middle = (low + high) // 2
        is_open = high - low > 1 if len(slot.shape) else True
        edge = tl.load(boundaries + tl.where(is_open, middle, 0))
        edge = tl.minimum(tl.maximum(edge, 0), tokens).to(tl.int32) * ROWS_PER_TOKEN
        rises = edge // TILE + middle + 1 <= slot
        low, start = tl.where(is_open & rises, middle, low), tl.where(is_open & rises, edge, start)
        high, end = tl.where(is_open & ~rises, middle, high), tl.where(is_open & ~rises, edge, end)
    tile = tl.minimum(slot - (start // TILE + low + 1), end // TILE + 1)
    return low, start + tile * TILE, end
