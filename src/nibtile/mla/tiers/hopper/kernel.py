"""Absorbed MLA attention on Hopper. docs/design/mla-hopper.md argues the design.

There is one CTA per SM. Its producer fills a pipeline with tiles of 64 keys, and its other warpgroups work
through jobs of some rows (queries times heads) and a run of those tiles. Up to 32 rows take one `narrow` consumer.
More go in tiles of 64, with two `wide` ones: with 512 + 64 features, their queries and two stages fill shared memory,
and their accumulators fill half the registers. For an FP8 cache, two scorers or a dequantiser stand after the producer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nibtile.mla.tiers.hopper import narrow, wide
from nibtile.mla.tiers.hopper.dequantize import dequantizer
from nibtile.mla.tiers.hopper.epilogue import EpilogueArgs
from nibtile.mla.tiers.hopper.keys import Cache
from nibtile.mla.tiers.hopper.narrow import consumer
from nibtile.mla.tiers.hopper.producer import Queries, producer
from nibtile.mla.tiers.hopper.scheduler import Problem
from nibtile.mla.tiers.hopper.scorer import score, score_storage
from nibtile.mla.tiers.hopper.storage import dequantized_storage, kv_storage, query_storage
from nibtile.mla.tiers.hopper.wide import follow, lead


def starting_registers(fp8: bool) -> int:
    """Of a thread, before the warpgroups share them out. The producer gets what the others leave."""
    return 128 if fp8 else 168


# Only tensors that are always aligned specialise it, so that new sizes compile nothing.
@gluon.jit(do_not_specialize=[*range(4, 9), *range(13, 49)])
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
    latent_desc: gl.tensor,
    rope_desc: gl.tensor,
    out: gl.tensor,
    workspace: gl.tensor,
    lse: gl.tensor,
    sinks: gl.tensor,
    max_logits: gl.tensor,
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
    CFG: gl.constexpr,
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
        latent_desc,
        rope_desc,
        (latent_page, latent_lane),
        (rope_page, rope_lane),
        (scales_page, scales_token, scales_group),
        (table_request, table_entry),
        table_extent,
        pool_size,
        page_tokens,
    )
    epilogue = EpilogueArgs(out, lse, sinks, max_logits, workspace, (out_batch, out_query, out_head, out_lane), queries)
    WIDE: gl.constexpr = CFG.rows == 64
    q_smem = query_storage(2 if WIDE else 3 if CFG.fp8 else 1, CFG)
    if WIDE and CFG.fp8:
        fp8_smem, p_smem = kv_storage(1, gl.uint8, CFG), wide.prob_storage(CFG)
        kv_smem = dequantized_storage(fp8_smem, CFG)
        fence_async_shared()  # TMA is to arrive at the new barriers
        gl.warp_specialize(
            [
                (producer, (q_smem, fp8_smem, problem, q, cache, workspace, nonce, CFG)),
                (lead, (q_smem, kv_smem, p_smem, epilogue, log2_scale, CFG)),
                (follow, (q_smem, kv_smem, p_smem, epilogue, CFG)),
                (dequantizer, (fp8_smem, kv_smem, CFG)),
            ],
            [4, 4, 4],
            [208, 160, 88],
        )
    elif WIDE:
        kv_smem, p_smem = kv_storage(2, CFG.dtype, CFG), wide.prob_storage(CFG)
        fence_async_shared()
        gl.warp_specialize(
            [
                (producer, (q_smem, kv_smem, problem, q, cache, workspace, nonce, CFG)),
                (lead, (q_smem, kv_smem, p_smem, epilogue, log2_scale, CFG)),
                (follow, (q_smem, kv_smem, p_smem, epilogue, CFG)),
            ],
            [4, 4],
            [208, 168],
        )
    elif CFG.fp8:
        fp8_smem, kv_smem, p_smem = (kv_storage(2, gl.uint8, CFG), score_storage(CFG), narrow.prob_storage(CFG))
        fence_async_shared()
        gl.warp_specialize(
            [
                (producer, (q_smem, fp8_smem, problem, q, cache, workspace, nonce, CFG)),
                (consumer, (q_smem, kv_smem, p_smem, epilogue, log2_scale, CFG)),
                (score, (q_smem, fp8_smem, kv_smem, gl.constexpr(0), CFG)),
                (score, (q_smem, fp8_smem, kv_smem, gl.constexpr(1), CFG)),
            ],
            [4, 4, 4],
            [144, 128, 128] if CFG.rows == 16 else [216, 120, 120],
        )
    else:
        kv_smem, p_smem = kv_storage(2, CFG.dtype, CFG), narrow.prob_storage(CFG)
        gl.warp_specialize(
            [
                (producer, (q_smem, kv_smem, problem, q, cache, workspace, nonce, CFG)),
                (consumer, (q_smem, kv_smem, p_smem, epilogue, log2_scale, CFG)),
            ],
            [4],
            [168 if CFG.rows == 16 else 240],
        )
