"""The factors of `gdn.kernels.chunk_factors`, for up to four value heads that share a key head.

One warpgroup forms Q K^T and K K^T once, and takes the vectors' lengths from the diagonals of K K^T and Q Q^T. Each
warp sums one head's gates. Then the heads take turns, each a chain of dependent products whose latency is hidden by the
other programs on the processor. Cosines, decays and the inverse are fp16, which halves their registers and arithmetic.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibtile.gdn.hopper.inverse import (
    BLOCK,
    COLUMNS,
    ROWS,
    diagonal,
    invert_by_merges,
    positions,
    product,
    times_inverse,
)
from nibtile.gdn.hopper.tiles import CHUNK, SWIZZLED, as_left, await_requests, request, row_addresses, write_rows
from nibtile.gdn.kernels.chunk_factors import NUMBERS
from nibtile.gdn.kernels.chunks import locate_chunk
from nibtile.gdn.kernels.gates import EPSILON, GATE_STRIDES, LOG2_E, load_or, log_gate, write_strength
from nibtile.gdn.kernels.inverse import TRUSTED_MAGNITUDE, larger_or_nan
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.launch import await_inputs

_BY_HEAD = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
_TOKENS = gl.constexpr(gl.SliceLayout(0, _BY_HEAD.value))
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _reciprocal_lengths(products: gl.tensor) -> gl.tensor:
    return gl.rsqrt(diagonal(products) + EPSILON)


@gluon.jit
def _shared_vector(values: gl.tensor) -> gl.shared_memory_descriptor:
    vector = gl.allocate_shared_memory(gl.float32, values.shape, _IN_ORDER)
    vector.store(values)
    return vector


@gluon.jit
def _of_member(vectors: gl.shared_memory_descriptor, MEMBER: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return vectors.slice(MEMBER * CHUNK, CHUNK).load(LAYOUT)


@gluon.jit
def _decays(logs: gl.shared_memory_descriptor, MEMBER: gl.constexpr) -> gl.tensor:
    """exp(G_i - G_j) on and below the diagonal."""
    rows, varying, fixed = positions()
    differences = _of_member(logs, MEMBER, ROWS)[:, None] - _of_member(logs, MEMBER, COLUMNS)[None, :]
    return gl.where(rows - varying >= fixed, gl.exp2(differences), 0.0)


@gluon.jit
def _write_matrices(
    inverse: gl.tensor,
    mixed: gl.tensor,
    vectors: gl.tuple,
    query_length: gl.tensor,
    target: gl.tensor,
    count: gl.tensor,
    MEMBER: gl.constexpr,
) -> None:
    strength, written = _of_member(vectors[1], MEMBER, COLUMNS)[None, :], _of_member(vectors[2], MEMBER, ROWS)
    tiles = gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, CHUNK], SWIZZLED)
    tiles.index(0).store((inverse.to(gl.float32) * strength * written[:, None]).to(gl.bfloat16))
    tiles.index(1).store((mixed * strength * query_length[:, None]).to(gl.bfloat16))
    for which in gl.static_range(2):
        write_rows(tiles.index(which), target + which * CHUNK, 2 * CHUNK, count, CHUNK)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", *GATE_STRIDES])
def hopper_factors_kernel(
    q: gl.tensor,
    k: gl.tensor,
    g: "gl.tensor | None",
    beta: "gl.tensor | None",
    A_log: "gl.tensor | None",
    dt_bias: "gl.tensor | None",
    matrices: gl.tensor,
    numbers: gl.tensor,
    out: gl.tensor,
    cu_seqlens: "gl.tensor | None",
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    g_batch: gl.tensor,
    g_token: gl.tensor,
    g_head: gl.tensor,
    beta_batch: gl.tensor,
    beta_token: gl.tensor,
    beta_head: gl.tensor,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    L2NORM: gl.constexpr,
    BETA_RANGE: gl.constexpr,
    KEY_TILE: gl.constexpr,
    SHARING: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    TEAMS: gl.constexpr = HEADS // SHARING
    first_head = (gl.program_id(0) % TEAMS * SHARING).to(gl.int64)
    batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, gl.program_id(0) // TEAMS, CHUNK)
    if count <= 0:  # no scan comes by these rows
        for start in range(0, SHARING * V, 64):
            idle = out + (first * HEADS + first_head) * V + start
            addresses, wanted = row_addresses(idle, HEADS * V, owned, SHARING * V - start, 64)
            gl.store(addresses, 0.0, wanted)
        return

    # Ask for all inputs.
    queries = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, KEY_TILE], SWIZZLED)
    keys = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, KEY_TILE], SWIZZLED)
    q += batch * q_strides[0] + first * q_strides[1] + first_head // GROUP * q_strides[2]
    k += batch * k_strides[0] + first * k_strides[1] + first_head // GROUP * k_strides[2]
    request(queries, q, q_strides[1], count, K)
    request(keys, k, k_strides[1], count, K)
    async_copy.commit_group()
    members, offsets = gl.arange(0, 4, gl.SliceLayout(1, _BY_HEAD))[:, None], gl.arange(0, CHUNK, _TOKENS)[None, :]
    heads, token, live = first_head + members, first + offsets, (members < SHARING) & (offsets < count)
    gate = load_or(g, batch * g_batch + token * g_token + heads * g_head, live, 0.0)
    strength = load_or(beta, batch * beta_batch + token * beta_token + heads * beta_head, live, 1.0)
    log_rate, bias = load_or(A_log, heads, members < SHARING, 0.0), load_or(dt_bias, heads, members < SHARING, 0.0)
    gate = log_gate(gate, log_rate, bias, live, A_log is not None) * LOG2_E
    logs = gl.associative_scan(gate, 1, _add)

    # Cosines.
    await_requests(0)
    of_queries = _reciprocal_lengths(product(queries, queries.permute((1, 0))))
    overlaps = product(keys, keys.permute((1, 0)))
    of_keys = _reciprocal_lengths(overlaps)
    query_vector, key_vector = _shared_vector(of_queries), _shared_vector(of_keys)
    scores = product(queries, keys.permute((1, 0)))
    barrier()
    rows, varying, fixed = positions()
    across = key_vector.load(COLUMNS)[None, :]
    scores = (scores * of_queries[:, None] * across).to(gl.float16)
    negated = gl.where(rows - varying > fixed, overlaps * -of_keys[:, None] * across, 0.0).to(gl.float16)

    # Each token's numbers.
    key_scales, query_scales, decay = (
        key_vector.load(_TOKENS)[None, :],
        query_vector.load(_TOKENS)[None, :],
        gl.exp2(logs),
    )
    own = numbers + (heads * all_tokens + batch * tokens + token) * NUMBERS
    gl.store(own, decay * key_scales if L2NORM else decay, live)
    gl.store(own + 1, decay * scale * query_scales if L2NORM else decay * scale, live)
    gl.store(own + 2, decay, live)
    strength = write_strength(strength, live, BETA_RANGE)
    vectors = (
        _shared_vector(logs.reshape([4 * CHUNK])),
        _shared_vector((strength if L2NORM else strength / key_scales).reshape([4 * CHUNK])),
        _shared_vector((gl.exp2(gl.sum(gate, 1)[:, None] - logs) * key_scales).reshape([4 * CHUNK])),
    )
    query_length = scale + gl.zeros([CHUNK], gl.float32, ROWS) if L2NORM else scale / of_queries
    key_length = 1.0 if L2NORM else 1 / of_keys
    barrier()

    # Each head's matrices.
    matrices += (first_head * all_tokens + batch * tokens + first) * (2 * CHUNK)
    head_stride, largest = all_tokens.to(gl.int64) * (2 * CHUNK), gl.zeros([CHUNK], gl.float16, ROWS)
    for member in gl.static_range(SHARING):
        decays, pulls = _decays(vectors[0], member).to(gl.float16), _of_member(vectors[1], member, ROWS) * key_length
        tiles = gl.allocate_shared_memory(gl.float16, [2, CHUNK, CHUNK], SWIZZLED)
        decayed_scores = as_left(scores * decays, BLOCK)
        inverse = invert_by_merges(negated * decays * pulls.to(gl.float16)[:, None], tiles.index(0), tiles.index(1))
        mixed = product(decayed_scores, tiles.index(1))
        largest = larger_or_nan(largest, gl.reduce(gl.abs(inverse), 1, larger_or_nan))
        barrier()  # the tiles' memory is used again
        _write_matrices(inverse, mixed, vectors, query_length, matrices + member * head_stride, count, member)

    if not gl.reduce(largest, 0, larger_or_nan) < TRUSTED_MAGNITUDE:
        for member in gl.static_range(SHARING):
            rows, varying, fixed = positions()
            weights = _decays(vectors[0], member) * key_vector.load(COLUMNS)[None, :]
            row_scales = _of_member(vectors[1], member, ROWS) * key_length * key_vector.load(ROWS)
            lower = product(keys, keys.permute((1, 0))) * weights * row_scales[:, None]
            lower = gl.where(rows - varying > fixed, lower, 0.0)
            exact = product(queries, keys.permute((1, 0))) * weights * query_vector.load(ROWS)[:, None]
            exact = times_inverse(exact, lower)
            exact_inverse = times_inverse((rows ^ varying == fixed).to(gl.float32), lower)
            _write_matrices(exact_inverse, exact, vectors, query_length, matrices + member * head_stride, count, member)
