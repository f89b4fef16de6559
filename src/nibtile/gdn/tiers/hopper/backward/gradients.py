"""The gradients of `gdn.tiers.triton.backward.gradients`, from one reading of every input.

A step's inputs take 128 KiB, so an SM has one CTA, which goes from job to job. Two warpgroups each hold half
of every product's columns, and a third loads. A step first does all that needs its large tiles, and hands them back
before it does the rest. The kernel is bound by memory, and that overlap keeps memory busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.language import condition

from nibtile.gdn.common.chunks import chunk_slots
from nibtile.gdn.common.launch import Trace, WyTerms, rule_config
from nibtile.gdn.params import Batch, Gradients, Rule
from nibtile.gdn.tiers.hopper.backward.producer import WIDTH, Sources, locate_job, producer, shared_storage
from nibtile.gdn.tiers.hopper.tiles import CHUNK, SWIZZLED, fence_and_sync, in_shared, row_addresses, vector_layout
from nibtile.gdn.tiers.hopper.workspace import DECAY, LASTING, LOGS, OF_KEY, OF_QUERY, REACH, RECALL, STRENGTH
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import by_token
from nibtile.runtime.kernels.counting import add
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.pipeline import consumer_release, consumer_wait

_PRODUCER_REGISTERS = gl.constexpr(40)
_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, WIDTH.value // 2, 16]))
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, CHUNK.value // 2, 16]))
_VECTORS = gl.constexpr(vector_layout(WIDTH.value, 8))
TABLE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_PARTS = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1, 2], [1, 1, 32], [8, 1, 1], [2, 1, 0])))
_TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [8], [0]))  # each warp has them all


@gluon.jit
def field(scalars: gl.shared_memory_descriptor, FIELD: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return scalars.slice(FIELD * CHUNK, CHUNK).load(LAYOUT)


@gluon.jit
def by_row(scalars: gl.shared_memory_descriptor, FIELD: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return field(scalars, FIELD, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def begin(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = left.shape[0]
    COLUMNS: gl.constexpr = right.shape[1]
    nothing = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    return warpgroup_mma(left, right, nothing, use_acc=False, is_async=True)


@gluon.jit
def row_parts(block: gl.tensor) -> gl.shared_memory_descriptor:
    """Each warpgroup's sum of each row. Adding them later takes one barrier for all such sums."""
    return in_shared(gl.sum(block.reshape([CHUNK, 2, block.shape[1] // 2]), 2).permute((1, 0)), TABLE)


@gluon.jit
def _total(parts: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(gl.sum(parts.load(_PARTS), 0), _TOKENS, True)


@gluon.jit
def _lag(count: gl.tensor) -> gl.tensor:
    """A square's row less its column. It is negative in the rows from `count` on."""
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, SQUARE))[:, None]
    return gl.where(rows < count, rows, -1) - gl.arange(0, CHUNK, gl.SliceLayout(0, SQUARE))[None, :]


@gluon.jit
def _through_states(
    d_query: gl.tensor, d_key: gl.tensor, smem: gl.tuple, side: gl.tensor, scalars: gl.shared_memory_descriptor
) -> gl.tuple:
    """All that needs the step's large tiles: the two gradients so far, dO U^T, dV U^T, and five sums for each token."""
    # The two dot products are the diagonals of products. Taken from registers, their operands would spill.
    valuing = begin(smem.d_v, smem.v.permute((1, 0)), SQUARE)
    carrying = begin(smem.state.slice(0, CHUNK), smem.d_state.slice(0, CHUNK).permute((1, 0)), SQUARE)
    lower_half = smem.d_state.slice(CHUNK, CHUNK).permute((1, 0))
    carrying = warpgroup_mma(smem.state.slice(CHUNK, CHUNK), lower_half, carrying, is_async=True)
    asking = begin(smem.d_out, smem.state, _WIDE)
    by_value, carried = warpgroup_mma_wait(1, deps=[valuing, carrying])
    by_value = row_parts(gl.where(_lag(CHUNK) == 0, by_value, 0.0))
    carried = row_parts(gl.where(_lag(CHUNK) == 0, carried, 0.0))

    recalling = begin(smem.d_v, smem.state, _WIDE)
    asked = warpgroup_mma_wait(1, deps=[asking]) * by_row(scalars, REACH, _WIDE)
    d_query, by_query = d_query + asked, row_parts(asked * smem.q.index(side).load(_WIDE))
    writing = begin(smem.updates, smem.d_state, _WIDE)
    keys = smem.k.index(side).load(_WIDE)
    recalled = warpgroup_mma_wait(1, deps=[recalling]) * -by_row(scalars, RECALL, _WIDE)
    d_key, by_key = d_key + recalled, row_parts(recalled * keys)
    updates = smem.updates.permute((1, 0))
    pairing, pulling = begin(smem.d_out, updates, SQUARE), begin(smem.d_v, updates, SQUARE)
    written = warpgroup_mma_wait(2, deps=[writing]) * by_row(scalars, LASTING, _WIDE)
    d_key, writes = d_key + written, row_parts(written * keys)
    pairs, pulls = warpgroup_mma_wait(0, deps=[pairing, pulling])
    return d_query, d_key, pairs, pulls, (by_query, by_key, writes, by_value, carried)


@gluon.jit
def _between_tokens(
    found: gl.tuple,
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    scalars: gl.shared_memory_descriptor,
    count: gl.tensor,
    scale: gl.tensor,
) -> gl.tuple:
    """Completes what `_through_states` found: the two gradients so far, and the step's of the gate and of beta."""
    d_query, d_key, pairs, pulls, sums = found
    scoring = begin(queries, keys.permute((1, 0)), SQUARE)
    meeting = begin(keys, keys.permute((1, 0)), SQUARE)
    # Any later, ptxas would run out of registers, and wait after every product of the kernel.
    scores, overlaps = warpgroup_mma_wait(0, deps=[scoring, meeting])
    COLUMNS: gl.constexpr = gl.SliceLayout(0, SQUARE)
    lag = _lag(count)
    decays = gl.exp2(by_row(scalars, LOGS, SQUARE) - field(scalars, LOGS, COLUMNS)[None, :])
    decays *= field(scalars, OF_KEY, COLUMNS)[None, :]
    pairs = gl.where(lag >= 0, pairs * decays * (by_row(scalars, OF_QUERY, SQUARE) * scale), 0.0)
    pulls = gl.where(lag > 0, pulls * decays * -by_row(scalars, OF_KEY, SQUARE), 0.0)
    pair_tile, pull_tile = in_shared(pairs.to(gl.bfloat16), SWIZZLED), in_shared(pulls.to(gl.bfloat16), SWIZZLED)
    answered, corrected = gl.where(lag > 0, pairs * scores, 0.0), pulls * overlaps
    answers, corrections = row_parts(answered), row_parts(corrected)
    leaving = in_shared(gl.sum((answered + corrected).reshape([4, CHUNK // 4, CHUNK]), 1), TABLE)
    fence_and_sync()
    asking = warpgroup_mma(pair_tile, keys, d_query, is_async=True)
    keying = warpgroup_mma(pair_tile.permute((1, 0)), queries, d_key, is_async=True)
    keying = warpgroup_mma(pull_tile, keys, keying, is_async=True)
    keying = warpgroup_mma(pull_tile.permute((1, 0)), keys, keying, is_async=True)

    by_query, by_key, writes, by_value, carried = sums
    through_keys = _total(by_key) + _total(corrections)
    reads = _total(by_query) + _total(answers) + through_keys - _total(leaving)
    is_followed = gl.arange(0, CHUNK, _TOKENS) < gl.minimum(count, CHUNK) - 1  # by a gate of this chunk
    written = gl.where(is_followed, _total(writes), 0.0)
    d_gate = gl.associative_scan(reads, 0, add, reverse=True) + (gl.associative_scan(written, 0, add) - written)
    d_gate += gl.sum(_total(carried), 0) * field(scalars, DECAY, _TOKENS)
    d_beta = (through_keys + _total(by_value)) / field(scalars, STRENGTH, _TOKENS)
    d_query, d_key, _, _ = warpgroup_mma_wait(0, deps=[asking, keying, pair_tile, pull_tile])
    return d_query, d_key, d_gate, d_beta


@gluon.jit
def _finish(
    gradient: gl.tensor,
    tile: gl.shared_memory_descriptor,
    scales: gl.tensor,
    target: gl.tensor,
    owned: gl.tensor,
    KEY_HEADS: gl.constexpr,
    K: gl.constexpr,
    L2NORM: gl.constexpr,
) -> None:
    if L2NORM:
        vectors = tile.load(_WIDE).to(gl.float32)
        gradient -= vectors * (gl.sum(gradient * vectors, 1)[:, None] * scales * scales)
    store_through(gradient, tile, target, owned, KEY_HEADS, K, False)


@gluon.jit
def store_through(
    gradient: gl.tensor,
    tile: gl.shared_memory_descriptor,
    target: gl.tensor,
    owned: gl.tensor,
    KEY_HEADS: gl.constexpr,
    K: gl.constexpr,
    INTERLEAVED: gl.constexpr,
) -> None:
    """The gradient leaves through the tile of its vectors."""
    barrier()
    tile.store(gradient.to(gl.bfloat16))
    barrier()
    addresses, wanted = row_addresses(target, KEY_HEADS * K, owned, K, WIDTH, INTERLEAVED)
    gl.store(addresses, tile.load(_VECTORS), wanted)


@gluon.jit
def _consumer(smem: gl.tuple, sources: gl.tuple, targets: gl.tuple, scale: gl.tensor, CFG: gl.constexpr) -> None:
    KEY_HEADS: gl.constexpr = CFG.heads // CFG.group
    SLICES: gl.constexpr = (CFG.V + WIDTH - 1) // WIDTH
    d_q, d_k, d_gate, d_beta = targets
    index, side, turn = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    # Whatever LLVM moved out of these loops would spill.
    while condition(index < sources.jobs, disable_licm=True):
        job, queries, keys = locate_job(sources, index, KEY_HEADS), smem.q.index(side), smem.k.index(side)
        d_query, gate_sum = gl.zeros([CHUNK, WIDTH], gl.float32, _WIDE), gl.zeros([CHUNK], gl.float32, _TOKENS)
        d_key, beta_sum, step, row = d_query, gate_sum, gl.to_tensor(0), job.batch * sources.tokens + job.first
        while condition(step < CFG.group * SLICES, disable_licm=True):
            consumer_wait(smem.pipeline, 0, turn)
            fence_async_shared()  # wgmma reads through another proxy than `cp.async` wrote
            scalars, turn = smem.scalars.index(turn), turn ^ 1
            found = _through_states(d_query, d_key, smem, side, scalars)
            consumer_release(smem.pipeline, 0)
            d_query, d_key, of_gate, of_beta = _between_tokens(found, queries, keys, scalars, job.count, scale)
            gate_sum = gl.where(step % SLICES == 0, of_gate, gate_sum + of_gate)
            beta_sum = gl.where(step % SLICES == 0, of_beta, beta_sum + of_beta)
            offsets = gl.arange(0, CHUNK, _TOKENS)
            own = (row + offsets) * CFG.heads + job.key_head * CFG.group + step // SLICES
            gl.store(d_gate + own, gate_sum, offsets < job.count)
            gl.store(d_beta + own, beta_sum, offsets < job.count)
            barrier()  # the sums' memory is used again
            step += 1

        last, entry = smem.scalars.index(turn ^ 1), (row * KEY_HEADS + job.key_head) * CFG.K
        _finish(d_query, queries, by_row(last, OF_QUERY, _WIDE), d_q + entry, job.owned, KEY_HEADS, CFG.K, CFG.l2norm)
        _finish(d_key, keys, by_row(last, OF_KEY, _WIDE), d_k + entry, job.owned, KEY_HEADS, CFG.K, CFG.l2norm)
        index, side = index + gl.num_programs(0), side ^ 1


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "jobs"])
def hopper_gradients_kernel(
    tensors: gl.tuple,
    cu_seqlens: "gl.tensor | None",
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    jobs: gl.tensor,
    scale: gl.tensor,
    d_q: gl.tensor,
    d_k: gl.tensor,
    d_gate: gl.tensor,
    d_beta: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    sources = Sources(*tensors, cu_seqlens, sequences, tokens, all_tokens, jobs)  # type: ignore[call-arg]
    smem = shared_storage()
    gl.warp_specialize(
        [(_consumer, (smem, sources, (d_q, d_k, d_gate, d_beta), scale, CFG)), (producer, (smem, sources, None, CFG))],
        [4],
        [_PRODUCER_REGISTERS],
    )


def chunk_gradients(rule: Rule, batch: Batch, grads: Gradients, wy: WyTerms, trace: Trace) -> None:
    entries, tokens, key_heads, _ = rule.k.shape
    gpu, (slots, varlen) = gpu_of(rule.q.device), chunk_slots(batch.out, batch.cu_seqlens, CHUNK.value)
    launch(
        hopper_gradients_kernel,
        (min(slots * key_heads, gpu.num_sms),),
        (*map(by_token, rule[:3]), grads.out, grads.v, *trace, wy.scalars),
        *(*varlen, entries * tokens, slots * key_heads, rule.scale, grads.q, grads.k, grads.gate, grads.beta),
        rule_config(rule, l2norm=rule.l2norm),
        num_warps=8,
    )
