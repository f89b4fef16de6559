"""The gradients of q, k, the gate and beta. With what the scans left, no chunk needs another.

A program takes one chunk of one key head and all its value heads, so their sum has one order. It goes over them three
times, to have few sums in registers at once. With the decays between tokens, and what normalises q and k, in
D = causal dO U^T and in M = strictly causal -dV U^T:

    dQ = diag(reach) dO S^T + D K
    dK = diag(lasting) U dS'^T - diag(recall) dV S^T + D^T Q + (M + M^T) K

A token's gate scales whatever passes it: from an earlier write or from S, to a later read or to S'. Its gradient is the
sum of just those terms. The shorter dO.O - dV.V cancels, and leaves only rounding errors under a strong gate.
"""

import triton
import triton.language as tl

from nibtile.gdn.common.chunks import locate_chunk
from nibtile.gdn.common.gates import (
    EPSILON,
    GATE_STRIDES,
    load_gates,
    log_gate,
    never_zero,
    running_sums,
    write_strength,
)
from nibtile.gdn.common.launch import SCALARS, Trace, WyTerms, launch_gradients
from nibtile.gdn.params import Batch, Gradients, Rule
from nibtile.gdn.tiers.triton.heuristics import BackwardConfig
from nibtile.gdn.tiers.triton.scan import chunk_tile, dense
from nibtile.runtime.kernels.arguments import moved
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def between_tokens(
    d_out: tl.tuple, d_v: tl.tuple, updates: tl.tuple, v: tl.tuple, live: tl.tensor, CFG: tl.constexpr
) -> tl.tuple:
    """dO U^T, dV U^T, and each token's dV.V."""
    CHUNK: tl.constexpr = live.shape[0]
    pairs, own = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK,), tl.float32)
    pulls = pairs
    for start in tl.range(0, CFG.V, CFG.step, num_stages=CFG.stages):
        values = start + tl.arange(0, CFG.step)[None, :]
        mask = live[:, None] & (values < CFG.V)
        update, d_value = tl.trans(chunk_tile(updates, 0, values, mask)), chunk_tile(d_v, 0, values, mask)
        pairs = tl.dot(chunk_tile(d_out, 0, values, mask), update, pairs, input_precision=CFG.precision)
        pulls = tl.dot(d_value, update, pulls, input_precision=CFG.precision)
        own += tl.sum(d_value.to(tl.float32) * chunk_tile(v, 0, values, mask), 1)
    return pairs, pulls, own


