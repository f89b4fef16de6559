"""A row times dense or FP8 weights, as `gemv.py` describes. A router's last CTA also chooses the experts.

A CTA takes four rows of the weights, and each thread 16 bytes of each at a step, so its share of x serves all four.
Four steps are in flight: 32 KiB a CTA, with five CTAs on an SM. Of FP8 a thread takes 8 bytes. A CTA that sums experts
takes four rows of each, two steps at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.common.activation import activate
from nibtile.layers.params import Router
from nibtile.layers.triton.gemv import (
    Gemv,
    is_inside,
    launch_gemv,
    load_addends,
    load_constants,
    locate,
    store_result,
    wait,
    weigh,
)
from nibtile.layers.triton.matrices import pick, pick_pointer, scale_rows, widened
from nibtile.layers.triton.routing import choose_experts, routing_config
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.counting import arrives_last

_ROWS, _DEPTH, _WARPS = 4, 4, 4


@triton.jit
def _load_scales(scales: tl.tensor, live: tl.tensor, STEP: tl.constexpr, CFG: tl.constexpr) -> tl.tensor:
    """One for every eight columns. It is loaded as two halves, by which Triton sees that threads go along K."""
    tl.static_assert(scales.dtype.element_ty == tl.float32)
    halves = tl.arange(0, CFG.block_k // 4)[None, None, :]
    firsts = STEP * CFG.block_k + halves // 2 * 8
    places = scales.to(tl.pointer_type(tl.uint16)) + (firsts // CFG.group * 2 + halves % 2)
    both = tl.load(places, mask=live & (firsts < CFG.k), other=0).to(tl.uint32)
    low, high = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], CFG.block_k // 8, 2)))
    return (low | high << 16).to(tl.float32, bitcast=True)


@triton.jit
def _load_weights(
    rows: tl.tensor, scales: tl.tensor, norm: "tl.tensor | None", live: tl.tensor, STEP: tl.constexpr, CFG: tl.constexpr
) -> tl.tuple:
    columns = STEP * CFG.block_k + tl.arange(0, CFG.block_k)[None, None, :]
    # A thread takes as many values as of x, or they would change hands. Triton drops a hint, but follows this.
    places = rows + (columns // 8 * 8 + columns % 8) * CFG.data_by_k
    weights = tl.load(places, mask=live & (columns < CFG.k), other=0.0, cache_modifier=".cg")
    gains = 1.0 if norm is None else tl.load(norm + columns, mask=columns < CFG.k, other=0.0)
    return weights, gains, _load_scales(scales, live, STEP, CFG) if CFG.group else 1.0


@triton.jit
def _load_x(x: tl.tensor, STEP: tl.constexpr, CFG: tl.constexpr) -> tl.tensor:
    columns = STEP * CFG.block_k + tl.arange(0, CFG.block_k)[None, None, :]
    return tl.load(x + columns, mask=columns < CFG.k, other=0.0)


@triton.jit
def _in_threads(values: tl.tensor) -> tl.tensor:
    """Sums of eight neighbours, which one thread holds."""
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 8, 8)), 3)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def _join_parts(acc: tl.tensor, part: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    if CFG.mode == "gated":
        up = 1.0
        if CFG.gated:
            acc, up = tl.reduce((tl.where(part == 0, acc, 0.0), tl.where(part == 1, acc, 0.0)), 0, _add, keep_dims=True)
        acc = activate(acc, up, CFG)
    elif CFG.mode == "summed":
        acc = tl.sum(acc, 0, keep_dims=True)
    return acc


@triton.jit
def _dense_gemv_kernel(
    x: tl.tensor,
    norm: "tl.tensor | None",
    datas: tl.tuple,
    scales: "tl.tuple | None",
    factors: "tl.tuple | None",
    biases: "tl.tuple | None",
    ids: "tl.tensor | None",
    routing_weights: "tl.tensor | None",
    residual: "tl.tensor | None",
    out: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    counters: "tl.tensor | None",
    score_bias: "tl.tensor | None",
    new_ids: "tl.tensor | None",
    new_weights: "tl.tensor | None",
    ROUTING: tl.constexpr,
    CFG: tl.constexpr,
    CAPABILITY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    part = tl.arange(0, CFG.parts)[:, None, None]
    place = locate(ids, tl.program_id(0), part, CFG, PDL)
    row, source, index, expert, first, exists = place
    if CFG.mode == "gated" and ids is not None:
        if not exists:
            return
    features = first + tl.arange(0, CFG.block_n)[None, :, None]
    inside = is_inside(index, features, CFG)
    live = inside & exists if CFG.mode == "summed" else inside
    rows = pick_pointer(datas, index, CFG) + expert * pick(CFG.data_by_expert, index)
    rows += features.to(tl.int64) * pick(CFG.data_by_feature, index)
    own_scales = scale_rows(scales, index, expert, features, CFG)

    weights: tl.tuple = ()
    for step in tl.static_range(CFG.depth):
        weights += (_load_weights(rows, own_scales, norm, live, step, CFG),)
    constants = load_constants(factors, biases, place, features, inside, CFG)
    wait(CFG, PDL)
    x += source * CFG.x_stride
    inputs: tl.tuple = ()
    for step in tl.static_range(CFG.depth):
        inputs += (_load_x(x, step, CFG),)
    routing_weight, addend = load_addends(routing_weights, residual, place, features, inside, CFG)

    acc, squares = 0.0, 0.0
    for step in tl.static_range(CFG.steps):
        values = inputs[step].to(tl.float32)
        if norm is not None:
            squares += _in_threads(values * values)
            values *= weights[step][1].to(tl.float32) + CFG.offset
        acc += _in_threads(widened(weights[step][0], CAPABILITY).to(tl.float32) * values) * weights[step][2]
        if step + CFG.depth < CFG.steps:
            weights += (_load_weights(rows, own_scales, norm, live, step + CFG.depth, CFG),)
            inputs += (_load_x(x, step + CFG.depth, CFG),)
    acc = tl.sum(acc, 2, keep_dims=True)
    if norm is not None:
        acc *= tl.rsqrt(tl.sum(tl.reshape(squares, (CFG.block_k // 8,)), 0) / CFG.k + eps)
    acc = _join_parts(weigh(acc, constants, routing_weight, place, CFG), part, CFG)
    store_result(acc, addend, scale, out, place, features, inside, CFG)
    if counters is not None:
        if arrives_last(counters + row, CFG.tiles):
            choose_experts(out + row * CFG.out_stride, score_bias, new_ids, new_weights, row, ROUTING)


def _tiling(call: Gemv) -> tuple[int, int, int, int]:
    """The warps, a step's features and columns, and the steps in flight."""
    k = call.matrices[0].k
    sums = call.mode == "summed"
    most = max(1, _WARPS // call.parts) if sums else _WARPS // 2 if call.tokens > 2 else _WARPS
    splits = tile_for(ceil_div(k, 256), 1, most)
    block_k = min(256 * splits, tile_for(k, 16, 2**30))
    if sums:  # Each expert has its own warps, which so read one id, and use their x for four features.
        return call.parts * splits, _ROWS, block_k, _DEPTH // 2
    return splits, _ROWS // call.parts, block_k, _DEPTH


def dense_gemv(call: Gemv, routed: tuple[Router, Tensor, Tensor, Tensor] | None = None) -> None:
    """`routed` makes the result a router's logits. It has a zero counter for each row, then the ids and weights."""
    warps, block_n, block_k, depth = _tiling(call)
    steps = ceil_div(call.matrices[0].k, block_k)
    others: tuple[object, ...] = (None,) * 5
    if routed is not None:
        router, counters, ids, weights = routed
        others = counters, router.score_bias, ids, weights, routing_config(router, call.matrices[0].n)
    depth = min(steps, depth)
    launch_gemv(_dense_gemv_kernel, call, block_n, warps, *others, block_k=block_k, steps=steps, depth=depth)
