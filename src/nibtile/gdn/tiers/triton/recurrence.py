"""The rule a token at a time.

Columns of the state do not depend on each other, so a program keeps 32 of one head's in registers. For one token the
time is that of reading and writing them. Both products with the state come before its update, in one reduction:
o = S^T q + <q, k> u, with S decayed.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.channels import bias_of, channel_gates, channel_logs, rate_of
from nibtile.gdn.common.gates import EPSILON, GATE_STRIDES, gate_arguments, load_or, log_gate, write_strength
from nibtile.gdn.common.launch import rule_config
from nibtile.gdn.common.sequences import first_slot, index_vectors, slot_at, span_of
from nibtile.gdn.params import Batch, Rule, RuleParams
from nibtile.gdn.tiers.triton.heuristics import recurrent_config
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import at, strided
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait, prefetch


@triton.jit
def _add_triples(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor) -> tl.tuple:
    return a + d, b + e, c + f


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def apply_token(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    strength: tl.tensor,
    scale: tl.tensor,
    L2NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The next state and the answer, from a state that has already decayed."""
    overlap, of_query, of_key = tl.reduce((query * key, query * query, key * key), 0, _add_triples)
    of_query, of_key = (tl.rsqrt(of_query + EPSILON), tl.rsqrt(of_key + EPSILON)) if L2NORM else (1.0, 1.0)
    answer, recalled = tl.reduce((state * query[:, None], state * key[:, None]), 0, _add_pairs)
    update = strength * of_key * (value - of_key * recalled)
    return state + key[:, None] * update[None, :], scale * of_query * (answer + overlap * update)


