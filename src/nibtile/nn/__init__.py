"""Layers that hold FP4 weights."""

from nibtile.nn.experts import FP4Experts
from nibtile.nn.linear import FP4Linear

# Pickles name these by their public path, which outlives any move of a private module.
FP4Experts.__module__ = FP4Linear.__module__ = __name__

__all__ = ["FP4Experts", "FP4Linear"]
