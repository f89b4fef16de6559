"""The scan of `gdn.tiers.triton.scan`, with its products overlapped.

One or two warpgroups hold 64 rows of S^T each, and another moves the chunks. Of a chunk's five products, two give the
result and three the next state. They are issued in turns, so that the arithmetic between two of one kind runs during
one of the other.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from nibtile.gdn.common.chunks import first_slot_of
from nibtile.gdn.common.segments import find_job, map_rows, store_map
from nibtile.gdn.common.sequences import state_tile
from nibtile.gdn.tiers.hopper.producer import CONSUMER_V, Pointers, producer, shared_storage
from nibtile.gdn.tiers.hopper.tiles import CHUNK, acc_layout, as_operand_a
from nibtile.gdn.tiers.hopper.workspace import REACH, RECALL, scalar_run
from nibtile.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait, pdl_wait_at_exit
from nibtile.runtime.kernels.pipeline import advance, consumer_release, consumer_wait


class States(NamedTuple):
    initial: "gl.tensor | None"
    initial_strides: gl.tuple
    final: "gl.tensor | None"
    final_strides: gl.tuple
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
    decay = smem.decays.index(stage).load(gl.SliceLayout(1, STATE))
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
    state *= decay[:, None]
    update = as_operand_a(warpgroup_mma_wait(1 if ANSWERS else 0, deps=[updating]).to(gl.bfloat16), STATE)
    advancing = warpgroup_mma(update, keys, state, is_async=True)
    if ANSWERS:
        values.store(warpgroup_mma_wait(1, deps=[answering]).to(gl.bfloat16))
    state = warpgroup_mma_wait(0, deps=[advancing])
    consumer_release(smem.pipeline, stage)
    return state


@gluon.jit
def _consumer(
    smem: gl.tuple,
    states: gl.tuple,
    segment: gl.tuple,
    GROUP: gl.constexpr,
    HEADS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    ANSWERS: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = smem.k.shape[2]
    STATE: gl.constexpr = acc_layout(BLOCK_K)
    values = segment.first_value + GROUP * CONSUMER_V + gl.arange(0, CONSUMER_V, gl.SliceLayout(1, STATE))[:, None]
    keys = gl.arange(0, BLOCK_K, gl.SliceLayout(0, STATE))[None, :]
    in_state, state = (values < V) & (keys < K), gl.zeros([CONSUMER_V, BLOCK_K], gl.float32, STATE)
    if states.maps is not None:
        mapped = map_rows(states.maps, segment.window, segment.head, values, HEADS, K, V)
        if ANSWERS:
            state = gl.load(mapped + keys, in_state & (segment.opens == 0), 0.0)
        else:
            state = gl.where(values - V == keys, 1.0, state)
    if states.initial is not None:
        source = state_tile(states.initial, states.initial_strides, segment.sequence, segment.head, keys, values)
        state += gl.load(source, in_state & segment.opens, 0.0).to(gl.float32)

    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(segment.start, segment.stop, CHUNK):
        state = _through_chunk(state, smem, stage, phase, GROUP, ANSWERS)
        stage, phase = advance(stage, phase, smem.k.shape[0])

    if not ANSWERS:
        store_map(mapped, state, values, keys, K, V, True)
    elif states.final is not None:
        target = state_tile(states.final, states.final_strides, segment.sequence, segment.head, keys, values)
        gl.store(target, state, in_state & segment.closes)


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "length", "windows"])
def hopper_scan_kernel(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    matrices: gl.tensor,
    scalars: gl.tensor,
    cu_seqlens: "gl.tensor | None",
    initial: "gl.tensor | None",
    out: "gl.tensor | None",
    final: "gl.tensor | None",
    maps: "gl.tensor | None",
    length: gl.tensor,
    windows: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    all_tokens: gl.tensor,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    v_strides: gl.tuple,
    initial_strides: gl.tuple,
    final_strides: gl.tuple,
    counters: "gl.tensor | None",
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BLOCK_V: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    if counters is None:
        pdl_wait(PDL)
    else:
        pdl_launch_dependents(PDL)
    ANSWERS: gl.constexpr = out is not None
    TILES: gl.constexpr = ((V if ANSWERS else V + K) + BLOCK_V - 1) // BLOCK_V
    first_value, head = gl.program_id(0) % TILES * BLOCK_V, (gl.program_id(0) // TILES % HEADS).to(gl.int64)
    job = gl.program_id(0) // (TILES * HEADS)
    sequence, batch, window, start, stop, opens, closes = find_job(
        cu_seqlens, sequences, tokens, length, windows, job, maps is not None, not ANSWERS
    )
    if (start < 0) | (opens & (first_value >= V)):  # a first segment needs no Phi
        return

    pointers = Pointers(
        q + batch * q_strides[0] + head // GROUP * q_strides[2] if ANSWERS else None,
        k + batch * k_strides[0] + head // GROUP * k_strides[2],
        v + batch * v_strides[0] + head * v_strides[2] + first_value,
        out + (batch * tokens * HEADS + head) * V + first_value if ANSWERS else None,
        matrices + (head * all_tokens + batch * tokens) * (2 * CHUNK),
        scalar_run(scalars, head, all_tokens, 0, False) + batch * tokens,
        (q_strides[1], k_strides[1], v_strides[1], HEADS * V, all_tokens.to(gl.int64)),
        gl.multiple_of(V - first_value, 16),
        counters,
        first_slot_of(cu_seqlens, tokens, sequence, start, CHUNK),
    )
    smem = shared_storage(STAGES, BLOCK_K, BLOCK_V // CONSUMER_V, ANSWERS, 2)
    states = States(initial, initial_strides, final, final_strides, maps)
    segment = Segment(sequence, window, start, stop, opens, closes, head, first_value)
    if BLOCK_V == CONSUMER_V:
        gl.warp_specialize(
            [
                (producer, (smem, pointers, start, stop, HEADS, K, False)),
                (_consumer, (smem, states, segment, 0, HEADS, K, V, ANSWERS)),
            ],
            [4],
            [248],
        )
    else:
        gl.warp_specialize(
            [
                (producer, (smem, pointers, start, stop, HEADS, K, False)),
                (_consumer, (smem, states, segment, 0, HEADS, K, V, ANSWERS)),
                (_consumer, (smem, states, segment, 1, HEADS, K, V, ANSWERS)),
            ],
            [4, 4],
            [208, 208],
        )
    if counters is not None:
        pdl_wait_at_exit(PDL)
