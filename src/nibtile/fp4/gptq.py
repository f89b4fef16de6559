"""GPTQ: rounding a weight's columns in turn, each making up for the errors of those before it.

With a Hessian H = R R^T, R upper triangular, a row's error d costs |R^T d|^2. Term j of that involves only the columns
up to j, so each column can be rounded to keep its own term least. A block's scale is chosen along with its codes.
"""

import torch
from torch import Tensor

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.params import GptqBlockParams, gptq_block_op
from nibtile.fp4.tensor import FP4Tensor


class Gptq:
    """For the weights that share an input. Raises `torch.linalg.LinAlgError` unless `hessian` is positive definite."""

    def __init__(self, hessian: Tensor, format: str) -> None:
        size = BLOCK_SIZES[format]
        # The strongest inputs go first, so that the weakest take the errors. Blocks stay whole, as the format needs.
        energy = hessian.diagonal().view(-1, size)
        self._blocks = energy.sum(1).argsort(descending=True, stable=True)
        within = energy[self._blocks].argsort(dim=1, descending=True, stable=True)
        self._columns, self._format = (self._blocks[:, None] * size + within).flatten(), format

        backwards = self._columns.flip(0)
        self._factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
        diagonal = self._factor.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(0, 0, 2).movedim(2, 0)
        identity = torch.eye(size, dtype=hessian.dtype, device=hessian.device)
        self._inverses = torch.linalg.solve_triangular(diagonal, identity, upper=True).contiguous()

    def solve(self, right: Tensor) -> Tensor:
        """The Hessian's inverse times `right`."""
        half = torch.linalg.solve_triangular(self._factor, right[self._columns], upper=True)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=False)[self._columns.argsort()]

    def quantize(self, weight: Tensor, global_scale: Tensor | None) -> FP4Tensor:
        """`weight` is float32 `[N, K]`, and finite."""
        size, rest = BLOCK_SIZES[self._format], weight.T[self._columns].contiguous()  # a block gives way to its error
        if global_scale is not None:
            rest /= global_scale
        codes = torch.empty_like(rest, dtype=torch.uint8)
        scales, errors = codes.new_empty(len(self._blocks), len(weight)), torch.empty_like(rest[:size])
        for number, inverse in enumerate(self._inverses):
            done, block = slice(number * size), slice(number * size, (number + 1) * size)
            carried = self._factor[done, block].T @ rest[done]
            wanted = torch.addmm(rest[block], inverse.T, carried)
            gptq_block_op(GptqBlockParams(wanted, inverse, self._format, codes[block], scales[number], errors))
            torch.mm(inverse.T, errors.sub_(carried), out=rest[block])
        codes, scales = codes[self._columns.argsort()], scales[self._blocks.argsort()]
        pairs = codes[0::2] | codes[1::2] << 4
        return FP4Tensor(pairs.T.contiguous(), scales.T.contiguous(), self._format, global_scale)
