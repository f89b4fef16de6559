"""The chunked rule: two launches, or four where a sequence may be long enough to split."""

from typing import Any

from nibtile.gdn.call import Batch, Rule, kind_of, rule_and_batch
from nibtile.gdn.kernels.chain_maps import chain_maps
from nibtile.gdn.kernels.chunk_factors import Factors, chunk_factors
from nibtile.gdn.kernels.recurrence import run_recurrence
from nibtile.gdn.kernels.scan import launch_scan, scan_kernel
from nibtile.gdn.kernels.segments import split_for
from nibtile.gdn.tuning import ScanConfig, scan_config, segment_length
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.compiling import rehearsed


def scan_in_segments(
    kernel: Any, rule: Rule, batch: Batch, factors: Factors, config: ScanConfig, may_split: bool, **constants: Any
) -> None:
    (entries, tokens, heads, value_width), (key_width, size) = batch.out.shape, (rule.k.shape[3], rule.k.element_size())
    length = segment_length(gpu_of(rule.k.device), config, entries * tokens, heads, key_width, value_width, size)
    split = split_for(rule, length if may_split else tokens)
    if split.maps is not None:
        launch_scan(kernel, rule, batch, factors, split, config, for_maps=True, **constants)
        chain_maps(batch, split)
    launch_scan(kernel, rule, batch, factors, split, config, for_maps=False, **constants)


@rehearsed(kind_of)
def chunked_rule(*arguments: Any) -> None:
    rule, batch = rule_and_batch(arguments)
    gpu = gpu_of(rule.k.device)
    config = scan_config(gpu, rule.k.shape[3], rule.v.shape[3], rule.k.element_size())
    if config is None or batch.out.numel() == 0:
        run_recurrence(rule, batch)
        return
    factors = chunk_factors(rule, batch, config.chunk)
    options = {"CHUNK": config.chunk, "PRECISION": gpu.float32_dot, "num_warps": config.warps}
    scan_in_segments(scan_kernel, rule, batch, factors, config, True, **options)
