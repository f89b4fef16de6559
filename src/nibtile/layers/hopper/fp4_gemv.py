"""A bf16 row times packed FP4 weights, as `triton/gemv.py` describes.

A CTA takes 16 features, and its warps share out K in steps of 128. `fp4/fragments.py` already has the codes as
`mma.sync` wants them, so each thread copies just what it will multiply, through a ring in shared memory that needs no
barrier. The ring is in PTX, since Gluon would put barriers around each copy. Loads to registers would not do: ptxas
delays them until they are needed.

One row leaves seven of the instruction's eight columns free, so each 16 of K gets a column of its own, with zeros in
the others. The codes then need no scale before they are multiplied: each column's sum is scaled afterwards, once for 16
codes. That halves the instructions of dequantising, so a CTA whose weights came early is soon done.

A code is read as its value times 2^-126, so x is multiplied by -2^64. A step in which that leaves some x out of range
is done again, with the codes raised instead.

Tensors have the axes `[part, warp, pair, lane]`, with one element a thread.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.fragments import UNIT
from nibtile.fp4.tiers.hopper.dequantize import mxfp4_factors_ptx, pair_ptx
from nibtile.layers.triton.gemv import Gemv, finish, is_inside, launch_gemv, load_addends, load_constants, locate
from nibtile.layers.triton.matrices import pick
from nibtile.runtime.device import Gpu, gpu_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.gluon import barrier, run_ptx, shared_start
from nibtile.runtime.kernels.pdl import pdl_wait_only

_REGISTERS = 64
# Sums are kept this far below their value, so that no block's overflows before its scale is applied.
_RESTORE = gl.constexpr(2.0**8)
_COMMIT = gl.constexpr("cp.async.commit_group;")


@gluon.constexpr_function
def _copy_ptx(size: int, *places: int) -> str:
    """Copies of `size` bytes to $1 from $2. Each has two offsets, and a number that $3 must exceed, or it is zeros."""
    kind = "cg" if size == 16 else "ca"
    copies = (
        f"setp.le.s32 past, $3, {least}; cp.async.{kind}.shared.global [$1 + {target}], [$2 + {source}], {size}, past;"
        for target, source, least in zip(places[::3], places[1::3], places[2::3], strict=True)
    )
    return "{.reg .pred past;" + "".join(copies) + "}"


@gluon.constexpr_function
def _power_ptx(exponent: int, negative: bool = False) -> str:
    """Put a power of two in both halves of the bf16 pair `power`."""
    return f"mov.b32 power, {(256 * negative + 127 + exponent) * 0x800080};"


@gluon.constexpr_function
def _mma_ptx(threads: int, raises_codes: bool) -> str:
    """The eight blocks' sums, and `restore`, which takes them to the accumulators' scale.

    The thread's x is of the block `pair` of the step's eight. One operand serves the same block of both units, whose
    columns are 0 to 3 and 4 to 7.
    """
    load = "ld.volatile" if raises_codes else "ld"  # or ptxas would keep the first try's codes, and spill
    lines = [
        f"{load}.shared.v4.b32 {{word0, word1, word2, word3}}, [$3];",
        f"{load}.shared.v4.b32 {{word4, word5, word6, word7}}, [$3 + {16 * threads}];",
        f"mov.f32 restore, {1.0 if raises_codes else -(2.0**54)}; and.b32 block, $6, 12;",
        _power_ptx(118),
        *(f"mov.f32 sum{each}, 0f00000000;" for each in range(8)),
    ]
    x = "x" if raises_codes else "raised"
    for block in range(4):
        lines.append(f"setp.eq.u32 own, block, {4 * block}; selp.b32 b0, {x}0, 0, own; selp.b32 b1, {x}1, 0, own;")
        for unit in range(2):
            lines += [pair_ptx(number, f"word{4 * unit + block}", f"a{number}") for number in range(4)]
            lines += [f"mul.bf16x2 a{number}, a{number}, power;" for number in range(4) if raises_codes]
            sums = "{" + ", ".join(f"sum{4 * unit + each}" for each in range(4)) + "}"
            lines.append(
                f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {{a0, a1, a2, a3}}, {{b0, b1}}, {sums};"
            )
    return "\n".join(lines)


@gluon.constexpr_function
def _accumulate_ptx(format: str) -> str:
    """Lanes 0 and 1 keep the first unit's sums, and the others the second's.

    Sums go by feature and then by block, and scales by block and then by feature.
    """
    lines = ["and.b32 block, $6, 2; setp.eq.u32 own, block, 0;"]
    if format == "nvfp4":
        lines += [f"selp.f32 sum{each}, sum{each}, sum{4 + each}, own;" for each in range(4)]
        lines.append("mov.b32 {low, high}, scales; cvt.rn.f16x2.e4m3x2 a0, low; cvt.rn.f16x2.e4m3x2 a1, high;")
        lines.append("mov.b32 {half0, half2}, a0; mov.b32 {half1, half3}, a1;")
        lines += [f"cvt.f32.f16 factor{each}, half{each};" for each in range(4)]
        for at, other in (0, 1), (2, 3):
            lines.append(f"mul.f32 wide, sum{at}, factor{at}; fma.rn.f32 wide, sum{other}, factor{other}, wide;")
            lines.append(f"fma.rn.f32 ${at // 2}, wide, restore, ${7 + at // 2};")
    else:
        lines.append("and.b32 block, $6, 1; mad.lo.u32 block, block, 0x202, 0x4140; prmt.b32 a0, scales, 0, block;")
        lines.append(mxfp4_factors_ptx("a0", "a1") + "shl.b32 factor0, a0, 16; and.b32 factor2, a0, 0xFFFF0000;")
        for at in 0, 2:
            lines.append(f"@own add.f32 wide, sum{at}, sum{at + 1}; @!own add.f32 wide, sum{at + 4}, sum{at + 5};")
            lines.append(f"mul.f32 wide, wide, restore; fma.rn.f32 ${at // 2}, wide, factor{at}, ${7 + at // 2};")
    return "\n".join(lines)


@gluon.constexpr_function
def _multiply_ptx(threads: int, depth: int, format: str, offset: int) -> str:
    """One step, from a thread's three places in the ring ($3 to $5), onto its two features' sums and x's squares.

    $6 is the thread's lane in its warp. An `offset` of -1 means no norm.
    """
    lines = [
        ".reg .b32 word<8>, a<4>, b<2>, x<2>, raised<2>, gain<2>, factor<4>, scales, moved, block, power, lack, stray;",
        ".reg .b16 low, high, half<4>; .reg .f32 sum<8>, wide, restore; .reg .pred own, again;",
        f"cp.async.wait_group {depth - 1};",
        "ld.shared.v2.b32 {x0, x1}, [$4]; ld.shared.b32 scales, [$5]; mov.f32 $2, $9; mov.b32 stray, 0;",
    ]
    if offset >= 0:
        lines.append(f"ld.shared.v2.b32 {{gain0, gain1}}, [$4 + {12 * threads}];")
    for each in range(2):
        x, gain, raised = f"x{each}", f"gain{each}", f"raised{each}"
        if offset >= 0:
            for widen in f"shl.b32 moved, {x}, 16;", f"and.b32 moved, {x}, 0xFFFF0000;":
                lines.append(f"{widen} mov.b32 wide, moved; fma.rn.f32 $2, wide, wide, $2;")
            lines.append(f"fma.rn.bf16x2 {x}, {x}, {gain}, {x};" if offset else f"mul.bf16x2 {x}, {x}, {gain};")
        # `lack` is above 0 where |x| is below 2^-50. So `stray` stays 0 unless x is so small but not 0, or overflowed.
        lines.append(_power_ptx(64, True) + f"mul.bf16x2 {raised}, {x}, power; mov.b32 moved, 0;")
        lines.append(_power_ptx(-36) + f"fma.rn.relu.bf16x2 lack, {raised}, {x}, power;")
        lines.append(f"fma.rn.bf16x2 lack, lack, {raised}, moved; or.b32 stray, stray, lack;")
    lines.append(_mma_ptx(threads, False))
    lines.append("setp.ne.u32 again, stray, 0; vote.sync.any.pred again, again, -1; @!again bra.uni SUMMED;")
    return "{" + "\n".join([*lines, _mma_ptx(threads, True), "SUMMED:", _accumulate_ptx(format)]) + "}"


@gluon.jit
def _axis(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    if AXIS < 2:
        WARPS: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))
        return gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, WARPS)).expand_dims(1 - AXIS)[:, :, None][:, :, :, None]
    else:
        LANES: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT))
        return gl.arange(0, SIZE, gl.SliceLayout(3 - AXIS, LANES)).expand_dims(3 - AXIS)[None, :, :][None, :, :, :]


@gluon.jit
def _copy_row(place: gl.tensor, row: gl.tensor, threads: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> None:
    """Of x or of the norm's weight: the two pairs that the instruction wants of this thread."""
    warp, pair, lane = threads
    block = (step * CFG.splits + warp) * 8 + pair
    operands = place, row + (block * 16 + lane * 2), CFG.k // 16 - block
    gl.inline_asm_elementwise(_copy_ptx(4, 0, 0, 0, 4, 16, 0), "=r,r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def _copy_weights(
    places: gl.tuple, sources: gl.tuple, norm: "gl.tensor | None", threads: gl.tuple, step: gl.tensor, CFG: gl.constexpr
) -> None:
    codes, scales, units = sources
    done = step * (2 * CFG.splits)
    left = units - done
    ptx: gl.constexpr = _copy_ptx(16, 0, 0, 0, 16 * CFG.threads, 2048, 1)
    gl.inline_asm_elementwise(ptx, "=r,r,l,r", (places[0], codes + done * 2048, left), gl.int32, False, 1)
    operands = places[2], scales + done * CFG.unit_scales, left - threads[2] // 2
    gl.inline_asm_elementwise(_copy_ptx(4, 0, 0, 0), "=r,r,l,r", operands, gl.int32, False, 1)
    if norm is not None:
        _copy_row(places[1] + 12 * CFG.threads, norm, threads, step, CFG)


