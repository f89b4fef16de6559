"""The triton tier."""

from nibtile.gdn.kernels.backward.conv import conv_backward
from nibtile.gdn.kernels.backward.norm import norm_backward
from nibtile.gdn.kernels.backward.rule import rule_backward
from nibtile.gdn.kernels.chunk_cumsum import cumsum
from nibtile.gdn.kernels.chunked import chunked_rule
from nibtile.gdn.kernels.gated_norm import norm
from nibtile.gdn.kernels.kkt_solve import kkt
from nibtile.gdn.kernels.recurrence import recurrent_rule
from nibtile.gdn.kernels.short_conv import conv
from nibtile.gdn.kernels.tril_solve import solve_tril

__all__ = [
    "chunked_rule",
    "conv",
    "conv_backward",
    "cumsum",
    "kkt",
    "norm",
    "norm_backward",
    "recurrent_rule",
    "rule_backward",
    "solve_tril",
]
