"""The gated delta rule."""

from nibtile.gdn.ops import (
    chunk_gated_delta_rule_fwd_kkt_solve,
    chunk_local_cumsum,
    chunk_scaled_dot_kkt_fwd,
    solve_tril,
)

__all__ = ["chunk_gated_delta_rule_fwd_kkt_solve", "chunk_local_cumsum", "chunk_scaled_dot_kkt_fwd", "solve_tril"]
