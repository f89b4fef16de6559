"""transformers models on nibtile: faster layers, FP4 weights, and the checkpoints that hold them."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError('nibtile.hf needs transformers: in a clone, pip install ".[hf]"', name="transformers")

from nibtile.checkpoint.errors import CheckpointError
from nibtile.hf.fp4.loading import from_pretrained
from nibtile.hf.fp4.recipe import FP4Config
from nibtile.hf.layers.switching import accelerate, restore
from nibtile.hf.report import Report

__all__ = ["CheckpointError", "FP4Config", "Report", "accelerate", "from_pretrained", "restore"]
