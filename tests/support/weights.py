"""FP4 tensors made from bytes, without the quantiser."""

import torch

from nibtile import fp4


def random_weight(rows, depth, format, device, global_scale=0.37):
    """Uniform codes, under scales that span a factor of 64 around 1."""
    codes = torch.randint(0, 256, (rows, depth // 2), dtype=torch.uint8, device=device)
    if format == "mxfp4":
        return fp4.FP4Tensor(codes, torch.randint_like(codes[:, : depth // 32], 124, 131), format)
    return fp4.FP4Tensor(codes, torch.randint_like(codes[:, : depth // 16], 0x20, 0x51), format, global_scale)


def every_code_and_scale(format, device):
    """`[256, 32]`: row r has scale byte r, and each code once in a low nibble and once in a high one."""
    low = torch.arange(16, dtype=torch.uint8, device=device)
    scales = torch.arange(256, dtype=torch.uint8, device=device)[:, None].repeat(1, 2 if format == "nvfp4" else 1)
    return fp4.FP4Tensor((low + 16 * low.roll(5)).repeat(256, 1), scales, format)
