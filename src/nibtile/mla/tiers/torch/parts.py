"""Joining partial results."""

import math

from torch import Tensor

from nibtile.runtime.integers import row_passes
from nibtile.runtime.library import plain_torch


@plain_torch
def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    parts, rows, width = outs.shape
    for some in row_passes(rows, parts * width):
        empty = lses[:, some].isinf()
        logs = lses[:, some].masked_fill(empty, -math.inf)
        lse[some] = logs.logsumexp(0)
        out[some] = (outs[:, some] * logs.softmax(0)[..., None]).masked_fill_(empty[..., None], 0).sum(0)
