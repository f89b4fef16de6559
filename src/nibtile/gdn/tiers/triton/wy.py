"""The intra-chunk (WY) terms, which need no state: two triangular matrices, and four scalars a token.

With them, and with q, k and v as the caller gave them, a chunk of the scan is

    R = V - diag(recall) K S;    O = diag(reach) Q S + mixing R;    S' = decay_last S + K^T writing R

So l2norm, the scale, beta and the gate all end here, and bf16 queries and keys are never rounded again. One program
takes one chunk of one value head. It works on unit vectors even without l2norm, since a key's length can move into
beta and v. That keeps fp16 operands in range.

The backward needs the updates U themselves, which a strong gate erases from `writing R`. So there `writing` is
diag(lasting) `solving`, and its two parts are stored apart: U = solving R.

For KDA the decays are in the cosines and in the vectors that the scan takes, and all else is as if there were no gate.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.common.channels import channel_gates, chunk_decays
from nibtile.gdn.common.chunks import chunk_slots, locate_chunk
from nibtile.gdn.common.gates import (
    EPSILON,
    GATE_STRIDES,
    LOG2_E,
    load_gates,
    log_gate,
    never_zero,
    running_sums,
    write_strength,
)
from nibtile.gdn.common.inverse import invert_by_merges, invert_by_substitution, is_trusted, positions, refine
from nibtile.gdn.common.launch import SCALARS, WyTerms, empty_wy, launch_wy
from nibtile.gdn.params import Batch, Rule
from nibtile.gdn.tiers.triton.channels import decayed_cosines, store_decayed
from nibtile.gdn.tiers.triton.heuristics import chunk_config
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import at, moved
from nibtile.runtime.kernels.pdl import pdl_wait

_JOBS_EACH = tl.constexpr(16)  # of a program that looks for what another kernel has left


@triton.jit
def _cosines(
    queries: tl.tensor, keys: tl.tensor, strides: tl.tuple, live: tl.tensor, CFG: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """From one pointer a row: Q K^T and K K^T of the unit vectors, and the reciprocal lengths of queries and keys."""
    CHUNK: tl.constexpr = keys.shape[0]
    scores, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares, key_squares = tl.full((CHUNK,), EPSILON, tl.float32), tl.full((CHUNK,), EPSILON, tl.float32)
    for start in range(0, CFG.K, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)[None, :]
        mask = live[:, None] & (features < CFG.K)
        query = tl.load(queries[:, None] + features.to(tl.int64) * strides[0], mask=mask, other=0.0)
        key = tl.load(keys[:, None] + features.to(tl.int64) * strides[1], mask=mask, other=0.0)
        scores = tl.dot(query, tl.trans(key), scores, input_precision=CFG.precision)
        overlaps = tl.dot(key, tl.trans(key), overlaps, input_precision=CFG.precision)
        query_squares += tl.sum(query.to(tl.float32) * query.to(tl.float32), 1)
        key_squares += tl.sum(key.to(tl.float32) * key.to(tl.float32), 1)
    of_queries, of_keys = tl.rsqrt(query_squares), tl.rsqrt(key_squares)
    scores *= of_queries[:, None] * of_keys[None, :]
    return scores, overlaps * (of_keys[:, None] * of_keys[None, :]), of_queries, of_keys


@triton.jit
def _prepare(
    cosines: tl.tuple,
    given: tl.tuple,
    targets: tl.tuple,
    scale: tl.tensor,
    live: tl.tensor,
    CFG: tl.constexpr,
    RAW_GATE: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """Returns the inverse that went into the matrices. With no type for the merges' OPERANDS, it is the slow one."""
    matrices, scalars = targets
    scores, overlaps, of_queries, of_keys = cosines
    CHUNK: tl.constexpr = live.shape[0]
    DTYPE: tl.constexpr = matrices.dtype.element_ty
    # The scores' product with the inverse cancels, so its operands need more bits than the result has.
    MIXED: tl.constexpr = tl.float16 if tl.bfloat16 == DTYPE and OPERANDS is not None else tl.float32
    # What multiplies a given query or key, and the length that it then has.
    query_factor, key_factor = scale * (of_queries if CFG.l2norm else 1.0), of_keys if CFG.l2norm else 1.0
    query_length, key_length = scale if CFG.l2norm else scale / of_queries, 1.0 if CFG.l2norm else 1 / of_keys
    gate = tl.max(log_gate(given[0], given[2], given[3], live[:, None], RAW_GATE), 1)
    strength = tl.max(write_strength(given[1], live[:, None], CFG.beta_range), 1)
    strength = (never_zero(strength) if CFG.backward else strength) * key_length
    coarse, fine, to_end = running_sums(gate, tl.bfloat16 != DTYPE)
    decay = tl.exp(coarse + fine)
    fourth = tl.exp(to_end) * key_factor if CFG.backward else of_keys
    own = tl.join(tl.join(decay * key_factor, decay), tl.join(decay * query_factor, fourth))
    offsets = tl.arange(0, CHUNK)[:, None] * SCALARS + tl.arange(0, SCALARS)[None, :]
    tl.store(scalars + offsets, tl.reshape(own, (CHUNK, SCALARS)), mask=live[:, None])

    rows, varying, fixed = positions(CHUNK)
    logs = coarse[:, None] - coarse[None, :]
    if tl.bfloat16 != DTYPE:
        logs += fine[:, None] - fine[None, :]
    decays = tl.exp2(logs * LOG2_E)
    lower = tl.where(rows - varying > fixed, overlaps * decays * (strength * key_length)[:, None], 0.0)
    scores = tl.where(rows - varying >= fixed, scores * decays, 0.0).to(MIXED)
    if OPERANDS is None:
        inverse = invert_by_substitution(lower, GATHER=False)
    else:
        inverse = invert_by_merges(lower, OPERANDS, CFG.precision)
    if tl.float16 == DTYPE and OPERANDS is not None:  # the merges' errors would be several of its roundings
        inverse = refine(inverse, lower)
    mixed = tl.dot(scores, inverse.to(MIXED), input_precision=CFG.precision)

    # An update over a short key's length could pass fp16's range, so there the scan scales the keys.
    written = of_keys / key_factor if CFG.backward else tl.exp(to_end) * (1.0 if tl.float16 == DTYPE else of_keys)
    matrices += tl.arange(0, CHUNK)[:, None] * (2 * CHUNK) + tl.arange(0, CHUNK)[None, :]
    tl.store(matrices, inverse.to(tl.float32) * strength[None, :] * written[:, None], mask=live[:, None])
    mixed *= strength[None, :] * (query_length if CFG.l2norm else query_length[:, None])
    tl.store(matrices + CHUNK, mixed, mask=live[:, None])
    return inverse


