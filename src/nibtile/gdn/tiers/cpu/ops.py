"""The tier's function for each op."""

from nibtile.gdn.tiers.cpu.layer import conv, norm
from nibtile.gdn.tiers.cpu.recurrence import recurrent_rule

chunked_rule = recurrent_rule

__all__ = ["chunked_rule", "conv", "norm", "recurrent_rule"]
