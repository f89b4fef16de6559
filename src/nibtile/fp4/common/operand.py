"""Loading a tile of an FP4 matrix, in any layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.fragments import BYTE_MOVES
from nibtile.fp4.params import FP4Operand

_BYTE_MOVES = tl.constexpr(BYTE_MOVES)


class Operand(NamedTuple):
    """An `FP4Operand` as a kernel takes it: dense codes and scales, their batch strides, and compile-time facts."""

    codes: Any
    scales: Any
    strides: Any
    format: Any
    layout: Any
    align: Any  # divides K


def as_operand(operand: FP4Operand, k: int) -> Operand:
    codes, scales = operand.codes.contiguous(), operand.scales.contiguous()
    if codes.data_ptr() % 4:  # they are read as 32-bit words
        codes = codes.clone()
    strides = (0, 0) if codes.shape[0] == 1 else (codes.stride(0), scales.stride(0))
    return Operand(codes, scales, strides, *map(tl.constexpr, (operand.format, operand.layout, k_alignment(k))))


def as_vector(values: Tensor | None) -> tuple[Any, ...] | None:
    """A bias or a tensor scale of shape `()`, `[rows]` or `[L, rows]`, as `load_vector` takes it."""
    return None if values is None else (values, *(0, 0, *values.stride())[-2:])


@triton.jit
def load_vector(vector: tl.tuple, indices: tl.tensor, count: tl.tensor, batch: tl.tensor = 0) -> tl.tensor:
    """Float32 entries of `vector = (pointer, batch stride, stride)`, and ones past its end."""
    pointers = vector[0] + batch * vector[1] + indices.to(tl.int64) * vector[2]
    return tl.load(pointers, mask=indices < count, other=1.0).to(tl.float32)


@triton.constexpr_function
def block_size(format: str) -> int:
    return 16 if format == "nvfp4" else 32


@triton.jit
def word_offsets(row: tl.tensor, word: tl.tensor, row_words: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where a row's `word`th eight codes are, in 32-bit words."""
    if LAYOUT == "aiter":
        return ((row // 16 * 16).to(tl.int64) * row_words + row % 16 * 4) + ((word // 4).to(tl.int64) * 64 + word % 4)
    else:
        return row.to(tl.int64) * row_words + word


@triton.jit
def scale_offsets(row: tl.tensor, block: tl.tensor, row_blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where the scale of a row's `block`th block is, in bytes."""
    if LAYOUT == "aiter":
        start = (row // 32).to(tl.int64) * ((row_blocks + 7) // 8 * 256) + row % 16 * 4 + row % 32 // 16
        return start + ((block // 8).to(tl.int64) * 256 + block % 4 * 64 + block % 8 // 4 * 2)
    elif LAYOUT == "blocked":
        start = (row // 128).to(tl.int64) * ((row_blocks + 3) // 4 * 512) + row % 32 * 16 + row % 128 // 32 * 4
        return start + ((block // 4).to(tl.int64) * 512 + block % 4)
    else:
        return row.to(tl.int64) * row_blocks + block


@triton.jit
def load_tile(
    operand: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    m: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The `step`th tile along K of `rows`: words of eight codes, and scale bytes. Outside the matrix both are 0.

    `rows` is an aligned run.
    """
    words = (operand.codes + batch * operand.strides[0]).to(tl.pointer_type(tl.int32))
    row, word = rows[:, None], step * (BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8)[None, :]
    mask = row < m
    if operand.align % BLOCK_K:
        mask &= word < k // 8
    if operand.layout == "fragments":
        tile = _gather_words(words, row, word, k, mask)
    else:
        tile = tl.load(words + word_offsets(row, word, k // 8, operand.layout), mask=mask, other=0)
    return tile, load_scales(operand, batch, rows, m, step, k, BLOCK_K)


@triton.jit
def load_tile_as_bytes(
    operand: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    m: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same with bytes of two codes, as `tl.dot_scaled` takes them. Not for fragments."""
    row, byte = rows[:, None], step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
    mask = row < m
    if operand.align % BLOCK_K:
        mask &= byte < k // 2
    if operand.layout == "aiter":
        offsets = 4 * word_offsets(row, byte // 16 * 4, k // 8, operand.layout) + byte % 16
    else:
        offsets = row.to(tl.int64) * (k // 2) + byte
    tile = tl.load(operand.codes + batch * operand.strides[0] + offsets, mask=mask, other=0)
    return tile, load_scales(operand, batch, rows, m, step, k, BLOCK_K)


@triton.jit
def load_scales(
    operand: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    m: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    BLOCK: tl.constexpr = block_size(operand.format)
    scales, row, row_blocks = operand.scales + batch * operand.strides[1], rows[:, None], k // BLOCK
    block = step * (BLOCK_K // BLOCK) + tl.arange(0, BLOCK_K // BLOCK)[None, :]
    mask = row < m
    if operand.align % BLOCK_K:
        mask &= block < row_blocks
    if operand.layout == "fragments":
        BLOCKS: tl.constexpr = 64 // BLOCK
        scales += ((row // 64).to(tl.int64) * (tl.cdiv(k, 64) + 1) + block // BLOCKS) * (64 * BLOCKS)
        return tl.load(scales + (row % 64 // 2 * BLOCKS + block % BLOCKS) * 2 + row % 2, mask=mask, other=0)
    elif operand.layout == "aiter" and BLOCK_K == 8 * BLOCK and rows.shape[0] >= 32:
        return tl.where(mask, _load_aiter_runs(scales, rows, m, step, row_blocks), 0)
    else:
        return tl.load(scales + scale_offsets(row, block, row_blocks, operand.layout), mask=mask, other=0)


@triton.constexpr_function
def _byte_move(number: int, move: int, part: int) -> int:
    """A move's rotation (part 0) or mask (part 1). A byte that takes one move repeats it."""
    moves = _BYTE_MOVES.value[number]
    return moves[move % len(moves)][part]


@triton.jit
def _gather_words(words: tl.tensor, row: tl.tensor, word: tl.tensor, k: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Plain words from `fragments`, where their bytes lie with four lanes. This is the slow way to read them."""
    words += ((row // 64).to(tl.int64) * tl.cdiv(k, 64) + word // 8) * 512 + row % 64 // 2 * 16 + word % 8 // 2
    number, plain = word % 2 * 2 + row % 2, tl.zeros(words.shape, tl.uint32)
    for lane in tl.static_range(4):
        packed = tl.load(words + 4 * lane, mask=mask, other=0).to(tl.uint32, bitcast=True)
        pair = tl.zeros(words.shape, tl.uint32)
        for each in tl.static_range(4):
            for move in tl.static_range(2):
                turn, kept = _byte_move(each, move, 0), _byte_move(each, move, 1)
                pair |= tl.where(number == each, (packed << turn | packed >> (32 - turn) % 32) & kept, 0)
        plain |= (pair >> 6 & 7 | pair >> 12 & 8 | pair >> 18 & 0x70 | pair >> 24 & 0x80) << 8 * lane
    return plain.to(tl.int32, bitcast=True)


@triton.jit
def _load_aiter_runs(
    scales: tl.tensor, rows: tl.tensor, m: tl.tensor, step: tl.tensor, row_blocks: tl.tensor
) -> tl.tensor:
    """32 rows by 8 scales are a run of 256 bytes. Read as such they are prefetched, which single bytes are not."""
    RUNS: tl.constexpr = rows.shape[0] // 32
    first_rows = tl.min(tl.reshape(rows, (RUNS, 32)), 1)[:, None]
    starts = ((first_rows // 32).to(tl.int64) * tl.cdiv(row_blocks, 8) + step) * 256
    runs = tl.load(scales + starts + tl.arange(0, 256)[None, :], mask=first_rows < m, other=0)
    return tl.reshape(tl.permute(tl.reshape(runs, (RUNS, 4, 16, 2, 2)), 0, 4, 2, 3, 1), (32 * RUNS, 8))


def k_alignment(k: int) -> int:
    """A divisor of K that kernels are compiled for, so that they can load rows of codes and scales as vectors."""
    return 256 if k % 256 == 0 else 64 if k % 64 == 0 else 16
