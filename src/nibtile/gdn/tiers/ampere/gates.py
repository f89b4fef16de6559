"""A chunk's gates in one warp, with two neighbouring tokens in each lane."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.gates import load_or, log_gate
from nibtile.runtime.kernels.gluon import from_lane
from nibtile.runtime.kernels.warps import fresh_threads, upto


@gluon.jit
def lane_tokens() -> gl.tuple:
    return [fresh_threads() % 32 * 2 + each for each in upto(2)]


@gluon.jit
def load_gates(gates: gl.tuple, strides: gl.tuple, place: gl.tuple, count: gl.tensor) -> gl.tuple:
    """g, beta, A_log and dt_bias. The `place` is the chunk's batch entry, first token and head."""
    batch, first, head = place
    tokens = lane_tokens()
    given: gl.tuple = ()
    for which in gl.static_range(2):
        start, stride = batch * strides[3 * which] + head * strides[3 * which + 2], strides[3 * which + 1]
        given += (
            [load_or(gates[which], start + (first + each) * stride, each < count, 1.0 * which) for each in tokens],
        )
    return given[0], given[1], load_or(gates.A_log, head, head >= 0, 0.0), load_or(gates.dt_bias, head, head >= 0, 0.0)


@gluon.jit
def sum_before(pair: gl.tuple, REVERSE: gl.constexpr) -> gl.tensor:
    """The sum over the lanes before this one, or in REVERSE over those after it."""
    lane = fresh_threads() % 32
    place, way = 31 - lane if REVERSE else lane, 1 if REVERSE else -1
    total = gl.where(place > 0, from_lane(pair[0] + pair[1], lane + way), 0.0)
    for bit in gl.static_range(5):
        total += gl.where(place >= 1 << bit, from_lane(total, lane + way * (1 << bit)), 0.0)
    return total


@gluon.jit
def gate_sums(given: gl.tuple, count: gl.tensor, RAW: gl.constexpr) -> gl.tuple:
    """G."""
    own = [log_gate(given[0][each], given[2], given[3], lane_tokens()[each] < count, RAW) for each in upto(2)]
    first = sum_before(own, False) + own[0]
    return first, first + own[1]
