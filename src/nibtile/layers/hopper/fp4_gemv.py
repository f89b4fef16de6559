"""A bf16 row times packed FP4 weights, as `triton/gemv.py` describes.

A CTA takes 16 features, and its warps share out K in steps of 128. `fp4/fragments.py` already has the codes as
`mma.sync` wants them, so each thread copies just what it will multiply, through a ring in shared memory that needs no
barrier. The ring is in PTX, since Gluon would put barriers around each copy. Loads to registers would not do: ptxas
delays them until they are needed.

A CTA whose sums are not finite does everything again, with the step that takes any x. That code comes after the exit.
Each instruction runs about once, so a jump over it would wait for L2, and cost a decode step up to 4%.

A token's experts may go in `rounds`, of one for each part. The ring runs on from round to round, so an expert with a
short K does not cost a wait for memory.

A thread's place is `[part, warp, pair, lane]`. Its values are scalars that differ by thread.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.activation import activate
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.fragments import UNIT
from nibtile.layers.hopper.fp4_gemv_ptx import HEADROOM, copy_ptx, step_ptx
from nibtile.layers.triton.gemv import (
    Gemv,
    Place,
    is_inside,
    launch_gemv,
    load_addends,
    load_constants,
    locate,
    store_result,
    weigh,
)
from nibtile.layers.triton.matrices import pick
from nibtile.runtime.device import Gpu, gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.gluon import barrier, barrier_all, from_lane, run_ptx, shared_start, special_register
from nibtile.runtime.kernels.pdl import pdl_wait_only

_REGISTERS = 64
_ROUND_STEPS = 0.5  # what a round costs beside its steps
_RESTORE = gl.constexpr(2.0**HEADROOM)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# This only signals to a profiler, but ptxas moves nothing past it. It would load the residual last, and spill.
_IN_ORDER = gl.constexpr("pmevent 0;")
_COMMIT = gl.constexpr("cp.async.commit_group;")


class _Thread(NamedTuple):
    number: gl.tensor
    part: gl.tensor
    warp: gl.tensor  # of its part
    pair: gl.tensor
    lane: gl.tensor  # of its pair's four


class _Inputs(NamedTuple):
    x: gl.tensor
    norm: "gl.tensor | None"
    datas: gl.tuple
    scales: gl.tuple
    factors: "gl.tuple | None"
    biases: "gl.tuple | None"
    routing_weights: "gl.tensor | None"
    residual: "gl.tensor | None"
    eps: gl.tensor
    scale: gl.tensor


@gluon.jit
def _zero() -> gl.tensor:
    """Not even ptxas knows it. So a loop from it is not unrolled, and an address with it holds no register before."""
    return gl.num_programs(1) - 1


@gluon.jit
def _locate(ids: "gl.tensor | None", zero: gl.tensor, CFG: gl.constexpr, PDL: gl.constexpr) -> gl.tuple:
    """With several rounds, each lane gets the place of one choice."""
    thread = special_register("tid.x") + zero
    part = (thread.to(gl.uint32) // (32 * CFG.splits)).to(gl.int32) & CFG.parts - 1
    threads = _Thread(thread, part, thread >> 5 & CFG.splits - 1, thread >> 2 & 7, thread & 3)
    return locate(ids, gl.program_id(0) + zero, thread & 31 if CFG.rounds > 1 else part, CFG, PDL), threads


@gluon.jit
def _features(place: gl.tuple, pair: gl.tensor, lane: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Lanes 0 and 1 have one each, and whether it is in the matrix."""
    features = place.first + 2 * pair + lane
    return features, (lane < 2) & is_inside(place.index, features, CFG)


