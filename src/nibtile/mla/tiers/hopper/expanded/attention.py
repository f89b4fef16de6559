"""Attention of unabsorbed queries over the keys and values that `expand_cache` made.

There is one CTA per SM, which draws the jobs of `expanded_scheduler` from a counter. With 128 + 64 features and
values of 128, a job's 128 queries and two stages of 128 keys fill shared memory.
"""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nibtile.mla.common.expanded_cache import Expanded
from nibtile.mla.common.expanded_scheduler import Schedule, schedule_jobs
from nibtile.mla.common.merge_splits import merge_splits, split_results
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.hopper.expanded.consumer import EpilogueArgs, consumer
from nibtile.mla.tiers.hopper.expanded.producer import Inputs, producer
from nibtile.mla.tiers.hopper.expanded.storage import KEYS, ROWS, kv_storage, query_storage
from nibtile.mla.tiers.hopper.launch import vector_strides
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.gluon import element_type, tma_descriptor
from nibtile.runtime.kernels.launch import launch


@gluon.jit(do_not_specialize=[*range(6, 9), *range(11, 31)])
def hopper_expanded_kernel(
    q_nope: gl.tensor,
    q_rope: gl.tensor,
    nope_desc: gl.tensor,
    rope_desc: gl.tensor,
    values_desc: gl.tensor,
    marks: gl.tensor,
    lengths: gl.tensor,
    first_keys: gl.tensor,
    boundaries: gl.tensor,
    drawn: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    q_nope_batch: gl.int64,
    q_nope_query: gl.int64,
    q_nope_head: gl.int64,
    q_rope_batch: gl.int64,
    q_rope_query: gl.int64,
    q_rope_head: gl.int64,
    out_batch: gl.int64,
    out_query: gl.int64,
    out_head: gl.int64,
    requests: gl.int32,
    first_request: gl.int32,
    end_request: gl.int32,
    queries: gl.int32,
    slots: gl.int32,
    longest: gl.int32,
    together: gl.int32,
    splits: gl.int32,
    heads: gl.int32,
    jobs: gl.int32,
    log2_scale: gl.float32,
    CFG: gl.constexpr,
) -> None:
    schedule = Schedule(requests, first_request, end_request, queries, slots, longest, together, splits)
    inputs = Inputs(
        q_nope,
        q_rope,
        (q_nope_batch, q_nope_query, q_nope_head),
        (q_rope_batch, q_rope_query, q_rope_head),
        nope_desc,
        rope_desc,
        values_desc,
        marks,
        lengths,
        first_keys,
        boundaries,
        heads,
    )
    epilogue = EpilogueArgs(out, lse, (out_batch, out_query, out_head), queries, heads, splits)
    q_smems, kv_smem = (query_storage(CFG), query_storage(CFG)), kv_storage(CFG)
    fence_async_shared()  # TMA is to arrive at the new barriers
    gl.warp_specialize(
        [
            (producer, (q_smems, kv_smem, inputs, schedule, drawn, jobs, CFG)),
            (consumer, (q_smems[0], kv_smem, epilogue, log2_scale, gl.constexpr(0), CFG)),
            (consumer, (q_smems[1], kv_smem, epilogue, log2_scale, gl.constexpr(1), CFG)),
        ],
        [4, 4],
        [216, 216],
    )


def expanded_attention(params: AttentionParams, expanded: Expanded) -> None:
    """Fill the rows of the requests that `expanded` holds."""
    out, (heads, value), nope, rope = params.out, params.out.shape[2:], params.q_latent.shape[3], params.widths[1]
    gpu, (schedule, jobs) = gpu_of(out.device), schedule_jobs(params, expanded, 2 * ROWS.value)
    parts, part_lses = split_results(out, params.lse, schedule.splits)
    vectors, jobs = (params.lengths, params.first_key, params.cu_seqlens_q), jobs * schedule.splits
    config = kernel_config(
        lanes=0,
        nope=nope,
        rope=rope,
        v=value,
        dtype=element_type(out.dtype),
        causal=params.causal,
        split=schedule.splits > 1,
    )
    both, turned = expanded.keys_and_values.flatten(0, 1), expanded.rope.flatten(0, 1)
    descriptors = [
        tma_descriptor(each, KEYS.value, width)
        for each, width in ((both, nope), (turned, turned.shape[1]), (both, value))
    ]
    drawn = out.new_zeros(1, dtype=torch.int32)
    by_row = params.q_latent, params.q_rope, parts.view(*out.shape[:3], -1)
    launch(
        hopper_expanded_kernel,
        (min(gpu.num_sms, jobs),),
        *(*by_row[:2], *descriptors, expanded.marks, *vectors, drawn, parts, part_lses),
        *(stride for each in by_row for stride in vector_strides(each, 3)[:3]),
        *(*schedule, heads, jobs, params.scale / math.log(2), config),
        num_warps=4,
        maxnreg=168,
    )
    if schedule.splits > 1:
        merge_splits(gpu, parts, part_lses, out, params.lse)
