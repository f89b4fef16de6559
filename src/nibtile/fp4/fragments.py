"""The private layout of packed weights: every thread's share in the order that wgmma and `mma.sync` want it.

A unit is 64 features by 64 of K, and a matrix is `[N / 64, K / 64]` units, padded with zeros. Thread `(pair, lane)` of
a warpgroup, 32 by 4, holds features `2 * pair` and `2 * pair + 1`. It has one 32-bit word for each 16 of K, made of
four of the plain layout's bytes: numbers `lane` and `lane + 4` of both features. Scales go `[pair, block, feature]`.
Nothing is lost: the layout is a permutation of bits.

A panel's scales end with one more unit, which starts with its 64 features' FP8 scales, in bf16.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.tiers.torch.fp8 import fp8_scales
from nibtile.runtime.integers import ceil_div

UNIT = 64
MAX_K = 2**22  # for the GEMMs that read this layout. It keeps their schedules within 32 bits.
# How a word gives up its four bytes. For each, a list of (left rotation, mask): together they put the byte's two codes
# in the halves of a bf16 pair, the sign at bit 15 and the magnitude at bits 6 to 8. No four rotations of that pattern
# tile a word, so one byte takes two.
BYTE_MOVES = (((0, 0x81C081C0),), ((4, 0x81C081C0),), ((10, 0x81C081C0),), ((14, 0x81808180), (6, 0x00400040)))
_PASS_UNITS = 2**12  # bounds the temporaries at about 100 MiB


def _word_bits() -> list[list[int]]:
    """For each of a word's four bytes, where in the word each of its eight bits goes."""
    places = [6, 7, 8, 15, 22, 23, 24, 31]
    return [[(at - turn) % 32 for at in places for turn, mask in moves if mask >> at & 1] for moves in BYTE_MOVES]


def _move_bits(words: Tensor, inverse: bool) -> Tensor:
    """Permute the bits of int32 words. Bits that move equally far go together."""
    masks: dict[int, int] = {}
    for plain, packed in enumerate(at for byte in _word_bits() for at in byte):
        source, target = (packed, plain) if inverse else (plain, packed)
        masks[target - source] = masks.get(target - source, 0) | 1 << target
    moved = torch.zeros_like(words)
    for distance, mask in masks.items():
        shifted = words << distance if distance >= 0 else words >> -distance
        moved |= shifted.bitwise_and_(mask - (mask >> 31 << 32))
    return moved


def _permute_words(codes: Tensor, inverse: bool) -> Tensor:
    for part in codes.view(-1, 2048).split(_PASS_UNITS):
        part.copy_(_move_bits(part.view(torch.int32), inverse).view(torch.uint8))
    return codes


def to_fragments(codes: Tensor, scales: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Plain `[..., N, K / 2]` and `[..., N, K / block]` to new uint8 `[..., N / 64, units, bytes of a unit]`."""
    *leading, n, width = codes.shape
    panels, units, blocks = ceil_div(n, UNIT), ceil_div(2 * width, UNIT), UNIT // BLOCK_SIZES[format]
    count = torch.Size(leading).numel() * panels

    def padded(data: Tensor, unit_width: int) -> Tensor:
        extra = 0, units * unit_width - data.shape[-1], 0, panels * UNIT - n
        return pad(data, extra) if any(extra) else data

    # Axes: panel, pair, feature, unit, 16 of K, 8 of K, lane.
    codes = padded(codes, 32).reshape(count, 32, 2, units, 4, 2, 4).permute(0, 3, 1, 6, 4, 5, 2)
    codes, scales = codes.clone(memory_format=torch.contiguous_format), padded(scales, blocks)
    stored = scales.new_zeros(count, units + 1, UNIT * blocks)
    by_pair = scales.reshape(count, 32, 2, units, blocks).permute(0, 3, 1, 4, 2)
    stored[:, :-1].unflatten(2, (32, blocks, 2)).copy_(by_pair)
    if units:
        stored[:, -1, : 2 * UNIT] = fp8_scales(scales, format).bfloat16().reshape(count, UNIT).view(torch.uint8)
    shape = *leading, panels
    return _permute_words(codes, inverse=False).view(*shape, units, 2048), stored.view(*shape, *stored.shape[1:])


def from_fragments(codes: Tensor, scales: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    """The inverse of `to_fragments`, for the first `n` and `k`."""
    *leading, panels, units, _ = codes.shape
    count, blocks = torch.Size(leading).numel() * panels, scales.shape[-1] // UNIT
    codes = _permute_words(codes.clone(memory_format=torch.contiguous_format), inverse=True)
    codes = codes.view(count, units, 32, 4, 4, 2, 2).permute(0, 2, 6, 1, 4, 5, 3)
    scales = scales[..., :-1, :].reshape(count, units, 32, blocks, 2).permute(0, 2, 4, 1, 3)
    return (
        codes.reshape(*leading, panels * UNIT, units * 32)[..., :n, : k // 2].contiguous(),
        scales.reshape(*leading, panels * UNIT, units * blocks)[..., :n, : k * blocks // UNIT].contiguous(),
    )
