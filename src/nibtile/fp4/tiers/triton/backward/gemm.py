"""a @ weight, which sums over an FP4 weight's rows.

Dequantising tile by tile, as `fp4.tiers.triton.gemm` does, runs at a third of the speed of a dense GEMM. So for bf16
the weight is dequantised first, some matrices at a time, where enough rows share it. Otherwise a tensor scale for each
row lies along the sum, so it goes into the A operand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dequantize import residual_scale, take_term
from nibtile.fp4.common.operand import as_operand, as_vector, k_alignment, load_vector
from nibtile.fp4.common.routing import Routes
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.triton.backward.weight import PANEL, SPAN, dense_weight, load_values
from nibtile.fp4.tiers.triton.gemm import tile_origin
from nibtile.fp4.tiers.triton.heuristics import DEQUANTIZED_VALUES, DgradConfig
from nibtile.runtime.integers import ceil_div, row_passes
from nibtile.runtime.kernels.arguments import at, moved, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


@triton.jit(do_not_specialize=["m", "first", "last", "k"])
def _dgrad_kernel(
    a: tl.tuple,
    weight: "tl.tensor | tl.tuple",
    scale: "tl.tuple | None",
    table: "tl.tensor | None",
    order: "tl.tensor | None",
    out: tl.tensor,
    m: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    TERMS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    k = k // ALIGN * ALIGN
    batch, first_row, first_column = tile_origin(tl.program_id(0), m, k, BLOCK_M, SPAN)
    if table is not None:  # the rows are `routing`'s, and `m` only bounds its tiles
        if first_row >= tl.load(table) * BLOCK_M:
            return
        entry = table + 1 + first_row // BLOCK_M * 3
        batch, first_row, m = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if (batch < first) | (batch >= last):
        return
    rows, step = first_row + tl.arange(0, BLOCK_M), first_column // SPAN
    sources = rows if order is None else tl.load(order + rows, mask=rows < m, other=0)
    a = moved(a, (sources[:, None],))

    acc, columns = tl.zeros((BLOCK_M, SPAN), tl.float32), first_column + tl.arange(0, SPAN)[None, :]
    for panel in range(tl.cdiv(n, PANEL)):
        if FORMAT is None:
            down = panel * PANEL + tl.arange(0, PANEL)[:, None]
            addresses = weight + ((batch - first).to(tl.int32) * n + down) * k + columns
            values = tl.load(addresses, mask=(down < n) & (columns < k), other=0.0)
        else:
            values = load_values(weight, batch, panel, step, n, k, CAPABILITY)
        inner = panel * PANEL + tl.arange(0, PANEL)[None, :]
        inside = (rows[:, None] < m) & (inner < n)
        x = tl.load(at(a, (0, inner)), mask=inside, other=0.0)
        if ROW_SCALES:
            x *= load_vector(scale, inner, n, batch)
        if TERMS == 1:
            acc = tl.dot(x.to(tl.bfloat16), values, acc)
        else:
            rest, step_acc = x.to(tl.float32), tl.zeros_like(acc)
            for _term in tl.static_range(TERMS):
                term, rest = take_term(rest)
                step_acc = tl.dot(term, values, step_acc)
            acc += step_acc

    if FORMAT is not None:
        acc *= residual_scale(FORMAT, tl.bfloat16)
    if scale is not None and not ROW_SCALES:
        acc *= tl.load(scale[0])
    tl.store(out + rows.to(tl.int64)[:, None] * k + columns, acc, (rows[:, None] < m) & (columns < k))


def dgrad_gemm(
    a: Tensor, weight: FP4Operand, out: Tensor, config: DgradConfig, routes: Routes | None = None, gathers: bool = False
) -> None:
    """Fill a dense `out [M, K]` from `a [M, N]`. `routes` and `gathers` are as in `gemm`."""
    (rows, k), n, table, order = out.shape, a.shape[1], None, None
    if routes is not None:
        table, order, rows = routes.table, routes.tokens if gathers else None, routes.most_tiles * config.block_m

    def multiply(matrices: slice, values: object, scale: Tensor | None, format: str | None) -> None:
        launch(
            _dgrad_kernel,
            (ceil_div(rows, config.block_m) * ceil_div(k, SPAN.value),),
            *(strided(a), values, as_vector(scale), table, order, out, rows, matrices.start, matrices.stop, n, k),
            FORMAT=format,
            ROW_SCALES=scale is not None and scale.ndim > 0,
            TERMS=_TERMS[a.dtype],
            ALIGN=k_alignment(k),
            BLOCK_M=config.block_m,
            num_warps=config.warps,
            num_stages=config.stages,
        )

    if not config.dequantizes_first:
        multiply(slice(0, len(weight.codes)), as_operand(weight, k), weight.global_scale, weight.format)
    elif routes is None:
        torch.mm(a, dense_weight(weight, slice(0, 1), n, k)[0], out=out)
    else:
        for matrices in row_passes(len(weight.codes), n * k, DEQUANTIZED_VALUES):
            multiply(matrices, dense_weight(weight, matrices, n, k), None, None)
