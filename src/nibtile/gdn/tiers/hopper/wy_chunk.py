"""The WY terms of `gdn.tiers.triton.wy`, for up to four value heads that share a key head.

One warpgroup forms Q K^T and K K^T once, and takes the vectors' lengths from the diagonals of K K^T and Q Q^T. Each
warp sums one head's gates. Then the heads take turns, each a chain of dependent products whose latency is hidden by the
other CTAs on the SM. Cosines and the inverse are fp16, which halves their registers and arithmetic.

With D = diag(e^G), the inverse is D X D^-1, where X is the inverse without a gate. So the heads share their products'
operands too, and the gate comes last, in float32. KDA's gates are in its cosines instead: see `channels.py`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibtile.gdn.common.channels import products_by_columns
from nibtile.gdn.common.gates import EPSILON, LOG2_E, log_gate, never_zero, write_strength
from nibtile.gdn.common.inverse import TRUSTED_MAGNITUDE, larger_or_nan
from nibtile.gdn.tiers.hopper.inverse import (
    COLUMNS,
    ROWS,
    diagonal,
    diagonal_squares,
    invert_by_merges,
    mma,
    positions,
    times_inverse,
)
from nibtile.gdn.tiers.hopper.tiles import (
    CHUNK,
    SWIZZLED,
    UNSWIZZLED,
    fence_and_sync,
    in_shared,
    load_async,
    vector_layout,
)
from nibtile.gdn.tiers.hopper.workspace import (
    DECAY,
    LASTING,
    LOGS,
    MIXING,
    OF_KEY,
    OF_QUERY,
    REACH,
    RECALL,
    STRENGTH,
    WRITING,
    matrix_addresses,
    scalar_run,
)
from nibtile.runtime.kernels.counting import add
from nibtile.runtime.kernels.gluon import barrier, opaque_zero

_BY_HEAD = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
_TOKENS = gl.constexpr(gl.SliceLayout(0, _BY_HEAD.value))
_IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])))


class Inputs(NamedTuple):
    gates: gl.tuple  # g, beta, A_log and dt_bias, laid out as `heads_and_tokens`
    q: gl.tuple  # from the chunk's first token on
    k: gl.tuple
    g: "gl.tuple | None"  # for KDA
    channels: gl.tuple
    scale: gl.tensor


class Targets(NamedTuple):
    matrices: gl.tensor
    scalars: gl.tensor
    all_tokens: gl.tensor
    token: gl.tensor  # the chunk's first, among all
    count: gl.tensor
    first_head: gl.tensor


class Vectors(NamedTuple):
    """A number for each token of each head. Without l2norm, the keys' lengths are in them."""

    logs: gl.shared_memory_descriptor  # G, to the base 2
    strengths: gl.shared_memory_descriptor  # beta
    lasting: gl.shared_memory_descriptor  # beta e^(G_last - G)
    pulls: gl.shared_memory_descriptor  # beta again, in fp16, for the inverse; afterwards its rows' largest entries


@gluon.jit
def loaded_async(
    first: gl.tensor, stride: gl.tensor, count: gl.tensor, K: gl.constexpr, BLOCK_K: gl.constexpr
) -> gl.shared_memory_descriptor:
    tile = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, BLOCK_K], SWIZZLED)
    load_async(tile, first, stride, count, K)
    async_copy.commit_group()
    return tile


@gluon.jit
def _of_member(vectors: gl.shared_memory_descriptor, MEMBER: gl.constexpr) -> gl.shared_memory_descriptor:
    return vectors.slice(MEMBER * CHUNK, CHUNK)


