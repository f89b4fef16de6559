"""The hopper tier. A function that returns NotImplemented leaves its call to the triton tier."""

from nibtile.fp4.tiers.hopper.ops import linear, matmul, moe, moe_backward

__all__ = ["linear", "matmul", "moe", "moe_backward"]
