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

from nibtile.fp4.hopper.decoding import decode_fragments, decode_rows, read_fragments, read_rows, scale_bytes_in_words
from nibtile.fp4.hopper.ending import load_for_features, store
from nibtile.fp4.hopper.loader import advance
from nibtile.fp4.hopper.partials import collect, in_register_order, publish
from nibtile.fp4.hopper.schedule import locate, plan_share, segment_steps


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
    if not KIND.tma:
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
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KIND.width, 16])
    sums = gl.zeros([64, KIND.width], gl.float32, SUMS)
    if KIND.units == 1:
        units = _read_stage(ring, slot, phase, True, panel, first, GROUP, KIND)
    for step in range(first, end):
        next_slot, next_phase = advance(slot, phase, KIND.stages)
        if KIND.units > 1:
            units = _read_stage(ring, slot, phase, True, panel, step, GROUP, KIND)
        pending = warpgroup_mma_init(sums)
        for unit in gl.static_range(KIND.units):
            values = decode_fragments(*units[unit], KIND) if KIND.packed else decode_rows(*units[unit], KIND)
            values = gl.convert_layout(values, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
            if KIND.units == 1:
                units = _read_stage(ring, next_slot, next_phase, step + 1 < end, panel, step + 1, GROUP, KIND)
            if unit > 0:
                pending = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[pending]))
            left = ring.left.index(slot).slice(64 * unit, 64, 1)
            pending = warpgroup_mma(values, left.permute((1, 0)), pending, is_async=True)
        sums = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(ring.emptied.index(slot))
        slot, phase = next_slot, next_phase
    return sums, slot, phase


@gluon.jit
def multiply(ending: gl.tuple, problem: gl.tuple, ring: gl.tuple, GROUP: gl.constexpr, KIND: gl.constexpr) -> None:
    share = plan_share(problem, KIND)
    slot, phase = 0, 0
    for segment in range(share.segments):
        tile, first, end, first_program = segment_steps(share, segment)
        matrix, first_row, end_row, panel = locate(problem, share, tile, KIND)
        panel += GROUP * (4 // KIND.slices)
        gdc_wait()
        factor, bias = load_for_features(ending, problem, matrix, panel, KIND)  # now, so that the end need not wait

        sums, slot, phase = _multiply_steps(ring, slot, phase, panel, first, end, GROUP, KIND)
        sums = in_register_order(sums)
        if end < share.steps:
            publish(sums, ending.scratch, ending.token, GROUP, KIND)
        else:
            if first > 0:
                sums = collect(sums, ending.scratch, ending.token, first_program, GROUP, KIND)
            store(sums, factor, bias, ending, problem, matrix, first_row, end_row, panel, KIND)
