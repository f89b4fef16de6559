"""Loading a tile of an FP4 matrix, in any layout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nibtile.runtime.integers import round_up


class Operand(NamedTuple):
    """`codes [L, rows, K / 2]` with their scales. The tensor scale has one value or one a row."""

    codes: Tensor
    scales: Tensor
    format: str
    layout: str
    global_scale: Tensor | None

    def arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """The `operand` of `load_tile`: dense codes and scales, and their batch strides. Other views are copied."""
        codes, scales = _as_words(self.codes), _as_words(self.scales)
        if codes.shape[0] == 1:
            return codes, scales, 0, 0
        return codes, scales, codes.stride(0), scales.stride(0)


def _as_words(data: Tensor) -> Tensor:
    """Dense bytes that can be read as whole 32-bit words."""
    size = data.numel()
    if data.is_contiguous() and data.data_ptr() % 4 == 0 and size % 4 == 0:
        return data
    return data.new_empty(round_up(size, 4))[:size].view(data.shape).copy_(data)


def as_vector(values: Tensor | None) -> tuple[Tensor, int] | None:
    """A bias or a tensor scale, of one value or one a row, as `load_vector` takes it."""
    return None if values is None else (values, values.stride(0) if values.ndim else 0)


@triton.jit
def load_vector(vector: tl.tuple, indices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Float32 entries of `vector = (pointer, stride)`, and ones past its end."""
    return tl.load(vector[0] + indices.to(tl.int64) * vector[1], mask=indices < count, other=1.0).to(tl.float32)


@triton.constexpr_function
def block_size(format: str) -> int:
    return 16 if format == "nvfp4" else 32


@triton.jit
def load_tile(
    operand: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    step: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The `step`th tile along K of `rows`: words of eight codes, and scale bytes. Outside the matrix both are 0.

    `depth` is a multiple of ALIGN.
    """
    BLOCK: tl.constexpr = block_size(FORMAT)
    codes, scales, codes_stride, scales_stride = operand
    words = (codes + batch * codes_stride).to(tl.pointer_type(tl.int32))
    row, row_words, row_blocks = rows[:, None], depth // 8, depth // BLOCK
    word = step * (DEPTH_TILE // 8) + tl.arange(0, DEPTH_TILE // 8)[None, :]
    block = step * (DEPTH_TILE // BLOCK) + tl.arange(0, DEPTH_TILE // BLOCK)[None, :]

    if LAYOUT == "aiter":
        words += (row // 16 * 16).to(tl.int64) * row_words + row % 16 * 4
        words += (word // 4).to(tl.int64) * 64 + word % 4
    else:
        words += row.to(tl.int64) * row_words + word

    if LAYOUT == "aiter":
        by_row = (row // 32).to(tl.int64) * (tl.cdiv(row_blocks, 8) * 256) + row % 16 * 4 + row % 32 // 16
        by_block = (block // 8).to(tl.int64) * 256 + block % 4 * 64 + block % 8 // 4 * 2
    elif LAYOUT == "blocked":
        by_row = (row // 128).to(tl.int64) * (tl.cdiv(row_blocks, 4) * 512) + row % 32 * 16 + row % 128 // 32 * 4
        by_block = (block // 4).to(tl.int64) * 512 + block % 4
    else:
        by_row, by_block = row.to(tl.int64) * row_blocks, block
    offsets = batch * scales_stride + by_row + by_block

    words_mask, scales_mask = row < row_count, row < row_count
    if ALIGN % DEPTH_TILE:
        words_mask &= word < row_words
        scales_mask &= block < row_blocks
    tile = tl.load(words, mask=words_mask, other=0)
    if LAYOUT == "aiter" or ALIGN < 4 * BLOCK or DEPTH_TILE < 4 * BLOCK:
        # No four scales in a row are an aligned word, and only loads of words are prefetched: read each one's word.
        around = scales + (offsets // 4 * 4)[:, :, None] + tl.arange(0, 4)[None, None, :]
        around = tl.load(around, mask=scales_mask[:, :, None], other=0)
        even, odd = tl.split(tl.reshape(around, (offsets.shape[0], offsets.shape[1], 2, 2)))
        first, second = tl.split(tl.where((offsets & 1)[:, :, None] == 0, even, odd))
        return tile, tl.where((offsets & 2) == 0, first, second)
    else:
        return tile, tl.load(scales + offsets, mask=scales_mask, other=0)
