"""KDA's gradients of q, k, the gate and beta, for heads that share no keys and have up to 128 values.

It has the jobs and the producer of `gradients.py`. But its products are transposed: each of two warpgroups has 64
channels of all the chunk's tokens, so that `levels.py` finds a channel's gates in four lanes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait
from triton.language import condition

from nibtile.gdn.common.channels import bias_of, channel_gates, channel_logs, rate_of, through_activation
from nibtile.gdn.common.chunks import chunk_slots
from nibtile.gdn.common.launch import Trace, WyTerms, rule_config, summed_over_slots
from nibtile.gdn.params import Batch, Gradients, Rule
from nibtile.gdn.tiers.hopper.backward.gradients import SQUARE, TABLE, begin, by_row, field, row_parts, store_through
from nibtile.gdn.tiers.hopper.backward.levels import (
    BY_CHANNEL,
    row_totals,
    shared_weights,
    through_levels,
    transposed_tile,
)
from nibtile.gdn.tiers.hopper.backward.producer import WIDTH, Sources, locate_job, producer, shared_storage
from nibtile.gdn.tiers.hopper.tiles import CHUNK, in_shared, interleaved
from nibtile.gdn.tiers.hopper.workspace import OF_KEY, OF_QUERY, REACH, STRENGTH
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import at, by_token, moved
from nibtile.runtime.kernels.gluon import IN_ORDER, barrier, opaque_zero, pinned, run_ptx
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.pipeline import consumer_release, consumer_wait

_PRODUCER_REGISTERS = gl.constexpr(24)  # Its few spills wait behind nothing, and the consumers' would.
_TOKENS = gl.constexpr(gl.SliceLayout(0, BY_CHANNEL.value))
_PARTS = gl.constexpr(gl.BlockedLayout([8, 1], [1, 32], [1, 8], [1, 0]))
_ONE_EACH = gl.constexpr(gl.SliceLayout(0, _PARTS.value))
_CHANNELS = gl.constexpr(gl.SliceLayout(1, BY_CHANNEL.value))


@gluon.jit
def _between_tokens(smem: gl.tuple, scalars: gl.shared_memory_descriptor) -> gl.tuple:
    """The weights and the neighbours of `through_levels`, and the parts of each token's dO.U and dV.V."""
    updates, d_v = smem.updates, smem.d_v
    pairing, pulling = begin(smem.d_out, updates.permute((1, 0)), SQUARE), begin(updates, d_v.permute((1, 0)), SQUARE)
    pairs, pulls, values = warpgroup_mma_wait(0, deps=[pairing, pulling, begin(d_v, smem.v.permute((1, 0)), SQUARE)])
    rows, columns = gl.arange(0, CHUNK, gl.SliceLayout(1, SQUARE)), gl.arange(0, CHUNK, gl.SliceLayout(0, SQUARE))
    lag = interleaved(rows)[:, None] - interleaved(columns)[None, :]
    weights = gl.where(lag >= 0, pairs * by_row(scalars, REACH, SQUARE), pulls * -by_row(scalars, OF_KEY, SQUARE))
    weights *= field(scalars, OF_KEY, gl.SliceLayout(0, SQUARE))[None, :]
    neighbours = row_parts(gl.where(rows[:, None] ^ columns[None, :] == 1, weights, 0.0))
    return (
        shared_weights(weights, interleaved(rows)[:, None] ^ interleaved(columns)[None, :]),
        neighbours,
        row_parts(gl.where(lag == 0, weights, 0.0)),
        row_parts(gl.where(lag == 0, values, 0.0)),
    )


