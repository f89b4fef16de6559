"""The chunked rule: two launches, or four where a sequence may be long enough to split."""

from typing import Any

import torch

from nibtile.gdn.call import rule_and_batch
from nibtile.gdn.kernels.chain_maps import chain_maps
from nibtile.gdn.kernels.chunk_factors import chunk_factors
from nibtile.gdn.kernels.recurrence import run_recurrence
from nibtile.gdn.kernels.scan import scan
from nibtile.gdn.kernels.segments import Split
from nibtile.gdn.tuning import WHOLE_SEGMENTS, scan_config, segment_length
from nibtile.runtime.device import gpu_of


def chunked_rule(*arguments: Any) -> None:
    rule, batch = rule_and_batch(arguments)
    (entries, tokens, heads, value_width), gpu = batch.out.shape, gpu_of(rule.q.device)
    sizes = rule.k.shape[3], value_width, rule.k.element_size()
    if batch.out.numel() == 0 or (config := scan_config(gpu, *sizes)) is None:
        run_recurrence(rule, batch)
        return
    factors, split = chunk_factors(rule, batch, config.chunk), Split(None, tokens, 0)
    length = segment_length(gpu, config, entries * tokens, heads, *sizes)
    if tokens > WHOLE_SEGMENTS * length:
        windows = (tokens - 1) // length
        maps = rule.q.new_empty(entries * windows, heads, value_width + sizes[0], sizes[0], dtype=torch.float32)
        split = Split(maps, length, windows)
        scan(rule, batch, factors, split, config, for_maps=True)
        chain_maps(batch, split)
    scan(rule, batch, factors, split, config, for_maps=False)
