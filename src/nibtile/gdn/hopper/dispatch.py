"""Which calls the Hopper kernels take, and in which configurations."""

from typing import Any

import torch
from torch import Tensor

from nibtile.gdn.call import Batch, Rule, rule_and_batch
from nibtile.gdn.hopper.factors import hopper_factors_kernel
from nibtile.gdn.hopper.scan import hopper_scan_kernel
from nibtile.gdn.kernels.chunk_factors import launch_factors
from nibtile.gdn.kernels.chunked import scan_in_segments
from nibtile.gdn.tuning import heads_sharing_keys, hopper_scan_config, scan_config
from nibtile.runtime.device import gpu_of


def _is_in_runs(tensor: Tensor) -> bool:
    """Triton knows a stride to be aligned only if it is a multiple of 16."""
    *outer, inner = tensor.stride()
    return inner == 1 and all(each % 16 == 0 for each in (*outer, tensor.shape[3], tensor.data_ptr()))


def takes(rule: Rule, batch: Batch) -> bool:
    if rule.q.dtype != torch.bfloat16 or batch.out.numel() == 0 or not all(map(_is_in_runs, rule[:3])):
        return False
    general = scan_config(gpu_of(rule.q.device), rule.k.shape[3], rule.v.shape[3], 2)
    return general is not None and general.chunk == 64 and general.key_tile <= 128


def chunked_rule(*arguments: Any) -> Any:
    rule, batch = rule_and_batch(arguments)
    if not takes(rule, batch):
        return NotImplemented
    (entries, tokens, heads, value_width), (key_heads, key_width) = batch.out.shape, rule.k.shape[2:]
    gpu, sharing = gpu_of(rule.q.device), heads_sharing_keys(heads // key_heads)
    config = hopper_scan_config(gpu, batch.sequences, entries, tokens, heads, key_width, value_width)
    # A fourth program on each processor gains more than the few spills at this cap cost.
    options = {"KEY_TILE": config.key_tile, "SHARING": sharing, "num_warps": 4, "maxnreg": 128}
    factors = launch_factors(hopper_factors_kernel, rule, batch, config.chunk, sharing, options)
    scan_in_segments(hopper_scan_kernel, rule, batch, factors, config, num_warps=4)  # those that move the chunks
    return None
