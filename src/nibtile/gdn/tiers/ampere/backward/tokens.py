"""What `gradients.py` does once for each token: the gate's running sum, and the gradients of the gate and beta.

The first warp does it, with two neighbouring tokens in each lane.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.gates import LOG2_E, load_or, log_gate, never_zero, write_strength
from nibtile.gdn.tiers.ampere.backward.storage import (
    BY_KEY,
    CARRIED,
    COLUMNS,
    LOGS,
    OWN,
    PASSING,
    READ,
    STRENGTHS,
    WRITES,
    parked,
    token_row,
)
from nibtile.gdn.tiers.ampere.products import DECAY
from nibtile.runtime.kernels.gluon import from_lane
from nibtile.runtime.kernels.warps import fresh_threads, lanes_sum, load_shared, store_shared, upto


@gluon.jit
def _tokens() -> gl.tuple:
    return [fresh_threads() % 32 * 2 + each for each in upto(2)]


@gluon.jit
def load_gates(gates: gl.tuple, strides: gl.tuple, member: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """For `store_gates`: g, beta, A_log and dt_bias. They are asked for a head ahead."""
    batch, first, key_head, _ = parked()
    head, is_first_warp = key_head * CFG.group + gl.minimum(member, CFG.group - 1), fresh_threads() < 32
    given: gl.tuple = ()
    for which in gl.static_range(2):
        start, stride = batch * strides[3 * which] + head * strides[3 * which + 2], strides[3 * which + 1]
        offsets, tokens = [start + (first + each) * stride for each in _tokens()], _tokens()
        given += (
            [
                load_or(gates[which], offsets[each], (tokens[each] < count) & is_first_warp, 1.0 * which)
                for each in upto(2)
            ],
        )
    return given[0], given[1], load_or(gates.A_log, head, head >= 0, 0.0), load_or(gates.dt_bias, head, head >= 0, 0.0)


@gluon.jit
def _before(pair: gl.tuple, REVERSE: gl.constexpr) -> gl.tensor:
    """The sum over the lanes before this one, or in REVERSE over those after it."""
    lane = fresh_threads() % 32
    place, way = 31 - lane if REVERSE else lane, 1 if REVERSE else -1
    total = gl.where(place > 0, from_lane(pair[0] + pair[1], lane + way), 0.0)
    for bit in gl.static_range(5):
        total += gl.where(place >= 1 << bit, from_lane(total, lane + way * (1 << bit)), 0.0)
    return total


@gluon.jit
def store_gates(given: gl.tuple, count: gl.tensor, RAW: gl.constexpr, CFG: gl.constexpr) -> None:
    """G in base 2, and the strengths."""
    live, place = [each < count for each in _tokens()], 8 * fresh_threads()
    own = [log_gate(given[0][each], given[2], given[3], live[each], RAW) for each in upto(2)]
    first = _before(own, False) + own[0]
    store_shared(token_row(LOGS) + place, (first * LOG2_E, (first + own[1]) * LOG2_E))
    strengths = [never_zero(write_strength(given[1][each], live[each], CFG.beta_range)) for each in upto(2)]
    store_shared(token_row(STRENGTHS) + place, strengths)


@gluon.jit
def _summed(FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """So many rows."""
    total = load_shared(token_row(FIRST) + fresh_threads() % 32 * 8, 2, gl.float32)
    if COUNT > 1:
        others = _summed(FIRST + 1, COUNT - 1)
        total = total[0] + others[0], total[1] + others[1]
    return total


@gluon.jit
def store_gradients(d_gate: gl.tensor, d_beta: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> None:
    """From the sums that all warps left. Those of CARRIED are by warp, and not by token."""
    tokens, last = _tokens(), gl.minimum(count, 64) - 1
    carried = lanes_sum(load_shared(token_row(CARRIED) + fresh_threads() % 8 * 4, 1, gl.float32)[0], 0, 3)
    carried *= load_shared(token_row(DECAY) + 4 * last, 1, gl.float32)[0]
    read, by_key, writes, own = _summed(READ, 2), _summed(BY_KEY, 2), _summed(WRITES, 2), _summed(OWN, 1)
    pairs, pulls, columns = _summed(PASSING, 1), _summed(PASSING + 1, 1), _summed(COLUMNS, 8)
    strengths = _summed(STRENGTHS, 1)
    taken = [pairs[each] + pulls[each] - columns[each] + read[each] + by_key[each] for each in upto(2)]
    passed = _before(taken, True) + taken[1] + _before(writes, False) + carried
    gained = passed + taken[0], passed + writes[0]
    for each in gl.static_range(2):
        live, offsets = tokens[each] < count, tokens[each].to(gl.int64) * CFG.heads
        gl.store(d_gate + offsets, gained[each], live)
        gl.store(d_beta + offsets, (own[each] + pulls[each] + by_key[each]) / strengths[each], live)
