"""The tier's function for each op."""

from nibtile.gdn.tiers.torch.backward import rule_backward
from nibtile.gdn.tiers.torch.layer import conv, conv_backward, norm, norm_backward
from nibtile.gdn.tiers.torch.rule import chunked_rule
from nibtile.gdn.tiers.torch.solve import cumsum, kkt, solve_tril

recurrent_rule = chunked_rule  # its chunks shrink to the sequences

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
