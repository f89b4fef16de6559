"""The triton tier."""

from nibtile.fp4.kernels.backward.dispatch import linear_backward, moe_backward
from nibtile.fp4.kernels.dispatch import dequantize, linear, matmul, moe, quantize
from nibtile.fp4.kernels.gating import gating as activate

__all__ = ["activate", "dequantize", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]
