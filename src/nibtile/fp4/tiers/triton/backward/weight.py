"""A weight's values in tiles of 64 rows by 128 of K, for GEMMs that sum over its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import dequantize, e8m0_bits, residual_scale
from nibtile.fp4.common.operand import as_operand, as_vector, block_size, load_tile, load_vector
from nibtile.fp4.fragments import BYTE_MOVES, UNIT
from nibtile.fp4.params import FP4Operand
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.minifloats import e4m3_values
from nibtile.runtime.kernels.pdl import pdl_wait

PANEL, SPAN = tl.constexpr(UNIT), tl.constexpr(2 * UNIT)
_MOVES = tl.constexpr(BYTE_MOVES)


@triton.jit
def _byte_of(words: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """The byte's two codes on a new axis, as bf16 values times 2^-126."""
    pair = tl.zeros(words.shape, tl.uint32)
    for move in tl.static_range(len(_MOVES.value[NUMBER])):
        turn, kept = _MOVES.value[NUMBER][move][0], _MOVES.value[NUMBER][move][1]
        pair |= (words << turn | words >> (32 - turn) % 32) & kept
    return tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _from_fragments(
    operand: tl.tuple, batch: tl.tensor, panel: tl.tensor, step: tl.tensor, k: tl.tensor, CAPABILITY: tl.constexpr
) -> tl.tensor:
    """The axes of the words are the pair of rows, the unit, the 16 of K and the lane."""
    BLOCKS: tl.constexpr = PANEL // block_size(operand.format)
    pairs, units = tl.arange(0, 32)[:, None, None, None], 2 * step + tl.arange(0, 2)[None, :, None, None]
    sixteens, lanes = tl.arange(0, 4)[None, None, :, None], tl.arange(0, 4)[None, None, None, :]
    places, exists = tl.cast(panel, tl.int64) * tl.cdiv(k, PANEL) + units, units < tl.cdiv(k, PANEL)
    words = (operand.codes + batch * operand.strides[0]).to(tl.pointer_type(tl.uint32))
    words = tl.load(words + places * 512 + (pairs * 16 + lanes * 4 + sixteens), mask=exists, other=0)
    scales = (operand.scales + batch * operand.strides[1]).to(tl.pointer_type(tl.uint16))
    scales += (places + panel) * (32 * BLOCKS) + (pairs * BLOCKS + sixteens * BLOCKS // 4 + 0 * lanes)
    scales = tl.load(scales, mask=exists, other=0)
    scales = tl.join(scales.to(tl.uint8), (scales >> 8).to(tl.uint8))[:, :, :, :, None, :, None]
    # Three more axes: the byte's code, the row of the pair and the 8 of K.
    codes = tl.join(tl.join(_byte_of(words, 0), _byte_of(words, 1)), tl.join(_byte_of(words, 2), _byte_of(words, 3)))
    if operand.format == "mxfp4":
        factors = (e8m0_bits(scales) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
        values = codes * tl.full((), 2.0**126, tl.bfloat16) * factors
    else:
        values = codes * (e4m3_values(scales, CAPABILITY).to(tl.float32) * 2.0**118).to(tl.bfloat16)
    return tl.reshape(tl.permute(values, 0, 5, 1, 2, 6, 3, 4), (PANEL, SPAN))


@triton.jit
def load_values(
    operand: tl.tuple,
    batch: tl.tensor,
    panel: tl.tensor,
    step: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    CAPABILITY: tl.constexpr,
) -> tl.tensor:
    """In bf16, without the tensor scale and over `residual_scale`."""
    if operand.layout == "fragments":
        return _from_fragments(operand, batch, panel, step, k, CAPABILITY)
    else:
        rows = panel * PANEL + tl.arange(0, PANEL)
        words, scales = load_tile(operand, batch, rows, n, step, k, SPAN.value)
        return dequantize(words, scales, operand.format, tl.bfloat16, CAPABILITY)


@triton.jit(do_not_specialize=["first", "n", "k"])
def _dense_weight_kernel(
    operand: tl.tuple,
    scale: "tl.tuple | None",
    out: tl.tensor,
    first: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    k = k // operand.align * operand.align
    tile, step = tl.program_id(0) // tl.cdiv(k, SPAN), tl.program_id(0) % tl.cdiv(k, SPAN)
    matrix, panel = tile // tl.cdiv(n, PANEL), tile % tl.cdiv(n, PANEL)
    batch = (first + matrix).to(tl.int64)
    values = load_values(operand, batch, panel, step, n, k, CAPABILITY)
    rows, columns = panel * PANEL + tl.arange(0, PANEL)[:, None], step * SPAN + tl.arange(0, SPAN)[None, :]
    values = values.to(tl.float32) * residual_scale(operand.format, tl.bfloat16)
    if scale is not None:
        values *= load_vector(scale, rows, n, batch)
    tl.store(out + (matrix * n + rows) * k + columns, values, mask=(rows < n) & (columns < k))


def dense_weight(weight: FP4Operand, matrices: slice, n: int, k: int) -> Tensor:
    """Some of its matrices in bf16. They have fewer than 2^31 values."""
    count = matrices.stop - matrices.start
    out = weight.codes.new_empty((count, n, k), dtype=torch.bfloat16)
    launch(
        _dense_weight_kernel,
        (count * ceil_div(n, PANEL.value) * ceil_div(k, SPAN.value),),
        *(as_operand(weight, k), as_vector(weight.global_scale), out, matrices.start, n, k),
    )
    return out
