"""The torch tier. It works on a few MiB of rows at a time, so no dense copy of a weight ever exists."""

from nibtile.fp4.portable.experts import activate, moe, moe_backward
from nibtile.fp4.portable.products import dequantize, linear, linear_backward, matmul
from nibtile.fp4.portable.quantizer import quantize

__all__ = ["activate", "dequantize", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]
