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
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.pdl import pdl_wait


@gluon.jit(do_not_specialize=["sequences", "tokens", "all_tokens", "jobs", "scan_sms", "abreast", *GATE_STRIDES])
def hopper_wy_kernel(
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
    counters: "gl.tensor | None",
    jobs: gl.tensor,
    scan_sms: gl.tensor,
    abreast: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    TEAMS: gl.constexpr = CFG.heads // CFG.sharing
    pdl_wait(PDL)
    job = gl.program_id(0) if counters is None else first_job(counters, jobs, scan_sms)
    # Whatever LLVM moved out of this loop would spill.
    while condition(job < jobs, disable_licm=True):
        slot, first_head = job // TEAMS, (job % TEAMS * CFG.sharing).to(gl.int64)
        if counters is not None and cu_seqlens is None:
            slot = slot_in_turn(slot, sequences, tokens, abreast)
        batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, slot, CHUNK)

        # Ask for all inputs, and for the next job.
        place = batch, first, first_head // CFG.group
        own_q, own_k = at(q, place), at(k, place)
        keys = loaded_async(own_k, k.strides[1], count, CFG.K, CFG.block_k)
        queries = loaded_async(own_q, q.strides[1], count, CFG.K, CFG.block_k)
        members, offsets, live = heads_and_tokens(count, CFG.sharing)
        heads, token = first_head + members, first + offsets
        given = (
            load_or(gates.g, batch * g_batch + token * g_token + heads * g_head, live, 0.0),
            load_or(gates.beta, batch * beta_batch + token * beta_token + heads * beta_head, live, 1.0),
            load_or(gates.A_log, heads, members < CFG.sharing, 0.0),
            load_or(gates.dt_bias, heads, members < CFG.sharing, 0.0),
        )
        job = jobs if counters is None else draw(counters)
        async_copy.wait_group(0)
        fence_and_sync()

        if count > 0:
            inputs = Inputs(queries, keys, given, own_q, own_k, q.strides[1], k.strides[1], scale)
            targets = Targets(matrices, scalars, all_tokens, batch * tokens + first, count, first_head)
            prepare(inputs, targets, CFG, gates.A_log is not None)
        else:  # no scan comes by these rows
            for start in range(0, CFG.sharing * CFG.V, 64):
                idle = out + (first * CFG.heads + first_head) * CFG.V + start
                addresses, wanted = row_addresses(idle, CFG.heads * CFG.V, owned, CFG.sharing * CFG.V - start, 64)
                gl.store(addresses, 0.0, wanted)
        if counters is not None:
            announce(counters, slot, CFG.sharing)
