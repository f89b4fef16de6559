"""The chunked rule on `mma.sync`."""

from nibtile.gdn.common.eligible import declines
from nibtile.gdn.common.heuristics import ScanConfig, backward_segment_length
from nibtile.gdn.common.launch import launch_gradients, launch_scans, scan_in_segments
from nibtile.gdn.params import Batch, Rule, RuleBackwardParams, RuleParams, kind_of
from nibtile.gdn.tiers.ampere.backward.gradients import ampere_gradients_kernel
from nibtile.gdn.tiers.ampere.backward.scans import ampere_scans_kernel
from nibtile.gdn.tiers.ampere.scan import ampere_scan_kernel
from nibtile.gdn.tiers.ampere.stages import CHUNK
from nibtile.gdn.tiers.ampere.wy import wy_terms
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.compiling import precompiled
from nibtile.runtime.tiers import Declined

__all__ = ["chunked_rule", "rule_backward"]


def _declines(rule: Rule, batch: Batch) -> Declined | None:
    """These scans need chunks of 64. For KDA, those cost the other kernels as much as the scans would gain."""
    return Declined("it has no kernels for KDA") if rule.has_channel_gates else declines(rule, batch)


def _config(rule: Rule) -> ScanConfig:
    return ScanConfig(CHUNK.value, tile_for(rule.k.shape[3], 64, 128), 64, warps=4, stages=2, sm_warps=4)


@precompiled(kind_of)
def chunked_rule(params: RuleParams) -> Declined | None:
    rule, batch = params.keys_first()
    if declined := _declines(rule, batch):
        return declined
    scan_in_segments(
        ampere_scan_kernel, rule, batch, wy_terms(rule, batch), _config(rule), True, num_warps=4, maxnreg=255
    )
    return None


@precompiled(kind_of)
def rule_backward(params: RuleBackwardParams) -> Declined | None:
    rule, batch, grads = params.keys_first()
    if declined := _declines(rule, batch):
        return declined
    if grads.out.data_ptr() % 16:
        grads = grads._replace(out=grads.out.clone())
    (entries, tokens, heads, value_width), key_width, scan = rule.v.shape, rule.k.shape[3], _config(rule)
    wy = wy_terms(rule, batch, backward=True)
    length = backward_segment_length(gpu_of(rule.k.device), scan, entries * tokens, heads, key_width, value_width)
    trace = launch_scans(ampere_scans_kernel, rule, batch, grads, wy, scan, length, num_warps=4)
    sizes = {"chunk": scan.chunk, "block_k": scan.block_k}
    launch_gradients(ampere_gradients_kernel, rule, batch, grads, wy, trace, sizes, num_warps=8)
    return None
