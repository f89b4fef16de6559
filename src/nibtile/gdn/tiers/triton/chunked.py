"""The chunked rule: two launches, or four where a sequence may be long enough to split."""

from nibtile.gdn.common.heuristics import scan_config
from nibtile.gdn.common.launch import scan_in_segments
from nibtile.gdn.params import RuleParams, kind_of
from nibtile.gdn.tiers.triton.recurrence import run_recurrence
from nibtile.gdn.tiers.triton.scan import scan_kernel
from nibtile.gdn.tiers.triton.wy import wy_terms
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.compiling import precompiled


@precompiled(kind_of)
def chunked_rule(params: RuleParams) -> None:
    rule, batch = params.keys_first()
    sizes = rule.k.shape[3], rule.v.shape[3], rule.k.element_size()
    config = scan_config(gpu_of(rule.k.device), *sizes, rule.has_channel_gates)
    if config is None or batch.out.numel() == 0:
        run_recurrence(rule, batch)
        return
    wy = wy_terms(rule, batch, config.chunk)
    scan_in_segments(scan_kernel, rule, batch, wy, config, True, num_warps=config.warps)
