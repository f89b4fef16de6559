"""A product's left operand as dense 16-bit rows: copied, or rounded to FP4 values, or decoded from FP4.

A tile is one 16-byte load a thread, because the product waits for this kernel.
Two options serve the hopper tier:

- With two terms, each fp16 row becomes two bf16 rows that add up to it exactly.
- Reordered, every 128 columns go in the order in which wgmma meets a weight that is not packed, and the last are
  padded with zeros. There a thread holds four words of one row, and decodes nibbles i and i + 4 together: so column
  `32 * lane + 8 * word + 4 * half + i` moves to `32 * word + 8 * i + 2 * lane + half`.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import decode, shortfall, take_term
from nibtile.fp4.common.operand import Operand, as_vector, depth_alignment, load_tile, load_vector
from nibtile.fp4.common.rounding import quantize_tile
from nibtile.fp4.formats import RULES
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, round_up, row_passes
from nibtile.runtime.kernels.launch import await_inputs, launch

_ROW_TILE, _DEPTH_TILE = 4, 256
_COPY_ELEMENTS = 96 * 2**20  # at a time. With the partial sums, scratch stays under 256 MiB.


@triton.jit(do_not_specialize=["row_count", "depth"])
def _dense_rows_kernel(
    left: "tl.tensor | tl.tuple",
    strides: tl.tuple,
    left_scale: "tl.tuple | None",
    out: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    REORDERS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROW_TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    CAPABILITY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    depth = depth // ALIGN * ALIGN
    steps, row_tiles = tl.cdiv(depth, DEPTH_TILE), tl.cdiv(row_count, ROW_TILE)
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    batch, rows = (tile // row_tiles).to(tl.int64), tile % row_tiles * ROW_TILE + tl.arange(0, ROW_TILE)
    row, columns = rows.to(tl.int64)[:, None], step * DEPTH_TILE + tl.arange(0, DEPTH_TILE)[None, :]

    if LAYOUT is None:
        inside = (row < row_count) & (columns < depth)
        x = tl.load(left + row * strides[0] + columns.to(tl.int64) * strides[1], mask=inside, other=0.0)
        if RULE is not None:
            row_scales = None
            if left_scale is not None:
                row_scales = load_vector(left_scale, row, row_count)
            _, _, x = quantize_tile(x, row_scales, FORMAT, RULE)
    else:
        words, scales = load_tile(left, batch, rows, row_count, step, depth, FORMAT, LAYOUT, DEPTH_TILE, ALIGN)
        x = decode(words, scales, FORMAT, tl.bfloat16, CAPABILITY).to(tl.float32) * shortfall(FORMAT, tl.bfloat16)
        x = x.to(tl.bfloat16)

    if REORDERS:
        x = tl.permute(tl.reshape(x, (ROW_TILE * DEPTH_TILE // 128, 4, 4, 2, 4)), 0, 2, 4, 1, 3)
        x, depth = tl.reshape(x, (ROW_TILE, DEPTH_TILE)), tl.cdiv(depth, 128) * 128
    out += (batch * row_count + row) * TERMS * depth + columns
    inside = (row < row_count) & (columns < depth)
    if TERMS == 1:
        tl.store(out, x, mask=inside)
    else:
        leading, rest = take_term(x.to(tl.float32))
        tl.store(out, leading, mask=inside)
        tl.store(out + depth, rest, mask=inside)


def dense_rows(
    left: Tensor | Operand,
    activations: str | None = None,
    left_scale: Tensor | None = None,
    *,
    terms: int = 1,
    reorders: bool = False,
) -> Tensor:
    """`[L * M * terms, K]` from FP4 `[L, M, K]` or dense `[M, K]`, in bf16 unless it is a mere copy.

    A dense one is first quantised to `activations`, if that names a format. Tensor scales are left to the product.
    """
    arguments: tuple[object, object]
    format: str | None
    if isinstance(left, Operand):
        like, (batch, rows, width) = left.codes, left.codes.shape
        arguments, depth, format, layout = (left.arguments(), (0, 0)), 2 * width, left.format, left.layout
    else:
        like, batch, (rows, depth) = left, 1, left.shape
        arguments, format, layout = (left, left.stride()), activations, None
    dtype = like.dtype if format is None and terms == 1 else torch.bfloat16
    out = like.new_empty((batch * rows * terms, round_up(depth, 128) if reorders else depth), dtype=dtype)
    gpu = gpu_of(out.device)
    launch(
        _dense_rows_kernel,
        (batch * ceil_div(rows, _ROW_TILE) * ceil_div(depth, _DEPTH_TILE),),
        gpu,
        *(*arguments, None if activations is None else as_vector(left_scale), out, rows, depth),
        FORMAT=format,
        LAYOUT=layout,
        RULE=None if activations is None else RULES[activations][0],
        TERMS=terms,
        REORDERS=reorders,
        ALIGN=depth_alignment(depth),
        ROW_TILE=_ROW_TILE,
        DEPTH_TILE=_DEPTH_TILE,
        CAPABILITY=gpu.capability,
    )
    return out


def copy_passes(batch: int, rows: int, width: int, layout: str = "plain") -> Iterator[tuple[slice, slice]]:
    """The matrices and rows that `dense_rows` takes at a time."""
    for matrices in row_passes(batch, rows * width, _COPY_ELEMENTS):
        for part in row_passes(rows, width, _COPY_ELEMENTS, 1 if layout == "plain" else 128):
            yield matrices, part


def of_rows(scale: Tensor | None, rows: slice) -> Tensor | None:
    return scale if scale is None or scale.ndim == 0 else scale[rows]


def term_count(dtype: torch.dtype, weight_format: str) -> int:
    """How many dots a dense left operand of `dtype` takes. MXFP4's range needs bf16, which holds 8 bits of it."""
    if dtype == torch.float32:
        return 3
    return 2 if dtype == torch.float16 and weight_format == "mxfp4" else 1
