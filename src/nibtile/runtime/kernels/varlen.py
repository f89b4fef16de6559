"""Finding a program's tile among packed sequences. `runtime.varlen` explains the slots."""

import triton
import triton.language as tl


@triton.jit
def find_tile(
    boundaries: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    slot: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the slot's sequence, its first row, and the row past the sequence's last.

    The sequence is -1 before the first boundary and `sequences` past the last. An empty slot starts at or past its
    end. Whatever the boundaries hold, rows that lie before the end lie inside the tensor.
    """
    low, high = -1, sequences + 1
    start, end = 0, tokens * ROWS_PER_TOKEN
    while high - low > 1:
        middle = (low + high) // 2
        edge = tl.minimum(tl.maximum(tl.load(boundaries + middle), 0), tokens).to(tl.int32) * ROWS_PER_TOKEN
        if edge // TILE + middle + 1 <= slot:
            low, start = middle, edge
        else:
            high, end = middle, edge
    tile = tl.minimum(slot - (start // TILE + low + 1), end // TILE + 1)
    return low, start + tile * TILE, end
