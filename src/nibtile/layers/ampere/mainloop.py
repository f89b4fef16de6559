"""A warp's share of `fp4_gemv.py`'s sums."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.layers.ampere.copies import COMMIT, copy_weights, copy_x, features_of, in_round, places_of
from nibtile.layers.ampere.ptx import HEADROOM, step_ptx
from nibtile.layers.triton.gemv import load_constants, weigh
from nibtile.runtime.kernels.gluon import IN_ORDER, from_lane, run_ptx

_MOST_UNROLLED = gl.constexpr(6)
_RESTORE = gl.constexpr(2.0**HEADROOM)


@gluon.jit
def unknown_zero() -> gl.tensor:
    """Not even ptxas knows it. So a loop with it is not unrolled, and an address with it takes no register early."""
    return gl.num_programs(1) - 1


@gluon.jit
def _steps(
    inputs: gl.tuple,
    place: gl.tuple,
    threads: gl.tuple,
    sums: gl.tuple,
    first: gl.tensor,
    COUNT: gl.constexpr,
    REFILLS: gl.constexpr,
    RAISES_CODES: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """So many turns, onto a thread's sums of its two features and of x's squares."""
    OFFSET: gl.constexpr = -1 if inputs.norm is None else CFG.offset
    ptx: gl.constexpr = step_ptx(CFG.threads, CFG.depth, CFG.format, OFFSET, RAISES_CODES, CFG.capability)
    UNROLLS: gl.constexpr = CFG.steps <= _MOST_UNROLLED and not RAISES_CODES
    for step in range(COUNT if UNROLLS else COUNT + unknown_zero()):
        if not UNROLLS:
            run_ptx('.pragma "nounroll";')
        elif not CFG.by_tile:  # many tokens' CTAs gain more where steps overlap
            run_ptx(IN_ORDER)
        turn = first + step
        operands = places_of(threads.number, turn, CFG) + (threads.number,) + sums
        sums = gl.inline_asm_elementwise(ptx, "=&f,=&f,=&f,r,r,r,r,f,f,f", operands, (gl.float32,) * 3, False, 1)
        if REFILLS and (CFG.steps > COUNT or turn + CFG.depth < CFG.rounds * CFG.steps):
            copy_weights(inputs, place, threads, turn + CFG.depth, CFG)
            copy_x(inputs, place, threads, turn + CFG.depth, CFG)
        run_ptx(COMMIT)
    return sums


@gluon.jit
def mainloop(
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
    # The last round's last steps ask for nothing. With one round they are a loop of their own, which is shorter.
    REFILLED: gl.constexpr = CFG.steps if CFG.rounds > 1 or RAISES_CODES else CFG.steps - CFG.depth
    acc, squares = gl.to_tensor(0.0), gl.to_tensor(0.0)
    for round in range(unknown_zero() if CFG.rounds > 1 else 0, CFG.rounds):
        own = in_round(place, part, round, CFG)
        if CFG.rounds > 1:
            factor, bias = load_constants(inputs.factors, inputs.biases, own, *features_of(own, pair, lane, CFG), CFG)
            weight = from_lane(weights, round * CFG.parts + part)
        else:
            factor, bias, weight = constants[0], constants[1], weights
        own_sums = gl.to_tensor(0.0), gl.to_tensor(0.0), squares
        if REFILLED > 0:
            own_sums = _steps(inputs, place, threads, own_sums, round * CFG.steps, REFILLED, True, RAISES_CODES, CFG)
        if CFG.steps > REFILLED:
            own_sums = _steps(
                inputs, place, threads, own_sums, REFILLED, CFG.steps - REFILLED, False, RAISES_CODES, CFG
            )
        even, odd, squares = own_sums
        is_odd = lane & 1 == 1
        sums = gl.where(is_odd, odd, even) + from_lane(gl.where(is_odd, even, odd), 4 * pair + lane ^ 1)
        sums = (sums + from_lane(sums, 4 * pair + lane ^ 2)) * _RESTORE
        if CFG.mode == "summed":
            acc += weigh(sums, (factor, gl.where(warp == 0, bias, 0.0)), weight, own, CFG)
        else:
            acc = sums
    return acc, squares
