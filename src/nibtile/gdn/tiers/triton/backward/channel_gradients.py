"""KDA's gradients of q, k, the gate and beta: those of `gradients.py`, with the levels of `gdn.common.channels`.

With E a level's factors, and D and M mirrored in the diagonal and kept only where the level's pairs meet, two dots
serve both halves of every block:

    M (K E)     is the gradient of K E
    D (Y E)     is that of Q E in a later half, and more of K E in an earlier one. Y is Q in the former, and else K.

A gate's gradient is a running sum of what the rows read, less what the columns gave. Both come from the same rounded
operands, so a pair that the gate does not lie between cancels to float32's precision.

Channels do not depend on each other, so a program takes a few at a time. But l2norm needs them all, so it gathers q's
and k's gradients in a workspace of its own. That is small enough to stay in L2, since a program goes from job to job.
"""

import torch
import triton
import triton.language as tl

from nibtile.gdn.common.channels import LEAST_LOG, bias_of, channel_gates, rate_of, through_activation
from nibtile.gdn.common.chunks import chunk_slots, locate_chunk, state_offsets
from nibtile.gdn.common.gates import GATE_STRIDES, gate_arguments, load_gates, never_zero, running_sums, write_strength
from nibtile.gdn.common.launch import Trace, rule_config, summed_over_slots
from nibtile.gdn.params import Batch, Gradients, Rule
from nibtile.gdn.tiers.triton.backward.gradients import between_tokens, normaliser
from nibtile.gdn.tiers.triton.channels import chunk_logs, level_factors, level_masks
from nibtile.gdn.tiers.triton.heuristics import channel_gradients_config
from nibtile.gdn.tiers.triton.scan import chunk_tile, dense
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import by_token, moved
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait


