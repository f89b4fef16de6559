"""The torch tier. It works on a few MiB of rows at a time, so no dense copy of a weight ever exists."""

from nibtile.fp4.tiers.torch.experts import activate, moe, moe_backward
from nibtile.fp4.tiers.torch.gemm import dequantize, linear, linear_backward, matmul
from nibtile.fp4.tiers.torch.quantizer import quantize

__all__ = ["activate", "dequantize", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]
