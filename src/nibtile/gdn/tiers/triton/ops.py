"""The tier's function for each op."""

from nibtile.gdn.tiers.triton.backward.conv import conv_backward
from nibtile.gdn.tiers.triton.backward.norm import norm_backward
from nibtile.gdn.tiers.triton.backward.rule import rule_backward
from nibtile.gdn.tiers.triton.chunk_cumsum import cumsum
from nibtile.gdn.tiers.triton.chunked import chunked_rule
from nibtile.gdn.tiers.triton.gated_norm import norm
from nibtile.gdn.tiers.triton.kkt_solve import kkt
from nibtile.gdn.tiers.triton.recurrence import recurrent_rule
from nibtile.gdn.tiers.triton.short_conv import conv
from nibtile.gdn.tiers.triton.tril_solve import solve_tril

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
