"""The hopper tier. A function that returns NotImplemented leaves its call to the triton tier."""

from nibtile.fp4.hopper.dispatch import linear, matmul, moe

__all__ = ["linear", "matmul", "moe"]
