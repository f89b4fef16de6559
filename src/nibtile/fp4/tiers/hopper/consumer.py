"""A warpgroup that decodes half of each stage's weights, multiplies them by its rows, and stores the tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from nibtile.fp4.tiers.hopper.dequantize import (
    decode_fragments,
    decode_rows,
    read_fragments,
    read_rows,
    scale_bytes_in_words,
)
from nibtile.fp4.tiers.hopper.epilogue import load_for_features, store
from nibtile.fp4.tiers.hopper.fixup import fix_up, in_register_order
from nibtile.fp4.tiers.hopper.scheduler import locate, plan_share, segment_steps
from nibtile.runtime.kernels.counting import next_stage


@gluon.constexpr_function
def _sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _read_stage(
    ring: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    expected: gl.tensor,
    panel: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
) -> gl.tuple:
    """Each unit's words and factors. From a stage that is not `expected` they are garbage."""
    mbarrier.wait(ring.filled.index(slot), phase, pred=expected)
    if not KIND.tma or len(KIND.parts) > 1:
        fence_async_shared()  # wgmma reads the rows through another proxy than `cp.async` wrote them
    codes, scales = ring.codes.index(slot), ring.scales.index(slot)
    units: gl.tuple = ()
    for unit in gl.static_range(KIND.units):
        if KIND.packed:
            units += (read_fragments(codes, scales, GROUP * KIND.units + unit, KIND),)
        else:
            scale_bytes = scale_bytes_in_words(panel, step * (KIND.depth_tile // 64) + unit, KIND)
            units += (read_rows(codes, scales, GROUP * KIND.units + unit, scale_bytes, KIND),)
    return units


@gluon.jit
def _start(
    values: gl.tensor, left: gl.tuple, slot: gl.tensor, UNIT: gl.constexpr, pending: gl.tuple, KIND: gl.constexpr
) -> gl.tuple:
    started: gl.tuple = ()
    for part in gl.static_range(len(left)):
        weights = gl.convert_layout(values, gl.DotOperandLayout(0, _sums_layout(KIND.parts[part]), 2), True)
        rows = left[part].index(slot).slice(64 * UNIT, 64, 1).permute((1, 0))
        started += (warpgroup_mma(weights, rows, pending[part], is_async=True),)
    return started


@gluon.jit
def _finished(pending: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    sums = warpgroup_mma_wait(IN_FLIGHT, deps=pending)
    return sums if len(pending) > 1 else (sums,)


@gluon.jit
def _multiply_steps(
    ring: gl.tuple,
    slot: gl.tensor,
    phase: gl.tensor,
    panel: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A unit is decoded while the one before it is in the tensor cores. A stage of one unit is read a step ahead.

    Each step drains the tensor cores, and the other warpgroup fills that gap: ptxas serialises every wgmma if one
    with a register operand is in flight when the loop turns.
    """
    PARTS: gl.constexpr = len(KIND.parts)
    sums = [gl.zeros([64, width], gl.float32, _sums_layout(width)) for width in KIND.parts]
    if KIND.units == 1:
        units = _read_stage(ring, slot, phase, True, panel, first, GROUP, KIND)
    for step in range(first, end):
        next_slot, next_phase = next_stage(slot, phase, KIND.stages)
        if KIND.units > 1:
            units = _read_stage(ring, slot, phase, True, panel, step, GROUP, KIND)
        pending = [warpgroup_mma_init(each) for each in sums]
        for unit in gl.static_range(KIND.units):
            values = decode_fragments(*units[unit], KIND) if KIND.packed else decode_rows(*units[unit], KIND)
            if KIND.units == 1:
                units = _read_stage(ring, next_slot, next_phase, step + 1 < end, panel, step + 1, GROUP, KIND)
            if unit > 0:
                pending = [warpgroup_mma_init(each) for each in _finished(pending, PARTS)]
            pending = _start(values, ring.left, slot, unit, pending, KIND)
        sums = _finished(pending, 0)
        mbarrier.arrive(ring.emptied.index(slot))
        slot, phase = next_slot, next_phase
    return sums, slot, phase


@gluon.jit
def multiply(
    ending: gl.tuple, fixup: gl.tuple, problem: gl.tuple, ring: gl.tuple, GROUP: gl.constexpr, KIND: gl.constexpr
) -> None:
    share = plan_share(problem, KIND)
    slot, phase = 0, 0
    for segment in range(share.segments):
        tile, first, end, first_program = segment_steps(share, segment)
        matrix, first_row, end_row, panel = locate(problem, share, tile, KIND)
        panel += GROUP * (4 // KIND.slices)
        gdc_wait()
        # Now, so that the end need not wait for them.
        vectors = [load_for_features(ending, problem, matrix, panel, width, KIND) for width in KIND.parts]

        sums, slot, phase = _multiply_steps(ring, slot, phase, panel, first, end, GROUP, KIND)
        sums = [in_register_order(each) for each in sums]
        finishes = (first_program == gl.program_id(0)) & (end == share.steps)
        if not finishes:
            sums, finishes = fix_up(sums, fixup, gl.program_id(0), first_program, end == share.steps, GROUP, KIND)
        if finishes:
            for part in gl.static_range(len(sums)):
                store(sums[part], *vectors[part], ending, problem, matrix, first_row, end_row, panel, part, KIND)