@triton.jit
def _value_tiles(sources: tl.tuple, start: tl.tensor, live: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    values = start + tl.arange(0, CFG.step)[None, :]
    return [chunk_tile(each, 0, values, live[:, None] & (values < CFG.V)) for each in sources]


@triton.jit
def _add_state_products(
    sums: tl.tuple, tiles: tl.tuple, states: tl.tensor, start: tl.tensor, channels: tl.tensor, CFG: tl.constexpr
) -> tl.tuple:
    """dO S^T, dV S^T, U dS'^T, and each channel's S.dS'."""
    values = start + tl.arange(0, CFG.step)[:, None]
    states += state_offsets(values, channels, CFG.K) if CFG.in_squares else values * CFG.K + channels
    exists = (values < CFG.V) & (channels < CFG.K)
    state, d_state = tl.load(states, exists, 0.0), tl.load(states + CFG.V * CFG.K, exists, 0.0)
    return (
        tl.dot(tiles[0], state, sums[0], input_precision=CFG.precision),
        tl.dot(tiles[1], state, sums[1], input_precision=CFG.precision),
        tl.dot(tiles[2], d_state, sums[2], input_precision=CFG.precision),
        sums[3] + tl.sum(state.to(tl.float32) * d_state, 0),
    )


@triton.jit
def _mirrored(lower: tl.tensor, OPERANDS: tl.constexpr) -> tl.tuple:
    """As a sum of operands: one of float32, or two of 16 bits."""
    terms: tl.tuple = (lower.to(OPERANDS),)
    if tl.float32 != OPERANDS:
        terms += ((lower - terms[0]).to(OPERANDS),)
    return [each + tl.trans(each) for each in terms]


@triton.jit
def _weighted(terms: tl.tuple, meet: tl.tensor, vectors: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    total = tl.zeros(vectors.shape, tl.float32)
    for each in tl.static_range(len(terms)):
        total = tl.dot(terms[each] * meet, vectors, total, input_precision=CFG.precision)
    return total


@triton.jit
def _through_levels(
    sums: tl.tuple, mirrored: tl.tuple, vectors: tl.tuple, logs: tl.tensor, CFG: tl.constexpr
) -> tl.tuple:
    """Adds to the gradients of q, k and G, and to what each key read."""
    d_query, d_key, d_sums, by_key = sums
    query, key = vectors
    for level in tl.range(CFG.levels, disable_licm=True):
        is_later, spans, meet = level_masks(level, CFG.chunk)
        factors, meet = level_factors(spans, logs, CFG.precision), meet.to(key.dtype)
        keys, mixed = (key * factors).to(key.dtype), (tl.where(is_later, query, key) * factors).to(key.dtype)
        paired, pulled = _weighted(mirrored[0], meet, mixed, CFG), _weighted(mirrored[1], meet, keys, CFG)
        later = is_later.to(tl.float32)
        d_query += paired * later * factors
        d_key += (pulled + paired * (1 - later)) * factors
        through_keys = pulled * keys
        by_key += tl.sum(through_keys, 1) * tl.sum(later, 1)
        d_sums += (through_keys + paired * mixed) * (2 * later - 1)
    return d_query, d_key, d_sums, by_key


@triton.jit
def _take_head(
    sources: tl.tuple, targets: tl.tuple, place: tl.tuple, of_tokens: tl.tuple, CFG: tl.constexpr
) -> tl.tensor:
    """Returns beta's gradient times beta."""
    q, k, v, g, gates, by_value, states = sources
    workspace, d_g, d_parameters = targets
    head, count = place
    of_queries, of_keys = of_tokens
    OPERANDS: tl.constexpr = k.ptr.dtype.element_ty
    rows, columns = tl.arange(0, CFG.chunk)[:, None], tl.arange(0, CFG.chunk)[None, :]
    live = tl.arange(0, CFG.chunk) < count

    pairs, pulls, by_key = between_tokens(by_value[0], by_value[1], by_value[2], v, live, CFG)
    pairs *= of_queries[:, None] * of_keys[None, :]
    own = tl.sum(tl.where(rows == columns, pairs, 0.0), 1)[:, None]
    pulls *= -of_keys[:, None] * of_keys[None, :]
    mirrored = [_mirrored(tl.where(rows > columns, each, 0.0), OPERANDS) for each in (pairs, pulls)]
    first_tiles = _value_tiles(by_value, 0, live, CFG)

    for start in tl.range(0, CFG.K, CFG.channels, disable_licm=True):
        channels = start + tl.arange(0, CFG.channels)[None, :]
        exists, nothing = live[:, None] & (channels < CFG.K), tl.zeros((CFG.chunk, CFG.channels), tl.float32)
        logs, given = chunk_logs(g, gates, head, live, channels, CFG.K)
        query, key = chunk_tile(q, 0, channels, exists), chunk_tile(k, 0, channels, exists)
        sums = nothing, nothing, nothing, tl.zeros((CFG.channels,), tl.float32)
        sums = _add_state_products(sums, first_tiles, states, 0, channels, CFG)
        if CFG.step < CFG.V:
            for first in range(CFG.step, CFG.V, CFG.step):
                sums = _add_state_products(sums, _value_tiles(by_value, first, live, CFG), states, first, channels, CFG)

        coarse, fine, to_end = running_sums(logs, tl.bfloat16 != OPERANDS)
        from_start = tl.exp2(coarse + fine)
        asked, recalled = sums[0] * from_start * of_queries[:, None], sums[1] * from_start * -of_keys[:, None]
        written = sums[2] * tl.exp2(to_end) * of_keys[:, None]
        writes = tl.where(rows < tl.minimum(count, CFG.chunk) - 1, written * key, 0.0)  # no gate follows the last
        carried = tl.sum(writes, 0) + sums[3] * tl.exp2(tl.sum(logs, 0))
        d_sums, by_key = asked * query + recalled * key - writes, by_key + tl.sum(recalled * key, 1)
        sums = asked + own * key, recalled + written + own * query, d_sums, by_key
        logs_operand = logs.to(tl.float32 if tl.float32 == OPERANDS else tl.float16)
        d_query, d_key, d_sums, by_key = _through_levels(sums, mirrored, (query, key), logs_operand, CFG)

        gathered = workspace + rows * CFG.block_k + channels
        if CFG.group > 1:
            d_query += tl.load(gathered, head % CFG.group > 0, 0.0)
            d_key += tl.load(gathered + CFG.chunk * CFG.block_k, head % CFG.group > 0, 0.0)
            tl.debug_barrier()  # another thread may be the one to overwrite these
        tl.store(gathered, d_query)
        tl.store(gathered + CFG.chunk * CFG.block_k, d_key)
        d_gate = tl.where(exists & (logs != LEAST_LOG), tl.cumsum(d_sums, 0, reverse=True) + carried[None, :], 0.0)
        if d_parameters is not None:
            rate, bias = rate_of(gates, head), bias_of(gates, head, channels, CFG.K)
            d_gate, d_log_rate = through_activation(d_gate, given, rate, bias, gates)
            tl.store(d_parameters + channels, tl.sum(d_log_rate, 0, keep_dims=True), channels < CFG.K)
            tl.store(d_parameters + CFG.heads * CFG.K + channels, tl.sum(d_gate, 0, keep_dims=True), channels < CFG.K)
        tl.store(d_g + rows * (CFG.heads * CFG.K) + channels, d_gate, exists)
    tl.debug_barrier()  # other threads read the workspace
    return by_key


@triton.jit
def _finish(
    gathered: tl.tensor, source: tl.tuple, target: tl.tensor, count: tl.tensor, owned: tl.tensor, CFG: tl.constexpr
) -> None:
    channels = tl.arange(0, CFG.block_k)[None, :]
    for first in range(0, CFG.chunk, 16):
        rows = first + tl.arange(0, 16)[:, None]
        exists = (rows < count) & (channels < CFG.K)
        gradient = tl.load(gathered + rows * CFG.block_k + channels, exists, 0.0)
        if CFG.l2norm:
            vectors = chunk_tile(source, first, channels, exists)
            scales = normaliser(vectors, True)
            gradient -= vectors * (tl.sum(gradient * vectors, 1) * scales * scales)[:, None]
        tl.store(
            target + rows * (CFG.heads // CFG.group * CFG.K) + channels, gradient, (rows < owned) & (channels < CFG.K)
        )


@triton.jit(do_not_specialize=["sequences", "tokens", "jobs", *GATE_STRIDES])
def _channel_gradients_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tensor,
    updates: tl.tensor,
    states: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    d_parameters: "tl.tensor | None",
    workspace: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    jobs: tl.tensor,
    channel_gates: tl.tuple,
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
    KEY_HEADS: tl.constexpr = CFG.heads // CFG.group
    gate_strides, rows = (g_batch, g_token, g_head, beta_batch, beta_token, beta_head), tl.arange(0, CFG.chunk)
    workspace += tl.program_id(0) * (2 * CFG.chunk * CFG.block_k)
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), disable_licm=True):
        key_head, slot = tl.cast(job % KEY_HEADS, tl.int64), tl.cast(job // KEY_HEADS, tl.int32)
        batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, slot, CFG.chunk)
        row, live = batch * tokens + first, rows < count
        queries, keys = moved(q, (batch, first, key_head)), moved(k, (batch, first, key_head))
        if count > 0:
            channels = tl.arange(0, CFG.block_k)[None, :]
            exists = live[:, None] & (channels < CFG.K)
            of_queries = scale * normaliser(chunk_tile(queries, 0, channels, exists), CFG.l2norm)
            of_keys = normaliser(chunk_tile(keys, 0, channels, exists), CFG.l2norm)
            for member in tl.range(CFG.group, disable_licm=True):
                head = key_head * CFG.group + member
                own, in_slot = row * CFG.heads + head, tl.cast(slot, tl.int64) * (2 * CFG.heads)
                by_value = [dense(each + own * CFG.V, CFG) for each in (d_out, d_v, updates)]
                own_states, place = states + (in_slot + 2 * head) * (CFG.V * CFG.K), (batch, first, head)
                by_key = _take_head(
                    (
                        queries,
                        keys,
                        moved(v, place),
                        moved(channel_gates.g, place),
                        channel_gates,
                        by_value,
                        own_states,
                    ),
                    (
                        workspace,
                        d_g + own * CFG.K,
                        None if d_parameters is None else d_parameters + (in_slot + head) * CFG.K,
                    ),
                    (head, count),
                    (of_queries, of_keys),
                    CFG,
                )
                given = load_gates(gates, gate_strides, batch, first + rows, head, live)[1]
                strength = never_zero(tl.max(write_strength(given, live[:, None], CFG.beta_range), 1))
                tl.store(d_beta + own + rows * CFG.heads, by_key / strength, live)
        entry = (row * KEY_HEADS + key_head) * CFG.K
        _finish(workspace, queries, d_q + entry, count, owned, CFG)
        _finish(workspace + CFG.chunk * CFG.block_k, keys, d_k + entry, count, owned, CFG)
        tl.debug_barrier()  # the workspace is used again


def channel_gradients(
    rule: Rule, batch: Batch, grads: Gradients, trace: Trace, chunk: int, in_squares: bool = False
) -> None:
    """`in_squares`, the states are in the order of `state_offsets`."""
    gpu, (key_heads, key_width) = gpu_of(rule.k.device), rule.k.shape[2:]
    config = channel_gradients_config(gpu, chunk, key_width, rule.v.shape[3], rule.k.element_size())
    slots, varlen = chunk_slots(batch.out, batch.cu_seqlens, chunk)
    programs = min(slots * key_heads, config.programs)
    workspace = rule.k.new_empty(programs, 2, chunk, config.block_k, dtype=torch.float32)
    sizes = {"chunk": chunk, "levels": chunk.bit_length() - 1, "block_k": config.block_k, "channels": config.channels}
    sizes |= {"step": config.step, "stages": 1, "in_squares": in_squares}
    with summed_over_slots(grads.parameters, slots) as by_slot:
        launch(
            _channel_gradients_kernel,
            (programs,),
            *(*map(by_token, rule[:3]), grads.out, *trace, *grads[2:7], by_slot, workspace, *varlen, slots * key_heads),
            *(channel_gates(rule), *gate_arguments(rule), rule.scale),
            rule_config(rule, l2norm=rule.l2norm, beta_range=rule.beta_range, **sizes),
            num_warps=config.warps,
            num_stages=1,
        )
