"""Launching the chunked rule's kernels, whose arguments are the same in both tiers."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from nibtile.gdn.common.chain_maps import chain_maps
from nibtile.gdn.common.channels import Decayed
from nibtile.gdn.common.chunks import chunk_slots
from nibtile.gdn.common.gates import gate_arguments
from nibtile.gdn.common.heuristics import FLOATS_A_TOKEN, ScanConfig, dot_precision, segment_length
from nibtile.gdn.common.segments import split_for
from nibtile.gdn.common.sequences import index_vectors
from nibtile.gdn.params import Batch, Gradients, Rule
from nibtile.runtime.device import gpu_of
from nibtile.runtime.integers import ceil_div
from nibtile.runtime.kernels.arguments import KernelConfig, by_token, kernel_config, strided
from nibtile.runtime.kernels.launch import launch

SCALARS = tl.constexpr(FLOATS_A_TOKEN)


class WyTerms(NamedTuple):
    """The Hopper kernels fill the same memory in the order of `gdn.tiers.hopper.workspace`."""

    matrices: Tensor  # [HV, B * T, 2 * chunk]: a token's rows of `writing`, or of `solving`, and of `mixing`
    scalars: Tensor  # float32 [HV, B * T, 4]: recall, reach, decay, and `lasting` or else what scales fp16 keys
    decayed: Decayed | None  # for KDA, whose scalars have no gate in them


def rule_config(rule: Rule, **others: Any) -> KernelConfig:
    (heads, V), (key_heads, K), precision = (
        rule.v.shape[2:],
        rule.k.shape[2:],
        dot_precision(gpu_of(rule.k.device), rule.k.element_size() == 4),
    )
    sizes = {"heads": heads, "group": heads // key_heads, "K": K, "V": V}
    return kernel_config(**sizes, precision=precision, **others)


def empty_wy(rule: Rule, batch: Batch, chunk: int, floats: int = FLOATS_A_TOKEN) -> WyTerms:
    (entries, tokens, heads, _), key_width, decayed = rule.v.shape, rule.k.shape[3], None
    rows, empty = (heads, entries * tokens), rule.q.new_empty
    if rule.has_channel_gates:
        slots = chunk_slots(batch.out, batch.cu_seqlens, chunk)[0]
        decayed = Decayed(empty(*rows, 3, key_width), empty(slots, heads, key_width, dtype=torch.float32))
    return WyTerms(empty(*rows, 2 * chunk), empty(*rows, floats, dtype=torch.float32), decayed)


def launch_wy(
    kernel: Any, rule: Rule, batch: Batch, programs: int, wy: WyTerms, sizes: dict[str, Any], **options: Any
) -> WyTerms:
    """It also writes the rows in no sequence."""
    q, k, (entries, tokens, _, _) = rule.q, rule.k, batch.out.shape
    _, varlen = chunk_slots(batch.out, batch.cu_seqlens, sizes["chunk"])
    arguments = by_token(q), by_token(k), *wy[:2], batch.out, *varlen, entries * tokens, *gate_arguments(rule)
    config = rule_config(rule, l2norm=rule.l2norm, beta_range=rule.beta_range, **sizes)
    launch(kernel, (programs,), *arguments, rule.scale, CFG=config, **options)
    return wy


def scan_in_segments(
    kernel: Any, rule: Rule, batch: Batch, wy: WyTerms, config: ScanConfig, may_split: bool, **options: Any
) -> None:
    (entries, tokens, heads, value_width), (key_width, size) = batch.out.shape, (rule.k.shape[3], rule.k.element_size())
    length = segment_length(gpu_of(rule.k.device), config, entries * tokens, heads, key_width, value_width, size)
    split = split_for(rule, length if may_split else tokens)

    def scan(jobs: int, rows: int, out: Tensor | None, final: Tensor | None) -> None:
        launch(
            kernel,
            (jobs * heads * ceil_div(rows, config.block_v),),
            *(*map(by_token, rule[:3]), *wy, index_vectors(batch)[0], strided(batch.initial), out, strided(final)),
            *(*split, batch.sequences, tokens, entries * tokens, rule_config(rule, ways=1, **vars(config))),
            **options,
        )

    if split.maps is not None:
        scan(entries * split.windows, value_width + key_width, None, None)
        chain_maps(batch, split)
    scan(batch.sequences + entries * split.windows, value_width, batch.out, batch.final)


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
    """`length` is a segment's."""
    (entries, tokens, heads, value_width), key_width = rule.v.shape, rule.k.shape[3]
    slots = chunk_slots(batch.out, batch.cu_seqlens, config.chunk)[0]
    trace = Trace(rule.v.new_empty(rule.v.shape), rule.v.new_empty(slots, heads, 2, value_width, key_width))
    ends, split = [*map(strided, (batch.initial, grads.final, grads.initial))], split_for(rule, length, ways=2)

    def walk(jobs: int, rows: int, states: Tensor | None) -> None:
        launch(
            kernel,
            (2 * jobs * heads * ceil_div(rows, config.block_v),),
            *(*map(by_token, rule[:3]), grads.out, *wy, index_vectors(batch)[0], *ends, grads.v, trace.updates, states),
            *(*split, batch.sequences, tokens, entries * tokens, rule_config(rule, ways=2, **vars(config))),
            **options,
        )

    if split.maps is not None:
        walk(entries * split.windows, value_width + key_width, None)
        chain_maps(batch, split)
    walk(batch.sequences + entries * split.windows, value_width, trace.states)
    return trace


def launch_gradients(
    kernel: Any,
    rule: Rule,
    batch: Batch,
    grads: Gradients,
    wy: WyTerms,
    trace: Trace,
    sizes: dict[str, int],
    **options: Any,
) -> None:
    """A program for each chunk of each key head. Of the rows in no sequence it writes q's and k's."""
    (entries, tokens, key_heads, _), (slots, varlen) = (
        rule.k.shape,
        chunk_slots(batch.out, batch.cu_seqlens, sizes["chunk"]),
    )
    launch(
        kernel,
        (slots * key_heads,),
        *(*map(by_token, rule[:3]), grads.out, wy.scalars, *trace, *grads[2:7], *varlen, entries * tokens),
        *(*gate_arguments(rule), rule.scale),
        rule_config(rule, l2norm=rule.l2norm, beta_range=rule.beta_range, **sizes),
        **options,
    )


@contextlib.contextmanager
def summed_over_slots(total: Tensor | None, slots: int) -> Iterator[Tensor | None]:
    """Zeros, for each chunk's share of the `total`."""
    shares = None if total is None else total.new_zeros(slots, *total.shape)
    yield shares
    if shares is not None:
        torch.sum(shares, 0, out=total)
