"""The tier's function for each op."""

from nibtile.fp4.tiers.torch.experts import moe, moe_backward
from nibtile.fp4.tiers.torch.gemm import dequantize, linear, linear_backward, matmul
from nibtile.fp4.tiers.torch.gptq import gptq_block
from nibtile.fp4.tiers.torch.quantizer import quantize

__all__ = ["dequantize", "gptq_block", "linear", "linear_backward", "matmul", "moe", "moe_backward", "quantize"]
