"""The hopper tier."""

from nibtile.fp4.tiers.hopper.ops import linear, matmul, moe, moe_backward

__all__ = ["linear", "matmul", "moe", "moe_backward"]
