"""The triton tier."""

from nibtile.fp4.common.activation import swiglu as activate
from nibtile.fp4.tiers.triton.backward.ops import linear_backward, moe_backward
from nibtile.fp4.tiers.triton.ops import dequantize, linear, matmul, moe, quantize

__all__ = ["activate", "dequantize", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]
