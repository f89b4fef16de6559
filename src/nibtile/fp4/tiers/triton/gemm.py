"""left @ weight.T for an FP4 weight, which is decoded tile by tile on its way to the 16-bit tensor cores.

The left operand is dense, or dense and quantised here, or FP4 itself. A dense one that the tensor cores' type cannot
hold goes as two or three bf16 terms that add up to it exactly. With few rows the time goes into reading and decoding
the weight, so tiles are narrow and deep, and K is split until all processors are busy. With many rows, tall tiles
share each decoded weight among more of them. `tuning.product_config` has the sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dense_rows import term_count
from nibtile.fp4.common.dequantize import decode, shortfall, take_term
from nibtile.fp4.common.epilogue import finish
from nibtile.fp4.common.operand import Operand, depth_alignment, load_tile, load_vector
from nibtile.fp4.common.rounding import quantize_tile
from nibtile.fp4.common.routing import Routes
from nibtile.fp4.formats import RULES
from nibtile.fp4.tiers.triton.heuristics import ProductConfig
from nibtile.fp4.tiers.triton.split_k import Ending, batch_strides, keep
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import await_inputs, launch

# Neighbouring programs walk this many row tiles before the next feature tile, so that both operands stay in L2.
_ROW_GROUP = tl.constexpr(8)


@triton.jit
def tile_origin(
    program: tl.tensor,
    row_count: tl.tensor,
    feature_count: tl.tensor,
    ROW_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's matrix, first row and first feature."""
    row_tiles, feature_tiles = tl.cdiv(row_count, ROW_TILE), tl.cdiv(feature_count, FEATURE_TILE)
    batch, tile = program // (row_tiles * feature_tiles), program % (row_tiles * feature_tiles)
    group_start, within = tile // (_ROW_GROUP * feature_tiles) * _ROW_GROUP, tile % (_ROW_GROUP * feature_tiles)
    group_size = tl.minimum(row_tiles - group_start, _ROW_GROUP)
    return batch.to(tl.int64), (group_start + within % group_size) * ROW_TILE, within // group_size * FEATURE_TILE


