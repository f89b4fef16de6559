"""FP4 tensors that only tests need."""

import torch

from nibtile import fp4
from nibtile.fp4.fragments import to_fragments
from nibtile.fp4.packed import as_packed
from nibtile.fp4.params import FP4Operand


def in_fragments(weight):
    """Packed as on Hopper, on any device."""
    codes, scales = to_fragments(weight.codes, weight.scales, weight.format)
    return as_packed(weight.shape, FP4Operand(codes, scales, weight.format, "fragments", weight.global_scale))


def every_code_and_scale(format, device):
    """`[256, 32]`: row r has scale byte r, and each code once in a low nibble and once in a high one."""
    low = torch.arange(16, dtype=torch.uint8, device=device)
    scales = torch.arange(256, dtype=torch.uint8, device=device)[:, None].repeat(1, 2 if format == "nvfp4" else 1)
    return fp4.FP4Tensor((low + 16 * low.roll(5)).repeat(256, 1), scales, format)


EXPERT_KINDS = [
    *({"activation": each} for each in ("gelu", "gelu_tanh", "relu")),
    {"activation": "relu2", "gated": False},
    {"limit": (1.5, 0.75)},
    {"activation": "clamped_swiglu", "limit": 2},
    {"weigh_inputs": True},
]
