"""A warpgroup that dequantises half of each stage's weights, multiplies them by its rows, and stores the tiles."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from nibtile.fp4.common.fixup import fixup_tile
from nibtile.fp4.common.scheduler import assign_work, receive_segment, request_segment
from nibtile.fp4.tiers.hopper.dequantize import (
    dequantize_fragments,
    dequantize_rows,
    read_fragments,
    read_rows,
    scale_bytes_in_words,
    with_folding,
)
from nibtile.fp4.tiers.hopper.dequantize_fp8 import dequantize_to_fp8
from nibtile.fp4.tiers.hopper.dequantize_transposed import dequantize_transposed, read_transposed
from nibtile.fp4.tiers.hopper.epilogue import in_register_order, load_vectors, store
from nibtile.fp4.tiers.hopper.feature_scales import mainloop_scales, thread_fp8_scales
from nibtile.fp4.tiers.hopper.tile_rows import narrowed, takes_width
from nibtile.runtime.kernels.gluon import first_rows
from nibtile.runtime.kernels.pipeline import advance, consumer_release, consumer_wait


@gluon.constexpr_function
def _acc_layout(width: int, a_vector: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 2 * a_vector])


@gluon.jit
def _read_stage(
    smem: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    expected: gl.tensor,
    panel: gl.tensor,
    step: gl.tensor,
    multipliers: gl.tensor,
    GROUP: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """Each unit's words and factors. From a stage that is not `expected` they are garbage."""
    consumer_wait(smem.pipeline, slot, phase, pred=expected)
    if not CFG.tma or len(CFG.parts) > 1:
        fence_async_shared()  # wgmma reads the rows through another proxy than `cp.async` wrote them
    codes, scales = smem.codes.index(slot), smem.scales.index(slot)
    units: gl.tuple = ()
    for unit in gl.static_range(CFG.units):
        if CFG.transposed:
            units += (read_transposed(codes, scales, smem.row_scales.index(slot), GROUP * CFG.units + unit, CFG),)
        elif CFG.packed:
            units += (read_fragments(codes, scales, GROUP * CFG.units + unit, multipliers, CFG),)
        else:
            scale_bytes = scale_bytes_in_words(panel, step * (CFG.block_k // 64) + unit, CFG)
            units += (read_rows(codes, scales, GROUP * CFG.units + unit, scale_bytes, CFG),)
    return units


@gluon.jit
def _dequantize(units: gl.tuple, LINE: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """A line is what meets 128 bytes of a row: one unit, or two in FP8."""
    if CFG.fp8:
        return dequantize_to_fp8(units[2 * LINE], units[2 * LINE + 1])
    elif CFG.transposed:
        return dequantize_transposed(*units[LINE], CFG)
    elif CFG.packed:
        return dequantize_fragments(*units[LINE], CFG)
    else:
        return dequantize_rows(*units[LINE], CFG)


@gluon.jit
def _start(
    values: gl.tensor, a: gl.tuple, slot: gl.tensor, LINE: gl.constexpr, pending: gl.tuple, CFG: gl.constexpr
) -> gl.tuple:
    started: gl.tuple = ()
    for part in gl.static_range(len(CFG.parts)):
        weights = gl.convert_layout(
            values, gl.DotOperandLayout(0, _acc_layout(CFG.parts[part], CFG.a_vector), CFG.a_vector // 4), True
        )
        rows = first_rows(a[part].index(slot), CFG.parts[part]).slice(values.shape[1] * LINE, values.shape[1], 1)
        started += (warpgroup_mma(weights, rows.permute((1, 0)), pending[part], is_async=True),)
    return started


@gluon.jit
def _finished(pending: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    acc = warpgroup_mma_wait(IN_FLIGHT, deps=pending)
    return acc if len(pending) > 1 else (acc,)


@gluon.jit
def _mainloop(
    acc: gl.tuple,
    smem: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    panel: gl.tensor,
    multipliers: gl.tensor,
    GROUP: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A line is dequantised while the one before it is in the tensor cores.

    A stage of one line is read a step ahead, behind that step's wgmmas. Read before them, its scales' shuffles may be
    scheduled between two, which costs 2%. Stages of two lines are slower when read ahead.

    Each step drains the tensor cores, and the other warpgroup fills that gap: ptxas serialises every wgmma if one
    with a register operand is in flight when the loop turns.
    """
    PARTS: gl.constexpr = len(CFG.parts)
    LINES: gl.constexpr = CFG.units * 8 // CFG.a_vector
    if LINES == 1:
        units = _read_stage(smem, slot, phase, first < end, panel, first, multipliers, GROUP, CFG)
    for step in range(first, end):
        next_slot, next_phase = advance(slot, phase, CFG.stages)
        if LINES > 1:
            units = _read_stage(smem, slot, phase, True, panel, step, multipliers, GROUP, CFG)
        pending = [warpgroup_mma_init(each) for each in acc]
        for line in gl.static_range(LINES):
            values = _dequantize(units, line, CFG)
            if line > 0:
                pending = [warpgroup_mma_init(each) for each in _finished(pending, PARTS)]
            pending = _start(values, smem.a, slot, line, pending, CFG)
        if LINES == 1:
            expected = step + 1 < end
            units = _read_stage(smem, next_slot, next_phase, expected, panel, step + 1, multipliers, GROUP, CFG)
        acc = _finished(pending, 0)
        consumer_release(smem.pipeline, slot, SYNC=False)
        slot, phase = next_slot, next_phase
    return acc, slot, phase


@gluon.jit
def _run_segment(
    epilogue: gl.tuple,
    fixup: gl.tuple,
    problem: gl.tuple,
    smem: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    segment: gl.tuple,
    scales: gl.tensor,
    GROUP: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    panel = segment.panel + GROUP * (4 // CFG.slices)
    vectors: gl.tuple = ()
    for part in gl.static_range(len(CFG.parts)):  # now, so that the end need not wait for them
        vectors += (load_vectors(epilogue, problem, segment, panel, part, CFG),)

    # To fold, `scales` says which of two mainloops gets the steps. As branches they would spill.
    acc = [gl.zeros([64, width], gl.float32, _acc_layout(width, CFG.a_vector)) for width in CFG.parts]
    end = gl.where(scales, segment.end, segment.first) if CFG.folds else segment.end
    acc, slot, phase = _mainloop(acc, smem, slot, phase, segment.first, end, panel, scales, GROUP, CFG)
    if CFG.folds:
        OTHER: gl.constexpr = with_folding(CFG, False)
        acc, slot, phase = _mainloop(acc, smem, slot, phase, end, segment.end, panel, scales, GROUP, OTHER)
    acc, finishes = [in_register_order(each) for each in acc], segment.is_whole
    if CFG.fixes_up and not finishes:
        owns = segment.end == gl.cdiv(problem.k, CFG.block_k)
        acc, finishes = fixup_tile(acc, fixup, gl.program_id(0), segment.first_cta, owns, GROUP, CFG)
    if finishes:
        for part in gl.static_range(len(acc)):
            store(acc[part], vectors[part], epilogue, problem, segment, panel, part, CFG)
    return slot, phase


@gluon.jit
def consumer(
    epilogue: gl.tuple, fixup: gl.tuple, problem: gl.tuple, smem: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr
) -> None:
    """No segment starts by waiting for memory: its scales are loaded one segment ahead, and so its table entry two."""
    work = assign_work(problem, CFG)
    ahead, further = request_segment(problem, work, 0, CFG), request_segment(problem, work, 1, CFG)
    ahead = receive_segment(ahead, CFG)
    slot, phase, fp8_scales = 0, 0, thread_fp8_scales(epilogue, problem, ahead, GROUP, CFG)
    for number in tl.range(work.segments, disable_licm=CFG.width > 128):  # what it hoisted would spill
        if CFG.grouped or CFG.fp8 or CFG.folds:
            segment, ahead = ahead, receive_segment(further, CFG)
            further = request_segment(problem, work, number + 2, CFG)
        else:
            segment = request_segment(problem, work, number, CFG)
        scales = mainloop_scales(fp8_scales, CFG)
        fp8_scales = thread_fp8_scales(epilogue, problem, ahead, GROUP, CFG)
        gdc_wait()
        for each in gl.static_range(len(CFG.widths)):
            if len(CFG.widths) == 1 or takes_width(segment, each, CFG):
                slot, phase = _run_segment(
                    epilogue, fixup, problem, smem, slot, phase, segment, scales, GROUP, narrowed(CFG, each)
                )
