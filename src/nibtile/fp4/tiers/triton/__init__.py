"""The triton tier."""

from nibtile.fp4.tiers.triton.backward.ops import linear_backward, moe_backward
from nibtile.fp4.tiers.triton.ops import activate, dequantize, linear, matmul, moe, quantize

__all__ = ["activate", "dequantize", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]