@gluon.jit
def _picked(
    vectors: gl.shared_memory_descriptor, member: gl.tensor, SHARING: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """The numbers of a head that is known only at run time."""
    picked = _of_member(vectors, 0).load(LAYOUT)
    for other in gl.static_range(1, SHARING):
        picked = gl.where(member == other, _of_member(vectors, other).load(LAYOUT), picked)
    return picked


@gluon.jit
def _decays(by_row: gl.tensor, by_column: gl.tensor) -> gl.tensor:
    """exp(G_i - G_j). It is finite above the diagonal too, where it meets zeros."""
    return gl.exp2(gl.minimum(by_row[:, None] - by_column[None, :], 126.0))


@gluon.jit
def _write_matrix(block: gl.tensor, matrices: gl.tensor, row: gl.tensor, count: gl.tensor, WHICH: gl.constexpr) -> None:
    tile = in_shared(block.to(gl.bfloat16), SWIZZLED)
    addresses, kept = matrix_addresses(matrices, row, count, WHICH)
    barrier()
    gl.store(addresses, tile.load(vector_layout(CHUNK)), kept)


@gluon.jit
def heads_and_tokens(count: gl.tensor, SHARING: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A warp has one head's tokens. The third says which of them exist."""
    members, offsets = gl.arange(0, 4, gl.SliceLayout(1, _BY_HEAD))[:, None], gl.arange(0, CHUNK, _TOKENS)[None, :]
    return members, offsets, (members < SHARING) & (offsets < count)


@gluon.jit
def plain_cosines(queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> gl.tuple:
    """The keys' negated cosines as `invert_by_merges` takes them, and the queries' causal ones.

    Then come the reciprocal lengths of the queries and of the keys.
    """
    of_queries = gl.rsqrt(diagonal(mma(queries, queries.permute((1, 0)))) + EPSILON)
    overlaps = mma(keys, keys.permute((1, 0)))
    of_keys = gl.rsqrt(diagonal(overlaps) + EPSILON)
    query_vector, key_vector = in_shared(of_queries, UNSWIZZLED), in_shared(of_keys, UNSWIZZLED)
    barrier()
    rows, varying, fixed = positions()
    across = key_vector.load(COLUMNS)[None, :]
    negated = (overlaps * -of_keys[:, None] * across).to(gl.float16)
    negated_tile, negated_squares = in_shared(negated, SWIZZLED), diagonal_squares(negated)
    scores = mma(queries, keys.permute((1, 0))) * of_queries[:, None] * across
    barrier()  # the queries' and keys' memory is used again
    score_tile = in_shared(gl.where(rows - varying >= fixed, scores, 0.0).to(gl.float16), SWIZZLED)
    return negated_tile, negated_squares, score_tile, query_vector, key_vector


@gluon.jit
def _products_again(
    inputs: gl.tuple, head: gl.tensor, count: gl.tensor, anew: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    """Q K^T and K K^T in float32, with any channel gates."""
    q, k = inputs.q, inputs.k
    if inputs.g is None:
        keys = loaded_async(k.ptr + anew, k.strides[1] + anew, count + anew, CFG.K, CFG.block_k)
        queries = loaded_async(q.ptr + anew, q.strides[1] + anew, count + anew, CFG.K, CFG.block_k)
        async_copy.wait_group(0)
        fence_and_sync()
        return mma(queries, keys.permute((1, 0))), mma(keys, keys.permute((1, 0)))
    else:
        rows, columns = gl.arange(0, CHUNK, ROWS)[:, None] + anew, gl.arange(0, CHUNK, COLUMNS)[None, :]
        return products_by_columns((q, k, inputs.g, inputs.channels), head, count, (rows, columns, columns), CFG)


@gluon.jit
def prepare(inputs: gl.tuple, cosines: gl.tuple, targets: gl.tuple, CFG: gl.constexpr, RAW_GATE: gl.constexpr) -> None:
    negated_tile, negated_squares, score_tile, query_vector, key_vector = cosines
    matrices, scalars, all_tokens, token, count, first_head = targets
    gates, scale, of_queries, of_keys = inputs.gates, inputs.scale, query_vector.load(ROWS), key_vector.load(ROWS)

    # Each token's numbers.
    members, offsets, live = heads_and_tokens(count, CFG.sharing)
    heads, gate = first_head + members, log_gate(gates[0], gates[2], gates[3], live, RAW_GATE) * LOG2_E
    logs, last = gl.associative_scan(gate, 1, add), gl.sum(gate, 1)[:, None]
    key_scales, query_scales = key_vector.load(_TOKENS)[None, :], query_vector.load(_TOKENS)[None, :]
    own, decay = scalar_run(scalars + token + offsets, heads, all_tokens, 0, CFG.backward), gl.exp2(logs)
    run, strength = all_tokens.to(gl.int64), write_strength(gates[1], live, CFG.beta_range)
    gl.store(own + RECALL * run, decay * key_scales if CFG.l2norm else decay, live)
    gl.store(own + REACH * run, decay * scale * query_scales if CFG.l2norm else decay * scale, live)
    gl.store(own + DECAY * run, gl.exp2(last), live if CFG.backward else live & (offsets == 0))
    if CFG.backward:
        strength = never_zero(strength)
        gl.store(own + LASTING * run, gl.exp2(last - logs) * (key_scales if CFG.l2norm else 1.0), live)
        gl.store(own + LOGS * run, logs, live)
        gl.store(own + STRENGTH * run, strength, live)
        gl.store(own + OF_QUERY * run, query_scales if CFG.l2norm else 1.0, live)
        gl.store(own + OF_KEY * run, key_scales if CFG.l2norm else 1.0, live)
    key_lengths = 1.0 if CFG.l2norm else 1 / key_scales
    strength *= key_lengths
    vectors = Vectors(
        in_shared(logs.reshape([4 * CHUNK]), UNSWIZZLED),
        in_shared(strength.reshape([4 * CHUNK]), UNSWIZZLED),
        in_shared((strength * gl.exp2(last - logs)).reshape([4 * CHUNK]), UNSWIZZLED),
        in_shared((strength * key_lengths).to(gl.float16).reshape([4 * CHUNK]), UNSWIZZLED),
    )
    query_length = scale if CFG.l2norm else (scale / of_queries)[:, None]
    barrier()

    # Each head's matrices.
    first_row = first_head * all_tokens + token
    for member in gl.static_range(CFG.sharing):
        row = first_row + member * all_tokens.to(gl.int64)
        inverse_tile = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], SWIZZLED)
        inverse = invert_by_merges(negated_tile, negated_squares, _of_member(vectors.pulls, member), inverse_tile)
        _of_member(vectors.pulls, member).store(gl.reduce(gl.abs(inverse), 1, larger_or_nan))
        mixing = mma(score_tile, inverse_tile)
        head_logs = _of_member(vectors.logs, member)
        decays = _decays(head_logs.load(ROWS), head_logs.load(COLUMNS)) if inputs.g is None else 1.0
        betas = _of_member(vectors.strengths, member).load(COLUMNS)
        mixing = mixing * decays * (betas[None, :] * query_length)
        if CFG.backward:
            writing = inverse.to(gl.float32) * decays * betas[None, :] * (1.0 if CFG.l2norm else of_keys[:, None])
        barrier()  # the tile's memory is used again
        _write_matrix(mixing, matrices, row, count, MIXING)
        if not CFG.backward:
            writing = inverse.to(gl.float32) * _of_member(vectors.lasting, member).load(COLUMNS)[None, :]
            writing *= of_keys[:, None]
        _write_matrix(writing, matrices, row, count, WRITING)

    # Forming the products again spares the common path the memory to keep their operands.
    if not gl.reduce(vectors.pulls.load(_IN_EACH_WARP), 0, larger_or_nan) < TRUSTED_MAGNITUDE:
        for turn in range(CFG.sharing):  # unrolled, this rare path would take most of the time to compile
            # Or the common path would keep its addresses and masks for this one. 16 leaves them aligned.
            anew = 16 * opaque_zero()
            exact, lower = _products_again(inputs, first_head, count, anew, CFG)
            rows, varying, fixed = positions()
            rows, row = rows + anew, first_row + turn * all_tokens.to(gl.int64) + anew
            weights = _decays(
                _picked(vectors.logs, turn, CFG.sharing, ROWS), _picked(vectors.logs, turn, CFG.sharing, COLUMNS)
            )
            weights *= key_vector.load(COLUMNS)[None, :]
            pulls = _picked(vectors.strengths, turn, CFG.sharing, ROWS) * (of_keys if CFG.l2norm else 1.0)
            lower = gl.where(rows - varying > fixed, lower * weights * pulls[:, None], 0.0)
            exact = exact * weights * query_vector.load(ROWS)[:, None]
            exact = times_inverse(gl.where(rows - varying >= fixed, exact, 0.0), lower)
            barrier()
            by_column = _picked(vectors.strengths, turn, CFG.sharing, COLUMNS)[None, :]
            _write_matrix(exact * by_column * query_length, matrices, row, count + anew, MIXING)
            if CFG.backward:
                to_end = of_keys / (of_keys if CFG.l2norm else 1.0)
            else:
                own_last = gl.sum(gl.where(members == turn, last, 0.0))
                to_end = gl.exp2(own_last - _picked(vectors.logs, turn, CFG.sharing, ROWS)) * of_keys
            exact = times_inverse(gl.where(rows ^ varying == fixed, to_end[:, None], 0.0), lower)
            _write_matrix(exact * by_column, matrices, row, count + anew, WRITING)
            barrier()