@triton.jit
def _times_state(
    source: tl.tuple, states: tl.tensor, others: "tl.tensor | None", live: tl.tensor, keys: tl.tensor, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's rows times a transposed state, and that state's dot product with another, if there is one."""
    acc, overlap = tl.zeros((live.shape[0], keys.shape[1]), tl.float32), tl.zeros((CFG.step,), tl.float32)
    for start in tl.range(0, CFG.V, CFG.step, num_stages=CFG.stages):
        values = start + tl.arange(0, CFG.step)
        rows = chunk_tile(source, 0, values[None, :], live[:, None] & (values[None, :] < CFG.V))
        offsets, mask = values[:, None] * CFG.K + keys, (values[:, None] < CFG.V) & (keys < CFG.K)
        state = tl.load(states + offsets, mask=mask, other=0.0)
        acc = tl.dot(rows, state, acc, input_precision=CFG.precision)
        if others is not None:
            overlap += tl.sum(state.to(tl.float32) * tl.load(others + offsets, mask=mask, other=0.0), 1)
    return acc, tl.sum(overlap, 0)


@triton.jit
def _times_keys(rows: tl.tuple, k: tl.tuple, live: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """Without tensor cores, a thread holds a dot's operands whole, so those are short."""
    STEP: tl.constexpr = min(CFG.block_k, 32) if CFG.precision == "ieee" else CFG.block_k
    acc = tl.zeros((CFG.chunk, CFG.chunk), tl.float32)
    for start in range(0, CFG.block_k, STEP):
        keys = start + tl.arange(0, STEP)[None, :]
        mask = live[:, None] & (keys < CFG.K)
        acc = tl.dot(
            chunk_tile(rows, 0, keys, mask), tl.trans(chunk_tile(k, 0, keys, mask)), acc, input_precision=CFG.precision
        )
    return acc


@triton.jit
def _add_to(addresses: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    """Several threads may hold one token's value, and an earlier one may have come from another."""
    tl.debug_barrier()
    acc = tl.load(addresses, mask=live, other=0.0) + values
    tl.debug_barrier()
    tl.store(addresses, acc, mask=live)


@triton.jit
def normaliser(vectors: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    squares = tl.sum(vectors.to(tl.float32) * vectors.to(tl.float32), 1)
    return tl.rsqrt(squares + EPSILON) if L2NORM else tl.full(squares.shape, 1.0, tl.float32)


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", *GATE_STRIDES])
def _gradients_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tensor,
    scalars: tl.tensor,
    updates: tl.tensor,
    states: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_gate: tl.tensor,
    d_beta: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    all_tokens: tl.tensor,
    gates: tl.tuple,
    g_batch: tl.tensor,
    g_token: tl.tensor,
    g_head: tl.tensor,
    beta_batch: tl.tensor,
    beta_token: tl.tensor,
    beta_head: tl.tensor,
    scale: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    OPERANDS: tl.constexpr = k.ptr.dtype.element_ty
    KEY_HEADS: tl.constexpr = CFG.heads // CFG.group
    gate_strides = g_batch, g_token, g_head, beta_batch, beta_token, beta_head
    key_head, slot = (tl.program_id(0) % KEY_HEADS).to(tl.int64), tl.program_id(0) // KEY_HEADS
    batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, slot, CFG.chunk)
    if owned <= 0:
        return
    rows, keys, row = tl.arange(0, CFG.chunk), tl.arange(0, CFG.block_k)[None, :], batch * tokens + first
    live, token = rows < count, first + rows
    q, k = moved(q, (batch, first, key_head)), moved(k, (batch, first, key_head))
    has_keys = live[:, None] & (keys < CFG.K)
    # Queries and keys are loaded again for each use, since holding them would spill.
    of_queries = normaliser(chunk_tile(q, 0, keys, has_keys), CFG.l2norm)
    of_keys = normaliser(chunk_tile(k, 0, keys, has_keys), CFG.l2norm)

    first_head, members = key_head * CFG.group, CFG.group if count > 0 else 0
    entry, own = (row * CFG.heads + first_head) * CFG.V, (row + rows) * CFG.heads + first_head
    states += (slot.to(tl.int64) * CFG.heads + first_head) * (2 * CFG.V * CFG.K)
    scalars += (first_head * all_tokens + row) * SCALARS
    head_scalars = all_tokens.to(tl.int64) * SCALARS

    # What passes from token to token.
    all_pairs, all_pulls = tl.zeros((CFG.chunk, CFG.chunk), tl.float32), tl.zeros((CFG.chunk, CFG.chunk), tl.float32)
    for member in tl.range(members, disable_licm=True):  # what it hoisted would spill
        head, place = first_head + member, entry + member * CFG.V
        given = load_gates(gates, gate_strides, batch, token, head, live)
        own_v = moved(v, (batch, first, head))
        pairs, pulls, by_value = between_tokens(
            dense(d_out + place, CFG), dense(d_v + place, CFG), dense(updates + place, CFG), own_v, live, CFG
        )
        gate = tl.max(log_gate(given[0], given[2], given[3], live[:, None], gates.A_log is not None), 1)
        coarse, fine, _ = running_sums(gate, tl.bfloat16 != OPERANDS)
        logs, later = coarse[:, None] - coarse[None, :], rows[:, None] > rows[None, :]
        if tl.bfloat16 != OPERANDS:
            logs += fine[:, None] - fine[None, :]
        decays = tl.exp(logs) * of_keys[None, :]
        pairs = tl.where(rows[:, None] >= rows[None, :], pairs * decays * (scale * of_queries)[:, None], 0.0)
        pulls = tl.where(later, pulls * decays * -of_keys[:, None], 0.0)
        all_pairs, all_pulls = all_pairs + pairs, all_pulls + pulls
        passing = pulls * _times_keys(k, k, live, CFG)
        tl.store(d_beta + own + member, by_value + tl.sum(passing, 1), mask=live)
        passing += tl.where(later, pairs * _times_keys(q, k, live, CFG), 0.0)
        tl.store(d_gate + own + member, tl.cumsum(tl.sum(passing, 1) - tl.sum(passing, 0), 0, reverse=True), mask=live)
    rounded_pairs, rounded_pulls = all_pairs.to(OPERANDS), all_pulls.to(OPERANDS)
    targets = ((row + rows[:, None]) * KEY_HEADS + key_head) * CFG.K + keys
    wanted = (rows[:, None] < owned) & (keys < CFG.K)

    # What the queries read from S.
    d_query = tl.dot(rounded_pairs, chunk_tile(k, 0, keys, has_keys), input_precision=CFG.precision)
    for member in range(members):
        asked, _ = _times_state(
            dense(d_out + entry + member * CFG.V, CFG), states + member * (2 * CFG.V * CFG.K), None, live, keys, CFG
        )
        asked *= tl.load(scalars + member * head_scalars + rows * SCALARS + 1, mask=live, other=0.0)[:, None]
        d_query += asked
        read = tl.cumsum(tl.sum(asked * chunk_tile(q, 0, keys, has_keys), 1), 0, reverse=True)
        _add_to(d_gate + own + member, read, live)
    if CFG.l2norm:
        query = chunk_tile(q, 0, keys, has_keys)
        d_query -= query * (tl.sum(d_query * query, 1) * of_queries * of_queries)[:, None]
    tl.store(d_q + targets, d_query, mask=wanted)

    # What the keys read from S, and write to S'.
    query, key = chunk_tile(q, 0, keys, has_keys), chunk_tile(k, 0, keys, has_keys)
    d_key = tl.dot(tl.trans(rounded_pairs), query, input_precision=CFG.precision)
    d_key = tl.dot(rounded_pulls, key, d_key, input_precision=CFG.precision)
    d_key = tl.dot(tl.trans(rounded_pulls), key, d_key, input_precision=CFG.precision)
    for member in range(members):
        place, state = entry + member * CFG.V, states + member * (2 * CFG.V * CFG.K)
        wy = scalars + member * head_scalars
        recalled, _ = _times_state(dense(d_v + place, CFG), state, None, live, keys, CFG)
        recalled *= -tl.load(wy + rows * SCALARS, mask=live, other=0.0)[:, None]
        d_key, by_key = d_key + recalled, tl.sum(recalled * chunk_tile(k, 0, keys, has_keys), 1)
        written, carried = _times_state(dense(updates + place, CFG), state + CFG.V * CFG.K, state, live, keys, CFG)
        written *= tl.load(wy + rows * SCALARS + 3, mask=live, other=0.0)[:, None]
        d_key, writes = d_key + written, tl.sum(written * chunk_tile(k, 0, keys, has_keys), 1)
        writes = tl.where(rows < tl.minimum(count, CFG.chunk) - 1, writes, 0.0)  # no gate follows the last
        carried *= tl.load(wy + (tl.minimum(count, CFG.chunk) - 1) * SCALARS + 2)
        gained = tl.cumsum(by_key, 0, reverse=True) + (tl.cumsum(writes, 0) - writes) + carried
        _add_to(d_gate + own + member, gained, live)
        given = load_gates(gates, gate_strides, batch, token, first_head + member, live)
        by_key += tl.load(d_beta + own + member, mask=live, other=0.0)
        by_key /= never_zero(tl.max(write_strength(given[1], live[:, None], CFG.beta_range), 1))
        tl.debug_barrier()
        tl.store(d_beta + own + member, by_key, mask=live)
    if CFG.l2norm:
        key = chunk_tile(k, 0, keys, has_keys)
        d_key -= key * (tl.sum(d_key * key, 1) * of_keys * of_keys)[:, None]
    tl.store(d_k + targets, d_key, mask=wanted)


def chunk_gradients(
    rule: Rule, batch: Batch, grads: Gradients, wy: WyTerms, trace: Trace, config: BackwardConfig
) -> None:
    sizes = {
        "chunk": config.scan.chunk,
        "block_k": config.scan.block_k,
        "step": config.block_v,
        "stages": config.stages,
    }
    launch_gradients(_gradients_kernel, rule, batch, grads, wy, trace, sizes, num_warps=config.warps, num_stages=1)
