"""The rule's backward: the WY terms, both scans, and each chunk's gradients."""

import torch

from nibtile.gdn.common.heuristics import backward_segment_length
from nibtile.gdn.common.launch import launch_scans
from nibtile.gdn.params import Batch, Gradients, Rule, RuleBackwardParams, kind_of
from nibtile.gdn.tiers.triton.backward.channel_gradients import channel_gradients
from nibtile.gdn.tiers.triton.backward.gradients import chunk_gradients
from nibtile.gdn.tiers.triton.backward.scans import scans_kernel
from nibtile.gdn.tiers.triton.heuristics import backward_config
from nibtile.gdn.tiers.triton.wy import wy_terms
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.compiling import precompiled

_FEWEST_FEATURES = 16  # of a key. Over fewer, the rounding errors of bf16 operands do not average out.


@precompiled(kind_of)
def rule_backward(params: RuleBackwardParams) -> None:
    rule, batch, grads = params.keys_first()
    if grads.v.dtype == torch.float32 or (grads.v.dtype == torch.bfloat16 and rule.k.shape[3] >= _FEWEST_FEATURES):
        _backward(rule, batch, grads)
        return
    # The state's gradient spans more than fp16's range.
    q, k, v, d_out = (each.float() for each in (*rule[:3], grads.out))
    d_q, d_k, d_v = (each.new_empty(each.shape) for each in (q, k, v))
    _backward(rule._replace(q=q, k=k, v=v), batch._replace(out=d_v), grads._replace(out=d_out, q=d_q, k=d_k, v=d_v))
    for narrow, wide in (grads.q, d_q), (grads.k, d_k), (grads.v, d_v):
        narrow.copy_(wide)


def _backward(rule: Rule, batch: Batch, grads: Gradients) -> None:
    gpu = gpu_of(rule.k.device)
    config = backward_config(gpu, rule.k.shape[3], rule.v.shape[3], rule.k.element_size())
    scan, wy = config.scan, wy_terms(rule, batch, config.scan.chunk, backward=True)
    (entries, tokens, heads, value_width), key_width = rule.v.shape, rule.k.shape[3]
    length = backward_segment_length(gpu, scan, entries * tokens, heads, key_width, value_width)
    trace = launch_scans(scans_kernel, rule, batch, grads, wy, scan, length, num_warps=scan.warps)
    if rule.has_channel_gates:
        channel_gradients(rule, batch, grads, trace, scan.chunk)
    else:
        chunk_gradients(rule, batch, grads, wy, trace, config)
