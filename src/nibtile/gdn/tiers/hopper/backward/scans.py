"""The walks of `gdn.tiers.triton.backward.scans`, on the pipeline and with the warpgroups of the forward's scan.

U or dV leaves through the pipeline, in place of the values. A state goes straight from the registers, during a product.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from nibtile.gdn.common.channels import chunk_decays, scanned_vectors
from nibtile.gdn.common.chunks import state_offsets
from nibtile.gdn.common.walks import Ends, find_walk, first_state, store_last_state
from nibtile.gdn.tiers.hopper.producer import CONSUMER_V, Pointers, producer, shared_storage, state_decays
from nibtile.gdn.tiers.hopper.tiles import CHUNK, acc_layout, as_operand_a
from nibtile.gdn.tiers.hopper.workspace import LASTING, REACH, RECALL, scalar_run
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.pdl import pdl_wait
from nibtile.runtime.kernels.pipeline import advance, consumer_release, consumer_wait

_BLOCK = gl.constexpr(acc_layout(CHUNK.value))


class Task(NamedTuple):
    walk: gl.tuple
    ends: gl.tuple
    states: "gl.tensor | None"  # of the walk's first chunk


@gluon.jit
def _by_token(smem: gl.tuple, stage: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return smem.scalars.index(stage).slice(FIELD * CHUNK, CHUNK).load(gl.SliceLayout(0, _BLOCK))[None, :]


@gluon.jit
def _through_chunk(
    state: gl.tensor,
    smem: gl.tuple,
    stage: gl.tensor,
    kept: "gl.tensor | None",
    in_state: gl.tensor,
    GROUP: gl.constexpr,
    BACKWARDS: gl.constexpr,
) -> gl.tensor:
    STATE: gl.constexpr = acc_layout(state.shape[1])
    keys, values, solving = smem.k.index(stage), smem.v[GROUP].index(stage).permute((1, 0)), smem.writing.index(stage)
    given = values.load(_BLOCK)
    rounded = state.to(gl.bfloat16)
    nothing = gl.zeros([CONSUMER_V, CHUNK], gl.float32, _BLOCK)
    HAS_ROOM: gl.constexpr = len(smem.v) == 1 or not BACKWARDS  # in its registers
    if HAS_ROOM:
        opening = _by_token(smem, stage, LASTING if BACKWARDS else RECALL)
    IS_SCALAR: gl.constexpr = smem.decays.shape[1] == 1
    if IS_SCALAR:
        decay = state_decays(smem, stage, STATE)
    recalling = warpgroup_mma(
        as_operand_a(rounded, _BLOCK), keys.permute((1, 0)), nothing, use_acc=False, is_async=True
    )
    if BACKWARDS:
        finding = warpgroup_mma(
            as_operand_a(given, _BLOCK), smem.mixing.index(stage), nothing, use_acc=False, is_async=True
        )
    if kept is not None:
        gl.store(kept, rounded, in_state)
    recalled = warpgroup_mma_wait(0, deps=[recalling])
    recalled *= opening if HAS_ROOM else _by_token(smem, stage, LASTING)
    if BACKWARDS:
        found = warpgroup_mma_wait(0, deps=[finding])
        finding = warpgroup_mma(as_operand_a(recalled.to(gl.bfloat16), _BLOCK), solving, found, is_async=True)
        asking = as_operand_a((given.to(gl.float32) * _by_token(smem, stage, REACH)).to(gl.bfloat16), STATE)
        closing = -_by_token(smem, stage, RECALL)
        state *= decay if IS_SCALAR else state_decays(smem, stage, STATE)
        advancing = warpgroup_mma(asking, smem.q.index(stage), state, is_async=True)
        found = warpgroup_mma_wait(1, deps=[finding])
    else:
        residual = as_operand_a((given.to(gl.float32) - recalled).to(gl.bfloat16), _BLOCK)
        finding = warpgroup_mma(residual, solving.permute((1, 0)), nothing, use_acc=False, is_async=True)
        closing = _by_token(smem, stage, LASTING)
        advancing = state * (decay if IS_SCALAR else state_decays(smem, stage, STATE))
        found = warpgroup_mma_wait(0, deps=[finding])
    update = as_operand_a((found * closing).to(gl.bfloat16), STATE)
    advancing = warpgroup_mma(update, smem.written.index(stage), advancing, is_async=True)
    if kept is not None:
        values.store(found.to(gl.bfloat16))
    return warpgroup_mma_wait(0, deps=[advancing])


@gluon.jit
def _walk(smem: gl.tuple, task: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr, BACKWARDS: gl.constexpr) -> None:
    walk, ends, states = task.walk, task.ends, task.states
    BLOCK_K: gl.constexpr = smem.k.shape[2]
    STATE: gl.constexpr = acc_layout(BLOCK_K)
    WAY: gl.constexpr = 1 if BACKWARDS else 0
    FOR_MAPS: gl.constexpr = task.states is None
    values = walk.first_value + GROUP * CONSUMER_V + gl.arange(0, CONSUMER_V, gl.SliceLayout(1, STATE))[:, None]
    keys = gl.arange(0, BLOCK_K, gl.SliceLayout(0, STATE))[None, :]
    in_state, state = (values < CFG.V) & (keys < CFG.K), gl.zeros([CONSUMER_V, BLOCK_K], gl.float32, STATE)
    state = first_state(state, walk, ends, values, keys, CFG, BACKWARDS, FOR_MAPS)

    stage, phase, chunks = gl.to_tensor(0), gl.to_tensor(0), gl.cdiv(walk.stop - walk.start, CHUNK)
    offsets = state_offsets(values, keys, CFG.K)  # inside the loop, Triton 3.6 would take twice as long to compile it
    for step in range(chunks):
        index = gl.cast(chunks - 1 - step if BACKWARDS else step, gl.int64)
        kept = None if FOR_MAPS else states + (index * (2 * CFG.heads) + WAY) * (CFG.V * CFG.K) + offsets
        consumer_wait(smem.pipeline, stage, phase)
        fence_async_shared()  # wgmma reads through another proxy than `cp.async` wrote
        state = _through_chunk(state, smem, stage, kept, in_state, GROUP, BACKWARDS)
        consumer_release(smem.pipeline, stage)
        stage, phase = advance(stage, phase, smem.k.shape[0])
    store_last_state(state, walk, ends, values, keys, CFG, BACKWARDS, FOR_MAPS, True)


@gluon.jit
def _consumer(smem: gl.tuple, task: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr) -> None:
    if task.walk.is_backwards:
        _walk(smem, task, GROUP, CFG, True)
    else:
        _walk(smem, task, GROUP, CFG, False)


@gluon.jit
def _producer(smem: gl.tuple, walk: gl.tuple, ways: gl.tuple, CFG: gl.constexpr) -> None:
    if walk.is_backwards:
        producer(smem, ways[1], walk.start, walk.stop, CFG, True)
    else:
        producer(smem, ways[0], walk.start, walk.stop, CFG, False)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def hopper_scans_kernel(
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    d_out: gl.tensor,
    matrices: gl.tensor,
    scalars: gl.tensor,
    decayed: "gl.tuple | None",
    cu_seqlens: "gl.tensor | None",
    initial: "gl.tuple | None",
    d_final: "gl.tuple | None",
    d_initial: "gl.tuple | None",
    d_v: gl.tensor,
    updates: gl.tensor,
    states: "gl.tensor | None",
    maps: "gl.tensor | None",
    length: gl.tensor,
    windows: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)
    FOR_MAPS: gl.constexpr = states is None
    walk = find_walk((cu_seqlens, sequences, tokens, length, windows), CFG, maps is not None, FOR_MAPS)
    if walk.is_idle:
        return

    batch, head, first_value, slot = walk.batch, walk.head, walk.first_value, walk.slot
    row, v_at = head * all_tokens + batch * tokens, at(v, (batch, 0, head)) + first_value
    q, k, written = scanned_vectors(q, k, decayed, batch, head, row, CFG)
    matrices += row * (2 * CHUNK)
    scalars = scalar_run(scalars, head, all_tokens, 0, True) + batch * tokens
    entry, features = (batch * tokens * CFG.heads + head) * CFG.V + first_value, gl.multiple_of(CFG.V - first_value, 16)
    given = q.strides[1], k.strides[1], v.strides[1], CFG.heads * CFG.V, all_tokens.to(gl.int64)
    dense = q.strides[1], k.strides[1], CFG.heads * CFG.V, CFG.heads * CFG.V, all_tokens.to(gl.int64)
    forwards, backwards = (None, k.ptr, None, None, v_at), (q.ptr, k.ptr, None, None, d_out + entry)
    if decayed is not None:  # Backwards, the keys that wrote the state are the ones that read its gradient.
        decays = chunk_decays(decayed, slot, head, CFG)
        forwards = None, k.ptr, written.ptr, decays, v_at
        backwards = q.ptr, written.ptr, k.ptr, decays, d_out + entry
    ways = (
        Pointers(*forwards, None if FOR_MAPS else updates + entry, matrices, scalars, given, features, None, slot),
        Pointers(*backwards, None if FOR_MAPS else d_v + entry, matrices, scalars, dense, features, None, slot),
    )
    ends = Ends(initial, d_final, d_initial, maps)
    task = Task(walk, ends, None if FOR_MAPS else states + (slot * CFG.heads + head) * (2 * CFG.V * CFG.K))
    smem = shared_storage(CFG.stages, CFG.block_k, CFG.block_v // CONSUMER_V, True, 4, decayed is not None)
    if CFG.block_v == CONSUMER_V:
        gl.warp_specialize([(_producer, (smem, walk, ways, CFG)), (_consumer, (smem, task, 0, CFG))], [4], [248])
    else:
        gl.warp_specialize(
            [
                (_producer, (smem, walk, ways, CFG)),
                (_consumer, (smem, task, 0, CFG)),
                (_consumer, (smem, task, 1, CFG)),
            ],
            [4, 4],
            [208, 208],
        )