@gluon.jit
def _in_round(place: gl.tuple, part: gl.tensor, round: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    if CFG.rounds == 1:
        return place
    else:
        choice = round * CFG.parts + part
        expert = from_lane(gl.where(place.exists, place.expert, -1).to(gl.int32), choice)
        source = place.row * CFG.choices + gl.minimum(choice, CFG.choices - 1)
        return Place(place.row, source, place.index, gl.maximum(expert, 0).to(gl.int64), place.first, expert >= 0)


@gluon.jit
def _places(thread: gl.tensor, turn: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """A stage has, for each thread, 16 bytes of each unit, then 8 of x, 4 of scales and 8 of any norm's weight."""
    start = shared_start() + turn % CFG.depth * CFG.stage
    return start + 16 * thread, start + 32 * CFG.threads + 8 * thread, start + 40 * CFG.threads + 4 * thread


@gluon.jit
def _copy_row(
    target: gl.tensor, row: gl.tensor, blocks: gl.tensor, threads: gl.tuple, step: gl.tensor, CFG: gl.constexpr
) -> None:
    """Of x or of the norm's weight: the two pairs that the instruction wants of this thread."""
    _, _, warp, pair, lane = threads
    block = (step * CFG.splits + warp) * 8 + pair
    operands = target, row + (block * 16 + lane * 2), blocks - block
    gl.inline_asm_elementwise(copy_ptx(4, 0, 0, 0, 4, 16, 0), "=r,r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def _split(turn: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Its round and its step."""
    return (0, turn) if CFG.rounds == 1 else (turn // CFG.steps, turn % CFG.steps)


@gluon.jit
def _copy_x(inputs: gl.tuple, place: gl.tuple, threads: gl.tuple, turn: gl.tensor, CFG: gl.constexpr) -> None:
    round, step = _split(turn, CFG)
    place = _in_round(place, threads.part, round, CFG)
    # The row of an expert that does not exist was never written, and might send the CTA through its work again.
    blocks = gl.where(place.exists, CFG.k // 16, 0) if CFG.mode == "summed" else CFG.k // 16
    _copy_row(_places(threads.number, turn, CFG)[1], inputs.x + place.source * CFG.x_stride, blocks, threads, step, CFG)


@gluon.jit
def _copy_weights(inputs: gl.tuple, place: gl.tuple, threads: gl.tuple, turn: gl.tensor, CFG: gl.constexpr) -> None:
    _, part, warp, pair, lane = threads
    round, step = _split(turn, CFG)
    place, targets = _in_round(place, part, round, CFG), _places(threads.number, turn, CFG)
    stored = place.first + pick(CFG.firsts, place.index)
    panel, own = place.expert * CFG.panels + stored // 64, stored % 64 // 2 + pair
    unit, done = panel * CFG.units + 2 * warp, step * (2 * CFG.splits)
    codes = pick(inputs.datas, place.index) + unit * 2048 + (own * 4 + lane) * 16
    scales = pick(inputs.scales, place.index) + (unit + panel + lane // 2) * CFG.unit_scales
    scales += own * 8 + lane % 2 * 4 if CFG.format == "nvfp4" else own * 4
    units = CFG.units - 2 * warp
    if CFG.mode == "summed":
        units = gl.where(place.exists, units, 0)

    ptx: gl.constexpr = copy_ptx(16, 0, 0, 0, 16 * CFG.threads, 2048, 1)
    gl.inline_asm_elementwise(ptx, "=r,r,l,r", (targets[0], codes + done * 2048, units - done), gl.int32, False, 1)
    operands = targets[2], scales + done * CFG.unit_scales, units - done - lane // 2
    gl.inline_asm_elementwise(copy_ptx(4, 0, 0, 0), "=r,r,l,r", operands, gl.int32, False, 1)
    if inputs.norm is not None:
        _copy_row(targets[1] + 12 * CFG.threads, inputs.norm, CFG.k // 16, threads, step, CFG)


@gluon.jit
def _mainloop(
    inputs: gl.tuple,
    place: gl.tuple,
    threads: gl.tuple,
    constants: gl.tuple,
    weights: gl.tensor,
    RAISES_CODES: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A warp's sums in lanes 0 and 1, and a thread's squares of x. Those of experts are weighed already."""
    _, part, warp, pair, lane = threads
    OFFSET: gl.constexpr = -1 if inputs.norm is None else CFG.offset
    ptx: gl.constexpr = step_ptx(CFG.threads, CFG.depth, CFG.format, OFFSET, RAISES_CODES)
    acc, squares = 0.0, 0.0
    for round in range(_zero() if CFG.rounds > 1 else 0, CFG.rounds):
        own = _in_round(place, part, round, CFG)
        if CFG.rounds > 1:
            factor, bias = load_constants(inputs.factors, inputs.biases, own, *_features(own, pair, lane, CFG), CFG)
            weight = from_lane(weights, round * CFG.parts + part)
        else:
            factor, bias, weight = constants[0], constants[1], weights
        even, odd = 0.0, 0.0
        for step in range(_zero() if RAISES_CODES else 0, CFG.steps):
            run_ptx(_IN_ORDER)
            turn = round * CFG.steps + step
            operands = _places(threads.number, turn, CFG) + (threads.number, even, odd, squares)
            even, odd, squares = gl.inline_asm_elementwise(
                ptx, "=&f,=&f,=&f,r,r,r,r,f,f,f", operands, (gl.float32,) * 3, False, 1
            )
            if CFG.depth < CFG.rounds * CFG.steps and turn + CFG.depth < CFG.rounds * CFG.steps:
                _copy_weights(inputs, place, threads, turn + CFG.depth, CFG)
                _copy_x(inputs, place, threads, turn + CFG.depth, CFG)
            run_ptx(_COMMIT)
        is_odd = lane & 1 == 1
        sums = gl.where(is_odd, odd, even) + from_lane(gl.where(is_odd, even, odd), 4 * pair + lane ^ 1)
        sums = (sums + from_lane(sums, 4 * pair + lane ^ 2)) * _RESTORE
        if CFG.mode == "summed":
            acc += weigh(sums, (factor, gl.where(warp == 0, bias, 0.0)), weight, own, CFG)
        else:
            acc = sums
    return acc, squares


@gluon.jit
def _across_warps(thread: gl.tensor, FIRST: gl.constexpr, WARPS: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """The sum of what that thread of each warp left in its place for scales."""
    at, total = _places(thread, 0, CFG)[2], -0.0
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
        _copy_weights(inputs, place, threads, turn, CFG)
    features, inside = _features(place, threads.pair, threads.lane, CFG)
    constants: gl.tuple = ()
    for part in gl.static_range(CFG.parts if CFG.mode == "gated" else 1):
        own = Place(*place[:2], gl.to_tensor(part), *place[3:]) if CFG.mode == "gated" else place
        constants += (load_constants(inputs.factors, inputs.biases, own, features, inside, CFG),)
    pdl_wait_only(PDL)
    for turn in gl.static_range(CFG.depth):
        _copy_x(inputs, place, threads, turn, CFG)
        run_ptx(_COMMIT)
    weights, addend = load_addends(inputs.routing_weights, inputs.residual, place, features, inside, CFG)
    acc, squares = _mainloop(inputs, place, threads, constants[0], weights, RAISES_CODES, CFG)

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
    inputs = _Inputs(x, norm, datas, scales, factors, biases, routing_weights, residual, eps, scale)
    place, threads = _locate(ids, 0, CFG, PDL)
    if CFG.mode == "gated" and ids is not None:
        if not place.exists:
            return
    if not _run(inputs, out, place, threads, False, CFG, PDL):
        barrier()
        _run(inputs, out, *_locate(ids, _zero(), CFG, False), True, CFG, False)


def _tiling(call: Gemv, gpu: Gpu) -> tuple[int, int]:
    """The warps of a CTA, and the steps that it has in flight. Timed in whole steps, where kernels share the SMs."""
    if call.tokens > 2:  # CTAs as small as still fill the GPU, so that the last wave leaves no SM idle
        warps = 2 if len(call.out) * call.out.shape[1] // 16 >= 20 * gpu.num_sms else 4
        if call.mode == "summed" and call.matrices[0].k > 512:  # rounds would only add instructions
            warps = max(warps, min(call.parts, 8))
        return warps, 4 if warps == 2 or call.mode == "summed" else 2
    if call.ids is not None:
        depth = 2 if call.norm is None and call.residual is None else 4  # `fp4.moe` alone, or a part of a step
        return 16 if call.mode == "summed" else 8, depth
    if call.matrices[0].k > 8192:  # few CTAs, each with much to read
        return 8, 8
    if call.mode == "gated" and call.out.shape[1] > 32 * gpu.num_sms:  # several waves
        return 4, 8
    return 8, 2  # It is soon done, and leaves the next kernels room to start.


def _shares(call: Gemv, warps: int, pieces: int) -> tuple[int, int]:
    """A CTA's parts, and the warps among which each splits the `pieces` of K."""

    def splits(parts: int) -> int:
        return tile_for(pieces, 1, max(1, warps // parts))

    def turns(parts: int) -> float:
        return ceil_div(call.choices, parts) * (ceil_div(pieces, splits(parts)) + _ROUND_STEPS)

    parts = call.parts
    if call.mode == "summed":
        parts = min((2**each for each in range(min(warps, parts).bit_length())), key=turns)
    return parts, splits(parts)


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
    units, (warps, depth) = ceil_div(matrix.k, UNIT), _tiling(call, gpu)
    parts, splits = _shares(call, warps, ceil_div(units, 2))
    rounds = ceil_div(call.choices, parts) if call.mode == "summed" else 1
    steps, threads = ceil_div(units, 2 * splits), 32 * parts * splits
    stage = threads * (44 if call.norm is None else 52)
    launch_gemv(
        _fp4_gemv_kernel,
        call,
        16,
        parts * splits,
        registers=_REGISTERS,
        format=matrix.format,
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
