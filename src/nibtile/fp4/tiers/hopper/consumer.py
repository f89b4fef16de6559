"""A warpgroup that dequantises half of each stage's weights, multiplies them by its rows, and stores the tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from nibtile.fp4.tiers.hopper.dequantize import (
    dequantize_fragments,
    dequantize_rows,
    read_fragments,
    read_rows,
    scale_bytes_in_words,
)
from nibtile.fp4.tiers.hopper.epilogue import load_for_features, store
from nibtile.fp4.tiers.hopper.fixup import fixup_tile, in_register_order
from nibtile.fp4.tiers.hopper.scheduler import assign_work, locate, segment_steps
from nibtile.runtime.kernels.pipeline import advance, consumer_release, consumer_wait


@gluon.constexpr_function
def _acc_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _read_stage(
    smem: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    expected: gl.tensor,
    panel: gl.tensor,
    step: gl.tensor,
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
        if CFG.packed:
            units += (read_fragments(codes, scales, GROUP * CFG.units + unit, CFG),)
        else:
            scale_bytes = scale_bytes_in_words(panel, step * (CFG.block_k // 64) + unit, CFG)
            units += (read_rows(codes, scales, GROUP * CFG.units + unit, scale_bytes, CFG),)
    return units


@gluon.jit
def _start(
    values: gl.tensor, a: gl.tuple, slot: gl.tensor, UNIT: gl.constexpr, pending: gl.tuple, CFG: gl.constexpr
) -> gl.tuple:
    started: gl.tuple = ()
    for part in gl.static_range(len(a)):
        weights = gl.convert_layout(values, gl.DotOperandLayout(0, _acc_layout(CFG.parts[part]), 2), True)
        rows = a[part].index(slot).slice(64 * UNIT, 64, 1).permute((1, 0))
        started += (warpgroup_mma(weights, rows, pending[part], is_async=True),)
    return started


@gluon.jit
def _finished(pending: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    acc = warpgroup_mma_wait(IN_FLIGHT, deps=pending)
    return acc if len(pending) > 1 else (acc,)


@gluon.jit
def _mainloop(
    smem: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    panel: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    GROUP: gl.constexpr,
    CFG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A unit is dequantised while the one before it is in the tensor cores.

    A stage of one unit is read a step ahead, behind that step's wgmmas. Read before them, its scales' shuffles may be
    scheduled between two, which costs 2%. Stages of two units are slower when read ahead.

    Each step drains the tensor cores, and the other warpgroup fills that gap: ptxas serialises every wgmma if one
    with a register operand is in flight when the loop turns.
    """
    PARTS: gl.constexpr = len(CFG.parts)
    acc = [gl.zeros([64, width], gl.float32, _acc_layout(width)) for width in CFG.parts]
    if CFG.units == 1:
        units = _read_stage(smem, slot, phase, True, panel, first, GROUP, CFG)
    for step in range(first, end):
        next_slot, next_phase = advance(slot, phase, CFG.stages)
        if CFG.units > 1:
            units = _read_stage(smem, slot, phase, True, panel, step, GROUP, CFG)
        pending = [warpgroup_mma_init(each) for each in acc]
        for unit in gl.static_range(CFG.units):
            values = dequantize_fragments(*units[unit], CFG) if CFG.packed else dequantize_rows(*units[unit], CFG)
            if unit > 0:
                pending = [warpgroup_mma_init(each) for each in _finished(pending, PARTS)]
            pending = _start(values, smem.a, slot, unit, pending, CFG)
        if CFG.units == 1:
            units = _read_stage(smem, next_slot, next_phase, step + 1 < end, panel, step + 1, GROUP, CFG)
        acc = _finished(pending, 0)
        consumer_release(smem.pipeline, slot, SYNC=False)
        slot, phase = next_slot, next_phase
    return acc, slot, phase


@gluon.jit
def consumer(
    epilogue: gl.tuple, fixup: gl.tuple, problem: gl.tuple, smem: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr
) -> None:
    work = assign_work(problem, CFG)
    slot, phase = 0, 0
    for segment in range(work.segments):
        tile, first, end, first_cta = segment_steps(work, segment)
        matrix, first_row, end_row, panel = locate(problem, work, tile, CFG)
        panel += GROUP * (4 // CFG.slices)
        gdc_wait()
        # Now, so that the end need not wait for them.
        vectors = [load_for_features(epilogue, problem, matrix, panel, width, CFG) for width in CFG.parts]

        acc, slot, phase = _mainloop(smem, slot, phase, panel, first, end, GROUP, CFG)
        acc = [in_register_order(each) for each in acc]
        finishes = (first_cta == gl.program_id(0)) & (end == work.steps)
        if not finishes:
            acc, finishes = fixup_tile(acc, fixup, gl.program_id(0), first_cta, end == work.steps, GROUP, CFG)
        if finishes:
            for part in gl.static_range(len(acc)):
                store(acc[part], *vectors[part], epilogue, problem, matrix, first_row, end_row, panel, part, CFG)
