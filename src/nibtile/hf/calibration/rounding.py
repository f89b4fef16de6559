"""Which of a plan's matrices are still to be quantised, and what has become of the others."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nibtile.checkpoint.pieces import Matrix
from nibtile.fp4 import FP4Tensor
from nibtile.hf.calibration.fitting import Errors, Fitter, Statistics
from nibtile.hf.fp4.plan import Plan

Pair = tuple[Tensor, Tensor]  # a dense weight for the original model's stream, and one for the quantised model's
Keep = Callable[[Matrix, FP4Tensor], None]


class Rounder:
    """`keep` gets each calibrated weight as soon as it is final."""

    def __init__(self, plan: Plan, device: torch.device, dtype: torch.dtype, keep: Keep) -> None:
        self._plan, self._device, self._dtype, self._keep = plan, device, dtype, keep
        self._fresh = {each.name for layer in plan.layers.values() for each in layer if plan.rounds(each)}
        self._drafts: dict[str, tuple[Matrix, FP4Tensor, FP4Tensor]] = {}  # with calibration, and without
        self.errors: dict[str, Errors] = {}  # by matrix
        self.largest_inputs: dict[str, float] = {}  # likewise

    def is_pending(self, matrix: Matrix) -> bool:
        return matrix.name in self._fresh and matrix.name not in self.errors

    def dense(self, matrix: Matrix) -> Tensor:
        return self._plan.read(matrix, self._device)[0].to(self._dtype)

    def pairs(self, matrices: Sequence[Matrix], statistics: Statistics | None) -> list[Pair]:
        """Of matrices that share an input. With its statistics they are calibrated, and with none left as stored."""
        pairs = self.draft(matrices, statistics)
        self.commit()
        return pairs

    def draft(self, matrices: Sequence[Matrix], statistics: Statistics | None) -> list[Pair]:
        """As `pairs`, but not final until `commit`."""
        if statistics is None:
            return [(dense, dense) for dense in map(self.dense, matrices)]
        if not statistics.is_finite():
            raise ValueError(
                f"the inputs of {matrices[0].name} overflow or hold NaN in {self._dtype}, so it cannot be calibrated"
            )
        fitter, pairs = Fitter(statistics, self._plan.formats[matrices[0].name]), []
        for matrix in matrices:
            plain, dense = self._plan.values_of(matrix, self._device)
            assert isinstance(plain, FP4Tensor)
            assert dense is not None
            weight, self.errors[matrix.name] = fitter.fit(dense, plain, self._plan.source.dtype)
            self._drafts[matrix.name] = matrix, weight, plain
            pairs.append((dense.to(self._dtype), weight.dequantize(self._dtype)))
        return pairs

    def uncalibrated(self, matrix: Matrix) -> Tensor:
        draft = self._drafts.get(matrix.name)
        return self.dense(matrix) if draft is None else draft[2].dequantize(self._dtype)

    def commit(self, reverts: bool = False) -> None:
        """Makes the drafts final, or the uncalibrated weights in their place."""
        for name, (matrix, weight, plain) in self._drafts.items():
            self._keep(matrix, plain if reverts else weight)
            if reverts:
                self.errors[name] = self.errors[name]._replace(calibrated=self.errors[name].plain)
        self._drafts.clear()

    def note_inputs(self, matrices: Sequence[Matrix], x: Tensor, replaces: bool = False) -> None:
        largest = torch.stack(x.aminmax()).abs().max().item()
        for name in self._fresh.intersection(each.name for each in matrices):
            self.largest_inputs[name] = max(largest, 0 if replaces else self.largest_inputs.get(name, 0))
