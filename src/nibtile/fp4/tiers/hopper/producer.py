"""The warpgroup that fills the pipeline.

It copies with `cp.async`: no descriptor costs the host time, and rows can be gathered and masked freely. Only a tile's
first part, if it has 128 rows or more, comes by TMA, which is 8% faster there.

The first steps' weights are asked for before the kernel in front has ended. That kernel never writes them: `pack` ends
with `weight_fence`, and other weights always follow `dense_rows`, which lets this kernel start only after its own wait.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibtile.fp4.common.operand import block_size, scale_offsets, word_offsets
from nibtile.fp4.common.scheduler import assign_work, receive_segment, request_segment, rows_of, stored_feature
from nibtile.fp4.tiers.hopper.tile_rows import first_read_row, narrowed, part_start, takes_width
from nibtile.runtime.kernels.gluon import cp_async, first_rows, tma_load
from nibtile.runtime.kernels.pipeline import advance, producer_acquire, producer_commit_cp_async

# Two hide the wait for the kernel before. More only take bandwidth from that kernel, and delay the first stage.
_EARLY_STEPS = gl.constexpr(2)


class Sources(NamedTuple):
    """`a_desc` is None, or TMA's descriptor of `a`. `order` is None, or gives the row of `a` for each row of
    the GEMM. Strides count 16 bytes for `a`, and bytes from matrix to matrix for the weight.
    """

    a: gl.tensor
    a_stride: gl.tensor
    a_desc: gl.tensor
    order: gl.tensor
    codes: gl.tensor
    scales: gl.tensor
    codes_stride: gl.tensor
    scales_stride: gl.tensor
    row_scales: gl.tuple  # the tensor scales and their two strides, where a transposed weight has one a row


class Run(NamedTuple):
    """Each element's address at the first step, and how many units of K may go by before it falls off the matrix."""

    starts: gl.tensor
    room: gl.tensor


class SharedStorage(NamedTuple):
    a: gl.tuple  # a buffer for each part
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    pipeline: gl.tuple


@gluon.constexpr_function
def _copy_layout(width: int, vector: int) -> gl.BlockedLayout:
    lanes = min(width // vector, 32)
    warps = min(width // vector // lanes, 4)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4 // warps, warps], [1, 0])


@gluon.constexpr_function
def _aiter_layout(slots: int) -> gl.DistributedLinearLayout:
    """AITER puts 16 features' runs side by side. A feature's lowest bit is the slot's, so lanes go across slots too."""
    registers = [[0, 1], [0, 2], [0, 8], *([1 << bit, 0] for bit in range(1, slots.bit_length() - 1))]
    lanes = [[1, 0], [0, 16], [0, 32], [0, 64], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 128], [0, 256]], [], [slots, 512])


