"""What `gradients.py` does once for each token: the gate's running sum, and the gradients of the gate and beta.

The first warp does it, with two neighbouring tokens in each lane.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.gates import LOG2_E, never_zero, write_strength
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
from nibtile.gdn.tiers.ampere.gates import gate_sums, lane_tokens, load_gates, sum_before
from nibtile.gdn.tiers.ampere.products import DECAY
from nibtile.runtime.kernels.warps import fresh_threads, lanes_sum, load_shared, store_shared, upto


@gluon.jit
def load_head(gates: gl.tuple, strides: gl.tuple, member: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """For `store_gates`. They are asked for a head ahead."""
    batch, first, key_head, _ = parked()
    head = key_head * CFG.group + gl.minimum(member, CFG.group - 1)
    return load_gates(gates, strides, (batch, first, head), gl.where(fresh_threads() < 32, count, 0))


@gluon.jit
def store_gates(given: gl.tuple, count: gl.tensor, RAW: gl.constexpr, CFG: gl.constexpr) -> None:
    """G in base 2, and the strengths."""
    live, place = [each < count for each in lane_tokens()], 8 * fresh_threads()
    store_shared(token_row(LOGS) + place, [each * LOG2_E for each in gate_sums(given, count, RAW)])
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
    tokens, last = lane_tokens(), gl.minimum(count, 64) - 1
    carried = lanes_sum(load_shared(token_row(CARRIED) + fresh_threads() % 8 * 4, 1, gl.float32)[0], 0, 3)
    carried *= load_shared(token_row(DECAY) + 4 * last, 1, gl.float32)[0]
    read, by_key, writes, own = _summed(READ, 2), _summed(BY_KEY, 2), _summed(WRITES, 2), _summed(OWN, 1)
    pairs, pulls, columns = _summed(PASSING, 1), _summed(PASSING + 1, 1), _summed(COLUMNS, 8)
    strengths = _summed(STRENGTHS, 1)
    taken = [pairs[each] + pulls[each] - columns[each] + read[each] + by_key[each] for each in upto(2)]
    passed = sum_before(taken, True) + taken[1] + sum_before(writes, False) + carried
    gained = passed + taken[0], passed + writes[0]
    for each in gl.static_range(2):
        live, offsets = tokens[each] < count, tokens[each].to(gl.int64) * CFG.heads
        gl.store(d_gate + offsets, gained[each], live)
        gl.store(d_beta + offsets, (own[each] + pulls[each] + by_key[each]) / strengths[each], live)