@triton.jit
def _chunk(
    job: tl.tensor,
    tensors: tl.tuple,
    sizes: tl.tuple,
    gates: tl.tuple,
    gate_strides: tl.tuple,
    scale: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    CFG: tl.constexpr,
    TRIES_MERGES: tl.constexpr,
) -> None:
    q, k, matrices, scalars, out, channels, decayed = tensors
    sequences, tokens, all_tokens = sizes
    OPERANDS: tl.constexpr = tl.float32 if q.ptr.dtype.element_ty == tl.float32 else tl.float16
    RAW_GATE: tl.constexpr = gates.A_log is not None
    head, rows = (job % CFG.heads).to(tl.int64), tl.arange(0, CFG.chunk)
    batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, job // CFG.heads, CFG.chunk)
    if count <= 0:  # no scan comes by these rows
        for start in range(0, CFG.V, 32):
            features = start + tl.arange(0, 32)[None, :]
            idle = out + ((first + rows[:, None]) * CFG.heads + head) * CFG.V + features
            tl.store(idle, 0.0, mask=(rows[:, None] < owned) & (features < CFG.V))
        return

    token, live, strides = first + rows, rows < count, (q.strides[3], k.strides[3])
    queries, keys = at(q, (batch, token, head // CFG.group)), at(k, (batch, token, head // CFG.group))
    row = head * all_tokens + batch * tokens + first
    targets = matrices + row * (2 * CFG.chunk), scalars + row * SCALARS
    is_done, is_rising = False, False
    if channels.g is not None:
        place = batch, first, head // CFG.group
        sources = moved(q, place), moved(k, place), moved(channels.g, (batch, first, head)), channels
        own = decayed.vectors + row * (3 * CFG.K), chunk_decays(decayed, job // CFG.heads, head, CFG)
        is_rising = store_decayed(sources, own, head, live, CFG)
    if TRIES_MERGES:
        given = load_gates(gates, gate_strides, batch, token, head, live)
        cosines = _cosines(queries, keys, strides, live, CFG, CFG.block_k)
        if channels.g is not None:
            cosines = decayed_cosines(cosines, sources, head, count, CFG, tl.float16 == OPERANDS)
        is_done = is_trusted(_prepare(cosines, given, targets, scale, live, CFG, RAW_GATE, OPERANDS)) & (is_rising == 0)
    if not is_done:
        # Forming everything again spares the common path the registers to keep it.
        exact = _cosines(queries, keys, strides, live, CFG, 16)
        if channels.g is not None:
            exact = decayed_cosines(exact, sources, head, count, CFG, False)
        again = load_gates(gates, gate_strides, batch, token, head, live)
        _prepare(exact, again, targets, scale, live, CFG, RAW_GATE, None)


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "jobs", *GATE_STRIDES])
def _wy_kernel(
    q: tl.tuple,
    k: tl.tuple,
    matrices: tl.tensor,
    scalars: tl.tensor,
    out: tl.tensor,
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
    channels: tl.tuple,
    decayed: "tl.tuple | None",
    left: "tl.tensor | None",
    jobs: tl.tensor,
    CFG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tensors, sizes = (q, k, matrices, scalars, out, channels, decayed), (sequences, tokens, all_tokens)
    gate_strides = g_batch, g_token, g_head, beta_batch, beta_token, beta_head
    if left is None:
        _chunk(tl.program_id(0), tensors, sizes, gates, gate_strides, scale, cu_seqlens, CFG, True)
    else:
        own = tl.program_id(0) + tl.num_programs(0) * tl.arange(0, _JOBS_EACH)
        if tl.max(tl.load(left + own, own < jobs, 0)) != 0:
            for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), disable_licm=True):
                if tl.load(left + job) != 0:
                    _chunk(job, tensors, sizes, gates, gate_strides, scale, cu_seqlens, CFG, False)


