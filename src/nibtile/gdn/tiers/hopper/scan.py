"""The scan of `gdn.tiers.triton.scan`, with its products overlapped.

One or two warpgroups hold 64 rows of S^T each, and another moves the chunks. Of a chunk's five products, two give the
result and three the next state. They are issued in turns, so that the arithmetic between two of one kind runs during
one of the other.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from nibtile.gdn.common.channels import chunk_decays, scanned_vectors
from nibtile.gdn.common.chunks import slot_of
from nibtile.gdn.common.segments import find_job, map_rows, store_map
from nibtile.gdn.tiers.hopper.producer import CONSUMER_V, Pointers, producer, shared_storage, state_decays
from nibtile.gdn.tiers.hopper.tiles import CHUNK, acc_layout, as_operand_a
from nibtile.gdn.tiers.hopper.workspace import REACH, RECALL, scalar_run
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait, pdl_wait_at_exit
from nibtile.runtime.kernels.pipeline import advance, consumer_release, consumer_wait


class States(NamedTuple):
    initial: "gl.tuple | None"
    final: "gl.tuple | None"
    maps: "gl.tensor | None"


class Segment(NamedTuple):
    """What `find_job` says, and the CTA's place in the state."""

    sequence: gl.tensor
    window: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    opens: gl.tensor
    closes: gl.tensor
    head: gl.tensor
    first_value: gl.tensor


@gluon.jit
def _through_chunk(
    state: gl.tensor, smem: gl.tuple, stage: gl.tensor, phase: gl.tensor, GROUP: gl.constexpr, ANSWERS: gl.constexpr
) -> gl.tensor:
    """Returns the next state, and leaves the result in place of the values."""
    STATE: gl.constexpr = acc_layout(state.shape[1])
    BLOCK: gl.constexpr = acc_layout(CHUNK)
    HAS_ROOM: gl.constexpr = len(smem.v) == 1  # in its registers
    keys, values, own = smem.k.index(stage), smem.v[GROUP].index(stage).permute((1, 0)), smem.scalars.index(stage)
    consumer_wait(smem.pipeline, stage, phase)
    fence_async_shared()  # wgmma reads through another proxy than `cp.async` wrote
    # Issued after the first two products, these loads would outlast both.
    given, recalls = values.load(BLOCK), own.slice(RECALL * CHUNK, CHUNK)
    if HAS_ROOM:
        recall = recalls.load(gl.SliceLayout(0, BLOCK))
    LOADS_DECAYS_EARLY: gl.constexpr = HAS_ROOM or smem.decays.shape[1] == 1
    if LOADS_DECAYS_EARLY:
        decay = state_decays(smem, stage, STATE)
    if ANSWERS and HAS_ROOM:
        reach = own.slice(REACH * CHUNK, CHUNK).load(gl.SliceLayout(0, BLOCK))
    rounded, nothing = as_operand_a(state.to(gl.bfloat16), BLOCK), gl.zeros([CONSUMER_V, CHUNK], gl.float32, BLOCK)
    recalling = warpgroup_mma(rounded, keys.permute((1, 0)), nothing, use_acc=False, is_async=True)
    if ANSWERS:
        answering = warpgroup_mma(rounded, smem.q.index(stage).permute((1, 0)), nothing, use_acc=False, is_async=True)

    recalled = warpgroup_mma_wait(1 if ANSWERS else 0, deps=[recalling])
    if not HAS_ROOM:  # Triton 3.9 gives each of the two products its own copy of `rounded`
        recall = recalls.load(gl.SliceLayout(0, BLOCK))
    residual = as_operand_a((given.to(gl.float32) - recalled * recall[None, :]).to(gl.bfloat16), BLOCK)
    updating = warpgroup_mma(residual, smem.writing.index(stage).permute((1, 0)), nothing, use_acc=False, is_async=True)
    if ANSWERS:
        if not HAS_ROOM:
            reach = own.slice(REACH * CHUNK, CHUNK).load(gl.SliceLayout(0, BLOCK))
        answer = warpgroup_mma_wait(1, deps=[answering]) * reach[None, :]
        answering = warpgroup_mma(residual, smem.mixing.index(stage).permute((1, 0)), answer, is_async=True)
    # Any earlier, ptxas would wait here for the products that read `rounded`.
    state *= decay if LOADS_DECAYS_EARLY else state_decays(smem, stage, STATE)
    update = as_operand_a(warpgroup_mma_wait(1 if ANSWERS else 0, deps=[updating]).to(gl.bfloat16), STATE)
    advancing = warpgroup_mma(update, smem.written.index(stage), state, is_async=True)
    if ANSWERS:
        values.store(warpgroup_mma_wait(1, deps=[answering]).to(gl.bfloat16))
    state = warpgroup_mma_wait(0, deps=[advancing])
    consumer_release(smem.pipeline, stage)
    return state


