"""Loading a tile of an FP4 matrix, in any layout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Operand(NamedTuple):
    """`codes [L, rows, K / 2]` with their scales. The tensor scale has one value or one a row."""

    codes: Tensor
    scales: Tensor
    format: str
    layout: str
    global_scale: Tensor | None

    def arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """The `operand` of `load_tile`: dense codes and scales, and their batch strides. Other views are copied."""
        codes, scales = self.codes.contiguous(), self.scales.contiguous()
        if codes.data_ptr() % 4:  # they are read as 32-bit words
            codes = codes.clone()
        if codes.shape[0] == 1:
            return codes, scales, 0, 0
        return codes, scales, codes.stride(0), scales.stride(0)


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

    `rows` is an aligned run, and `depth` is a multiple of ALIGN.
    """
    BLOCK: tl.constexpr = block_size(FORMAT)
    codes, scales, codes_stride, scales_stride = operand
    words = (codes + batch * codes_stride).to(tl.pointer_type(tl.int32))
    scales += batch * scales_stride
    row, row_words, row_blocks = rows[:, None], depth // 8, depth // BLOCK
    word = step * (DEPTH_TILE // 8) + tl.arange(0, DEPTH_TILE // 8)[None, :]
    block = step * (DEPTH_TILE // BLOCK) + tl.arange(0, DEPTH_TILE // BLOCK)[None, :]
    words_mask, scales_mask = row < row_count, row < row_count
    if ALIGN % DEPTH_TILE:
        words_mask &= word < row_words
        scales_mask &= block < row_blocks

    if LAYOUT == "aiter":
        words += (row // 16 * 16).to(tl.int64) * row_words + row % 16 * 4
        words += (word // 4).to(tl.int64) * 64 + word % 4
    else:
        words += row.to(tl.int64) * row_words + word
    tile = tl.load(words, mask=words_mask, other=0)

    if LAYOUT == "aiter" and DEPTH_TILE == 8 * BLOCK and rows.shape[0] >= 32:
        return tile, tl.where(scales_mask, _load_aiter_runs(scales, rows, row_count, step, row_blocks), 0)
    else:
        if LAYOUT == "aiter":
            scales += (row // 32).to(tl.int64) * (tl.cdiv(row_blocks, 8) * 256) + row % 16 * 4 + row % 32 // 16
            scales += (block // 8).to(tl.int64) * 256 + block % 4 * 64 + block % 8 // 4 * 2
        elif LAYOUT == "blocked":
            scales += (row // 128).to(tl.int64) * (tl.cdiv(row_blocks, 4) * 512) + row % 32 * 16 + row % 128 // 32 * 4
            scales += (block // 4).to(tl.int64) * 512 + block % 4
        else:
            scales += row.to(tl.int64) * row_blocks + block
        return tile, tl.load(scales, mask=scales_mask, other=0)


@triton.jit
def _load_aiter_runs(
    scales: tl.tensor, rows: tl.tensor, row_count: tl.tensor, step: tl.tensor, row_blocks: tl.tensor
) -> tl.tensor:
    """32 rows by 8 scales are a run of 256 bytes. Read as such they are prefetched, which single bytes are not."""
    RUNS: tl.constexpr = rows.shape[0] // 32
    first_rows = tl.min(tl.reshape(rows, (RUNS, 32)), 1)[:, None]
    starts = ((first_rows // 32).to(tl.int64) * tl.cdiv(row_blocks, 8) + step) * 256
    runs = tl.load(scales + starts + tl.arange(0, 256)[None, :], mask=first_rows < row_count, other=0)
    return tl.reshape(tl.permute(tl.reshape(runs, (RUNS, 4, 16, 2, 2)), 0, 4, 2, 3, 1), (32 * RUNS, 8))