@triton.jit
def _dot(left: tl.tensor, weight: tl.tensor, sums: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if TRANSPOSED:
        return tl.dot(weight, tl.trans(left), sums)
    else:
        return tl.dot(left, tl.trans(weight), sums)


@triton.jit(do_not_specialize=["row_count", "depth"])
def _product_kernel(
    left: "tl.tensor | tl.tuple",
    left_strides: tl.tuple,
    weight: tl.tuple,
    table: "tl.tensor | None",
    order: "tl.tensor | None",
    parts: "tl.tensor | None",
    out: tl.tensor,
    out_strides: tl.tuple,
    left_scale: "tl.tuple | None",
    weight_scale: "tl.tuple | None",
    bias: "tl.tuple | None",
    row_count: tl.tensor,
    feature_count: tl.tensor,
    depth: tl.tensor,
    LEFT_FORMAT: tl.constexpr,
    LEFT_LAYOUT: tl.constexpr,
    LEFT_RULE: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    TERMS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROW_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    CAPABILITY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    depth = depth // ALIGN * ALIGN

    batch, first_row, first_feature = tile_origin(tl.program_id(0), row_count, feature_count, ROW_TILE, FEATURE_TILE)
    if table is not None:  # the rows are `routing`'s, and `row_count` only bounds its tiles
        if first_row >= tl.load(table) * ROW_TILE:
            return
        entry = table + 1 + first_row // ROW_TILE * 3
        batch, first_row, row_count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    rows = first_row + tl.arange(0, ROW_TILE)
    features = first_feature + tl.arange(0, FEATURE_TILE)
    steps, split, splits = tl.cdiv(depth, DEPTH_TILE), tl.program_id(1), tl.num_programs(1)

    if LEFT_LAYOUT is None:
        sources = rows if order is None else tl.load(order + rows, mask=rows < row_count, other=0)
        left += batch * left_strides[0] + sources.to(tl.int64)[:, None] * left_strides[1]
    row_scales = None
    if LEFT_RULE is not None and left_scale is not None:
        row_scales = load_vector(left_scale, rows[:, None], row_count)

    sums = tl.zeros((FEATURE_TILE, ROW_TILE) if TRANSPOSED else (ROW_TILE, FEATURE_TILE), tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        words, scales = load_tile(
            weight, batch, features, feature_count, step, depth, FORMAT, LAYOUT, DEPTH_TILE, ALIGN
        )
        values = decode(words, scales, FORMAT, DTYPE, CAPABILITY)

        if LEFT_LAYOUT is None:
            columns = step * DEPTH_TILE + tl.arange(0, DEPTH_TILE)[None, :]
            inside = rows[:, None] < row_count
            if ALIGN % DEPTH_TILE:
                inside &= columns < depth
            x = tl.load(left + columns.to(tl.int64) * left_strides[2], mask=inside, other=0.0)
            if LEFT_RULE is not None:
                _, _, x = quantize_tile(x, row_scales, LEFT_FORMAT, LEFT_RULE)
        else:
            left_words, left_scales = load_tile(
                left, batch, rows, row_count, step, depth, LEFT_FORMAT, LEFT_LAYOUT, DEPTH_TILE, ALIGN
            )
            x = decode(left_words, left_scales, LEFT_FORMAT, DTYPE, CAPABILITY)

        if TERMS == 1:
            sums = _dot(x, values, sums, TRANSPOSED)
        else:
            # Tensor cores truncate as they add, which float32 results would show over a long K: start each step anew.
            rest, step_sums = x.to(tl.float32), tl.zeros_like(sums)
            for _term in tl.static_range(TERMS):
                term, rest = take_term(rest)
                step_sums = _dot(term, values, step_sums, TRANSPOSED)
            sums += step_sums

    sums *= shortfall(FORMAT, DTYPE) * (1.0 if LEFT_LAYOUT is None else shortfall(LEFT_FORMAT, DTYPE))
    if TRANSPOSED:
        rows, features = rows[None, :], features[:, None]
    else:
        rows, features = rows[:, None], features[None, :]
    if parts is None:
        finish(sums, out, out_strides, left_scale, weight_scale, bias, batch, rows, features, row_count, feature_count)
    else:
        keep(sums, parts, batch, rows, features, row_count, feature_count)


def product(
    left: Tensor | Operand,
    activations: str | None,
    left_scale: Tensor | None,
    weight: Operand,
    bias: Tensor | None,
    out: Tensor,
    config: ProductConfig,
    routes: Routes | None = None,
    gathers: bool = False,
) -> None:
    """Fill `out [L, M, N]`. A dense `left [L, M, K]` is first quantised to `activations`, if that names a format.

    With `routes`, L is 1, K is not split, and each row meets its expert's matrix. If it `gathers`, `left` holds tokens.
    """
    gpu, (batch, rows, features) = gpu_of(out.device), out.shape
    depth = 2 * left.codes.shape[2] if isinstance(left, Operand) else left.shape[2]
    table = order = None
    if routes is not None:
        table, order, rows = routes.table, routes.tokens if gathers else None, routes.most_tiles * config.row_tile
    terms, in_fp16 = 1, False
    left_arguments: tuple[object, object]
    left_format: str | None
    if isinstance(left, Operand):
        left_arguments, left_format, left_layout = (left.arguments(), (0, 0, 0)), left.format, left.layout
    else:
        left_arguments, left_format, left_layout = (left, batch_strides(left)), activations, None
        if activations is None:
            terms = term_count(left.dtype, weight.format)
            in_fp16 = terms == 1 and left.dtype == torch.float16

    ending = Ending(out, left_scale, weight.global_scale, bias, config.splits)
    launch(
        _product_kernel,
        (batch * ceil_div(rows, config.row_tile) * ceil_div(features, config.feature_tile), config.splits),
        gpu,
        *(*left_arguments, weight.arguments(), table, order, ending.parts, *ending.arguments, rows, features, depth),
        LEFT_FORMAT=left_format,
        LEFT_LAYOUT=left_layout,
        LEFT_RULE=None if activations is None else RULES[activations][0],
        FORMAT=weight.format,
        LAYOUT=weight.layout,
        DTYPE=tl.float16 if in_fp16 else tl.bfloat16,
        TERMS=terms,
        ALIGN=depth_alignment(depth),
        ROW_TILE=config.row_tile,
        FEATURE_TILE=config.feature_tile,
        DEPTH_TILE=config.depth_tile,
        TRANSPOSED=config.transposed,
        CAPABILITY=gpu.capability,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    ending.sum_splits()