@gluon.jit
def _consumer(
    smem: gl.tuple, states: gl.tuple, segment: gl.tuple, GROUP: gl.constexpr, CFG: gl.constexpr, ANSWERS: gl.constexpr
) -> None:
    BLOCK_K: gl.constexpr = smem.k.shape[2]
    STATE: gl.constexpr = acc_layout(BLOCK_K)
    values = segment.first_value + GROUP * CONSUMER_V + gl.arange(0, CONSUMER_V, gl.SliceLayout(1, STATE))[:, None]
    keys = gl.arange(0, BLOCK_K, gl.SliceLayout(0, STATE))[None, :]
    in_state, state = (values < CFG.V) & (keys < CFG.K), gl.zeros([CONSUMER_V, BLOCK_K], gl.float32, STATE)
    if states.maps is not None:
        mapped = map_rows(states.maps, segment.window, segment.head, values, CFG)
        if ANSWERS:
            state = gl.load(mapped + keys, in_state & (segment.opens == 0), 0.0)
        else:
            state = gl.where(values - CFG.V == keys, 1.0, state)
    if states.initial is not None:
        source = at(states.initial, (segment.sequence, segment.head, keys, values))
        state += gl.load(source, in_state & segment.opens, 0.0).to(gl.float32)

    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(segment.start, segment.stop, CHUNK):
        state = _through_chunk(state, smem, stage, phase, GROUP, ANSWERS)
        stage, phase = advance(stage, phase, smem.k.shape[0])

    if not ANSWERS:
        store_map(mapped, state, values, keys, CFG, True)
    elif states.final is not None:
        target = at(states.final, (segment.sequence, segment.head, keys, values))
        gl.store(target, state, in_state & segment.closes)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def hopper_scan_kernel(
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    matrices: gl.tensor,
    scalars: gl.tensor,
    decayed: "gl.tuple | None",
    cu_seqlens: "gl.tensor | None",
    initial: "gl.tuple | None",
    out: "gl.tensor | None",
    final: "gl.tuple | None",
    maps: "gl.tensor | None",
    length: gl.tensor,
    windows: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    CFG: gl.constexpr,
    counters: "gl.tensor | None",
    PDL: gl.constexpr,
) -> None:
    if counters is None:
        pdl_wait(PDL)
    else:
        pdl_launch_dependents(PDL)
    ANSWERS: gl.constexpr = out is not None
    TILES: gl.constexpr = ((CFG.V if ANSWERS else CFG.V + CFG.K) + CFG.block_v - 1) // CFG.block_v
    first_value, head = gl.program_id(0) % TILES * CFG.block_v, (gl.program_id(0) // TILES % CFG.heads).to(gl.int64)
    job = gl.program_id(0) // (TILES * CFG.heads)
    sequence, batch, window, start, stop, opens, closes = find_job(
        (cu_seqlens, sequences, tokens, length, windows), job, maps is not None, not ANSWERS
    )
    if (start < 0) | (opens & (first_value >= CFG.V)):  # a first segment needs no Phi
        return

    row, slot = head * all_tokens + batch * tokens, slot_of(cu_seqlens, tokens, sequence, start, CHUNK)
    q, k, written = scanned_vectors(q, k, decayed, batch, head, row, CFG)
    pointers = Pointers(
        q.ptr if ANSWERS else None,
        k.ptr,
        None if decayed is None else written.ptr,
        None if decayed is None else chunk_decays(decayed, slot, head, CFG),
        at(v, (batch, 0, head)) + first_value,
        out + (batch * tokens * CFG.heads + head) * CFG.V + first_value if ANSWERS else None,
        matrices + row * (2 * CHUNK),
        scalar_run(scalars, head, all_tokens, 0, False) + batch * tokens,
        (q.strides[1], k.strides[1], v.strides[1], CFG.heads * CFG.V, all_tokens.to(gl.int64)),
        gl.multiple_of(CFG.V - first_value, 16),
        counters,
        slot,
    )
    STAGES: gl.constexpr = CFG.stages if ANSWERS else max(CFG.stages, 3)  # which are smaller
    smem = shared_storage(STAGES, CFG.block_k, CFG.block_v // CONSUMER_V, ANSWERS, 2, decayed is not None)
    states = States(initial, final, maps)
    segment = Segment(sequence, window, start, stop, opens, closes, head, first_value)
    if CFG.block_v == CONSUMER_V:
        gl.warp_specialize(
            [
                (producer, (smem, pointers, start, stop, CFG, False)),
                (_consumer, (smem, states, segment, 0, CFG, ANSWERS)),
            ],
            [4],
            [248],
        )
    else:
        gl.warp_specialize(
            [
                (producer, (smem, pointers, start, stop, CFG, False)),
                (_consumer, (smem, states, segment, 0, CFG, ANSWERS)),
                (_consumer, (smem, states, segment, 1, CFG, ANSWERS)),
            ],
            [4, 4],
            [208, 208],
        )
    if counters is not None:
        pdl_wait_at_exit(PDL)
