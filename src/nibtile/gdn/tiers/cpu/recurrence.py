"""The rule a token at a time. A task takes one head of one sequence, and a strip of its state that stays in L1.

A token costs two passes over the strip, and three FMAs a value. That is about what a chunk's GEMMs come to, so this
serves prompts too. The decay of each row of the state is kept apart, and reaches the strip only now and then: rounding
each token's weak decay would add up. Meanwhile the queries and keys carry it.
"""

import math
from typing import Any

from nibtile.gdn.params import LEAST_GATE, NORM_EPSILON, RuleParams
from nibtile.gdn.tiers.cpu.sequences import last_state, ready, span_of, state_after_token
from nibtile.runtime.cpu import host
from nibtile.runtime.cpu.arrays import Array, on_stack
from nibtile.runtime.cpu.functions import exp, fma, magnitude, maximum, sigmoid, softplus, sqrt
from nibtile.runtime.cpu.language import Value, Variable, constant, loop, when, where, zeros
from nibtile.runtime.cpu.launch import launch
from nibtile.runtime.cpu.norms import sum_of_squares

_MOST_KEY_FEATURES = 256
_MOST_PENDING = 1.0  # of the log decay that is kept apart


def _log_gate(rule: Any, entry: Value, token: Value, head: Value, channel: Value | None, lanes: int) -> Value:
    """Of the head, or of `lanes` of its channels."""

    def read(given: Array) -> Value:
        return given.load(head) if channel is None else given[head].load(channel, lanes)

    gate = zeros() if rule.g is None else read(rule.g[entry, token])
    if rule.dt_bias is not None:
        gate = gate + read(rule.dt_bias)
    rate = 1 if rule.A_log is None else exp(rule.A_log.load(head))
    if rule.lower_bound is not None:
        gate = sigmoid(gate * rate) * rule.lower_bound
    elif rule.A_log is not None:
        gate = -softplus(gate) * rate
    return maximum(gate, LEAST_GATE)


def _read_key(row: Array, out: Array, l2norm: bool, lanes: int) -> None:
    factor = 1 / sqrt(sum_of_squares(row, lanes) + NORM_EPSILON) if l2norm else 1
    for at in loop(0, row.shape[0], lanes):
        out.store(at, row.load(at, lanes) * factor)


def _recur(task: Value, rule: Any, batch: Any, *, l2norm: bool, beta_range: int, strip: int, key_lanes: int) -> None:
    (key_heads, key_width), (heads, strips) = rule.k.shape[2:], (rule.v.shape[2], rule.v.shape[3] // strip)
    sequence, head, column = task // strips // heads, task // strips % heads, task % strips * strip
    state, by_channel = on_stack(_MOST_KEY_FEATURES, strip), rule.g is not None and len(rule.g.shape) == 4
    q, k, written, pending, due = (on_stack(_MOST_KEY_FEATURES) for _ in range(5))

    def decay_head(entry: Value, token: Value) -> Value:
        """Returns the decay that is still pending."""
        pending.store(0, logs := pending.load() + _log_gate(rule, entry, token, head, None, 1))
        with when(magnitude(logs) > _MOST_PENDING):
            decay = exp(logs)
            for row in loop(0, key_width):
                state[row].store(0, state[row].load(0, strip) * decay)
            pending.store(0, zeros())
        return exp(pending.load())

    def decay_channels(entry: Value, token: Value) -> Value:
        """Leaves what is `due` to the next pass, and the rest in the vectors."""
        for at in loop(0, key_width, key_lanes):
            logs = pending.load(at, key_lanes) + _log_gate(rule, entry, token, head, at, key_lanes)
            is_due, decay = magnitude(logs) > _MOST_PENDING, exp(logs)
            pending.store(at, where(is_due, 0.0, logs))
            due.store(at, where(is_due, decay, 1.0))
            decay = where(is_due, 1.0, decay)
            written.store(at, k.load(at, key_lanes) / decay)
            for vector in q, k:
                vector.store(at, vector.load(at, key_lanes) * decay)
        return constant(1, "float")

    def keep(target: Array) -> None:
        if by_channel:
            for at in loop(0, key_width, key_lanes):
                due.store(at, exp(pending.load(at, key_lanes)))
        decay = None if by_channel else exp(pending.load())
        for row in loop(0, key_width):
            target[head, row].store(column, state[row].load(0, strip) * (due.load(row) if by_channel else decay))

    for span in span_of(batch, sequence):
        for row in loop(0, key_width):
            first = span.first_state
            state[row].store(0, zeros(strip) if first is None else first[head, row].load(column, strip))
            pending.store(row, zeros())
        for token in loop(span.start, span.end):
            for given, out in (rule.q, q), (rule.k, k):
                _read_key(given[span.entry, token, head // (heads // key_heads)], out, l2norm, key_lanes)
            beta = constant(1, "float") if rule.beta is None else rule.beta[span.entry, token].load(head)
            beta = beta_range * sigmoid(beta) if beta_range else beta
            decay = (decay_channels if by_channel else decay_head)(span.entry, token)
            recalled, result = Variable(zeros(strip)), Variable(zeros(strip))
            for row in loop(0, key_width):
                old = state[row].load(0, strip)
                if by_channel:
                    state[row].store(0, old := old * due.load(row))
                recalled.set(fma(k.load(row), old, recalled))
            update = (rule.v[span.entry, token, head].load(column, strip) - recalled * decay) * (beta / decay)
            for row in loop(0, key_width):
                new = fma((written if by_channel else k).load(row), update, state[row].load(0, strip))
                state[row].store(0, new)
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
