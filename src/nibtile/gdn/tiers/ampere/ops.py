"""The chunked rule on `mma.sync`. KDA has this tier's scans, between the `triton` tier's kernels for its chunks."""

from nibtile.gdn.common.eligible import declines
from nibtile.gdn.common.heuristics import ScanConfig, backward_segment_length
from nibtile.gdn.common.launch import WyTerms, launch_gradients, launch_scans, scan_in_segments
from nibtile.gdn.params import Batch, Rule, RuleBackwardParams, RuleParams, kind_of
from nibtile.gdn.tiers.ampere.backward.gradients import ampere_gradients_kernel
from nibtile.gdn.tiers.ampere.backward.scans import ampere_scans_kernel
from nibtile.gdn.tiers.ampere.scan import ampere_scan_kernel
from nibtile.gdn.tiers.ampere.stages import CHUNK
from nibtile.gdn.tiers.ampere.wy import wy_terms
from nibtile.gdn.tiers.triton import wy as in_plain_triton
from nibtile.gdn.tiers.triton.backward.channel_gradients import channel_gradients
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import tile_for
from nibtile.runtime.kernels.compiling import precompiled
from nibtile.runtime.tiers import Declined

__all__ = ["chunked_rule", "rule_backward"]


def _config(rule: Rule) -> ScanConfig:
    return ScanConfig(CHUNK.value, tile_for(rule.k.shape[3], 64, 128), 64, warps=4, stages=2, sm_warps=4)


def _wy_terms(rule: Rule, batch: Batch, backward: bool) -> WyTerms:
    if rule.has_channel_gates:
        return in_plain_triton.wy_terms(rule, batch, CHUNK.value, backward)
    return wy_terms(rule, batch, backward)


@precompiled(kind_of)
def chunked_rule(params: RuleParams) -> Declined | None:
    rule, batch = params.keys_first()
    if declined := declines(rule, batch):
        return declined
    scan_in_segments(
        ampere_scan_kernel, rule, batch, _wy_terms(rule, batch, False), _config(rule), True, num_warps=4, maxnreg=255
    )
    return None


@precompiled(kind_of)
def rule_backward(params: RuleBackwardParams) -> Declined | None:
    rule, batch, grads = params.keys_first()
    if declined := declines(rule, batch):
        return declined
    if grads.out.data_ptr() % 16:
        grads = grads._replace(out=grads.out.clone())
    (entries, tokens, heads, value_width), key_width, scan = rule.v.shape, rule.k.shape[3], _config(rule)
    wy = _wy_terms(rule, batch, True)
    length = backward_segment_length(gpu_of(rule.k.device), scan, entries * tokens, heads, key_width, value_width)
    trace = launch_scans(ampere_scans_kernel, rule, batch, grads, wy, scan, length, num_warps=4)
    if rule.has_channel_gates:
        channel_gradients(rule, batch, grads, trace, scan.chunk)
        return None
    sizes = {"chunk": scan.chunk, "block_k": scan.block_k}
    launch_gradients(ampere_gradients_kernel, rule, batch, grads, wy, trace, sizes, num_warps=8)
    return None
