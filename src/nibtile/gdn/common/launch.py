"""Launching the chunked rule's kernels, whose arguments are the same in both tiers."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from nibtile.gdn.common.chain_maps import chain_maps
from nibtile.gdn.common.chunks import chunk_slots
from nibtile.gdn.common.gates import gate_arguments
from nibtile.gdn.common.heuristics import FLOATS_A_TOKEN, ScanConfig, segment_length
from nibtile.gdn.common.segments import Split, split_for
from nibtile.gdn.common.sequences import index_vectors, strides_of
from nibtile.gdn.params import Batch, Gradients, Rule
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.launch import launch, token_strides

SCALARS = tl.constexpr(FLOATS_A_TOKEN)


class WyTerms(NamedTuple):
    """The Hopper kernels fill the same memory in the order of `gdn.tiers.hopper.workspace`."""

    matrices: Tensor  # [HV, B * T, 2 * chunk]: a token's rows of `writing`, or of `solving`, and of `mixing`
    scalars: Tensor  # float32 [HV, B * T, 4]: recall, reach, decay, and `lasting` or else what scales fp16 keys


def launch_wy(kernel: Any, rule: Rule, batch: Batch, chunk: int, programs: int, floats: int, **options: Any) -> WyTerms:
    """Either tier's kernel. It also writes the rows in no sequence."""
    q, k, (entries, tokens, heads, value_width) = rule.q, rule.k, batch.out.shape
    rows = heads, entries * tokens
    wy = WyTerms(q.new_empty(*rows, 2 * chunk), q.new_empty(*rows, floats, dtype=torch.float32))
    (_, varlen), (gates, gate_strides) = chunk_slots(batch.out, batch.cu_seqlens, chunk), gate_arguments(rule)
    launch(
        kernel,
        (programs,),
        gpu_of(q.device),
        *(q, k, *gates, *wy, batch.out, *varlen, entries * tokens, *gate_strides),
        *(token_strides(q), token_strides(k), rule.scale),
        HEADS=heads,
        GROUP=heads // k.shape[2],
        K=k.shape[3],
        V=value_width,
        L2NORM=rule.l2norm,
        BETA_RANGE=rule.beta_range,
        **options,
    )
    return wy


def launch_scan(
    kernel: Any,
    rule: Rule,
    batch: Batch,
    wy: WyTerms,
    split: Split,
    config: ScanConfig,
    for_maps: bool,
    **constants: Any,
) -> None:
    """Either tier's kernel."""
    (entries, tokens, heads, value_width), key_width = batch.out.shape, rule.k.shape[3]
    gpu, jobs = gpu_of(rule.q.device), entries * split.windows + (0 if for_maps else batch.sequences)
    out, final = (None, None) if for_maps else (batch.out, batch.final)
    launch(
        kernel,
        (jobs * heads * ceil_div(value_width + for_maps * key_width, config.block_v),),
        gpu,
        *(*rule[:3], *wy, index_vectors(batch)[0], batch.initial, out, final, *split),
        *(batch.sequences, tokens, entries * tokens, *map(token_strides, rule[:3])),
        *(strides_of(batch.initial, 4), strides_of(final, 4)),
        HEADS=heads,
        GROUP=heads // rule.k.shape[2],
        K=key_width,
        V=value_width,
        BLOCK_K=config.block_k,
        BLOCK_V=config.block_v,
        STAGES=config.stages,
        **constants,
    )


def scan_in_segments(
    kernel: Any, rule: Rule, batch: Batch, wy: WyTerms, config: ScanConfig, may_split: bool, **constants: Any
) -> None:
    (entries, tokens, heads, value_width), (key_width, size) = batch.out.shape, (rule.k.shape[3], rule.k.element_size())
    length = segment_length(gpu_of(rule.k.device), config, entries * tokens, heads, key_width, value_width, size)
    split = split_for(rule, length if may_split else tokens)
    if split.maps is not None:
        launch_scan(kernel, rule, batch, wy, split, config, for_maps=True, **constants)
        chain_maps(batch, split)
    launch_scan(kernel, rule, batch, wy, split, config, for_maps=False, **constants)


class Trace(NamedTuple):
    """What the scans leave, beside dV."""

    updates: Tensor  # U, in v's shape
    states: Tensor  # [chunk slots, HV, 2, V, K]: S^T and dS'^T


def launch_scans(
    kernel: Any,
    rule: Rule,
    batch: Batch,
    grads: Gradients,
    wy: WyTerms,
    config: ScanConfig,
    length: int,
    **options: Any,
) -> Trace:
    """Either tier's kernel. `length` is a segment's."""
    (entries, tokens, heads, value_width), key_width = rule.v.shape, rule.k.shape[3]
    slots = chunk_slots(batch.out, batch.cu_seqlens, config.chunk)[0]
    trace = Trace(rule.v.new_empty(rule.v.shape), rule.v.new_empty(slots, heads, 2, value_width, key_width))
    ends, split = (batch.initial, grads.final, grads.initial), split_for(rule, length, ways=2)

    def walk(jobs: int, rows: int, states: Tensor | None) -> None:
        launch(
            kernel,
            (2 * jobs * heads * ceil_div(rows, config.block_v),),
            gpu_of(rule.q.device),
            *(*rule[:3], grads.out, *wy, index_vectors(batch)[0], *ends, grads.v, trace.updates, states, *split),
            *(batch.sequences, tokens, entries * tokens, *map(token_strides, rule[:3])),
            *(strides_of(each, 4) for each in ends),
            HEADS=heads,
            GROUP=heads // rule.k.shape[2],
            K=key_width,
            V=value_width,
            BLOCK_K=config.block_k,
            BLOCK_V=config.block_v,
            STAGES=config.stages,
            **options,
        )

    if split.maps is not None:
        walk(entries * split.windows, value_width + key_width, None)
        chain_maps(batch, split)
    walk(batch.sequences + entries * split.windows, value_width, trace.states)
    return trace
