"""`triton/wy.py`'s terms on `mma.sync`, for bf16.

A CTA is one warp, which takes one chunk of one value head in its registers. So the inverse's chain of products has no
barrier, and an SM's eight warps hide each other's latency. Only the squares of 16 that reach the diagonal are formed
and stored. A chunk whose inverse cannot be trusted is left to the triton tier's substitution.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.gdn.common.chunks import chunk_slots, locate_chunk
from nibtile.gdn.common.gates import EPSILON, GATE_STRIDES, LOG2_E, never_zero, write_strength
from nibtile.gdn.common.launch import SCALARS, WyTerms, empty_wy, launch_wy
from nibtile.gdn.params import Batch, Rule
from nibtile.gdn.tiers.ampere.gates import gate_sums, lane_tokens, load_gates
from nibtile.gdn.tiers.ampere.inverse import invert, is_trusted, sum_of_products
from nibtile.gdn.tiers.ampere.products import add_dots, rounded, store_16, widened
from nibtile.gdn.tiers.ampere.stages import CHUNK
from nibtile.gdn.tiers.triton.wy import finish_wy_terms
from nibtile.runtime.kernels.arguments import at, moved
from nibtile.runtime.kernels.gluon import IN_ORDER, from_lane, run_ptx, shared_start, thread_numbers
from nibtile.runtime.kernels.pdl import pdl_wait, prefetch
from nibtile.runtime.kernels.warps import (
    barrier_among,
    load_16_bytes,
    load_shared,
    mma,
    quad_sum,
    release_shared,
    reserve_shared,
    store_shared,
    upto,
    zero_accumulators,
)

# Rows of shared memory, with a float for each token.
_LOGS, _OF_KEYS, _OF_QUERIES, _STRENGTHS, _BY_ROW, _WRITTEN = map(gl.constexpr, range(0, 6 * 256, 256))


@gluon.jit
def _load_rows(x: gl.tuple, first: gl.tensor, count: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """32 features of each 8 tokens. Their order is free, so a thread takes eight neighbours."""
    token, feature = thread_numbers() // 4, thread_numbers() % 4 * 8
    source = at(x, (0, token)) + feature
    return [
        load_16_bytes(
            source + (8 * each * x.strides[1] + first), (token < count - 8 * each) & (first + feature < CFG.K)
        )
        for each in upto(8)
    ]


@gluon.jit
def _times_keys(x: gl.tuple, k: gl.tuple, count: gl.tensor, NORMS: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """Each row of squares as accumulators. The reciprocal lengths of x's rows go to the row NORMS."""
    acc = [zero_accumulators(2 * down + 2) for down in upto(4)]
    squares = [acc[0][0][:2] for _ in upto(4)]
    for first in range(0, CFG.K, 32):
        run_ptx('.pragma "nounroll";')  # ptxas would load far ahead, and spill
        if NORMS == _OF_KEYS and first == 96:  # LLVM unrolls this shorter loop all the same
            run_ptx(IN_ORDER)
        keys = _load_rows(k, first, count, CFG)
        rows = keys if NORMS == _OF_KEYS else _load_rows(x, first, count, CFG)
        for half in gl.static_range(2):
            lefts = [[rows[2 * down + each % 2][2 * half + each // 2] for each in upto(4)] for down in upto(4)]
            rights = [key[2 * half : 2 * half + 2] for key in keys]
            acc = [
                [mma(acc[down][each], lefts[down], rights[each], gl.bfloat16) for each in upto(2 * down + 2)]
                for down in upto(4)
            ]
            squares = [add_dots(squares[down], widened((lefts[down],)), widened((lefts[down],))) for down in upto(4)]
    for each in gl.static_range(8):
        factor = gl.rsqrt(quad_sum(squares[each // 2][each % 2]) + EPSILON)
        store_shared(shared_start() + NORMS + 32 * each + thread_numbers(), (factor,), thread_numbers() % 4 == 0)
    barrier_among(1)
    return acc


@gluon.jit
def _by_row(ROW: gl.constexpr, DOWN: gl.constexpr) -> gl.tuple:
    first = shared_start() + ROW + 64 * DOWN + thread_numbers() // 4 * 4
    return [load_shared(first + 32 * each, 1, gl.float32)[0] for each in upto(2)]


@gluon.jit
def _by_column(ROW: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    return load_shared(shared_start() + ROW + 32 * TILE + thread_numbers() % 4 * 8, 2, gl.float32)


@gluon.jit
def _decayed(acc: gl.tuple, FACTORS: gl.constexpr, NEAREST: gl.constexpr) -> gl.tuple:
    """A row of squares in fp16, for unit keys, times the tokens' FACTORS, and from NEAREST below the diagonal on."""
    DOWN: gl.constexpr = len(acc) // 2 - 1
    logs, factors, ahead = (
        _by_row(_LOGS, DOWN),
        _by_row(FACTORS, DOWN),
        thread_numbers() // 4 - thread_numbers() % 4 * 2,
    )
    tiles: gl.tuple = ()
    for tile in gl.static_range(len(acc)):
        earlier, of_keys = _by_column(_LOGS, tile), _by_column(_OF_KEYS, tile)
        values: gl.tuple = ()
        for each in gl.static_range(4):
            value = (
                acc[tile][each] * of_keys[each % 2] * factors[each // 2] * gl.exp2(logs[each // 2] - earlier[each % 2])
            )
            if tile >= 2 * DOWN:
                value = gl.where(ahead + (16 * DOWN + each // 2 * 8 - 8 * tile - each % 2) >= NEAREST, value, 0.0)
            values += (value,)
        tiles += (values,)
    return rounded(tiles, gl.float16)


@gluon.jit
def _store_square(
    matrix: gl.tensor, acc: gl.tuple, factors: gl.tuple, count: gl.tensor, DOWN: gl.constexpr, ACROSS: gl.constexpr
) -> None:
    """Times its rows' `factors` and its columns' strengths."""
    strengths, token = [_by_column(_STRENGTHS, 2 * ACROSS + each) for each in upto(2)], thread_numbers() // 4
    own = rounded(
        [[acc[tile][each] * strengths[tile][each % 2] * factors[each // 2] for each in upto(4)] for tile in upto(2)]
    )[0]
    for half in gl.static_range(2):
        row = matrix + token * (2 * CHUNK) + ((16 * DOWN + 8 * half) * 2 * CHUNK + 16 * ACROSS)
        store_16(row, own[half], own[2 + half], token < count - (16 * DOWN + 8 * half))


@gluon.jit
def _own(ROW: gl.constexpr) -> gl.tensor:
    """Where a lane's two tokens are."""
    return shared_start() + ROW + 8 * thread_numbers()


@gluon.jit
def _take_gates(given: gl.tuple, scalars: gl.tensor, count: gl.tensor, RAW: gl.constexpr, CFG: gl.constexpr) -> None:
    """Stores the scalars that need no queries, and fills the rows that the inverse and `writing` need."""
    logs, of_keys, tokens = gate_sums(given, count, RAW), load_shared(_own(_OF_KEYS), 2, gl.float32), lane_tokens()
    last = from_lane(logs[1], 31)
    strengths: gl.tuple = ()
    by_row: gl.tuple = ()
    written: gl.tuple = ()
    for each in gl.static_range(2):
        live, decay, lasting = tokens[each] < count, gl.exp(logs[each]), gl.exp(last - logs[each])
        key_factor, key_length = of_keys[each] if CFG.l2norm else 1.0, 1.0 if CFG.l2norm else 1 / of_keys[each]
        strength = write_strength(given[1][each], live, CFG.beta_range)
        strengths += ((never_zero(strength) if CFG.backward else strength) * key_length,)
        by_row += (-strengths[each] * key_length * of_keys[each],)
        written += (of_keys[each] / key_factor if CFG.backward else lasting * of_keys[each],)
        gl.store(scalars + tokens[each] * SCALARS, decay * key_factor, live)
        gl.store(scalars + tokens[each] * SCALARS + 2, decay, live)
        gl.store(scalars + tokens[each] * SCALARS + 3, lasting * key_factor, live)
    store_shared(_own(_LOGS), [each * LOG2_E for each in logs])
    store_shared(_own(_STRENGTHS), strengths)
    store_shared(_own(_BY_ROW), by_row)
    store_shared(_own(_WRITTEN), written)
    barrier_among(1)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", *GATE_STRIDES])
def ampere_wy_kernel(
    q: gl.tuple,
    k: gl.tuple,
    matrices: gl.tensor,
    scalars: gl.tensor,
    out: gl.tensor,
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
    left: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    job, lane = gl.program_id(0), thread_numbers()
    batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, job // CFG.heads, CHUNK)
    if count <= 0:
        gl.store(left + job, (owned > 0).to(gl.uint8))
        return
    head = (job % CFG.heads).to(gl.int64)
    q, k = moved(q, (batch, first, head // CFG.group)), moved(k, (batch, first, head // CFG.group))
    row = head * all_tokens + batch * tokens + first
    matrices, scalars = matrices + row * (2 * CHUNK), scalars + row * SCALARS
    given = load_gates(
        gates, (g_batch, g_token, g_head, beta_batch, beta_token, beta_head), (batch, first, head), count
    )
    for each in gl.static_range(8):
        token = gl.minimum(each % 4 * 16 + lane // 2, count - 1)
        prefetch(at(k if each < 4 else q, (0, token)) + lane % 2 * (CFG.K // 2))

    memory = reserve_shared(6 * 256)
    overlaps = _times_keys(k, k, count, _OF_KEYS, CFG)
    _take_gates(given, scalars, count, gates.A_log is not None, CFG)
    inverse, rights = invert([_decayed(each, _BY_ROW, 1) for each in overlaps])
    gl.store(left + job + 0 * lane, (~is_trusted(inverse)).to(gl.uint8), lane == 0)
    for down in gl.static_range(4):
        for across in gl.static_range(down + 1):
            _store_square(
                matrices, widened((inverse[down][across],), gl.float16), _by_row(_WRITTEN, down), count, down, across
            )

    run_ptx(IN_ORDER)
    scores = _times_keys(q, k, count, _OF_QUERIES, CFG)
    logs, of_queries = load_shared(_own(_LOGS), 2, gl.float32), load_shared(_own(_OF_QUERIES), 2, gl.float32)
    for each in gl.static_range(2):
        reach = gl.exp2(logs[each]) * scale * (of_queries[each] if CFG.l2norm else 1.0)
        gl.store(scalars + lane_tokens()[each] * SCALARS + 1, reach, lane_tokens()[each] < count)
    for down in gl.static_range(4):
        run_ptx(IN_ORDER)
        weighed = _decayed(scores[down], _OF_QUERIES, 0)
        lengths = (scale, scale) if CFG.l2norm else [scale / factor for factor in _by_row(_OF_QUERIES, down)]
        for across in gl.static_range(down + 1):
            mixed = sum_of_products(
                weighed[across:], [rights[across + step][across] for step in upto(down + 1 - across)]
            )
            _store_square(matrices + CHUNK, mixed, lengths, count, down, across)
    release_shared(memory)


def wy_terms(rule: Rule, batch: Batch, backward: bool = False) -> WyTerms:
    jobs = chunk_slots(batch.out, batch.cu_seqlens, CHUNK.value)[0] * batch.out.shape[2]
    wy, left = empty_wy(rule, batch, CHUNK.value), batch.out.new_empty((jobs,), dtype=torch.uint8)
    launch_wy(
        ampere_wy_kernel, rule, batch, jobs, wy, {"chunk": CHUNK.value, "backward": backward}, left=left, num_warps=1
    )
    finish_wy_terms(rule, batch, wy, left, backward)
    return wy