@gluon.jit
def _through_states(smem: gl.tuple, scalars: gl.shared_memory_descriptor) -> tuple[gl.tuple, gl.tensor]:
    """The gradients of the `Decayed` vectors, and each channel's S.dS'."""
    carried = gl.zeros([WIDTH, CHUNK], gl.float32, BY_CHANNEL)
    for first in gl.static_range(0, WIDTH, CHUNK):
        state = transposed_tile(smem.state.slice(first, CHUNK)).to(gl.float32)
        carried += state * transposed_tile(smem.d_state.slice(first, CHUNK))
    carried, state = gl.sum(carried, 1), smem.state.permute((1, 0))
    asking, recalling = (
        begin(state, smem.d_out.permute((1, 0)), BY_CHANNEL),
        begin(state, smem.d_v.permute((1, 0)), BY_CHANNEL),
    )
    writing = begin(smem.d_state.permute((1, 0)), smem.updates.permute((1, 0)), BY_CHANNEL)
    asked, recalled, written = warpgroup_mma_wait(0, deps=[asking, recalling, writing])
    of_keys = field(scalars, OF_KEY, _TOKENS)[None, :]
    return (asked * field(scalars, REACH, _TOKENS)[None, :], recalled * -of_keys, written * of_keys), carried


@gluon.jit
def _places(count: gl.tensor, K: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Tokens in two parts, of which the second is known at compile time; channels; and which exist."""
    columns, channels = gl.arange(0, CHUNK, _TOKENS)[None, :], gl.arange(0, WIDTH, _CHANNELS)[:, None]
    varying, fixed = interleaved(columns & 6), interleaved(columns & ~6)
    return varying, fixed, channels, (fixed < count - varying) & (channels < K)


@gluon.jit
def _load_gates(gates: gl.tuple, job: gl.tuple, K: gl.constexpr) -> gl.tensor:
    varying, fixed, channels, exists = _places(job.count, K)
    g = moved(gates.g, (job.batch, job.first, job.key_head))
    return gl.load(at(moved(g, (0, varying, 0, channels)), (0, fixed)), exists, 0.0)


@gluon.jit
def _store_gate(
    d_gate: gl.tensor,
    given: gl.tensor,
    gates: gl.tuple,
    job: gl.tuple,
    d_g: gl.tensor,
    d_parameters: "gl.tensor | None",
    CFG: gl.constexpr,
) -> None:
    varying, fixed, channels, exists = _places(job.count, CFG.K)
    if d_parameters is not None:
        rate, bias = rate_of(gates, job.key_head), bias_of(gates, job.key_head, channels, CFG.K)
        d_gate, d_log_rate = through_activation(gl.where(exists, d_gate, 0.0), given, rate, bias, gates)
        own = d_parameters + (job.slot * (2 * CFG.heads) + job.key_head) * CFG.K + channels
        gl.store(own, gl.sum(d_log_rate, 1)[:, None], channels < CFG.K)
        gl.store(own + CFG.heads * CFG.K, gl.sum(d_gate, 1)[:, None], channels < CFG.K)
    gl.store(d_g + (varying * (CFG.heads * CFG.K) + channels) + fixed * (CFG.heads * CFG.K), d_gate, exists)


@gluon.jit
def _over_channels(block: gl.tensor) -> gl.shared_memory_descriptor:
    """Each warp's sum of each column."""
    return in_shared(gl.sum(block.reshape([8, WIDTH // 8, CHUNK]), 1), TABLE)


@gluon.jit
def _total(parts: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.sum(parts.load(_PARTS), 0)


@gluon.jit
def _backpropagate(smem: gl.tuple, side: gl.tensor, job: gl.tuple, gates: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """What `through_levels` returns, and the parts of each token's dO.U and dV.V."""
    scalars, head = smem.scalars.index(side), job.key_head
    varying, fixed, channels, _ = _places(job.count, CFG.K)
    given = _load_gates(gates, job, CFG.K)
    rate, bias = rate_of(gates, head), bias_of(gates, head, channels, CFG.K)
    consumer_wait(smem.pipeline, 0, side)
    fence_async_shared()  # wgmma reads through another proxy than `cp.async` wrote
    weights, neighbours, diagonal, by_value = _between_tokens(smem, scalars)
    sums, carried = _through_states(smem, scalars)
    consumer_release(smem.pipeline, 0)
    run_ptx(IN_ORDER)  # or the products would wait for g
    decays = gl.exp2(channel_logs(pinned(given.to(gl.float32)), rate, bias, fixed < job.count - varying, gates))
    tiles = smem.q.index(side), smem.k.index(side)
    return through_levels(sums, tiles, decays, weights, neighbours, carried), diagonal, by_value


@gluon.jit
def _consumer(smem: gl.tuple, sources: gl.tuple, gates: gl.tuple, targets: gl.tuple, CFG: gl.constexpr) -> None:
    d_q, d_k, d_g, d_beta, d_parameters = targets
    index, side = gl.program_id(0), gl.to_tensor(0)
    while condition(index < sources.jobs, disable_licm=True):  # what it hoisted would spill
        found, diagonal, by_value = _backpropagate(smem, side, locate_job(sources, index, CFG.heads), gates, CFG)
        asked, recalled, leaving, d_gate = found
        run_ptx(IN_ORDER)
        job = locate_job(sources, index + opaque_zero(), CFG.heads)  # so would the job, and its masks
        own = (job.batch * sources.tokens + job.first) * CFG.heads + job.key_head
        scalars, tiles = smem.scalars.index(side), (smem.q.index(side), smem.k.index(side))
        query, key, itself = transposed_tile(tiles[0]), transposed_tile(tiles[1]), row_totals(diagonal)[None, :]
        d_query, d_key = asked + itself * key, recalled + leaving + itself * query
        dots = _over_channels(recalled * key), _over_channels(d_query * query), _over_channels(d_key * key)
        barrier()
        tokens, by_key = interleaved(gl.arange(0, CHUNK, _ONE_EACH)), _total(dots[0]) + _total(by_value)
        gl.store(d_beta + own + tokens * CFG.heads, by_key / field(scalars, STRENGTH, _ONE_EACH), tokens < job.count)
        for each in gl.static_range(2):
            if each == 1:  # now there is room for a raw gate
                run_ptx(IN_ORDER)
                given = _load_gates(gates, job, CFG.K)
            gradient, vectors = (d_query, d_key)[each], (query, key)[each]
            if CFG.l2norm:
                scales = field(scalars, OF_KEY if each else OF_QUERY, _ONE_EACH)
                along = gl.convert_layout(_total(dots[1 + each]) * scales * scales, _TOKENS)
                gradient -= vectors * along[None, :]
            target = (d_q, d_k)[each] + own * CFG.K
            store_through(gradient.permute((1, 0)), tiles[each], target, job.owned, CFG.heads, CFG.K, True)
        run_ptx(IN_ORDER)
        _store_gate(d_gate, given, gates, job, d_g + own * CFG.K, d_parameters, CFG)
        barrier()  # the sums' memory is used again
        index, side = index + gl.num_programs(0), side ^ 1


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "jobs"])
def hopper_channel_gradients_kernel(
    tensors: gl.tuple,
    cu_seqlens: "gl.tensor | None",
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    jobs: gl.tensor,
    gates: gl.tuple,
    targets: gl.tuple,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    sources = Sources(*tensors, cu_seqlens, sequences, tokens, all_tokens, jobs)  # type: ignore[call-arg]
    smem = shared_storage()
    gl.warp_specialize(
        [(_consumer, (smem, sources, gates, targets, CFG)), (producer, (smem, sources, gates.g, CFG))],
        [4],
        [_PRODUCER_REGISTERS],
    )


def takes(rule: Rule) -> bool:
    return rule.k.shape[2] == rule.v.shape[2] and rule.v.shape[3] <= WIDTH.value


def channel_gradients(rule: Rule, batch: Batch, grads: Gradients, wy: WyTerms, trace: Trace) -> None:
    entries, tokens, heads, _ = rule.k.shape
    gpu, (slots, varlen) = gpu_of(rule.q.device), chunk_slots(batch.out, batch.cu_seqlens, CHUNK.value)
    with summed_over_slots(grads.parameters, slots) as by_slot:
        launch(
            hopper_channel_gradients_kernel,
            (min(slots * heads, gpu.num_sms),),
            (*map(by_token, rule[:3]), grads.out, grads.v, *trace, wy.scalars),
            *(*varlen, entries * tokens, slots * heads, channel_gates(rule)),
            (grads.q, grads.k, grads.gate, grads.beta, by_slot),
            rule_config(rule, l2norm=rule.l2norm),
            num_warps=8,
        )
