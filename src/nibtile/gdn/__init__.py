"""The gated delta rule, and the rest of its layer."""

from nibtile.gdn.api.layer import causal_conv1d, gated_rms_norm
from nibtile.gdn.api.rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from nibtile.gdn.api.solve import (
    chunk_gated_delta_rule_fwd_kkt_solve,
    chunk_local_cumsum,
    chunk_scaled_dot_kkt_fwd,
    solve_tril,
)

__all__ = [
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_gated_delta_rule_fwd_kkt_solve",
    "chunk_local_cumsum",
    "chunk_scaled_dot_kkt_fwd",
    "fused_recurrent_gated_delta_rule",
    "gated_rms_norm",
    "solve_tril",
]
