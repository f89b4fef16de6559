"""The kernel that makes the WY terms. A job is one chunk of up to four value heads that share a key head.

A CTA does one job. Given `counters`, it runs beside the scan as `gdn.tiers.hopper.overlap` says, and does many.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language import condition

from nibtile.gdn.common.chunks import locate_chunk
from nibtile.gdn.common.gates import GATE_STRIDES, load_or
from nibtile.gdn.tiers.hopper.overlap import announce, draw, first_job, slot_in_turn
from nibtile.gdn.tiers.hopper.tiles import CHUNK, fence_and_sync, row_addresses
from nibtile.gdn.tiers.hopper.wy_chunk import Inputs, Targets, heads_and_tokens, loaded_async, prepare
from nibtile.runtime.kernels.pdl import pdl_wait


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "jobs", "scan_sms", "abreast", *GATE_STRIDES])
def hopper_wy_kernel(
    q: gl.tensor,
    k: gl.tensor,
    g: "gl.tensor | None",
    beta: "gl.tensor | None",
    A_log: "gl.tensor | None",
    dt_bias: "gl.tensor | None",
    matrices: gl.tensor,
    scalars: gl.tensor,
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
    counters: "gl.tensor | None",
    jobs: gl.tensor,
    scan_sms: gl.tensor,
    abreast: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    L2NORM: gl.constexpr,
    BETA_RANGE: gl.constexpr,
    BLOCK_K: gl.constexpr,
    SHARING: gl.constexpr,
    BACKWARD: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    TEAMS: gl.constexpr = HEADS // SHARING
    pdl_wait(PDL)
    job = gl.program_id(0) if counters is None else first_job(counters, jobs, scan_sms)
    # Whatever LLVM moved out of this loop would spill.
    while condition(job < jobs, disable_licm=True):
        slot, first_head = job // TEAMS, (job % TEAMS * SHARING).to(gl.int64)
        if counters is not None and cu_seqlens is None:
            slot = slot_in_turn(slot, sequences, tokens, abreast)
        batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, slot, CHUNK)

        # Ask for all inputs, and for the next job.
        own_q = q + batch * q_strides[0] + first * q_strides[1] + first_head // GROUP * q_strides[2]
        own_k = k + batch * k_strides[0] + first * k_strides[1] + first_head // GROUP * k_strides[2]
        keys = loaded_async(own_k, k_strides[1], count, K, BLOCK_K)
        queries = loaded_async(own_q, q_strides[1], count, K, BLOCK_K)
        members, offsets, live = heads_and_tokens(count, SHARING)
        heads, token = first_head + members, first + offsets
        gates = (
            load_or(g, batch * g_batch + token * g_token + heads * g_head, live, 0.0),
            load_or(beta, batch * beta_batch + token * beta_token + heads * beta_head, live, 1.0),
            load_or(A_log, heads, members < SHARING, 0.0),
            load_or(dt_bias, heads, members < SHARING, 0.0),
        )
        job = jobs if counters is None else draw(counters)
        async_copy.wait_group(0)
        fence_and_sync()

        if count > 0:
            inputs = Inputs(queries, keys, gates, own_q, own_k, q_strides[1], k_strides[1], scale)
            targets = Targets(matrices, scalars, all_tokens, batch * tokens + first, count, first_head)
            prepare(inputs, targets, K, L2NORM, A_log is not None, BETA_RANGE, SHARING, BACKWARD)
        else:  # no scan comes by these rows
            for start in range(0, SHARING * V, 64):
                idle = out + (first * HEADS + first_head) * V + start
                addresses, wanted = row_addresses(idle, HEADS * V, owned, SHARING * V - start, 64)
                gl.store(addresses, 0.0, wanted)
        if counters is not None:
            announce(counters, slot, SHARING)
