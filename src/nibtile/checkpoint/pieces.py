"""The matrices that a checkpoint's weights hold, one or many to a tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nibtile.checkpoint.weights import Weight
from nibtile.fp4 import FP4Tensor
from nibtile.fp8.tensor import FP8Tensor


@dataclass(frozen=True)
class Piece:
    """A weight, or some rows of one expert's share of it."""

    weight: Weight
    expert: int | None = None
    rows: tuple[int | None, ...] = (None,)  # a slice's arguments
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *others = self.weight.shape[self.expert is not None :][:: -1 if self.transposed else 1]
        return len(range(rows)[slice(*self.rows)]), *others

    @property
    def group(self) -> int:
        """The columns that share an FP8 scale."""
        return min(self.weight.block[not self.transposed], self.shape[1])

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self._cut(self.weight.dense(dtype, self.expert))

    def fp4(self) -> FP4Tensor:
        whole, rows = self.weight.fp4(self.expert), slice(*self.rows)
        return FP4Tensor(whole.codes[rows], whole.scales[rows], whole.format, whole.global_scale)

    def fp8(self) -> FP8Tensor:
        codes = self._cut(self.weight.data.read(self.expert).view(torch.uint8))
        weight = FP8Tensor(codes, self.row_scales(), self.group)
        if ((codes & 0x7F) == 0x7F).any() or not weight.scales.isfinite().all():
            raise self.weight.fault("holds NaN or infinite values")
        return weight if self.weight.kept is None else _share_of(weight, *self.weight.kept)

    def row_scales(self) -> Tensor:
        """FP8's, with a row for each of the matrix's."""
        (grid,), axis = self.weight.block_scales(self.expert), int(self.transposed)
        return self._cut(grid.index_select(axis, torch.arange(self.weight.shape[axis - 2]) // self.weight.block[axis]))

    def _cut(self, values: Tensor) -> Tensor:
        return (values.T if self.transposed else values)[slice(*self.rows)].contiguous()


def _share_of(weight: FP8Tensor, axis: int, runs: tuple[range, ...]) -> FP8Tensor:
    kept = torch.cat([torch.arange(run.start, run.stop) for run in runs])
    if axis == 0:
        return FP8Tensor(weight.codes[kept], weight.scales[kept], weight.group)
    if weight.scales.shape[1] == 1:
        return FP8Tensor(weight.codes[:, kept], weight.scales, len(kept))
    group = math.gcd(weight.group, *(edge for run in runs for edge in (run.start, run.stop)))
    return FP8Tensor(weight.codes[:, kept], weight.scales[:, kept[::group] // weight.group], group)


@dataclass(frozen=True)
class Matrix:
    """What compressed-tensors stores as one layer. Only an expert's bias is listed: a Linear's needs no moving."""

    name: str  # in the checkpoint, without ".weight"
    values: Piece
    bias: Piece | None = None
