"""FP4 tensors made from bytes, without the quantiser."""

from collections.abc import Iterator

import torch

from nibtile import fp4


def random_weight(
    rows: int, k: int, format: str, device: torch.device | str, global_scale: torch.Tensor | float | None = 0.37
) -> fp4.FP4Tensor:
    """Uniform codes, under scales that span a factor of 64 around 1."""
    codes = torch.randint(0, 256, (rows, k // 2), dtype=torch.uint8, device=device)
    if format == "mxfp4":
        return fp4.FP4Tensor(codes, torch.randint_like(codes[:, : k // 32], 124, 131), format)
    return fp4.FP4Tensor(codes, torch.randint_like(codes[:, : k // 16], 0x20, 0x51), format, global_scale)


def random_experts(
    experts: int, hidden: int, width: int, format: str, device: torch.device | str, gated: bool = True
) -> Iterator[fp4.FP4Tensor]:
    """`gate_up` and `down`, scaled to keep rows near 1. For NVFP4 each row of each expert has its own tensor scale."""
    for features, k in ((1 + gated) * width, hidden), (hidden, width):
        codes = torch.randint(0, 256, (experts, features, k // 2), dtype=torch.uint8, device=device)
        if format == "mxfp4":
            middle = 126 - k.bit_length() // 2
            yield fp4.FP4Tensor(codes, torch.randint_like(codes[..., : k // 32], middle - 1, middle + 2), format)
        else:
            scale = (0.5 + torch.rand(experts, features, device=device)) / (3 * k**0.5)
            yield fp4.FP4Tensor(codes, torch.randint_like(codes[..., : k // 16], 0x30, 0x41), format, scale)
