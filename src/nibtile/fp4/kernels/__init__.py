"""The triton tier."""

from nibtile.fp4.kernels.dispatch import dequantize, linear, matmul, quantize

__all__ = ["dequantize", "linear", "matmul", "quantize"]