@triton.jit
def _load_token(
    vectors: tl.tuple,
    g: "tl.tensor | None",
    beta: "tl.tensor | None",
    gates: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """A token ahead, so that no load waits behind another, or behind a barrier."""
    given: tl.tuple = ()
    for each in tl.static_range(len(vectors)):
        given += (tl.load(vectors[each][0] + token * vectors[each][1], mask=vectors[each][2] & live, other=0.0),)
    if len(vectors) == 3:
        given += (load_or(g, gates[0][0] + token * gates[0][1], live, 0.0),)
    return given + (load_or(beta, gates[1][0] + token * gates[1][1], live, 1.0),)


@triton.jit(
    do_not_specialize=["sequences", "tokens", "columns", "pool", *GATE_STRIDES],
    do_not_specialize_on_alignment=range(10),
)
def recurrent_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: "tl.tensor | None",
    beta: "tl.tensor | None",
    A_log: "tl.tensor | None",
    dt_bias: "tl.tensor | None",
    cu_seqlens: "tl.tensor | None",
    slots: "tl.tensor | None",
    accepted: "tl.tensor | None",
    initial: "tl.tuple | None",
    out: tl.tensor,
    final: "tl.tuple | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    pool: tl.tensor,
    g_batch: tl.tensor,
    g_token: tl.tensor,
    g_head: tl.tensor,
    beta_batch: tl.tensor,
    beta_token: tl.tensor,
    beta_head: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    channels: tl.tuple,
    scale: tl.tensor,
    CFG: tl.constexpr,
    DRAFTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (CFG.V + CFG.block_v - 1) // CFG.block_v
    values = tl.program_id(0) % TILES * CFG.block_v + tl.arange(0, CFG.block_v)
    keys, head = tl.arange(0, CFG.block_k), (tl.program_id(0) // TILES % CFG.heads).to(tl.int64)
    sequence = tl.program_id(0) // (TILES * CFG.heads) - (0 if cu_seqlens is None else 1)
    if PDL and initial is not None and not DRAFTS:
        # A prefetch gives no value, so it may come before the wait, and a slot that is not written yet only wastes it.
        guess = tl.minimum(tl.maximum(sequence, 0), sequences - 1)
        if slots is not None:
            guess = tl.load(slots + guess, mask=sequences > 0, other=0, volatile=True)
            guess = tl.minimum(tl.maximum(guess, 0), pool - 1)
        if guess >= 0:  # The diagonal crosses every line of the tile, in either layout.
            across = tl.minimum(tl.program_id(0) % TILES * CFG.block_v + keys % CFG.block_v, CFG.V - 1)
            prefetch(at(initial, (guess, head, tl.minimum(keys, CFG.K - 1), across)))
    pdl_wait(PDL)
    batch, first, end = span_of(cu_seqlens, sequences, tokens, sequence)
    slot = first_slot(slots, accepted, sequences, columns, pool, sequence)
    last = tl.where(slot < 0, first, tl.minimum(end, first + columns) if DRAFTS else end)

    q += batch * q_strides[0] + head // CFG.group * q_strides[2] + keys.to(tl.int64) * q_strides[3]
    k += batch * k_strides[0] + head // CFG.group * k_strides[2] + keys.to(tl.int64) * k_strides[3]
    v += batch * v_strides[0] + head * v_strides[2] + values.to(tl.int64) * v_strides[3]
    vectors: tl.tuple = (
        (q, q_strides[1], keys < CFG.K),
        (k, k_strides[1], keys < CFG.K),
        (v, v_strides[1], values < CFG.V),
    )
    if channels.g is not None:
        vectors += ((at(channels.g, (batch, 0, head, keys)), channels.g.strides[1], keys < CFG.K),)
    gates = (batch * g_batch + head * g_head, g_token), (batch * beta_batch + head * beta_head, beta_token)
    upcoming = _load_token(vectors, g, beta, gates, tl.cast(first, tl.int64), first < end)
    if channels.g is None:
        rate, bias = load_or(A_log, head, head >= 0, 0.0), load_or(dt_bias, head, head >= 0, 0.0)
    else:
        rate, bias = rate_of(channels, head), bias_of(channels, head, keys, CFG.K)

    by_key, by_value = keys[:, None], values[None, :]
    in_state = (by_key < CFG.K) & (by_value < CFG.V)
    state = tl.zeros((CFG.block_k, CFG.block_v), tl.float32)
    if initial is not None:
        source = at(initial, (slot, head, by_key, by_value))
        state = tl.load(source, mask=in_state & (slot >= 0), other=0.0).to(tl.float32)
        if slots is not None:
            tl.debug_barrier()  # another thread may be the one to overwrite these

    out += (batch * tokens * CFG.heads + head) * CFG.V + values
    for position in range(first, last):
        token, live, given = tl.cast(position, tl.int64), last > first, upcoming
        upcoming = _load_token(vectors, g, beta, gates, token + 1, position + 1 < last)
        query, key, value = given[0].to(tl.float32), given[1].to(tl.float32), given[2].to(tl.float32)
        if channels.g is None:
            decay = tl.exp(log_gate(given[3], rate, bias, live, A_log is not None))
        else:
            decay = tl.exp2(channel_logs(given[3], rate, bias, live, channels))[:, None]
        strength = write_strength(given[4], live, CFG.beta_range)
        state, answer = apply_token(state * decay, query, key, value, strength, scale, CFG.l2norm)
        tl.store(out + token * (CFG.heads * CFG.V), answer, mask=values < CFG.V)
        if DRAFTS:
            target = slot_at(slots, sequence.to(tl.int64) * columns + (token - first), pool, live)
            draft = at(final, (target, head, by_key, by_value))
            tl.store(draft, state, mask=in_state & (target >= 0))

    if final is not None and not DRAFTS:
        tl.store(at(final, (slot, head, by_key, by_value)), state, mask=in_state & (slot >= 0))
    for position in range(last, end):
        tl.store(out + tl.cast(position, tl.int64) * (CFG.heads * CFG.V), 0.0, mask=values < CFG.V)


def run_recurrence(rule: Rule, batch: Batch) -> None:
    if 0 in batch.out.shape[2:]:
        return
    (tokens, heads, value_width), key_width = batch.out.shape[1:], rule.k.shape[3]
    config, (gates, *gate_strides) = recurrent_config(key_width, value_width), gate_arguments(rule)
    spans = batch.sequences + (0 if batch.cu_seqlens is None else 2)
    launch(
        recurrent_kernel,
        (spans * heads * ceil_div(value_width, config.block_v),),
        *(*rule[:3], *gates, *index_vectors(batch), strided(batch.source), batch.out, strided(batch.final)),
        *(batch.sequences, tokens, batch.drafts or 1, 0 if batch.final is None else len(batch.final), *gate_strides),
        *(*(each.stride() for each in rule[:3]), channel_gates(rule)),
        *(rule.scale, rule_config(rule, l2norm=rule.l2norm, beta_range=rule.beta_range, **vars(config))),
        DRAFTS=batch.drafts > 0,
        num_warps=config.warps,
        num_stages=1,
    )


def recurrent_rule(params: RuleParams) -> None:
    run_recurrence(*params.keys_first())
