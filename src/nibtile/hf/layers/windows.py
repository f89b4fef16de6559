"""DeepSeek-V4's window, which spans a number of a row's real tokens.

transformers' own counts padding too, in its mask and in its cache. So where padding follows real tokens, the cache's
window is widened by that much. It is then still a cache that transformers' layers can read.

In place of a mask, int32 `[B, 1, S, window + 2]` has the places of each query's keys or -1, and then its two counts, as
in `pooling`. One more column is there only if the cache may have to widen, and has the width. So a layer seldom waits
for the GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import StaticLayer
from transformers.utils import is_tracing

from nibtile.hf.layers.pooling import positions_of


def new_windows(
    batch_size: int, q_length: int, kv_length: int, *, local_size: int, device: Any, **options: Any
) -> Tensor:
    """The mask function."""
    positions = torch.arange(q_length + 1, device=device) + options["q_offset"]
    steps, offset, width = torch.arange(local_size, device=device), options["kv_offset"], 0
    if (shown := options["attention_mask"]) is None:
        keys, counts = positions[:-1, None] - steps, positions.expand(batch_size, -1)
        rows = torch.arange(batch_size, device=device)[:, None, None]
        keys = keys.where(options["mask_function"](rows, 0, positions[:-1, None], keys.clamp(min=0)), -1)
    else:
        all_counts = pad(shown.cumsum(1), (1, 0))
        counts = all_counts[:, positions]
        keys = positions_of((counts[:, 1:, None] - 1 - steps).int(), all_counts)
        if not is_tracing(shown) and not isinstance(offset, Tensor):  # as it is in a step of `generate`'s graphs
            width = local_size + _padding_inside(keys, positions[:-1], steps, offset)
    places = (keys - offset).int().where((keys >= 0) & (keys >= offset), -1).expand(batch_size, -1, -1)
    windows = torch.cat([places, counts.int().unfold(1, 2, 1)], 2)[:, None]
    return pad(windows, (0, 1), value=width) if width > max(local_size, kv_length - q_length + 1) else windows


def _padding_inside(keys: Tensor, positions: Tensor, steps: Tensor, offset: int) -> int:
    """The most in any window that a later call may continue. It is 0 if the cache has already lost keys of one."""
    stays = (keys >= 0) & (steps < len(steps) - 1)
    is_whole = ~(stays & (keys < offset)).any()
    return int((positions[:, None] - keys - steps).where(stays & is_whole, 0).max())


def read_windows(windows: Tensor, size: int, cache_layer: Any) -> tuple[Tensor, Tensor]:
    """The places `[B, S, size]` among the keys that the layer's next update returns, and the counts `[B, S + 1]`."""
    places, tokens = windows[:, 0, :, :size], windows.shape[2]
    if windows.shape[3] > size + 2 and getattr(cache_layer, "is_sliding", False):
        offset = cache_layer.get_mask_sizes(tokens)[1]
        _widen(cache_layer, int(windows[0, 0, 0, -1]))
        places = (places + offset - cache_layer.get_mask_sizes(tokens)[1]).where(places >= 0, -1)
    return places, torch.cat([windows[:, 0, :, size], windows[:, 0, -1:, size + 1]], 1).long()


@torch.compiler.disable
def _widen(layer: Any, width: int) -> None:
    """Zeros stand for the keys that it would have kept, which no window needs."""
    growth, length, is_static = width - layer.get_max_length(), layer.get_seq_length(), isinstance(layer, StaticLayer)
    if growth <= 0:
        return
    setattr(layer, "max_cache_len" if is_static else "sliding_window", width)
    if layer.is_initialized and layer.keys.ndim == 4:
        before = max(0, min(growth, length - layer.keys.shape[2]))
        keys, values = (pad(each, (0, 0, before, 0)) for each in (layer.keys, layer.values))
        if is_static:
            layer.lazy_initialization(keys, values)
            layer.keys[:, :, : keys.shape[2]], layer.values[:, :, : keys.shape[2]] = keys, values
            layer.cumulative_length.fill_(min(length, width))
        else:
            layer.keys, layer.values = keys, values
