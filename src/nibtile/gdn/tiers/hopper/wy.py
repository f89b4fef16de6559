"""The kernel that makes the WY terms. A job is one chunk of up to four value heads that share a key head.
In KDA they share nothing, so it is one head.

A CTA does one job. Given `counters`, it runs beside the scan as `gdn.tiers.hopper.overlap` says, and does many.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language import condition

from nibtile.gdn.common.channels import chunk_decays
from nibtile.gdn.common.chunks import locate_chunk
from nibtile.gdn.common.gates import GATE_STRIDES, load_or
from nibtile.gdn.tiers.hopper.channels import decayed_cosines, load_first_gates, slabs_async
from nibtile.gdn.tiers.hopper.overlap import announce, draw, first_job, slot_in_turn
from nibtile.gdn.tiers.hopper.tiles import CHUNK, fence_and_sync, row_addresses
from nibtile.gdn.tiers.hopper.wy_chunk import Inputs, Targets, heads_and_tokens, loaded_async, plain_cosines, prepare
from nibtile.runtime.kernels.arguments import moved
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
    channels: gl.tuple,
    decayed: "gl.tuple | None",
    counters: "gl.tensor | None",
    jobs: gl.tensor,
    scan_sms: gl.tensor,
    abreast: gl.tensor,
    CFG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    TEAMS: gl.constexpr = CFG.heads // CFG.sharing
    pdl_wait(PDL)
    job = gl.program_id(0) if counters is None else first_job(counters, jobs, scan_sms, CFG.resident)
    # Whatever LLVM moved out of this loop would spill.
    while condition(job < jobs, disable_licm=True):
        slot, first_head = job // TEAMS, (job % TEAMS * CFG.sharing).to(gl.int64)
        if counters is not None and cu_seqlens is None:
            slot = slot_in_turn(slot, sequences, tokens, abreast)
        batch, first, owned, count = locate_chunk(cu_seqlens, sequences, tokens, slot, CHUNK)

        # Ask for all inputs, and for the next job.
        place = batch, first, first_head // CFG.group
        own_q, own_k = moved(q, place), moved(k, place)
        if decayed is None:
            keys = loaded_async(own_k.ptr, k.strides[1], count, CFG.K, CFG.block_k)
            queries = loaded_async(own_q.ptr, q.strides[1], count, CFG.K, CFG.block_k)
        else:
            keys, queries = slabs_async(own_k, count, CFG.K, CFG.block_k), slabs_async(own_q, count, CFG.K, CFG.block_k)
            own_g = moved(channels.g, (batch, first, first_head))
            first_gates = load_first_gates(own_g, channels, first_head, count, CFG)
        members, offsets, live = heads_and_tokens(count, CFG.sharing)
        heads, each = first_head + members, first + offsets
        given = (
            load_or(gates.g, batch * g_batch + each * g_token + heads * g_head, live, 0.0),
            load_or(gates.beta, batch * beta_batch + each * beta_token + heads * beta_head, live, 1.0),
            load_or(gates.A_log, heads, members < CFG.sharing, 0.0),
            load_or(gates.dt_bias, heads, members < CFG.sharing, 0.0),
        )
        job = jobs if counters is None else draw(counters)
        async_copy.wait_group(0)
        fence_and_sync()

        if count > 0:
            token = batch * tokens + first
            if decayed is None:
                cosines = plain_cosines(queries, keys)
            else:
                vectors = decayed.vectors + (first_head * all_tokens + token) * (3 * CFG.K)
                own = vectors, chunk_decays(decayed, slot, first_head, CFG), count
                cosines = decayed_cosines(queries, keys, own_g, channels, first_gates, own, CFG)
            inputs = Inputs(given, own_q, own_k, None if decayed is None else own_g, channels, scale)
            targets = Targets(matrices, scalars, all_tokens, token, count, first_head)
            prepare(inputs, cosines, targets, CFG, gates.A_log is not None)
        else:  # no scan comes by these rows
            for start in range(0, CFG.sharing * CFG.V, 64):
                idle = out + (first * CFG.heads + first_head) * CFG.V + start
                addresses, wanted = row_addresses(idle, CFG.heads * CFG.V, owned, CFG.sharing * CFG.V - start, 64)
                gl.store(addresses, 0.0, wanted)
        if counters is not None:
            announce(counters, slot, CFG.sharing)
