"""Which calls the Hopper kernels take, and in which configurations."""

from typing import Any

import torch
from torch import Tensor

from nibtile.gdn.call import Batch, Rule, rule_and_batch
from nibtile.gdn.hopper.factors import hopper_factors_kernel
from nibtile.gdn.hopper.overlap import new_counters
from nibtile.gdn.hopper.scan import hopper_scan_kernel
from nibtile.gdn.kernels.chunk_factors import launch_factors
from nibtile.gdn.kernels.chunked import scan_in_segments
from nibtile.gdn.kernels.chunks import chunk_slots
from nibtile.gdn.kernels.sequences import index_vectors
from nibtile.gdn.tuning import scan_config
from nibtile.gdn.tuning_hopper import CHUNK, RESIDENT_FACTORS, Overlap, rule_plan
from nibtile.runtime.device import gpu_of


def _is_in_runs(tensor: Tensor) -> bool:
    """Triton knows a stride to be aligned only if it is a multiple of 16."""
    *outer, inner = tensor.stride()
    return inner == 1 and all(each % 16 == 0 for each in (*outer, tensor.shape[3], tensor.data_ptr()))


def takes(rule: Rule, batch: Batch) -> bool:
    if rule.q.dtype != torch.bfloat16 or batch.out.numel() == 0 or not all(map(_is_in_runs, rule[:3])):
        return False
    general = scan_config(gpu_of(rule.q.device), rule.k.shape[3], rule.v.shape[3], 2)
    return general is not None and general.chunk == CHUNK and general.key_tile <= 128


def chunked_rule(*arguments: Any) -> Any:
    rule, batch = rule_and_batch(arguments)
    if not takes(rule, batch):
        return NotImplemented
    (entries, tokens, heads, value_width), (key_heads, key_width) = batch.out.shape, rule.k.shape[2:]
    # No copy may come between the two kernels: beside the factors, the scan would not wait for it.
    gpu, batch = gpu_of(rule.q.device), batch._replace(cu_seqlens=index_vectors(batch)[0])
    plan = rule_plan(gpu, batch.sequences, entries, tokens, key_heads, heads, key_width, value_width)
    slots = chunk_slots(batch.out, batch.cu_seqlens, CHUNK)[0]
    jobs = slots * heads // plan.sharing
    counters = None if plan.overlap is None else new_counters(batch.out, slots)
    factors = launch_factors(
        hopper_factors_kernel,
        *(rule, batch, CHUNK, jobs if counters is None else RESIDENT_FACTORS * gpu.processors),
        counters=counters,
        jobs=jobs,
        **vars(plan.overlap or Overlap(0, 1)),
        KEY_TILE=plan.scan.key_tile,
        SHARING=plan.sharing,
        num_warps=4,
        maxnreg=512 // RESIDENT_FACTORS,  # the last program on a processor gains more than the few spills cost
    )
    options = {"counters": counters, "num_warps": 4}  # the warps that move the chunks
    scan_in_segments(hopper_scan_kernel, rule, batch, factors, plan.scan, plan.may_split, **options)
    return None
