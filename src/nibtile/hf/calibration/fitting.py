"""From a layer's inputs to its FP4 weight."""

import contextlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibtile.fp4 import FP4Tensor
from nibtile.fp4.gptq import Gptq
from nibtile.runtime.integers import ceil_div

_DAMPING = 0.1  # of the Hessian's mean diagonal
# A weight takes at most this share of its correction. All of it would amplify noise from layer to layer.
_MOST_CORRECTION = 0.5
# On the original model's inputs a correction is an error. Its square may be this share of plain rounding's, both on
# those inputs and on white noise, which stands for any other text.
_CORRECTION_BUDGET = 0.25
_MARGIN = 0.9  # and all of a weight's squared error this share, which leaves room for other text
# A correction suits other text less. So it must also hold passage by passage: to this margin, in all but these few.
_PASSAGE, _PASSAGE_MARGIN, _FAILING = 32, 0.95, 0.02


class Errors(NamedTuple):
    """Sums of squares of a layer's results, on the original model's held-out inputs."""

    calibrated: float
    plain: float
    exact: float


def relative(errors: Iterable[Errors]) -> tuple[float, float]:
    """The relative L2 error of several matrices' results together: with calibration, and without."""
    calibrated, plain, exact = map(sum, zip(*errors, strict=True))
    return math.sqrt(calibrated / (exact or 1)), math.sqrt(plain / (exact or 1))


def _product(a: Tensor, b: Tensor, may_round: bool = False) -> Tensor:
    """`a.T @ b`, summed in float32."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a.T, b, out_dtype=torch.float32)
    return a.T @ b if may_round and a.dtype == torch.bfloat16 else a.float().T @ b.float()


def _squares(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values).cpu().double().square()


class Statistics:
    """Of one input. `exact` is that in the original model, and `actual` behind the layers that are FP4 already."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.drift = torch.zeros_like(self.hessian)  # actual^T (exact - actual)
        self.held_out: list[tuple[Tensor, Tensor]] = []

    def add(self, exact: Tensor, actual: Tensor, is_held_out: bool) -> None:
        if is_held_out:
            self.held_out.append((exact, actual))
        else:
            self.hessian += _product(actual, actual)
            self.drift += _product(actual, exact - actual, may_round=True)

    def is_finite(self) -> bool:
        parts = self.hessian.trace(), self.drift.norm(math.inf), *(each for pair in self.held_out for each in pair)
        return all(each.isfinite().all() for each in parts)


class Fitter:
    """For the weights that share an input. It uses up the statistics."""

    def __init__(self, statistics: Statistics, format: str) -> None:
        self._held_out, self._drift, hessian = statistics.held_out, statistics.drift, statistics.hessian
        self._gptq: Gptq | None = None
        if (energy := hessian.diagonal().mean()) > 0 and self._held_out:
            hessian.div_(energy), self._drift.div_(energy)
            hessian.diagonal().add_(_DAMPING)  # so a singular Hessian or a dead channel needs no care
            with contextlib.suppress(torch.linalg.LinAlgError):  # rounding has outweighed the damping
                self._gptq = Gptq(hessian, format)
        del statistics.hessian

    def fit(self, dense: Tensor, plain: FP4Tensor, dtype: torch.dtype) -> tuple[FP4Tensor, Errors]:
        """`plain` is the weight without calibration. It stays unless another beats it on the held-out inputs.

        That one must win on the original model's inputs, and on those that the layer will really get.
        """
        weight, rounded = dense.float(), plain.dequantize(dtype).float()
        by_passage = self._errors(weight, rounded)
        alone, in_place, exact = by_passage.sum(1).tolist()
        if self._gptq is not None and alone > 0:
            # The least-squares change that takes the actual inputs to the exact results.
            correction = self._gptq.solve(self._drift @ weight.T)
            moved = sum(_squares(x.float() @ correction) for x, _ in self._held_out) / alone
            size = float(max(moved, _squares(correction) / _squares(rounded.sub_(weight))))
            share = min(_MOST_CORRECTION, math.sqrt(_CORRECTION_BUDGET / size)) if size > 0 else 0
            for each in (share, share / 2, 0) if share > 0 else (0,):
                tried = self._gptq.quantize(weight + each * correction.T if each else weight, plain.global_scale)
                errors = self._errors(weight, tried.dequantize(dtype).float())
                holds = not each or (errors[0] > _PASSAGE_MARGIN * by_passage[0]).double().mean() <= _FAILING
                if holds and errors[0].sum() <= _MARGIN * alone and errors[1].sum() <= in_place:
                    return tried, Errors(errors[0].sum().item(), alone, exact)
        return plain, Errors(alone, alone, exact)

    def _errors(self, weight: Tensor, rounded: Tensor) -> Tensor:
        """`[3, passages]`, squared: the errors on the exact inputs and on the actual ones, and the exact results."""
        parts = [weight.new_zeros(3, 0)]
        for exact, actual in self._held_out:
            wanted = exact.float() @ weight.T
            misses = (torch.addmm(wanted, each.float(), rounded.T, alpha=-1).norm(dim=1) for each in (exact, actual))
            parts.append(torch.stack([*misses, wanted.norm(dim=1)]))
        squares = torch.cat(parts, 1).cpu().double().square()
        passages = ceil_div(squares.shape[1], _PASSAGE)
        return pad(squares, (0, -squares.shape[1] % _PASSAGE)).view(3, passages, _PASSAGE).sum(2)
