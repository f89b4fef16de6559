"""Sparse attention over FlashMLA's FP8 caches of DeepSeek-V4 and V4.1, whose 512 features are both key and value.

The chosen rows of up to two caches are dequantised side by side, so that one softmax goes over them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibtile import mla
from nibtile.mla.params import GatherParams, gather_rows_op
from nibtile.runtime.checks import BYTES, INDICES, check_count, check_tensor
from nibtile.runtime.integers import row_passes

WIDTH = 512
ARGUMENTS = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
_V4, _V4_1 = 584, 528  # bytes a token
_WORKSPACE_ROWS = 2**18


class Source(NamedTuple):
    codes: Tensor
    exponents: Tensor
    rest: Tensor  # the features that are not quantised
    indices: Tensor  # [B * S, topk]
    lengths: Tensor | None  # [B * S]


def source_of(names: Sequence[str], q: Tensor, cache: Tensor, indices: Any, lengths: Tensor | None) -> Source:
    """Checks the three arguments, which have those `names`."""
    check_tensor(names[0], cache, ("pages", "page_size", 1, "bytes"), BYTES, q.device)
    check_tensor(names[1], indices, (*q.shape[:2], "topk"), INDICES, q.device)
    (pages, tokens, _, size), cache = cache.shape, cache.view(torch.uint8)[:, :, 0]
    if size not in (_V4, _V4_1) or tokens == 0 or q.element_size() != 2:
        raise ValueError(f"{names[0]} has {tokens} tokens of {size} bytes, but needs {_V4} or {_V4_1} and a 16-bit q")
    if cache.stride(2) != 1 or (tokens > 1 and cache.stride(1) != size) or cache.stride(0) % 2:
        cache = cache.clone(memory_format=torch.contiguous_format)
    check_count("pages * page_size", pages * tokens)
    if size == _V4:  # a page has all its rows, and then their scales
        rows, scales = (each.unflatten(1, (tokens, -1)) for each in cache.flatten(1).tensor_split([tokens * 576], 1))
        parts = rows[..., :448], scales[..., :7], rows[..., 448:].view(q.dtype)
    else:
        parts = cache[..., :WIDTH], cache[..., WIDTH:], q.new_empty(pages, tokens, 0)
    if lengths is not None:
        check_tensor(names[2], lengths, (q.shape[0],), INDICES, q.device)
        lengths = lengths[:, None].expand(q.shape[:2]).flatten()
    return Source(*parts, indices.flatten(0, 1), lengths)


def attend(q: Tensor, sources: Sequence[Source], scale: float, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """From `q [queries, H, 512]`. Returns the output and the log-sum-exp."""
    counts, out = [each.indices.shape[1] for each in sources], q.new_empty(q.shape)
    lses = [out.new_empty((0, q.shape[1]), dtype=torch.float32)]
    for some in row_passes(q.shape[0], sum(counts), _WORKSPACE_ROWS):
        own = q[None, some]
        rows = q.new_empty(own.shape[1], max(sum(counts), 1), WIDTH)
        slots, first = rows.new_empty((rows.shape[0], sum(counts)), dtype=torch.int32), 0
        for (*cache, indices, lengths), count in zip(sources, counts, strict=True):
            inputs = *cache, indices[some], None if lengths is None else lengths[some]
            gather_rows_op(GatherParams._make((*inputs, first, rows, slots)))
            first += count
        options: Any = {"scale": scale, "indices": slots[None], "sinks": sinks, "out": out[None, some]}
        lses.append(mla.attention(own, own[..., :0], rows, rows[..., :0], None, return_lse=True, **options)[1][0])
    return out, lses[1] if len(lses) == 2 else torch.cat(lses)