def wy_terms(rule: Rule, batch: Batch, chunk: int, backward: bool = False) -> WyTerms:
    k, gpu = rule.k, gpu_of(rule.k.device)
    config = chunk_config(gpu, chunk, k.shape[3], k.element_size(), float32_inverse=k.dtype != torch.bfloat16)
    sizes = {"chunk": chunk, "block_k": config.block_k, "backward": backward}
    # The cap is for three programs per SM: this kernel keeps more than the solve, and would spill at its cap.
    options: dict[str, Any] = {"num_warps": config.warps, "num_stages": 1, "maxnreg": config.max_registers and 168}
    programs, wy = chunk_slots(batch.out, batch.cu_seqlens, chunk)[0] * batch.out.shape[2], empty_wy(rule, batch, chunk)
    if rule.has_channel_gates:
        sizes |= {
            "levels": chunk.bit_length() - 1,
            "channels": min(config.block_k, 32 if gpu.has_only_mma_sync else 64),
        }
        options["maxnreg"] = None
    options |= {"channels": channel_gates(rule), "decayed": wy.decayed, "left": None, "jobs": programs}
    return launch_wy(_wy_kernel, rule, batch, programs, wy, sizes, **options)


def finish_wy_terms(rule: Rule, batch: Batch, wy: WyTerms, left: Tensor, backward: bool) -> None:
    """By substitution, for the chunks of 64 that are marked as `left`. Those in no sequence get their zeros."""
    sizes = {"chunk": 64, "backward": backward}
    options = {
        "num_warps": 4,
        "num_stages": 1,
        "channels": channel_gates(rule),
        "decayed": None,
        "left": left,
        "jobs": len(left),
    }
    launch_wy(_wy_kernel, rule, batch, ceil_div(len(left), _JOBS_EACH.value), wy, sizes, **options)
