"""Launching the Hopper kernel and its merge."""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from nibtile.mla.common.features import lanes_of
from nibtile.mla.params import Call
from nibtile.mla.tiers.hopper.heuristics import hopper_tiles, scanned_requests, team_size
from nibtile.mla.tiers.hopper.kernel import hopper_attention_kernel, starting_registers
from nibtile.mla.tiers.hopper.merge_partials import BAND, WARPS, merge_partials_kernel
from nibtile.mla.tiers.hopper.partials import MAX_CTAS, workspace_size
from nibtile.mla.tiers.hopper.scheduler import KEYS
from nibtile.mla.tiers.hopper.storage import tile_layout
from nibtile.runtime.checks import MAX_COUNT
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.flags import new_nonce
from nibtile.runtime.kernels.gluon import KernelConfig, describer, tma_can_describe
from nibtile.runtime.kernels.launcher import Launcher
from nibtile.runtime.memory import quick_empty

_MOST_ENCODED = 1024  # one for each layer of a model
_layout = functools.cache(tile_layout.fn)


def vector_strides(tensor: Tensor, leading_axes: int) -> tuple[int, ...]:
    """In 16 bytes, for the leading axes and then the lanes."""
    strides = tuple(stride * tensor.element_size() // 16 for stride in tensor.stride()[:-1])
    return strides if len(strides) > leading_axes else (*strides, 1)


def tile_describer(matrix: Tensor, rows: int, width: int) -> Callable[[Tensor], Any]:
    return describer(matrix, [rows, width], _layout(width, 8 * matrix.element_size()))


def _extent(table: Tensor) -> int:
    """The elements from its first to its last."""
    return table.numel() and (table.shape[0] - 1) * table.stride(0) + (table.shape[1] - 1) * table.stride(1) + 1


def _suits_tma(call: Call) -> bool:
    """Whether each cache is one matrix of rows, in which a tile's 64 are adjacent."""
    tokens, mode = call.latent_cache.shape[1], call.paging.mode
    return (mode == "contiguous" or (mode == "pages" and tokens % KEYS.value == 0)) and all(
        each.stride(0) == tokens * each.stride(1) and tma_can_describe(each.flatten(0, 1))
        for each in (call.latent_cache, call.rope_cache)
    )


@functools.cache
def _launchers(index: int, types: tuple[torch.dtype | None, ...], **config: Any) -> tuple[Launcher, Launcher]:
    """`types` are those that `config` does not imply."""
    of_merge = {name: config[name] for name in ("heads", "rows", "half", "dtype", "lanes", "returns_lse", "flags")}
    registers = starting_registers(config["fp8"])
    return (
        Launcher(hopper_attention_kernel, index, KernelConfig(**config), num_warps=4, maxnreg=registers),
        Launcher(merge_partials_kernel, index, KernelConfig(**of_merge), num_warps=WARPS.value, maxnreg=64),
    )


class Attention:
    """Made for one call that `dispatch.takes`. It keeps none of its tensors, and serves any others that have the same
    types, shapes, strides and alignment.
    """

    def __init__(self, call: Call) -> None:
        out, latent, rope, scales, table = call.out, call.latent_cache, call.rope_cache, call.latent_scales, call.table
        (latent_width, rope_width), (queries, heads) = call.widths, out.shape[1:3]
        gpu, paging, lanes, rows = gpu_of(out.device), call.paging, lanes_of(out, 3), heads * call.busy_queries
        num_sms, (tile, row_tiles) = min(gpu.num_sms, MAX_CTAS), hopper_tiles(call)
        team, narrow, fp8 = team_size(num_sms, row_tiles), tile < 64, scales is not None
        tma = narrow == fp8 and _suits_tma(call)  # where shared memory is busiest; elsewhere it gains nothing
        indices = (call.lengths, table, call.first_key, call.cu_seqlens_q)
        latent_strides, rope_strides, out_strides = (
            vector_strides(latent, 2),
            vector_strides(rope, 2),
            vector_strides(out, 3),
        )
        self._attend, self._merge = _launchers(
            gpu.index,
            tuple(None if each is None else each.dtype for each in indices),
            heads=heads,
            rows=tile,
            half=latent_width // 2,
            rope=rope_width,
            dtype=gl.float16 if out.dtype == torch.float16 else gl.bfloat16,
            fp8=fp8,
            lanes=lanes,
            mode=paging.mode,
            page_size=paging.page_size,
            latent_stride=latent_strides[1],
            rope_stride=rope_strides[1] if rope_width else 0,
            packed=int(call.cu_seqlens_q is not None),
            scanned=scanned_requests(call),
            single=call.cu_seqlens_q is None and rows <= tile,
            returns_lse=call.lse is not None,
            tma=tma,
            key_by_key=narrow and not lanes,
            flags=tile == BAND.value and not fp8,
        )
        self._ctas = num_sms // team * team
        self._merge_ctas = self._ctas * tile // BAND.value
        self._workspace_shape = (workspace_size(self._ctas, tile, latent_width),)
        self._numbers = (
            *(*vector_strides(call.q_latent, 3), *vector_strides(call.q_rope, 3)),
            *(*latent_strides[::2], *rope_strides[::2], *out_strides),
            *((0, 0, 0) if scales is None else scales.stride()),
            *((0, 0, 0) if table is None else (*table.stride(), _extent(table))),
            *(paging.pool_size, latent.shape[1], call.requests, queries, paging.capacity),
            *(int(call.causal), 0 if call.right_padded else -MAX_COUNT, team, self._ctas // team),
            call.scale / math.log(2),
        )
        self._merge_numbers = *out_strides, queries, team
        self._encoded: dict[tuple[int, int], list[object]] = {}  # descriptors, by the caches' addresses
        self._describers = [
            tile_describer(each.flatten(0, 1), KEYS.value, width)
            for each, width in ((latent, latent_width // 2), (rope, rope_width))
            if tma
        ]

    def __call__(self, call: Call) -> None:
        pairs = zip(self._describers, (call.latent_cache, call.rope_cache), strict=False)
        descriptors = [describe(cache) for describe, cache in pairs] or [None, None]
        results = call.out, quick_empty(call.out, self._workspace_shape, (1,)), call.lse
        nonce = new_nonce()
        self._attend(self._ctas, (*call[:9], *descriptors, *results), (*self._numbers, nonce))
        self._merge(self._merge_ctas, results, (*self._merge_numbers, nonce))

    def repeat(self, addresses: list[Any], out: Tensor, lse: Tensor | None) -> bool:
        """Launch on the addresses of another call's first nine tensors, if that can be done without Triton's help."""
        q_latent, q_rope, latent, rope = addresses[:4]
        stream, target = self._attend.stream(), out.data_ptr()
        if stream is None or not self._merge.is_tried or (q_latent | q_rope | latent | rope | target) & 15:
            return False
        descriptors = (
            (self._encoded.get((latent, rope)) or self._encode(latent, rope)) if self._describers else (None, None)
        )
        workspace, nonce = quick_empty(out, self._workspace_shape, (1,)), new_nonce()
        results = target, workspace.data_ptr(), None if lse is None else lse.data_ptr()
        self._attend.start(self._ctas, stream, *addresses, *descriptors, *results, *self._numbers, nonce)
        self._merge.start(self._merge_ctas, stream, *results, *self._merge_numbers, nonce)
        return True

    def _encode(self, latent: int, rope: int) -> Sequence[object]:
        if len(self._encoded) >= _MOST_ENCODED:
            self._encoded.clear()
        bases: list[Any] = [SimpleNamespace(data_ptr=address.__int__) for address in (latent, rope)]
        encoded = self._attend.encode([describe(base) for describe, base in zip(self._describers, bases, strict=True)])
        self._encoded[latent, rope] = encoded
        return encoded
