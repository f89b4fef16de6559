"""A batch's rows times dense or FP8 weights: several matrices that share x, or each row's expert.

With few rows the time is that of reading the weights, so tiles are narrow enough to give every SM one, and deep in K.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.activation import activate, epilogue_options
from nibtile.fp4.common.combine import combine
from nibtile.fp4.common.routing import Routes, route
from nibtile.fp4.experts import MOST_GEMV_CHOICES, Activation, expert_rows
from nibtile.layers.params import Matrix
from nibtile.layers.triton.dense_gemv import dense_gemv
from nibtile.layers.triton.gemv import gemv_moe
from nibtile.layers.triton.matrices import (
    find_matrix,
    load_by_feature,
    pick,
    pick_pointer,
    pointers_of,
    scale_rows,
    sizes_of,
    widened,
)
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

_PIPELINE_BYTES = 96 * 1024


@triton.jit(do_not_specialize=["m", "m_tiles"])
def _dense_gemm_kernel(
    x: tl.tensor,
    datas: tl.tuple,
    scales: "tl.tuple | None",
    factors: "tl.tuple | None",
    biases: "tl.tuple | None",
    table: "tl.tensor | None",
    order: "tl.tensor | None",
    residual: "tl.tensor | None",
    out: tl.tensor,
    m: tl.tensor,
    m_tiles: tl.tensor,
    scale: tl.tensor,
    CFG: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    m_tile = tl.program_id(0) % m_tiles
    index, first = find_matrix(tl.program_id(0) // m_tiles, CFG)
    expert, start, end = m_tile * 0, m_tile * CFG.block_m, m
    if table is not None:
        if m_tile >= tl.load(table):
            return
        entry = table + 1 + 3 * m_tile
        expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    rows = (start + tl.arange(0, CFG.block_m)).to(tl.int64)[:, None]
    sources = rows if order is None else tl.load(order + rows, mask=rows < end, other=0).to(tl.int64)
    features, columns = (first + tl.arange(0, CFG.block_n)).to(tl.int64)[None, :], tl.arange(0, CFG.block_k)
    inside = features < pick(CFG.sizes, index)
    if CFG.gated and not CFG.interleaved:  # a gate's feature goes beside the one that it multiplies
        features = features // 2 + features % 2 * (CFG.sizes[0] // 2)

    x += sources * CFG.x_stride + columns[None, :]
    weights = pick_pointer(datas, index, CFG) + expert.to(tl.int64) * pick(CFG.data_by_expert, index)
    weights += features * pick(CFG.data_by_feature, index) + columns[:, None] * CFG.data_by_k
    own_scales = scale_rows(scales, index, expert, features, CFG)
    acc = tl.zeros((CFG.block_m, CFG.block_n), tl.float32)
    for done in range(0, CFG.k, CFG.block_k):
        b = tl.load(weights + done * CFG.data_by_k, mask=inside & (done + columns < CFG.k)[:, None], other=0.0)
        a = tl.load(x + done, mask=(rows < end) & (done + columns < CFG.k)[None, :], other=0.0)
        if b.dtype == tl.uint8:
            b = widened(b, CAPABILITY).to(a.dtype)
        if CFG.group:  # no step spans two groups
            factor = tl.load(own_scales + done // CFG.group, mask=inside, other=0.0)
            acc += tl.dot(a, b, input_precision=CFG.precision) * factor
        else:
            acc = tl.dot(a.to(b.dtype), b, acc, input_precision=CFG.precision)
    acc *= load_by_feature(
        factors, CFG.factor_by_expert, CFG.factor_by_feature, index, expert, features, inside, 1.0, CFG
    )
    acc += load_by_feature(biases, CFG.bias_by_expert, CFG.bias_by_feature, index, expert, features, inside, 0.0, CFG)
    if CFG.gated:
        gate, up = tl.split(tl.reshape(acc, (CFG.block_m, CFG.block_n // 2, 2)))
        acc, features = activate(gate, up, CFG), first // 2 + tl.arange(0, CFG.block_n // 2)[None, :]
        inside = features < CFG.sizes[0] // 2
    elif CFG.function is not None:
        acc = activate(acc, 1.0, CFG)
    acc *= scale
    inside &= rows < end
    if residual is not None:
        acc += tl.load(residual + rows * CFG.residual_stride + features, mask=inside).to(tl.float32)
    tl.store(out + rows * CFG.out_stride + pick(CFG.columns, index) + features, acc, mask=inside)


def rows_tile(rows: int) -> int:
    return tile_for(rows, 16, 128)


def dense_gemm(
    x: Tensor,
    matrices: Sequence[Matrix],
    out: Tensor,
    *,
    residual: Tensor | None = None,
    scale: float = 1.0,
    routes: tuple[Routes, int] | None = None,
    gathers: bool = False,
    activation: Activation | None = None,
    interleaved: bool = False,
) -> None:
    """`out = residual + scale * results`. `routes` come with their tiles' rows, and `gathers` takes x by token.

    An `activation` is of one matrix's results. If they are `interleaved`, the gate's rows and the others take turns.
    """
    gpu, itemsize = gpu_of(x.device), matrices[0].data.itemsize
    block_m = rows_tile(len(out)) if routes is None else routes[1]
    m_tiles = ceil_div(len(out), block_m) if routes is None else routes[0].most_tiles
    is_wide = routes is not None or out.shape[1] >= 64 * gpu.num_sms
    block_n = 64 if is_wide or block_m > 64 else 32
    block_k = tile_for(
        matrices[0].k, 16, (512 if block_m + block_n <= 48 else 256 if block_m <= 64 else 128) // max(itemsize, 2)
    )
    block_k = math.gcd(block_k, matrices[0].group)
    stage = block_k * (block_m * max(itemsize, x.itemsize) + block_n * itemsize)
    config = kernel_config(
        **sizes_of(matrices, block_n),
        **epilogue_options(activation),
        interleaved=interleaved,
        block_m=block_m,
        block_k=block_k,
        precision=gpu.float32_dot,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
    )
    table, order = (None, None) if routes is None else (routes[0].table, routes[0].tokens if gathers else None)
    launch(
        _dense_gemm_kernel,
        (m_tiles * config.given["tiles"],),
        *(x, *pointers_of(matrices), table, order, residual, out, len(out), m_tiles, float(scale), config),
        num_warps=4,
        num_stages=max(2, min(4, min(_PIPELINE_BYTES, gpu.shared_bytes * 3 // 4) // stage)),
    )


def are_few(ids: Tensor, experts: int) -> bool:
    """For GEMVs, which multiply by an expert once for each of its tokens."""
    return (len(ids) == 1 or 2 * ids.numel() <= experts) and ids.shape[1] <= MOST_GEMV_CHOICES


def dense_moe(
    x: Tensor,
    up: Matrix,
    down: Matrix,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    out: Tensor,
    interleaved: bool = False,
) -> None:
    """`fp4.moe`, on its kernels' routing. With `interleaved`, the gate's rows and the others take turns."""
    experts, pairs = len(up.data), ids.numel()
    if are_few(ids, experts) and not interleaved and all(each.stride(-1) == 1 for each in (x, up.data, down.data)):
        return gemv_moe(dense_gemv, x, up, down, ids, weights, activation, out)
    block_m = rows_tile(expert_rows(len(ids), ids.shape[1], experts, 128))
    routes, activated, results = route(ids, experts, block_m), x.new_empty(pairs, down.k), x.new_empty(pairs, down.n)
    dense_gemm(
        x, [up], activated, routes=(routes, block_m), gathers=True, activation=activation, interleaved=interleaved
    )
    dense_gemm(activated, [down], results, routes=(routes, block_m))
    return combine(results, routes.rows, weights, out)