@gluon.jit
def _places(thread: gl.tensor, stage: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """A stage has, for each thread, 16 bytes of each unit, then 8 of x, 4 of scales and 8 of any norm's weight."""
    start = shared_start() + stage * CFG.stage
    return start + 16 * thread, start + 32 * CFG.threads + 8 * thread, start + 40 * CFG.threads + 4 * thread


@gluon.jit
def _fp4_gemv_kernel(
    x: gl.tensor,
    norm: "gl.tensor | None",
    datas: gl.tuple,
    all_scales: gl.tuple,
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
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1], [1, 1, 8, 4], [CFG.parts, CFG.splits, 1, 1], [3, 2, 1, 0])
    part, warp = _axis(0, CFG.parts, LAYOUT), _axis(1, CFG.splits, LAYOUT)
    pair, lane = _axis(2, 8, LAYOUT), _axis(3, 4, LAYOUT)
    threads, thread = (warp, pair, lane), ((part * CFG.splits + warp) * 8 + pair) * 4 + lane
    place = locate(ids, part, CFG, PDL)
    _, source, index, expert, first, exists = place
    if CFG.mode == "gated" and ids is not None:
        if not exists:
            return

    stored = first + pick(CFG.firsts, index)
    panel, own = expert * CFG.panels + stored // 64, stored % 64 // 2 + pair
    unit = panel * CFG.units + 2 * warp
    codes = pick(datas, index) + unit * 2048 + (own * 4 + lane) * 16
    scales = pick(all_scales, index) + (unit + panel + lane // 2) * CFG.unit_scales
    scales += own * 8 + lane % 2 * 4 if CFG.format == "nvfp4" else own * 4
    units = CFG.units - 2 * warp
    if CFG.mode == "summed":
        units = gl.where(exists, units, 0)

    # This only reserves the room. Nothing else uses shared memory until the barrier below, so the ring is at its start.
    room = gl.allocate_shared_memory(
        gl.int8, [CFG.depth * CFG.stage // 128, 128], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    for step in gl.static_range(CFG.depth):
        _copy_weights(_places(thread, step, CFG), (codes, scales, units), norm, threads, step, CFG)
    features = first + 2 * pair + lane
    inside = (lane < 2) & is_inside(index, features, CFG)
    constants = load_constants(factors, biases, place, features, inside, CFG)
    pdl_wait_only(PDL)
    x += source * CFG.x_stride
    for step in gl.static_range(CFG.depth):
        _copy_row(_places(thread, step, CFG)[1], x, threads, step, CFG)
        run_ptx(_COMMIT)
    addends = load_addends(routing_weights, residual, place, features, inside, CFG)

    even = gl.zeros(thread.shape, gl.float32, LAYOUT)
    odd, squares = even, even
    ptx: gl.constexpr = _multiply_ptx(CFG.threads, CFG.depth, CFG.format, -1 if norm is None else CFG.offset)
    for turn in range(CFG.steps):
        places = _places(thread, turn % CFG.depth, CFG)
        even, odd, squares = gl.inline_asm_elementwise(
            ptx,
            "=&f,=&f,=&f,r,r,r,r,f,f,f",
            places + (pair * 4 + lane, even, odd, squares),
            (gl.float32,) * 3,
            False,
            1,
        )
        if CFG.depth < CFG.steps and turn + CFG.depth < CFG.steps:
            _copy_weights(places, (codes, scales, units), norm, threads, turn + CFG.depth, CFG)
            _copy_row(places[1], x, threads, turn + CFG.depth, CFG)
        run_ptx(_COMMIT)
    room._keep_alive()

    # Lanes 0 and 1 take their features' sums across the warps, and the others the squares.
    barrier()
    acc = gl.where(lane == 0, gl.sum(even, 3, keep_dims=True), gl.sum(odd, 3, keep_dims=True)) * _RESTORE
    if norm is not None:
        acc = gl.where(lane < 2, acc, gl.sum(gl.sum(squares, 3, keep_dims=True), 2, keep_dims=True))
    acc = gl.sum(acc, 1, keep_dims=True)
    if norm is not None:
        acc *= gl.rsqrt(gl.sum(gl.where(lane == 2, acc, 0.0), 3, keep_dims=True) / CFG.k + eps)
    finish(acc, constants, addends, scale, out, place, part, features, inside, CFG)


def _tiling(call: Gemv, gpu: Gpu) -> tuple[int, int]:
    """The warps of a CTA, and the steps that it has in flight. Timed in whole steps, where kernels share the SMs."""
    if call.tokens > 2:  # many waves, so small CTAs leave no SM idle
        return (8, 3) if call.mode == "summed" else (4, 3)
    if call.ids is not None:
        depth = 2 if call.norm is None and call.residual is None else 4  # `fp4.moe` alone, or a part of a step
        return 16 if call.mode == "summed" else 8, depth
    if call.matrices[0].k > 8192:  # few CTAs, each with much to read
        return 8, 8
    if call.mode == "gated" and call.out.shape[1] > 32 * gpu.num_sms:  # several waves
        return 4, 8
    return 8, 2  # It is soon done, and leaves the next kernels room to start.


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
    # With one warp no sum would cross warps, and the kernel would not declare shared memory.
    splits = tile_for(ceil_div(units, 2), 1 + (call.parts == 1), max(1, warps // call.parts))
    steps, threads = ceil_div(units, 2 * splits), 32 * call.parts * splits
    stage = threads * (44 if call.norm is None else 52)
    launch_gemv(
        _fp4_gemv_kernel,
        call,
        16,
        call.parts * splits,
        registers=_REGISTERS,
        format=matrix.format,
        units=units,
        unit_scales=UNIT * UNIT // BLOCK_SIZES[str(matrix.format)],
        panels=0 if call.ids is None else matrix.data.shape[1],
        threads=threads,
        splits=splits,
        steps=steps,
        stage=stage,
        depth=min(steps, depth, gpu.shared_bytes // stage),
    )
