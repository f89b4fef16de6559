"""KDA's gates, of which a head has one for each key channel. Their logs are to the base 2.

With G the gate's running sum in a chunk, the WY kernel needs sum_d x_id k_jd 2^(G_id - G_jd) for x = q and x = k. Split
as 2^G_i times 2^-G_j, that overflows. So it goes by *levels*. Level n cuts the chunk into blocks of two halves of 2^n
tokens, and pairs each later half's rows with the earlier half's columns. Every pair i > j meets in exactly one level.
The decay is split at the middle of the block, so both factors are at most 1, whatever the gate is.

The decays no longer factor out of the scan's products either. So the WY kernel leaves it the `Decayed` vectors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibtile.gdn.common.gates import LOG2_E, load_or, softplus
from nibtile.gdn.params import LEAST_GATE, Rule
from nibtile.runtime.kernels.arguments import Strided, at, by_token, moved

LEAST_LOG = tl.constexpr(LEAST_GATE * LOG2_E.value)
# The levels' operands are fp16. A gate above this could take them out of range, so its chunk goes by columns.
RISING_LOG = tl.constexpr(1 / 16)
QUERIES, KEYS, WRITTEN = map(tl.constexpr, range(3))


class ChannelGates(NamedTuple):
    g: Any  # None for the scalar rule
    A_log: Any
    dt_bias: Any
    lower_bound: Any


class Decayed(NamedTuple):
    vectors: Any  # [HV, B * T, 3, K]: q 2^G, k 2^G and k 2^(G_last - G), which is the key that is written
    decays: Any  # float32 [chunk slots, HV, K]: 2^G_last


def channel_gates(rule: Rule) -> ChannelGates:
    if rule.g is None or not rule.has_channel_gates:
        return ChannelGates(None, None, None, None)
    A_log, dt_bias = (None if each is None else each.contiguous() for each in (rule.A_log, rule.dt_bias))
    return ChannelGates(by_token(rule.g), A_log, dt_bias, rule.lower_bound)


@triton.jit
def rate_of(gates: tl.tuple, head: tl.tensor) -> tl.tensor:
    return tl.exp(load_or(gates.A_log, head, head >= 0, 0.0).to(tl.float32))


@triton.jit
def bias_of(gates: tl.tuple, head: tl.tensor, channels: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return load_or(gates.dt_bias, head * K + channels, channels < K, 0.0).to(tl.float32)


@triton.jit
def channel_logs(given: tl.tensor, rate: tl.tensor, bias: tl.tensor, live: tl.tensor, gates: tl.tuple) -> tl.tensor:
    """From g, which is 0 where not `live`. So are they."""
    logs = given.to(tl.float32)
    if gates.lower_bound is not None:
        root = tl.rsqrt(1 + tl.exp2((logs + bias) * (rate * -LOG2_E)))  # a division would take five instructions
        logs = tl.where(live, gates.lower_bound * LOG2_E, 0.0) * root * root
    elif gates.A_log is not None:
        logs = tl.where(live, rate * -LOG2_E, 0.0) * softplus(logs + bias)
    else:
        logs *= LOG2_E
    return logs


@triton.jit
def floored(logs: tl.tensor) -> tl.tensor:
    return tl.where(logs < LEAST_LOG, LEAST_LOG, logs)


@triton.jit
def through_activation(
    d_gate: tl.tensor, given: tl.tensor, rate: tl.tensor, bias: tl.tensor, gates: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of a raw g, and each token's share of A_log's. Where g is infinite, both are zero."""
    raw = given.to(tl.float32) + bias
    small = tl.exp2(tl.abs(raw) * (-LOG2_E if gates.lower_bound is None else rate * -LOG2_E))
    root = tl.rsqrt(1 + small)
    larger = root * root  # of the sigmoid and its complement
    if gates.lower_bound is None:
        d_gate *= -rate
        return d_gate * tl.where(raw < 0, small * larger, larger), tl.where(d_gate == 0, 0.0, d_gate * softplus(raw))
    else:
        d_raw = d_gate * (gates.lower_bound * rate) * small * (larger * larger)
        return d_raw, tl.where(small == 0, 0.0, d_raw * raw)


@triton.jit
def products_by_columns(
    sources: tl.tuple, head: tl.tensor, count: tl.tensor, places: tl.tuple, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two products on and below the diagonal, in float32 and with no tensor core.

    `sources` are q, k and g from the chunk's first token and the head on, and the `ChannelGates`.
    `places` are the rows and the columns of the result, and the channels of one step.
    """
    q, k, g, gates = sources
    rows, columns, step = places
    scores, rate = (0 * (rows + columns)).to(tl.float32), rate_of(gates, head)
    overlaps = scores
    for start in tl.range(0, CFG.K, step.shape[1], disable_licm=True):  # what it hoisted would spill
        channels, sums = start + step, (0 * (rows + step)).to(tl.float32)
        exists, bias = channels < CFG.K, bias_of(gates, head, channels, CFG.K)
        queries = tl.load(at(q, (0, rows, 0, channels)), exists & (rows < count), 0.0)
        keys = tl.load(at(k, (0, rows, 0, channels)), exists & (rows < count), 0.0)
        for column in tl.range(tl.minimum(count, CFG.chunk).to(tl.int32) - 1, -1, -1, disable_licm=True):
            weights = tl.exp2(sums) * tl.load(at(k, (0, column, 0, channels)), exists, 0.0).to(tl.float32)
            scores += tl.where(columns == column, tl.sum(queries.to(tl.float32) * weights, 1)[:, None], 0.0)
            overlaps += tl.where(columns == column, tl.sum(keys.to(tl.float32) * weights, 1)[:, None], 0.0)
            logs = channel_logs(tl.load(at(g, (0, column, 0, channels)), exists, 0.0), rate, bias, exists, gates)
            sums = tl.where(rows >= column, sums + logs, 0.0)
    return scores, overlaps


@triton.jit
def scanned_vectors(
    q: tl.tuple,
    k: tl.tuple,
    decayed: "tl.tuple | None",
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tuple:
    """The queries, the keys that read the state and the keys that write it, from the batch entry's first `row` on."""
    if decayed is None:
        keys = moved(k, (batch, 0, head // CFG.group))
        return moved(q, (batch, 0, head // CFG.group)), keys, keys
    else:
        first = decayed.vectors + row * (3 * CFG.K)
        return [Strided(first + each * CFG.K, (0, 3 * CFG.K, 0, 1)) for each in (QUERIES, KEYS, WRITTEN)]


@triton.jit
def chunk_decays(decayed: tl.tuple, slot: tl.tensor, head: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return decayed.decays + (tl.cast(slot, tl.int64) * CFG.heads + head) * CFG.K
