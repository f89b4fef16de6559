"""`triton/backward/gradients.py`'s sums on `mma.sync`, for bf16, in one pass over memory.

A CTA takes one chunk of one key head, and its value heads in turn. It reads a head 16 values at a time, with all its
products with the states in registers at once, which is why eight warps share out both the tokens and the features.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.chunks import locate_chunk
from nibtile.gdn.common.gates import EPSILON, GATE_STRIDES
from nibtile.gdn.common.launch import SCALARS
from nibtile.gdn.tiers.ampere.backward.products import add_between, add_step, own_features, weigh_between, zero_sums
from nibtile.gdn.tiers.ampere.backward.storage import (
    BY_KEY,
    CARRIED,
    FACTORS,
    KEYS,
    OWN,
    QUERIES,
    READ,
    SHARED_BYTES,
    WRITES,
    band_and_half,
    copy_rows,
    copy_step,
    load_own,
    own_token,
    park,
    parked,
    read_square,
    sources_of,
    stage_of,
    store_own,
    token_row,
)
from nibtile.gdn.tiers.ampere.backward.tokens import load_head, store_gates, store_gradients
from nibtile.gdn.tiers.ampere.products import LASTING, REACH, RECALL, add_dots, rounded, store_16, widened
from nibtile.runtime.kernels.arguments import moved
from nibtile.runtime.kernels.gluon import IN_ORDER, barrier, from_lane, run_ptx, shared_start, special_register
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.warps import (
    commit_copies,
    copy_async,
    fresh_threads,
    lanes_sum,
    pinned,
    quad_sum,
    release_shared,
    reserve_shared,
    store_shared,
    upto,
    wait_for_copies,
    zero_accumulators,
)


@gluon.jit
def _store_normalisers(CFG: gl.constexpr) -> None:
    """The first half has the queries', and the second the keys'."""
    band, half = band_and_half()
    squares = -0.0, -0.0
    for across in gl.static_range(CFG.block_k // 16):
        features = widened((read_square(shared_start() + half * KEYS, band, across, True, False),))
        squares = add_dots(squares, features, features)
    for each in gl.static_range(2):
        factor = gl.rsqrt(quad_sum(squares[each]) + EPSILON) if CFG.l2norm else gl.to_tensor(1.0)
        store_shared(token_row(FACTORS + half) + 4 * own_token() + 32 * each, (factor,), fresh_threads() % 4 == 0)


@gluon.jit
def _copy_scalars(
    scalars: gl.tensor, member: gl.tensor, tokens: gl.tensor, all_tokens: gl.tensor, count: gl.tensor, CFG: gl.constexpr
) -> None:
    batch, first, key_head, _ = parked()
    threads, row = fresh_threads(), (key_head * CFG.group + member) * all_tokens + batch * tokens + first
    target = token_row(threads % SCALARS) + threads // SCALARS * 4
    copy_async(target, scalars + row * SCALARS + threads, threads // SCALARS < count, True, 4)


@gluon.jit
def _add_scaled(acc: gl.tuple, term: gl.tuple, factors: gl.tuple) -> gl.tuple:
    return [[acc[tile][each] + term[tile][each] * factors[each // 2] for each in upto(4)] for tile in upto(len(acc))]


@gluon.jit
def _add_term(
    acc: gl.tuple, term: gl.tuple, factors: gl.tuple, matrix: gl.constexpr, row: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """A product with a state, times the tokens' factors. Its dot product with the queries or keys goes to the gates."""
    dots = add_dots((-0.0, -0.0), term, own_features(matrix, CFG))
    store_own(row + band_and_half()[1], (dots[0] * factors[0], dots[1] * factors[1]))
    acc = [[pinned(each) for each in tile] for tile in _add_scaled(acc, term, factors)]
    run_ptx(IN_ORDER)
    return acc


