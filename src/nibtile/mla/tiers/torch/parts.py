"""Joining partial results."""

import math

from nibtile.mla.params import MergeParams
from nibtile.runtime.integers import row_passes


def merge(params: MergeParams) -> None:
    outs, lses, out, lse = params
    parts, rows, width = outs.shape
    for some in row_passes(rows, parts * width):
        empty = lses[:, some].isinf()
        logs = lses[:, some].masked_fill(empty, -math.inf)
        lse[some] = logs.logsumexp(0)
        out[some] = (outs[:, some] * logs.softmax(0)[..., None]).masked_fill_(empty[..., None], 0).sum(0)