@gluon.jit
def _indices(
    ROWS: gl.constexpr, WIDTH: gl.constexpr, VECTOR: gl.constexpr, AITER: gl.constexpr = False
) -> tuple[gl.tensor, gl.tensor]:
    """Rows and columns of a buffer that threads fill VECTOR elements at a time."""
    LAYOUT: gl.constexpr = _aiter_layout(ROWS) if AITER else _copy_layout(WIDTH, VECTOR)
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def _place(slot: gl.tensor, warp: gl.tensor, panel: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """What a consumer's warp finds in a slot of a stage: which 16 features, and which of the step's units of K."""
    PANELS: gl.constexpr = 4 // CFG.slices
    return panel + slot // CFG.units * PANELS + warp % PANELS, warp // PANELS * CFG.units + slot % CFG.units


@gluon.jit
def _fragment_run(
    base: gl.tensor,
    problem: gl.tuple,
    panel: gl.tensor,
    WIDTH: gl.constexpr,
    VECTOR: gl.constexpr,
    EXTRA: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """A unit has WIDTH elements, and a panel EXTRA units after those of K."""
    slot, column = _indices(CFG.groups * CFG.units, WIDTH, VECTOR)
    if CFG.transposed:  # K runs down the weight's rows, and a slot is a whole unit
        units, unit = gl.cdiv(problem.n, 64), slot % CFG.units
        starts = (
            base
            + (unit.to(gl.int64) * (units + EXTRA) + gl.minimum(panel // 4 + slot // CFG.units, units - 1)) * WIDTH
            + column
        )
        room = gl.cdiv(problem.k, 64) - unit
    else:
        panel, unit = _place(slot, column // (WIDTH // 4), panel, CFG)
        panel, units = gl.minimum(panel, (problem.n - 1) // 16), gl.cdiv(problem.k, 64)
        if CFG.gated:
            row = stored_feature(panel * 16 + column // (WIDTH // 8) % 2 * 8, problem, CFG)
            block, within = row // 64, row % 64 * (WIDTH // 64) + column % (WIDTH // 8)
        else:
            block, within = panel // 4, panel % 4 * (WIDTH // 4) + column % (WIDTH // 4)
        starts, room = base + (block.to(gl.int64) * (units + EXTRA) + unit) * WIDTH + within, units - unit
    return Run(gl.max_contiguous(gl.multiple_of(starts, [16, 16]), [1, VECTOR]), room)


@gluon.jit
def _row_place(
    slot: gl.tensor, thread: gl.tensor, problem: gl.tuple, panel: gl.tensor, CFG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The feature and the 32 of K that a consumer's thread finds in a slot, when the weight is not packed."""
    panel, unit = _place(slot, thread // 32, panel, CFG)
    feature = gl.minimum(panel * 16 + thread % 32 // 4 * 2 + slot % 2, problem.n - 1)
    piece = unit // 2 * 4 + thread % 4
    return feature, piece, (problem.k // 32 - piece + 1) >> 1


@gluon.jit
def _weight_runs(
    sources: gl.tuple, problem: gl.tuple, matrix: gl.tensor, panel: gl.tensor, CFG: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """A tile's codes and scales. Past the last features those are read again, and nothing is stored from them."""
    BLOCK: gl.constexpr = block_size(CFG.format)
    codes = (sources.codes + matrix.to(gl.int64) * sources.codes_stride).to(gl.pointer_type(gl.int32))
    scales = sources.scales + matrix.to(gl.int64) * sources.scales_stride
    if CFG.packed:
        scales = scales.to(gl.pointer_type(gl.int16))
        return _fragment_run(codes, problem, panel, 512, 4, 0, CFG), _fragment_run(
            scales, problem, panel, 2048 // BLOCK, 8, 1, CFG
        )
    else:
        slot, column = _indices(CFG.groups * CFG.units, 512, 4, CFG.layout == "aiter")
        feature, piece, room = _row_place(slot, column // 4, problem, panel, CFG)
        codes += word_offsets(feature, piece * 4, problem.k // 8, CFG.layout) + column % 4
        codes_run = Run(gl.max_contiguous(gl.multiple_of(codes, [16, 16]), [1, 4]), room)
        slot, thread = _indices(CFG.groups * CFG.units, 128, 1)
        feature, piece, room = _row_place(slot, thread, problem, panel, CFG)
        offsets = scale_offsets(feature, piece * (32 // BLOCK), problem.k // BLOCK, CFG.layout)
        return codes_run, Run(scales.to(gl.pointer_type(gl.int32)) + (offsets >> 2), room)


@gluon.jit
def _copy_weights(
    runs: gl.tuple, problem: gl.tuple, step: gl.tensor, smem: gl.tuple, slot: gl.tensor, CFG: gl.constexpr
) -> None:
    BLOCK: gl.constexpr = block_size(CFG.format)
    codes, scales = runs
    unit = step * (CFG.block_k // 64)
    if CFG.transposed:
        passed = unit.to(gl.int64) * gl.cdiv(problem.n, 64)
        codes_on, scales_on = passed * 512, (passed + unit) * (2048 // BLOCK)
    elif CFG.packed:
        codes_on, scales_on = unit.to(gl.int64) * 512, unit * (2048 // BLOCK)
    elif CFG.layout == "aiter":
        codes_on, scales_on = unit * 128, unit // 4 * 64
    elif CFG.layout == "blocked":
        codes_on, scales_on = unit * 8, unit * 128
    else:
        codes_on, scales_on = unit * 8, step * (CFG.block_k // BLOCK // 4)
    cp_async(smem.codes.index(slot), codes.starts + codes_on, codes.room > unit)
    cp_async(smem.scales.index(slot), scales.starts + scales_on, scales.room > unit)


@gluon.jit
def _a_run(sources: gl.tuple, problem: gl.tuple, segment: gl.tuple, PART: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Here the room is in columns. The stage's rows go slice by slice.

    An expert's tall tile has a thread copy up to 20 rows a step. Its last row stands in for those past it, to save
    their masks. A dense GEMM masks them: there every SM would ask for the same row, which costs up to half more time.
    """
    ROWS: gl.constexpr = CFG.parts[PART] // CFG.slices
    first_row, end_row = rows_of(segment, CFG)
    rows, columns = _indices(CFG.parts[PART], 64 * CFG.units, CFG.a_vector)
    if CFG.slices > 1:
        columns += rows // ROWS * (64 * CFG.units)
    rows = first_row + part_start(CFG.parts, PART) + rows % ROWS
    room = (problem.k if CFG.packed else gl.cdiv(problem.k, 128) * 128) - columns // CFG.a_vector * CFG.a_vector
    if CFG.width <= 64 or not CFG.grouped:
        room = gl.where(rows < end_row, room, 0)
    rows = gl.minimum(rows, end_row - 1)
    if CFG.gathers:
        rows = gl.load(sources.order + rows // CFG.terms) * CFG.terms + rows % CFG.terms
    return Run(sources.a + rows.to(gl.int64) * (sources.a_stride * CFG.a_vector) + columns, room)


@gluon.jit
def _copy_row_scales(
    sources: gl.tuple,
    problem: gl.tuple,
    matrix: gl.tensor,
    first: gl.tensor,
    target: gl.shared_memory_descriptor,
    CFG: gl.constexpr,
) -> None:
    scales, matrix_stride, stride = sources.row_scales
    unit, row = _indices(CFG.units, 64, 1)
    row += first + 64 * unit
    cp_async(target, scales + matrix.to(gl.int64) * matrix_stride + row.to(gl.int64) * stride, row < problem.k)


@gluon.jit
def _fill(
    sources: gl.tuple,
    problem: gl.tuple,
    segment: gl.tuple,
    weights: gl.tuple,
    early: gl.tensor,
    smem: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A segment's stages, the first `early` of which have their weights."""
    FIRST_COPIED: gl.constexpr = 1 if CFG.tma else 0
    runs: gl.tuple = ()
    for part in gl.static_range(FIRST_COPIED, len(CFG.parts)):
        runs += (_a_run(sources, problem, segment, part, CFG),)
    gdc_wait()
    gdc_launch_dependents()

    for step in range(segment.first, segment.end):
        full, column = smem.pipeline.full.index(slot), step * CFG.block_k
        producer_acquire(smem.pipeline, slot, phase)
        if CFG.tma:
            mbarrier.expect(full, CFG.parts[0] * CFG.block_k * 16 // CFG.a_vector)
            tma_load(sources.a_desc, [first_read_row(segment, CFG), column], full, smem.a[0].index(slot))
        elif CFG.commits > 128:
            mbarrier.arrive(full)
        for run in gl.static_range(len(runs)):
            target = first_rows(smem.a[FIRST_COPIED + run].index(slot), CFG.parts[FIRST_COPIED + run])
            starts, room = runs[run]
            cp_async(target, starts + column, room > column)
        if CFG.scales_rows:
            _copy_row_scales(sources, problem, segment.matrix, column, smem.row_scales.index(slot), CFG)
        if step >= segment.first + early:
            _copy_weights(weights, problem, step, smem, slot, CFG)
        producer_commit_cp_async(smem.pipeline, slot)
        slot, phase = advance(slot, phase, CFG.stages)
    return slot, phase


@gluon.jit
def producer(sources: gl.tuple, problem: gl.tuple, smem: gl.tuple, CFG: gl.constexpr) -> None:
    work = assign_work(problem, CFG)
    slot, phase, ahead = 0, 0, request_segment(problem, work, 0, CFG)
    for number in range(work.segments):
        segment = receive_segment(ahead, CFG) if CFG.grouped else request_segment(problem, work, number, CFG)
        weights = _weight_runs(sources, problem, segment.matrix, segment.panel, CFG)
        early = gl.where(number == 0, gl.minimum(segment.end - segment.first, _EARLY_STEPS), 0)
        for stage in range(early):
            _copy_weights(weights, problem, segment.first + stage, smem, stage, CFG)
        if CFG.grouped:
            ahead = request_segment(problem, work, number + 1, CFG)
        for each in gl.static_range(len(CFG.widths)):
            if len(CFG.widths) == 1 or takes_width(segment, each, CFG):
                slot, phase = _fill(sources, problem, segment, weights, early, smem, slot, phase, narrowed(CFG, each))

    gdc_wait()  # also without work: the next kernel takes this one's end for the end of all before it
    async_copy.commit_group()
    async_copy.wait_group(0)
