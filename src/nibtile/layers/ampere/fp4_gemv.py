"""A bf16 row times packed FP4 weights, as `triton/gemv.py` describes.

A CTA takes 16 features, and its warps share out K in steps of 128. Its weights have usually come before x has, so each
instruction after the wait delays the next kernel: a tenth more of them cost a decode step about 3%.

A CTA whose sums are not finite does everything again, with the step of `ptx.py` that takes any x.

The values here are scalars that differ by thread.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.activation import activate
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.fragments import UNIT
from nibtile.layers.ampere.copies import COMMIT, Inputs, copy_weights, copy_x, features_of, locate_thread, places_of
from nibtile.layers.ampere.heuristics import parts_and_splits, warps_and_depth
from nibtile.layers.ampere.mainloop import mainloop, unknown_zero
from nibtile.layers.triton.gemv import Gemv, Place, launch_gemv, load_addends, load_constants, store_result, wait
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.gluon import IN_ORDER, barrier, barrier_all, from_lane, run_ptx

_REGISTERS = 64  # on Hopper. Other GPUs' code would spill without 16 more.
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _across_warps(thread: gl.tensor, FIRST: gl.constexpr, WARPS: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """The sum of what that thread of each warp left in its place for scales."""
    at, total = places_of(thread, 0, CFG)[2], -0.0
    for warp in gl.static_range(FIRST, FIRST + WARPS):
        total += gl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=f,r", [at + 128 * warp], gl.float32, False, 1)
    return total


@gluon.jit
def _result(inputs: gl.tuple, thread: gl.tensor, constants: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """In the first warp."""
    if CFG.mode == "summed":
        return _across_warps(thread, 0, CFG.parts * CFG.splits, CFG)
    else:
        norm = 1.0 if inputs.norm is None else gl.rsqrt(_across_warps(2, 0, CFG.splits, CFG) / CFG.k + inputs.eps)
        parts: gl.tuple = ()
        for part in gl.static_range(CFG.parts):
            factor, bias = constants[part]
            parts += (_across_warps(thread, part * CFG.splits, CFG.splits, CFG) * (norm * factor) + bias,)
        return activate(parts[0], parts[1] if CFG.gated else 1.0, CFG) if CFG.mode == "gated" else parts[0]


@gluon.jit
def _run(
    inputs: gl.tuple,
    out: gl.tensor,
    place: gl.tuple,
    threads: gl.tuple,
    RAISES_CODES: gl.constexpr,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tensor:
    """All of a CTA's work. Returns whether its sums were finite."""
    # Rows of one word a thread. Nothing else uses shared memory, so the ring is at its start.
    ring = gl.allocate_shared_memory(gl.float32, [CFG.depth * CFG.stage // CFG.threads // 4, CFG.threads], _PLAIN)
    for turn in gl.static_range(CFG.depth):
        copy_weights(inputs, place, threads, turn, CFG)
    features, inside = features_of(place, threads.pair, threads.lane, CFG)
    constants: gl.tuple = ()
    for part in gl.static_range(CFG.parts if CFG.mode == "gated" else 1):
        index = gl.to_tensor(part) if CFG.mode == "gated" else place.index
        own = Place(place.row, place.source, index, place.expert, place.first, place.exists)
        constants += (load_constants(inputs.factors, inputs.biases, own, features, inside, CFG),)
    wait(CFG, PDL)
    for turn in gl.static_range(CFG.depth):
        copy_x(inputs, place, threads, turn, CFG)
        run_ptx(COMMIT)
    weights, addend = load_addends(inputs.routing_weights, inputs.residual, place, features, inside, CFG)
    run_ptx(IN_ORDER)  # ptxas would load the residual last, and spill
    acc, squares = mainloop(inputs, place, threads, constants[0], weights, RAISES_CODES, CFG)

    # Lanes 0 and 1 pass on their features' sums, and the others the squares. Gluon's own sums take up to six barriers.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [CFG.threads // 32], [0])
    is_finite = gl.abs(acc) < float("inf")
    if inputs.norm is not None:
        for bit in gl.static_range(5):
            squares += from_lane(squares, threads.number ^ 1 << bit)
        acc = gl.where(threads.lane < 2, acc, squares)
    ring.index(10).store(gl.full([CFG.threads], acc, gl.float32, LAYOUT))
    are_finite = barrier_all(is_finite)
    if threads.number < 32:
        result = _result(inputs, threads.number, constants, CFG)
        own_features = gl.full([CFG.threads], features, gl.int32, LAYOUT)  # only thread 0 would store a scalar
        store_result(result, addend, inputs.scale, out, place, own_features, inside, CFG)
    return are_finite


@gluon.jit
def _fp4_gemv_kernel(
    x: gl.tensor,
    norm: "gl.tensor | None",
    datas: gl.tuple,
    scales: gl.tuple,
    factors: "gl.tuple | None",
    biases: "gl.tuple | None",
    ids: "gl.tensor | None",
    routing_weights: "gl.tensor | None",
    residual: "gl.tensor | None",
    out: gl.tensor,
    eps: gl.tensor,
    scale: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    inputs = Inputs(x, norm, datas, scales, factors, biases, routing_weights, residual, eps, scale)
    place, threads = locate_thread(ids, 0, CFG, PDL)
    if CFG.mode == "gated" and ids is not None:
        if not place.exists:
            return
    if not _run(inputs, out, place, threads, False, CFG, PDL):
        barrier()
        _run(inputs, out, *locate_thread(ids, unknown_zero(), CFG, False), True, CFG, False)


def is_in_pairs(rows: Tensor) -> bool:
    """Whether they are bf16, and start at multiples of 4 bytes."""
    return (
        rows.dtype == torch.bfloat16
        and rows.stride(-1) == 1
        and (rows.data_ptr() | 2 * sum(rows.stride()[:-1])) % 4 == 0
    )


def fp4_gemv(call: Gemv) -> None:
    """For an x and a norm's weight that `is_in_pairs`."""
    matrix, gpu = call.matrices[0], gpu_of(call.x.device)
    units, (warps, depth) = ceil_div(matrix.k, UNIT), warps_and_depth(call, gpu)
    parts, splits = parts_and_splits(call, warps, ceil_div(units, 2))
    rounds = ceil_div(call.choices, parts) if call.mode == "summed" else 1
    steps, threads = ceil_div(units, 2 * splits), 32 * parts * splits
    stage = threads * (44 if call.norm is None else 52)
    launch_gemv(
        _fp4_gemv_kernel,
        call,
        16,
        parts * splits,
        registers=_REGISTERS + 16 * gpu.has_only_mma_sync,
        format=matrix.format,
        capability=gpu.capability,
        units=units,
        unit_scales=UNIT * UNIT // BLOCK_SIZES[str(matrix.format)],
        panels=0 if call.ids is None else matrix.data.shape[1],
        threads=threads,
        parts=parts,
        rounds=rounds,
        splits=splits,
        steps=steps,
        stage=stage,
        depth=min(rounds * steps, depth, gpu.shared_bytes // stage),
    )
