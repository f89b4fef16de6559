"""FP4 tensors made from bytes, without the quantiser."""

import torch

from nibtile import fp4
from nibtile.fp4.fragments import to_fragments
from nibtile.fp4.packed import as_packed


def random_weight(rows, depth, format, device, global_scale=0.37):
    """Uniform codes, under scales that span a factor of 64 around 1."""
    codes = torch.randint(0, 256, (rows, depth // 2), dtype=torch.uint8, device=device)
    if format == "mxfp4":
        return fp4.FP4Tensor(codes, torch.randint_like(codes[:, : depth // 32], 124, 131), format)
    return fp4.FP4Tensor(codes, torch.randint_like(codes[:, : depth // 16], 0x20, 0x51), format, global_scale)


def random_experts(experts, hidden, width, format, device):
    """`gate_up` and `down`, scaled to keep rows near 1. For NVFP4 each row of each expert has its own tensor scale."""
    for features, depth in (2 * width, hidden), (hidden, width):
        codes = torch.randint(0, 256, (experts, features, depth // 2), dtype=torch.uint8, device=device)
        if format == "mxfp4":
            middle = 126 - depth.bit_length() // 2
            yield fp4.FP4Tensor(codes, torch.randint_like(codes[..., : depth // 32], middle - 1, middle + 2), format)
        else:
            scale = (0.5 + torch.rand(experts, features, device=device)) / (3 * depth**0.5)
            yield fp4.FP4Tensor(codes, torch.randint_like(codes[..., : depth // 16], 0x30, 0x41), format, scale)


def in_fragments(weight):
    """Packed as on Hopper, on any device."""
    codes, scales = to_fragments(weight.codes, weight.scales, weight.format)
    return as_packed(weight.shape, (codes, scales, weight.format, "fragments", weight.global_scale))


def every_code_and_scale(format, device):
    """`[256, 32]`: row r has scale byte r, and each code once in a low nibble and once in a high one."""
    low = torch.arange(16, dtype=torch.uint8, device=device)
    scales = torch.arange(256, dtype=torch.uint8, device=device)[:, None].repeat(1, 2 if format == "nvfp4" else 1)
    return fp4.FP4Tensor((low + 16 * low.roll(5)).repeat(256, 1), scales, format)
