"""Which calls the Hopper kernels take, and in which configurations."""

from torch import Tensor

from nibtile.gdn.common.channels import channel_gates
from nibtile.gdn.common.chunks import chunk_slots
from nibtile.gdn.common.eligible import declines
from nibtile.gdn.common.heuristics import FLOATS_A_TOKEN
from nibtile.gdn.common.launch import WyTerms, empty_wy, launch_scans, launch_wy, scan_in_segments
from nibtile.gdn.common.sequences import index_vectors
from nibtile.gdn.params import Batch, Rule, RuleBackwardParams, RuleParams, kind_of
from nibtile.gdn.tiers.hopper.backward.channel_gradients import channel_gradients, takes
from nibtile.gdn.tiers.hopper.backward.gradients import chunk_gradients
from nibtile.gdn.tiers.hopper.backward.scans import hopper_scans_kernel
from nibtile.gdn.tiers.hopper.heuristics import CHUNK, Overlap, backward_schedule, resident_wy_ctas, rule_schedule
from nibtile.gdn.tiers.hopper.overlap import new_counters
from nibtile.gdn.tiers.hopper.scan import hopper_scan_kernel
from nibtile.gdn.tiers.hopper.workspace import ALL_FIELDS
from nibtile.gdn.tiers.hopper.wy import hopper_wy_kernel
from nibtile.gdn.tiers.triton.backward import channel_gradients as in_plain_triton
from nibtile.runtime.device import gpu_of
from nibtile.runtime.kernels.compiling import precompiled
from nibtile.runtime.tiers import Declined

__all__ = ["chunked_rule", "rule_backward"]

_ALONE = Overlap(0, 1)


def _wy_terms(
    rule: Rule, batch: Batch, sharing: int, block_k: int, counters: Tensor | None, overlap: Overlap, backward: bool
) -> WyTerms:
    jobs = chunk_slots(batch.out, batch.cu_seqlens, CHUNK)[0] * batch.out.shape[2] // sharing
    wy = empty_wy(rule, batch, CHUNK, ALL_FIELDS.value if backward else FLOATS_A_TOKEN)
    resident = resident_wy_ctas(rule.has_channel_gates)
    return launch_wy(
        hopper_wy_kernel,
        *(rule, batch, jobs if counters is None else resident * gpu_of(rule.q.device).num_sms, wy),
        {"chunk": CHUNK, "block_k": block_k, "sharing": sharing, "backward": backward, "resident": resident},
        channels=channel_gates(rule),
        decayed=wy.decayed,
        counters=counters,
        jobs=jobs,
        **vars(overlap),
        num_warps=4,
        maxnreg=64 // resident * 8,
    )


@precompiled(kind_of)
def chunked_rule(params: RuleParams) -> Declined | None:
    rule, batch = params.keys_first()
    if declined := declines(rule, batch):
        return declined
    (entries, tokens, heads, value_width), (key_heads, key_width) = batch.out.shape, rule.k.shape[2:]
    # No copy may come between the two kernels: beside the WY kernel, the scan would not wait for it.
    gpu, batch = gpu_of(rule.q.device), batch._replace(cu_seqlens=index_vectors(batch)[0])
    schedule = rule_schedule(
        gpu, batch.sequences, entries, tokens, key_heads, heads, key_width, value_width, rule.has_channel_gates
    )
    slots = chunk_slots(batch.out, batch.cu_seqlens, CHUNK)[0]
    counters = None if schedule.overlap is None else new_counters(batch.out, slots)
    wy = _wy_terms(rule, batch, schedule.sharing, schedule.scan.block_k, counters, schedule.overlap or _ALONE, False)
    options = {"counters": counters, "num_warps": 4}  # the warps that move the chunks
    scan_in_segments(hopper_scan_kernel, rule, batch, wy, schedule.scan, schedule.may_split, **options)
    return None


@precompiled(kind_of)
def rule_backward(params: RuleBackwardParams) -> Declined | None:
    rule, batch, grads = params.keys_first()
    if declined := declines(rule, batch):
        return declined
    if grads.out.data_ptr() % 16:
        grads = grads._replace(out=grads.out.clone())
    (entries, tokens, heads, value_width), (key_heads, key_width) = batch.out.shape, rule.k.shape[2:]
    gpu = gpu_of(rule.q.device)
    schedule = backward_schedule(
        gpu, batch.sequences, entries, tokens, key_heads, heads, key_width, value_width, rule.has_channel_gates
    )
    wy = _wy_terms(rule, batch, schedule.sharing, schedule.scan.block_k, None, _ALONE, True)
    trace = launch_scans(hopper_scans_kernel, rule, batch, grads, wy, schedule.scan, schedule.length, num_warps=4)
    if not rule.has_channel_gates:
        chunk_gradients(rule, batch, grads, wy, trace)
    elif takes(rule):
        channel_gradients(rule, batch, grads, wy, trace)
    else:
        in_plain_triton.channel_gradients(rule, batch, grads, trace, CHUNK, in_squares=True)
    return None
