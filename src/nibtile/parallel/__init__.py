"""Layers, caches and sequences that are split across the ranks of a `DeviceMesh`."""

from nibtile.parallel.context import causal_conv1d, gated_delta_rule, merge
from nibtile.parallel.styles import ColwiseParallel, ExpertParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel", "causal_conv1d", "gated_delta_rule", "merge"]
