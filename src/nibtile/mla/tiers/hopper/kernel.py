"""Absorbed MLA attention on Hopper. docs/mla-hopper.md argues the design.

There is one program a processor. Its loader fills a ring of stages with tiles of 64 keys, and its other warpgroups work
through jobs of some rows (queries times heads) and a run of those tiles. Up to 32 rows take one `narrow` multiplier.
More go in tiles of 64, with two `wide` ones: with 512 + 64 features, their queries and two stages fill shared memory,
and their sums fill half the registers. For an FP8 cache, two scorers or a decoder stand after the loader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nibtile.mla.tiers.hopper.dequantize import decode
from nibtile.mla.tiers.hopper.epilogue import Results
from nibtile.mla.tiers.hopper.keys import Cache
from nibtile.mla.tiers.hopper.narrow import make_handover, multiply
from nibtile.mla.tiers.hopper.producer import Queries, load
from nibtile.mla.tiers.hopper.scheduler import Problem
from nibtile.mla.tiers.hopper.scorer import make_scored, score
from nibtile.mla.tiers.hopper.storage import COPIED, make_desk, make_ring
from nibtile.mla.tiers.hopper.wide import follow, lead, make_relay


def starting_registers(fp8: bool) -> int:
    """Of a thread, before the warpgroups share them out. The loader gets what the others leave."""
    return 128 if fp8 else 168


# `Launcher` needs one compilation to serve every call, so only tensors that are always aligned may specialise it.
@gluon.jit(do_not_specialize=[*range(4, 9), *range(13, 47)])
def hopper_attention_kernel(
    q_latent: gl.tensor,
    q_rope: gl.tensor,
    latent: gl.tensor,
    rope: gl.tensor,
    scales: gl.tensor,
    lengths: gl.tensor,
    table: gl.tensor,
    first_keys: gl.tensor,
    boundaries: gl.tensor,
    latent_described: gl.tensor,
    rope_described: gl.tensor,
    out: gl.tensor,
    scratch: gl.tensor,
    lse: gl.tensor,
    q_latent_batch: gl.int64,
    q_latent_query: gl.int64,
    q_latent_head: gl.int64,
    q_latent_lane: gl.int64,
    q_rope_batch: gl.int64,
    q_rope_query: gl.int64,
    q_rope_head: gl.int64,
    q_rope_lane: gl.int64,
    latent_page: gl.int64,
    latent_lane: gl.int64,
    rope_page: gl.int64,
    rope_lane: gl.int64,
    out_batch: gl.int64,
    out_query: gl.int64,
    out_head: gl.int64,
    out_lane: gl.int64,
    scales_page: gl.int64,
    scales_token: gl.int64,
    scales_group: gl.int64,
    table_request: gl.int64,
    table_entry: gl.int64,
    table_extent: gl.int64,
    pool_size: gl.int32,
    page_tokens: gl.int32,
    requests: gl.int32,
    queries: gl.int32,
    capacity: gl.int32,
    causal: gl.int32,
    earliest: gl.int32,
    team: gl.int32,
    teams: gl.int32,
    log2_scale: gl.float32,
    nonce: gl.int64,
    KIND: gl.constexpr,
) -> None:
    problem = Problem(lengths, first_keys, boundaries, requests, queries, capacity, causal, earliest, team, teams)
    q = Queries(
        q_latent,
        q_rope,
        (q_latent_batch, q_latent_query, q_latent_head, q_latent_lane),
        (q_rope_batch, q_rope_query, q_rope_head, q_rope_lane),
    )
    cache = Cache(
        latent,
        rope,
        scales,
        table,
        latent_described,
        rope_described,
        (latent_page, latent_lane),
        (rope_page, rope_lane),
        (scales_page, scales_token, scales_group),
        (table_request, table_entry),
        table_extent,
        pool_size,
        page_tokens,
    )
    results = Results(out, lse, scratch, (out_batch, out_query, out_head, out_lane), queries)
    WIDE: gl.constexpr = KIND.rows == 64
    desk = make_desk(3 if KIND.fp8 else 1 + WIDE, KIND)
    if WIDE and KIND.fp8:
        coded, ring = make_ring(1, gl.uint8, COPIED, KIND), make_ring(1, KIND.dtype, 1, KIND)
        relay = make_relay(KIND)
        gl.warp_specialize(
            [
                (load, (desk, coded, problem, q, cache, scratch, nonce, KIND)),
                (lead, (desk, ring, relay, results, log2_scale, KIND)),
                (follow, (desk, ring, relay, results, KIND)),
                (decode, (desk, coded, ring, KIND)),
            ],
            [4, 4, 4],
            [200, 160, 96],
        )
    elif WIDE:
        ring, relay = make_ring(2, KIND.dtype, COPIED, KIND), make_relay(KIND)
        fence_async_shared()  # TMA is to arrive at the new barriers
        gl.warp_specialize(
            [
                (load, (desk, ring, problem, q, cache, scratch, nonce, KIND)),
                (lead, (desk, ring, relay, results, log2_scale, KIND)),
                (follow, (desk, ring, relay, results, KIND)),
            ],
            [4, 4],
            [208, 168],
        )
    elif KIND.fp8:
        coded, ring, handover = make_ring(2, gl.uint8, COPIED, KIND), make_scored(KIND), make_handover(KIND)
        fence_async_shared()
        gl.warp_specialize(
            [
                (load, (desk, coded, problem, q, cache, scratch, nonce, KIND)),
                (multiply, (desk, ring, handover, results, log2_scale, KIND)),
                (score, (desk, coded, ring, gl.constexpr(0), KIND)),
                (score, (desk, coded, ring, gl.constexpr(1), KIND)),
            ],
            [4, 4, 4],
            [144, 128, 128] if KIND.rows == 16 else [216, 120, 120],
        )
    else:
        ring, handover = make_ring(2, KIND.dtype, COPIED, KIND), make_handover(KIND)
        gl.warp_specialize(
            [
                (load, (desk, ring, problem, q, cache, scratch, nonce, KIND)),
                (multiply, (desk, ring, handover, results, log2_scale, KIND)),
            ],
            [4],
            [168 if KIND.rows == 16 else 240],
        )