@gluon.jit
def _store(out: gl.tensor, acc: gl.tuple, owned: gl.tensor, MATRIX: gl.constexpr, CFG: gl.constexpr) -> None:
    """Back through l2norm, whose dot products are in the row READ, or for the keys in BY_KEY."""
    WHICH: gl.constexpr = MATRIX // KEYS
    WIDTH: gl.constexpr = CFG.heads // CFG.group * CFG.K
    if CFG.l2norm:
        first, second, factors = load_own(READ + 2 * WHICH), load_own(READ + 2 * WHICH + 1), load_own(FACTORS + WHICH)
        along = [-(first[each] + second[each]) * factors[each] * factors[each] for each in upto(2)]
        acc = _add_scaled(acc, own_features(MATRIX, CFG), along)
    fragments, feature = rounded(acc), band_and_half()[1] * (CFG.block_k // 2)
    for square in gl.static_range(len(fragments)):
        for row in gl.static_range(2):
            token, own = own_token() + 8 * row, fragments[square]
            wanted = (token < owned) & (feature + 16 * square < CFG.K)
            store_16(out + (token.to(gl.int64) * WIDTH + feature) + 16 * square, own[row], own[2 + row], wanted)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", *GATE_STRIDES])
def ampere_gradients_kernel(
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    d_out: gl.tensor,
    scalars: gl.tensor,
    updates: gl.tensor,
    states: gl.tensor,
    d_q: gl.tensor,
    d_k: gl.tensor,
    d_v: gl.tensor,
    d_gate: gl.tensor,
    d_beta: gl.tensor,
    cu_seqlens: "gl.tensor | None",
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    gates: gl.tuple,
    g_batch: gl.tensor,
    g_token: gl.tensor,
    g_head: gl.tensor,
    beta_batch: gl.tensor,
    beta_token: gl.tensor,
    beta_head: gl.tensor,
    scale: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    KEY_HEADS: gl.constexpr = CFG.heads // CFG.group
    STEPS: gl.constexpr = CFG.V // 16
    key_head, slot = (gl.program_id(0) % KEY_HEADS).to(gl.int64), gl.program_id(0) // KEY_HEADS
    batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, slot, CFG.chunk)
    if owned <= 0:
        return
    row, first_head = batch * tokens + first, key_head * CFG.group
    entry, states = (
        (row * CFG.heads + first_head) * CFG.V,
        states + (slot.to(gl.int64) * CFG.heads + first_head) * (2 * CFG.V * CFG.K),
    )
    sources = sources_of(
        (d_out + entry, d_v + entry, updates + entry), moved(v, (batch, first, first_head)), states, count, CFG
    )

    memory = reserve_shared(SHARED_BYTES)
    copy_rows(shared_start() + QUERIES, moved(q, (batch, first, key_head)), count, CFG)
    copy_rows(shared_start() + KEYS, moved(k, (batch, first, key_head)), count, CFG)
    commit_copies()
    for ahead in gl.static_range(2):
        sources = copy_step(sources, gl.to_tensor(ahead), v.strides[2], CFG)
    park((batch, first, key_head, owned))
    barrier()
    gate_strides = g_batch, g_token, g_head, beta_batch, beta_token, beta_head
    if special_register("tid.x") < 32:
        store_gates(load_head(gates, gate_strides, 0, count, CFG), count, gates.A_log is not None, CFG)
    wait_for_copies(2)
    barrier()
    _store_normalisers(CFG)

    d_query, d_key = zero_accumulators(CFG.block_k // 16), zero_accumulators(CFG.block_k // 16)
    for member in tl.range(CFG.group, disable_licm=True):  # what they hoisted would spill
        sums = zero_sums(CFG)
        for step in tl.range(STEPS, disable_licm=True):
            wait_for_copies(1)
            barrier()
            if step == 0:
                _copy_scalars(scalars, member, tokens, all_tokens, count, CFG)
            sources = copy_step(sources, member * STEPS + step + 2, v.strides[2], CFG)
            sums = add_step(sums, stage_of(member * STEPS + step), CFG)

        d_query = _add_term(d_query, sums.asked, load_own(REACH), QUERIES, READ, CFG)
        d_key = _add_term(d_key, sums.recalled, [-each for each in load_own(RECALL)], KEYS, BY_KEY, CFG)
        d_key = _add_term(d_key, sums.written, load_own(LASTING), KEYS, WRITES, CFG)
        threads = fresh_threads()
        store_own(OWN, sums.own, threads < 128)
        store_shared(token_row(CARRIED) + threads // 32 * 4, (lanes_sum(sums.carried, 0, 5),), threads % 32 == 0)
        barrier()
        given = load_head(gates, gate_strides, member + 1, count, CFG)
        weigh_between(sums.between, stage_of(member * STEPS + STEPS - 1), scale, CFG)
        barrier()
        if special_register("tid.x") < 32:
            place = parked()
            own = (place[0] * tokens + place[1]) * CFG.heads + place[2] * CFG.group + member
            store_gradients(d_gate + own, d_beta + own, count, CFG)
            store_gates(given, count, gates.A_log is not None, CFG)
        d_query, d_key = add_between(d_query, d_key, stage_of(member * STEPS + STEPS - 1), CFG)

    wait_for_copies(0)
    if CFG.l2norm:
        barrier()
        queries = from_lane(gl.to_tensor(QUERIES), 0)  # or ptxas would keep an address from before the loop, and spill
        store_own(READ + band_and_half()[1], add_dots((-0.0, -0.0), d_query, own_features(queries, CFG)))
        store_own(BY_KEY + band_and_half()[1], add_dots((-0.0, -0.0), d_key, own_features(KEYS, CFG)))
        barrier()
    batch, first, key_head, rows = parked()
    entry = ((batch * tokens + first) * KEY_HEADS + key_head) * CFG.K
    _store(d_q + entry, d_query, rows.to(gl.int32), QUERIES, CFG)
    _store(d_k + entry, d_key, rows.to(gl.int32), KEYS, CFG)
    release_shared(memory)
