"""The gated delta rule, with a gate for each head or for each channel (KDA), and the rest of its layer."""

from nibtile.gdn.api.kda import chunk_kda, fused_recurrent_kda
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
    "chunk_kda",
    "chunk_local_cumsum",
    "chunk_scaled_dot_kkt_fwd",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_rms_norm",
    "solve_tril",
]
