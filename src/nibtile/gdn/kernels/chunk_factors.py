"""Everything about a chunk that needs no state: two triangular matrices, and four numbers a token.

With them, and with q, k and v as the caller gave them, a chunk of the scan is

    R = V - diag(recall) K S;    O = diag(reach) Q S + mixing R;    S' = decay_last S + K^T writing R

So l2norm, the scale, beta and the gate all end here, and bf16 queries and keys are never rounded again. One program
takes one chunk of up to four value heads that share a key head, and forms K K^T and Q K^T once for them all. It works
on unit vectors even without l2norm, since a key's length can move into beta and v. That keeps fp16 operands in range.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.gdn.call import GATE_GRID, Batch, Rule
from nibtile.gdn.kernels.chunks import chunk_slots, locate_chunk
from nibtile.gdn.kernels.gates import EPSILON, GATE_STRIDES, gate_arguments, load_beta, load_gate
from nibtile.gdn.kernels.inverse import invert_by_merges, invert_by_substitution, is_trusted, positions
from nibtile.gdn.tuning import FLOATS_A_TOKEN, chunk_config, heads_sharing_keys
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.launch import await_inputs, launch, token_strides

NUMBERS = tl.constexpr(FLOATS_A_TOKEN)
_GRID = tl.constexpr(GATE_GRID)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Factors(NamedTuple):
    matrices: Tensor  # [HV, B * T, 2 * chunk]: a token's rows of `writing` and of `mixing`
    numbers: Tensor  # float32 [HV, B * T, 4]: recall, reach, decay, and what fp16 keys are scaled by for writing


@triton.jit
def _cosines(
    queries: tl.tensor,
    keys: tl.tensor,
    strides: tl.tuple,
    live: tl.tensor,
    K: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """From one pointer a row: Q K^T and K K^T of the unit vectors, and the reciprocal lengths of queries and keys."""
    CHUNK: tl.constexpr = keys.shape[0]
    scores, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares, key_squares = tl.full((CHUNK,), EPSILON, tl.float32), tl.full((CHUNK,), EPSILON, tl.float32)
    for start in range(0, K, KEY_TILE):
        features = start + tl.arange(0, KEY_TILE)[None, :]
        mask = live[:, None] & (features < K)
        query = tl.load(queries[:, None] + features.to(tl.int64) * strides[0], mask=mask, other=0.0)
        key = tl.load(keys[:, None] + features.to(tl.int64) * strides[1], mask=mask, other=0.0)
        scores = tl.dot(query, tl.trans(key), scores, input_precision=PRECISION)
        overlaps = tl.dot(key, tl.trans(key), overlaps, input_precision=PRECISION)
        query_squares += tl.sum(query.to(tl.float32) * query.to(tl.float32), 1)
        key_squares += tl.sum(key.to(tl.float32) * key.to(tl.float32), 1)
    of_queries, of_keys = tl.rsqrt(query_squares), tl.rsqrt(key_squares)
    scores *= of_queries[:, None] * of_keys[None, :]
    return scores, overlaps * (of_keys[:, None] * of_keys[None, :]), of_queries, of_keys


@triton.jit
def _decays(coarse: tl.tensor, fine: "tl.tensor | None") -> tl.tensor:
    """exp(G_i - G_j) on and below the diagonal, for running sums G in one part or two."""
    logs = coarse[:, None] - coarse[None, :]
    if fine is not None:
        logs += fine[:, None] - fine[None, :]
    rows, varying, fixed = positions(coarse.shape[0])
    return tl.where(rows - varying >= fixed, tl.exp2(logs * _LOG2_E), 0.0)


@triton.jit
def _strictly_lower(block: tl.tensor) -> tl.tensor:
    rows, varying, fixed = positions(block.shape[0])
    return tl.where(rows - varying > fixed, block, 0.0)


@triton.jit
def _store_matrices(
    matrices: tl.tensor, inverse: tl.tensor, scores: tl.tensor, scales: tl.tuple, live: tl.tensor, DOT: tl.constexpr
) -> None:
    """`scales` are of both matrices' columns, of the rows of `writing`, and of those of `mixing`."""
    CHUNK: tl.constexpr = inverse.shape[0]
    matrices += tl.arange(0, CHUNK)[:, None] * (2 * CHUNK) + tl.arange(0, CHUNK)[None, :]
    mixed = tl.dot(scores, inverse, input_precision=DOT)
    tl.store(matrices, inverse.to(tl.float32) * scales[0][None, :] * scales[1][:, None], mask=live[:, None])
    tl.store(matrices + CHUNK, mixed * scales[0][None, :] * scales[2][:, None], mask=live[:, None])


