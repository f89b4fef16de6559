"""a @ weight.T for an FP4 weight, which is dequantised tile by tile on its way to the 16-bit tensor cores.

The A operand is dense, or dense and quantised here, or FP4 itself. A dense one that the tensor cores' type cannot
hold goes as two or three bf16 terms that add up to it exactly. With few rows the time goes into reading and
dequantising the weight, so tiles are narrow and deep, and K is split until all SMs are busy. With many rows, tall tiles
share each dequantised weight among more of them. `heuristics.gemm_config` has the sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.dense_rows import term_count
from nibtile.fp4.common.dequantize import dequantize, residual_scale, take_term
from nibtile.fp4.common.operand import as_operand, load_tile, load_vector
from nibtile.fp4.common.rounding import quantize_tile
from nibtile.fp4.common.routing import Routes
from nibtile.fp4.formats import RULES
from nibtile.fp4.params import FP4Operand
from nibtile.fp4.tiers.triton.fp8_weight import round_weights
from nibtile.fp4.tiers.triton.heuristics import GemmConfig
from nibtile.fp4.tiers.triton.split_k import SplitK, batched, store_tile
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import at, moved
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait

# Neighbouring programs walk this many row tiles before the next feature tile, so that both operands stay in L2.
_ROW_GROUP = tl.constexpr(8)


@triton.jit
def tile_origin(
    program: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's matrix, first row and first feature."""
    m_tiles, n_tiles = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    batch, tile = program // (m_tiles * n_tiles), program % (m_tiles * n_tiles)
    group_start, within = tile // (_ROW_GROUP * n_tiles) * _ROW_GROUP, tile % (_ROW_GROUP * n_tiles)
    group_size = tl.minimum(m_tiles - group_start, _ROW_GROUP)
    return batch.to(tl.int64), (group_start + within % group_size) * BLOCK_M, within // group_size * BLOCK_N


@triton.jit
def _dot(a: tl.tensor, weight: tl.tensor, acc: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if TRANSPOSED:
        return tl.dot(weight, tl.trans(a), acc)
    else:
        return tl.dot(a, tl.trans(weight), acc)


@triton.jit(do_not_specialize=["m", "k"])
def _gemm_kernel(
    a: tl.tuple,
    weight: tl.tuple,
    table: "tl.tensor | None",
    order: "tl.tensor | None",
    fp8_scales: "tl.tensor | None",
    partials: "tl.tensor | None",
    args: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    A_FORMAT: tl.constexpr,
    IS_DENSE: tl.constexpr,
    A_RULE: tl.constexpr,
    DTYPE: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    k = k // weight.align * weight.align

    batch, m_start, n_start = tile_origin(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    if table is not None:  # the rows are `routing`'s, and `m` only bounds its tiles
        if m_start >= tl.load(table) * BLOCK_M:
            return
        entry = table + 1 + m_start // BLOCK_M * 3
        batch, m_start, m = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    offs_m = m_start + tl.arange(0, BLOCK_M)
    offs_n = n_start + tl.arange(0, BLOCK_N)
    steps, split, splits = tl.cdiv(k, BLOCK_K), tl.program_id(1), tl.num_programs(1)

    if IS_DENSE:
        sources = offs_m if order is None else tl.load(order + offs_m, mask=offs_m < m, other=0)
        a_rows = moved(a, (batch, sources[:, None]))
    row_scales = None
    if A_RULE is not None and args.a_scale is not None:
        row_scales = load_vector(args.a_scale, offs_m[:, None], m)

    if fp8_scales is not None:
        divisors = tl.load(fp8_scales + batch * n + offs_n, mask=offs_n < n, other=1.0)
        multipliers = (residual_scale(weight.format, DTYPE) / divisors)[:, None]

    acc = tl.zeros((BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        words, scales = load_tile(weight, batch, offs_n, n, step, k, BLOCK_K)
        values = dequantize(words, scales, weight.format, DTYPE, CAPABILITY)
        if fp8_scales is not None:
            values = round_weights(values, multipliers)

        if IS_DENSE:
            columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            inside = offs_m[:, None] < m
            if weight.align % BLOCK_K:
                inside &= columns < k
            x = tl.load(at(a_rows, (0, 0, columns)), mask=inside, other=0.0)
            if A_RULE is not None:
                _, _, x = quantize_tile(x, row_scales, A_FORMAT, A_RULE)
        else:
            a_words, a_scales = load_tile(a, batch, offs_m, m, step, k, BLOCK_K)
            x = dequantize(a_words, a_scales, A_FORMAT, DTYPE, CAPABILITY)

        if TERMS == 1:
            acc = _dot(x, values, acc, TRANSPOSED)
        else:
            # Tensor cores truncate as they add, which float32 results would show over a long K: start each step anew.
            rest, step_acc = x.to(tl.float32), tl.zeros_like(acc)
            for _term in tl.static_range(TERMS):
                term, rest = take_term(rest)
                step_acc = _dot(term, values, step_acc, TRANSPOSED)
            acc += step_acc

    if fp8_scales is not None:
        acc *= divisors[:, None] if TRANSPOSED else divisors[None, :]
    else:
        acc *= residual_scale(weight.format, DTYPE) * (1.0 if IS_DENSE else residual_scale(A_FORMAT, DTYPE))
    store_tile(acc, partials, args, (batch, offs_m, offs_n, m, n), TRANSPOSED)


def gemm(
    a: Tensor | FP4Operand,
    activations: str | None,
    a_scale: Tensor | None,
    weight: FP4Operand,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    routes: Routes | None = None,
    gathers: bool = False,
    fp8_scales: Tensor | None = None,
) -> None:
    """Fill `out [L, M, N]`. A dense `a [L, M, K]` is first quantised to `activations`, if that names a format.

    With `routes`, L is 1, K is not split, and each row meets its expert's matrix. If it `gathers`, `a` holds tokens.
    With `fp8_scales` the weight is rounded to E4M3 under them.
    """
    batch, m, n = out.shape
    k = 2 * a.codes.shape[2] if isinstance(a, FP4Operand) else a.shape[2]
    table = order = None
    if routes is not None:
        table, order, m = routes.table, routes.tokens if gathers else None, routes.most_tiles * config.block_m
    terms, in_fp16 = 1, False
    if isinstance(a, Tensor) and activations is None:
        terms = term_count(a.dtype, weight.format)
        in_fp16 = terms == 1 and a.dtype == torch.float16

    split_k = SplitK(out, a_scale, weight.global_scale, bias, config.splits)
    launch(
        _gemm_kernel,
        (batch * ceil_div(m, config.block_m) * ceil_div(n, config.block_n), config.splits),
        as_operand(a, k) if isinstance(a, FP4Operand) else batched(a),
        *(as_operand(weight, k), table, order, fp8_scales, split_k.partials, split_k.epilogue, m, n, k),
        A_FORMAT=a.format if isinstance(a, FP4Operand) else activations,
        IS_DENSE=isinstance(a, Tensor),
        A_RULE=None if activations is None else RULES[activations][0],
        DTYPE=tl.float16 if in_fp16 else tl.bfloat16,
        TERMS=terms,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        TRANSPOSED=config.transposed,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    split_k.reduce()
