"""The triton tier."""

from nibtile.fp4.kernels.dispatch import dequantize, linear, matmul, moe, quantize

__all__ = ["dequantize", "linear", "matmul", "moe", "quantize"]
