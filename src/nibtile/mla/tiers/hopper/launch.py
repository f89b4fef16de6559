"""Launching the Hopper kernel and its merge."""

import math

from torch import Tensor

from nibtile.mla.common.features import lanes_of
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.hopper.heuristics import hopper_tiles, scanned_requests, team_size
from nibtile.mla.tiers.hopper.kernel import hopper_attention_kernel, starting_registers
from nibtile.mla.tiers.hopper.merge_partials import BAND, WARPS, merge_partials_kernel
from nibtile.mla.tiers.hopper.partials import MAX_CTAS, workspace_size
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.runtime.checks import MAX_COUNT
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.gluon import element_type, tma_can_describe, tma_descriptor
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.semaphores import new_nonce


def vector_strides(tensor: Tensor, leading_axes: int) -> tuple[int, ...]:
    """In 16 bytes, for the leading axes and then the lanes."""
    strides = tuple(stride * tensor.element_size() // 16 for stride in tensor.stride()[:-1])
    return strides if len(strides) > leading_axes else (*strides, 1)


def _extent(table: Tensor) -> int:
    """The elements from its first to its last."""
    return table.numel() and (table.shape[0] - 1) * table.stride(0) + (table.shape[1] - 1) * table.stride(1) + 1


def _is_flat(params: AttentionParams) -> bool:
    """Whether a slot needs no dividing into a page and an offset."""
    caches = (each for each in params[2:5] if each is not None and each.numel())
    return all(len(each) == 1 or each.stride(0) == each.shape[1] * each.stride(1) for each in caches)


def _suits_tma(params: AttentionParams) -> bool:
    """Whether each cache is one matrix of rows, in which a tile's 64 are adjacent."""
    tokens, mode = params.latent_cache.shape[1], params.paging.mode
    return (mode == "contiguous" or (mode == "pages" and tokens % KEYS.value == 0)) and all(
        each.stride(0) == tokens * each.stride(1) and tma_can_describe(each.flatten(0, 1))
        for each in (params.latent_cache, params.rope_cache)
    )


def attend(params: AttentionParams) -> None:
    params = params.with_contiguous_vectors()
    (latent, rope, scales), out, table = params[2:5], params.out, params.table
    (latent_width, rope_width), (queries, heads) = params.widths, out.shape[1:3]
    gpu, paging, lanes, rows = gpu_of(out.device), params.paging, lanes_of(out, 3), heads * params.busy_queries
    num_sms, (tile, row_tiles) = min(gpu.num_sms, MAX_CTAS), hopper_tiles(params)
    team, narrow, fp8 = team_size(num_sms, row_tiles), tile < 64, scales is not None
    ctas, tma = (num_sms // team * team, (fp8 or not narrow) and _suits_tma(params))  # where shared memory is busiest
    latent_strides, rope_strides = vector_strides(latent, 2), vector_strides(rope, 2)

    of_both = {"heads": heads, "rows": tile, "half": latent_width // 2, "dtype": element_type(out.dtype)}
    of_both |= {"lanes": lanes, "returns_lse": params.lse is not None, "flags": tile == BAND.value and not fp8}
    config = kernel_config(
        **of_both,
        rope=rope_width,
        fp8=fp8,
        converts=fp8 and not narrow,
        mode="rows" if paging.mode == "slots" and _is_flat(params) else paging.mode,
        page_size=paging.page_size,
        latent_stride=latent_strides[1],
        rope_stride=rope_strides[1] if rope_width else 0,
        packed=int(params.cu_seqlens_q is not None),
        scanned=scanned_requests(params),
        single=params.cu_seqlens_q is None and rows <= tile,
        tma=tma,
        key_by_key=narrow and not lanes,
    )
    descriptors = [
        tma_descriptor(each.flatten(0, 1), KEYS.value, width) if tma else None
        for each, width in ((latent, latent_width // 2), (rope, rope_width))
    ]
    results, nonce = (
        (out, out.new_empty(workspace_size(ctas, tile, latent_width)), params.lse, params.sinks, params.max_logits),
        new_nonce(),
    )
    launch(
        hopper_attention_kernel,
        (ctas,),
        *(*params[:9], *descriptors, *results),
        *(*vector_strides(params.q_latent, 3), *vector_strides(params.q_rope, 3)),
        *(*latent_strides[::2], *rope_strides[::2], *vector_strides(out, 3)),
        *((0, 0, 0) if scales is None else scales.stride()),
        *((0, 0, 0) if table is None else (*table.stride(), _extent(table))),
        *(paging.pool_size, latent.shape[1], params.requests, queries, paging.capacity),
        *(int(params.causal), 0 if params.right_padded else -MAX_COUNT, team, ctas // team),
        *(params.scale / math.log(2), nonce, config),
        num_warps=4,
        maxnreg=starting_registers(fp8),
    )
    launch(
        merge_partials_kernel,
        (ctas * tile // BAND.value,),
        *(*results, *vector_strides(out, 3), queries, team, nonce, kernel_config(**of_both)),
        num_warps=WARPS.value,
        maxnreg=64,
    )
