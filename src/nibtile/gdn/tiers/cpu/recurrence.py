"""The rule a token at a time. A task takes one head of one sequence, and a strip of its state that stays in L1.

A token costs two passes over the strip, and three FMAs a value. That is about what a chunk's GEMMs come to, so this
serves prompts too. The state's decay is kept apart as one factor, which reaches the strip only now and then: rounding
each token's weak decay would add up.
"""

import math
from typing import Any

from nibtile.gdn.params import LEAST_GATE, NORM_EPSILON, RuleParams
from nibtile.gdn.tiers.cpu.sequences import last_state, ready, span_of, state_after_token
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import exp, fma, maximum, sigmoid, softplus, sqrt
from nibtile.runtime.cpu.language import Value, Variable, constant, loop, when, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.norms import sum_of_squares

_MOST_KEY_FEATURES = 256
_LEAST_PENDING = -1.0  # of the log decay that is kept apart


def _gates(rule: Any, entry: Value, token: Value, head: Value) -> tuple[Value, Value]:
    gate = zeros() if rule.g is None else rule.g[entry, token].load(head)
    if rule.A_log is not None:
        gate = -exp(rule.A_log.load(head)) * softplus(gate if rule.dt_bias is None else gate + rule.dt_bias.load(head))
    return maximum(gate, LEAST_GATE), constant(1, "float") if rule.beta is None else rule.beta[entry, token].load(head)


def _read_key(row: Array, out: Array, l2norm: bool, lanes: int) -> None:
    factor = 1 / sqrt(sum_of_squares(row, lanes) + NORM_EPSILON) if l2norm else 1
    for at in loop(0, row.shape[0], lanes):
        out.store(at, row.load(at, lanes) * factor)


def _recur(task: Value, rule: Any, batch: Any, *, l2norm: bool, beta_range: int, strip: int, key_lanes: int) -> None:
    (key_heads, key_width), (heads, strips) = rule.k.shape[2:], (rule.v.shape[2], rule.v.shape[3] // strip)
    sequence, head, column = task // strips // heads, task // strips % heads, task % strips * strip
    state, q, k = on_stack(_MOST_KEY_FEATURES, strip), on_stack(_MOST_KEY_FEATURES), on_stack(_MOST_KEY_FEATURES)
    pending = Variable(zeros())

    def keep(target: Array) -> None:
        decay = exp(pending)
        for row in loop(0, key_width):
            target[head, row].store(column, state[row].load(0, strip) * decay)

    for span in span_of(batch, sequence):
        for row in loop(0, key_width):
            first = span.first_state
            state[row].store(0, zeros(strip) if first is None else first[head, row].load(column, strip))
        for token in loop(span.start, span.end):
            for given, out in (rule.q, q), (rule.k, k):
                _read_key(given[span.entry, token, head // (heads // key_heads)], out, l2norm, key_lanes)
            gate, beta = _gates(rule, span.entry, token, head)
            beta = beta_range * sigmoid(beta) if beta_range else beta
            pending.set(pending + gate)
            with when((pending < _LEAST_PENDING) | (pending > -_LEAST_PENDING)):
                decay = exp(pending)
                for row in loop(0, key_width):
                    state[row].store(0, state[row].load(0, strip) * decay)
                pending.set(zeros())
            decay, recalled, result = exp(pending), Variable(zeros(strip)), Variable(zeros(strip))
            for row in loop(0, key_width):
                recalled.set(fma(k.load(row), state[row].load(0, strip), recalled))
            update = (rule.v[span.entry, token, head].load(column, strip) - recalled * decay) * (beta / decay)
            for row in loop(0, key_width):
                state[row].store(0, new := fma(k.load(row), update, state[row].load(0, strip)))
                result.set(fma(q.load(row), new, result))
            batch.out[span.entry, token, head].store(column, result * (decay * rule.scale))
            for target in state_after_token(batch, sequence, token - span.start):
                keep(target)
        if (final := last_state(batch, sequence, span)) is not None:
            keep(final)


def recurrent_rule(params: RuleParams) -> None:
    rule, batch = params.keys_first()
    heads, width = rule.v.shape[2:]
    strip = math.gcd(width, 64 if host.instruction_set().lanes == 16 else 32)
    constants = {"l2norm": rule.l2norm, "beta_range": rule.beta_range, "key_lanes": math.gcd(rule.k.shape[3], 16)}
    rule, tasks = rule._replace(scale=float(rule.scale)), batch.sequences * heads * (width // strip)
    launch(_recur, tasks, rule, ready(batch), strip=strip, **constants)
