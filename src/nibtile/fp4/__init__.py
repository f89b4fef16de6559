"""FP4 quantisation and GEMMs, in the NVFP4 and MXFP4 formats."""

from nibtile.fp4 import layouts
from nibtile.fp4.api import linear, matmul, moe, quantize
from nibtile.fp4.packed import PackedFP4Tensor, pack, unpack
from nibtile.fp4.tensor import FP4Tensor

# Pickles name these two by their public path, which outlives any move of a private module.
FP4Tensor.__module__ = pack.__module__ = __name__

__all__ = ["FP4Tensor", "PackedFP4Tensor", "layouts", "linear", "matmul", "moe", "pack", "quantize", "unpack"]
