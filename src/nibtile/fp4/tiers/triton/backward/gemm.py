"""left @ weight, which sums over an FP4 weight's rows.

Decoding tile by tile, as `fp4.tiers.triton.gemm` does, runs at a third of the speed of a dense product. So for bf16 the
weight is decoded first, some matrices at a time, where enough rows share it. Otherwise a tensor scale for each row lies
along the sum, so it goes into the left operand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import shortfall, take_term
from nibtile.fp4.common.operand import Operand, as_vector, depth_alignment, load_vector
from nibtile.fp4.common.routing import Routes
from nibtile.fp4.tiers.triton.backward.weight import PANEL, SPAN, dense_weight, load_values
from nibtile.fp4.tiers.triton.gemm import tile_origin
from nibtile.fp4.tiers.triton.heuristics import DECODED_VALUES, BackConfig
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, row_passes
from nibtile.runtime.kernels.launch import await_inputs, launch

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


@triton.jit(do_not_specialize=["row_count", "first", "last", "depth"])
def _back_kernel(
    left: tl.tensor,
    left_strides: tl.tuple,
    weight: "tl.tensor | tl.tuple",
    scale: "tl.tuple | None",
    table: "tl.tensor | None",
    order: "tl.tensor | None",
    out: tl.tensor,
    row_count: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    TERMS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROW_TILE: tl.constexpr,
    CAPABILITY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    depth = depth // ALIGN * ALIGN
    batch, first_row, first_column = tile_origin(tl.program_id(0), row_count, depth, ROW_TILE, SPAN)
    if table is not None:  # the rows are `routing`'s, and `row_count` only bounds its tiles
        if first_row >= tl.load(table) * ROW_TILE:
            return
        entry = table + 1 + first_row // ROW_TILE * 3
        batch, first_row, row_count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if (batch < first) | (batch >= last):
        return
    rows, step = first_row + tl.arange(0, ROW_TILE), first_column // SPAN
    sources = rows if order is None else tl.load(order + rows, mask=rows < row_count, other=0)
    left += sources.to(tl.int64)[:, None] * left_strides[0]

    sums, columns = tl.zeros((ROW_TILE, SPAN), tl.float32), first_column + tl.arange(0, SPAN)[None, :]
    for panel in range(tl.cdiv(features, PANEL)):
        if FORMAT is None:
            down = panel * PANEL + tl.arange(0, PANEL)[:, None]
            addresses = weight + ((batch - first).to(tl.int32) * features + down) * depth + columns
            values = tl.load(addresses, mask=(down < features) & (columns < depth), other=0.0)
        else:
            values = load_values(weight, batch, panel, step, features, depth, FORMAT, LAYOUT, ALIGN, CAPABILITY)
        inner = panel * PANEL + tl.arange(0, PANEL)[None, :]
        inside = (rows[:, None] < row_count) & (inner < features)
        x = tl.load(left + inner.to(tl.int64) * left_strides[1], mask=inside, other=0.0)
        if ROW_SCALES:
            x *= load_vector(scale, inner, features, batch)
        if TERMS == 1:
            sums = tl.dot(x.to(tl.bfloat16), values, sums)
        else:
            rest, step_sums = x.to(tl.float32), tl.zeros_like(sums)
            for _term in tl.static_range(TERMS):
                term, rest = take_term(rest)
                step_sums = tl.dot(term, values, step_sums)
            sums += step_sums

    if FORMAT is not None:
        sums *= shortfall(FORMAT, tl.bfloat16)
    if scale is not None and not ROW_SCALES:
        sums *= tl.load(scale[0])
    tl.store(out + rows.to(tl.int64)[:, None] * depth + columns, sums, (rows[:, None] < row_count) & (columns < depth))


def product_back(
    left: Tensor, weight: Operand, out: Tensor, config: BackConfig, routes: Routes | None = None, gathers: bool = False
) -> None:
    """Fill a dense `out [M, K]` from `left [M, N]`. `routes` and `gathers` are as in `product`."""
    gpu, (rows, depth), features, table, order = gpu_of(out.device), out.shape, left.shape[1], None, None
    if routes is not None:
        table, order, rows = routes.table, routes.tokens if gathers else None, routes.most_tiles * config.row_tile

    def multiply(matrices: slice, values: object, scale: Tensor | None, format: str | None) -> None:
        launch(
            _back_kernel,
            (ceil_div(rows, config.row_tile) * ceil_div(depth, SPAN.value),),
            gpu,
            *(left, left.stride(), values, as_vector(scale), table, order, out),
            *(rows, matrices.start, matrices.stop, features, depth),
            FORMAT=format,
            LAYOUT=format and weight.layout,
            ROW_SCALES=scale is not None and scale.ndim > 0,
            TERMS=_TERMS[left.dtype],
            ALIGN=depth_alignment(depth),
            ROW_TILE=config.row_tile,
            CAPABILITY=gpu.capability,
            num_warps=config.warps,
            num_stages=config.stages,
        )

    if not config.decodes_first:
        multiply(slice(0, len(weight.codes)), weight.arguments(), weight.global_scale, weight.format)
    elif routes is None:
        torch.mm(left, dense_weight(weight, slice(0, 1), features, depth)[0], out=out)
    else:
        for matrices in row_passes(len(weight.codes), features * depth, DECODED_VALUES):
            multiply(matrices, dense_weight(weight, matrices, features, depth), None, None)