@triton.jit(do_not_specialize=["sequences", "tokens", "all_tokens", *GATE_STRIDES])
def _factors_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: "tl.tensor | None",
    beta: "tl.tensor | None",
    A_log: "tl.tensor | None",
    dt_bias: "tl.tensor | None",
    matrices: tl.tensor,
    numbers: tl.tensor,
    out: tl.tensor,
    cu_seqlens: "tl.tensor | None",
    sequences: tl.tensor,
    tokens: tl.tensor,
    all_tokens: tl.tensor,
    g_batch: tl.tensor,
    g_token: tl.tensor,
    g_head: tl.tensor,
    beta_batch: tl.tensor,
    beta_token: tl.tensor,
    beta_head: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY_TILE: tl.constexpr,
    L2NORM: tl.constexpr,
    BETA_RANGE: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    TEAMS: tl.constexpr = HEADS // SHARING
    OPERANDS: tl.constexpr = tl.float32 if q.dtype.element_ty == tl.float32 else tl.float16
    first_head, rows = (tl.program_id(0) % TEAMS * SHARING).to(tl.int64), tl.arange(0, CHUNK)
    batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, tl.program_id(0) // TEAMS, CHUNK)
    if count <= 0:  # no scan comes by these rows
        idle = out + ((first + rows[:, None]) * HEADS + first_head) * V
        for start in range(0, SHARING * V, 32):
            features = start + tl.arange(0, 32)[None, :]
            tl.store(idle + features, 0.0, mask=(rows[:, None] < owned) & (features < SHARING * V))
        return

    token, live, strides = first + rows, rows < count, (q_strides[3], k_strides[3])
    queries = q + batch * q_strides[0] + first_head // GROUP * q_strides[2] + token * q_strides[1]
    keys = k + batch * k_strides[0] + first_head // GROUP * k_strides[2] + token * k_strides[1]
    scores, overlaps, of_queries, of_keys = _cosines(queries, keys, strides, live, K, KEY_TILE, PRECISION)
    scores, overlaps = scores.to(OPERANDS), overlaps.to(OPERANDS)
    # What multiplies a given query or key, and the length that it then has.
    query_factor, key_factor = scale * (of_queries if L2NORM else 1.0), of_keys if L2NORM else 1.0
    query_length, key_length = query_factor / of_queries, 1.0 if L2NORM else 1 / of_keys

    for member in range(SHARING):
        head = first_head + member
        gate = load_gate(g, A_log, dt_bias, batch * g_batch + token * g_token + head * g_head, head, live)
        strength = load_beta(beta, batch * beta_batch + token * beta_token + head * beta_head, live, BETA_RANGE)
        if q.dtype.element_ty == tl.bfloat16:
            coarse, fine = tl.cumsum(gate, 0), None
            from_start, to_end = coarse, tl.sum(gate, 0) - coarse
        else:
            rounded = tl.floor(gate * _GRID + 0.5) / _GRID
            coarse, fine = tl.cumsum(rounded, 0), tl.cumsum(gate - rounded, 0)
            from_start, to_end = coarse + fine, (tl.sum(rounded, 0) - coarse) + (tl.sum(gate - rounded, 0) - fine)

        row, decay = head * all_tokens + batch * tokens + first, tl.exp(from_start)
        at = numbers + (row + rows) * NUMBERS
        tl.store(at, decay * key_factor, mask=live)
        tl.store(at + 1, decay * query_factor, mask=live)
        tl.store(at + 2, decay, mask=live)
        if q.dtype.element_ty == tl.float16:  # an update over a short key's length could leave its range
            tl.store(at + 3, of_keys, mask=live)
            written = tl.exp(to_end)
        else:
            written = tl.exp(to_end) * of_keys

        strength *= key_length
        scales, target = (strength, written, query_length), matrices + row * (2 * CHUNK)
        decays = _decays(coarse, fine)
        lower = _strictly_lower(overlaps * decays * (strength * key_length)[:, None])
        decayed_scores = (scores * decays).to(OPERANDS)
        inverse = invert_by_merges(lower, OPERANDS, PRECISION)
        if is_trusted(inverse):
            _store_matrices(target, inverse, decayed_scores, scales, live, PRECISION)
        else:
            # Forming the products again spares the common path the registers to keep them in float32.
            exact = _cosines(queries, keys, strides, live, K, KEY_TILE, PRECISION)
            lower = _strictly_lower(exact[1] * _decays(coarse, fine) * (strength * key_length)[:, None])
            exact_scores = exact[0] * _decays(coarse, fine)
            _store_matrices(target, invert_by_substitution(lower), exact_scores, scales, live, PRECISION)


def chunk_factors(rule: Rule, batch: Batch, chunk: int) -> Factors:
    """Also writes the result's rows that lie in no sequence."""
    q, k, gpu, (entries, tokens, heads, value_width) = rule.q, rule.k, gpu_of(rule.q.device), batch.out.shape
    factors = Factors(
        q.new_empty(heads, entries * tokens, 2 * chunk),
        q.new_empty(heads, entries * tokens, FLOATS_A_TOKEN, dtype=torch.float32),
    )
    config = chunk_config(gpu, chunk, k.shape[3], k.element_size(), float32_inverse=k.element_size() == 4)
    (slots, packing), (gates, gate_strides) = chunk_slots(batch.out, batch.cu_seqlens, chunk), gate_arguments(rule)
    sharing = heads_sharing_keys(heads // k.shape[2])
    launch(
        _factors_kernel,
        (slots * heads // sharing,),
        gpu,
        *(q, k, *gates, *factors, batch.out, *packing, entries * tokens, *gate_strides),
        *(token_strides(q), token_strides(k), rule.scale),
        HEADS=heads,
        GROUP=heads // k.shape[2],
        SHARING=sharing,
        K=k.shape[3],
        V=value_width,
        CHUNK=chunk,
        KEY_TILE=config.key_tile,
        L2NORM=rule.l2norm,
        BETA_RANGE=rule.beta_range,
        PRECISION=gpu.float32_dot,
        num_warps=config.warps,
        num_stages=1,
        maxnreg=config.max_registers and 168,
    )
    return factors
