"""Varlen: cutting packed sequences into tiles without reading their boundaries on the host.

N + 1 boundaries cut the rows into N + 2 segments: the rows before the first boundary, the N sequences, and the rows
past the last boundary. Segment s, starting at row r, owns the tile slots from `r // tile + s` on. That leaves room for
all its tiles and needs no prefix sum, so a slot finds its segment by one binary search. At most one slot a segment
stays empty. `runtime.kernels.varlen` does the same search inside a kernel.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def slot_count(rows: int, sequences: int, tile: int) -> int:
    return rows // tile + sequences + 2


class Tiles(NamedTuple):
    sequence: Tensor  # [tiles], 0 for the two outer segments
    rows: Tensor  # [tiles, tile], clamped into the tensor
    owned: Tensor  # [tiles, tile]: the row is this tile's to write
    live: Tensor  # [tiles, tile]: the row is owned and in a sequence
    end: Tensor  # [tiles]: the row past the segment's last

    def part(self, start: int, count: int) -> "Tiles":
        return Tiles(*(field[start : start + count] for field in self))

    def add_into(self, zeroed: Tensor, values: Tensor) -> None:
        """Write `values [tiles, tile, ...]` to the owned rows of `zeroed [rows, ...]`.

        The other rows add an exact zero, where selecting them away would need their number on the host.
        """
        owned = self.owned.view(*self.owned.shape, *[1] * (values.ndim - 2))
        zeroed.index_add_(0, self.rows.flatten(), values.to(zeroed.dtype).where(owned, 0).flatten(0, 1))


def cut_tiles(boundaries: Tensor, rows: int, tile: int) -> Tiles:
    """Cut `rows` (at least one) into tiles that restart at each boundary."""
    device, sequences = boundaries.device, boundaries.shape[0] - 1
    inner = boundaries.long().clamp(0, rows).cummax(0).values
    edges = torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), rows)])
    first_slots = edges[:-1] // tile + torch.arange(sequences + 2, device=device)
    slots = torch.arange(slot_count(rows, sequences, tile), device=device)
    segment = torch.searchsorted(first_slots, slots, right=True) - 1
    start, end = edges[segment] + (slots - first_slots[segment]) * tile, edges[segment + 1]
    if not boundaries.is_cuda:  # no graph to capture, so the empty slots can go
        used = start < end
        segment, start, end = segment[used], start[used], end[used]
    in_sequence = (segment > 0) & (segment <= sequences)
    tile_rows = start[:, None] + torch.arange(tile, device=device)
    owned = tile_rows < end[:, None]
    sequence = (segment - 1).where(in_sequence, 0)
    return Tiles(sequence, tile_rows.clamp(max=rows - 1), owned, owned & in_sequence[:, None], end)
