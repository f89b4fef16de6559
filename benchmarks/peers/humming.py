"""Humming's GEMMs, and an expert layer made of them.

Humming leaves the sorting by expert and the weighted sum to its caller. The first is one kernel here, and the second is
nibtile's own.
"""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.harness import Call, Prepare
from nibtile.fp4 import FP4Tensor
from nibtile.fp4.common.combine import combine

_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}


def _layer(weight: FP4Tensor, fp8_group: int | None) -> Any:
    """FP8 activations have a scale for each `fp8_group` columns, or with 0 for each row."""
    from humming.layer import HummingLayer

    if weight.format == "nvfp4":
        scheme = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        scales = {
            "weight_scale": weight.scales.view(torch.float8_e4m3fn),
            "weight_scale_2": weight.global_scale.view(1),
        }
    else:
        scheme, scales = {"quant_method": "mxfp4"}, {"weight_scale": weight.scales}
    layer = HummingLayer(
        shape_n=weight.shape[-2],
        shape_k=weight.shape[-1],
        num_experts=sum(weight.shape[:-2]),
        torch_dtype=torch.bfloat16,
        weight_config=scheme,
        input_config=None if fp8_group is None else {"dtype": "float8e4m3", "group_size": fp8_group},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    ).to(weight.device)
    layer.load_from_tensors({"weight": weight.codes, **scales})
    layer.transform()
    return layer


_shared_layer = lru_cache(2)(_layer)


def _tuned(layer: Any, rows: int, kind: str) -> tuple[Callable[..., Tensor], int]:
    """The GEMM as Humming tunes it, and its tile's rows."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=kind)
    options = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
    return partial(layer.forward, **options), tuning["block_shape"][0]


def packed(weight: FP4Tensor, fp8_group: int | None = None) -> Callable[[Tensor], Call]:
    """Packs the weight once, for any number of rows."""
    layer = _layer(weight, fp8_group)
    return lambda x: partial(_tuned(layer, len(x), "dense")[0], x)


def linear(x: Tensor, weight: FP4Tensor, fp8_group: int | None = None) -> Call:
    return packed(weight, fp8_group)(x)


@triton.jit
def _sort_kernel(
    ids: tl.tensor,
    pairs_by_row: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    edges: tl.tensor,
    count: tl.tensor,
    block_m: tl.tensor,
    BINS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program places one expert's pairs, and pads them to whole tiles with a pair that does not exist."""
    expert, pairs = tl.program_id(0), tl.arange(0, PAIRS)
    chosen = tl.load(ids + pairs, pairs < count, other=BINS - 1).to(tl.int32)
    first = block_m * tl.sum(tl.where(tl.arange(0, BINS) < expert, tl.cdiv(tl.histogram(chosen, BINS), block_m), 0))
    own = (chosen == expert).to(tl.int32)
    places, size = first + tl.cumsum(own) - 1, tl.sum(own)
    padded = tl.cdiv(size, block_m) * block_m
    tl.store(pairs_by_row + places, pairs, own > 0)
    tl.store(pairs_by_row + first + size + pairs, count, size + pairs < padded)
    tl.store(rows + pairs, places, own > 0)
    tl.store(owners + first // block_m + pairs, expert, pairs < padded // block_m)
    tl.store(edges + expert + 1, first + padded)


class _Sorting:
    def __init__(self, ids: Tensor, experts: int, block_m: int) -> None:
        count, zeros = ids.numel(), partial(torch.zeros, dtype=torch.int32, device=ids.device)
        pairs_by_row, owners = zeros(count + experts * block_m) + count, zeros(count // block_m + experts + 1)
        self.rows, self.edges = zeros(ids.shape), zeros(experts + 1)
        self.indexed = {"sorted_ids": pairs_by_row, "expert_ids": owners, "num_tokens_padded": self.edges[-1:]}
        sizes = triton.next_power_of_2(experts + 1), max(256, triton.next_power_of_2(count))
        arguments = ids.int(), pairs_by_row, self.rows, owners, self.edges, count, block_m, *sizes
        self.run = partial(_sort_kernel[(experts,)], *arguments, num_warps=min(32, max(4, sizes[1] // 128)))


def _moe(
    kind: str, fp8_group: int | None, x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor
) -> Call:
    from humming.forward import may_process_input

    experts, pairs, layers = gate_up.shape[0], ids.numel(), [_shared_layer(each, fp8_group) for each in (gate_up, down)]
    gemms, tiles = zip(*(_tuned(layer, pairs, kind) for layer in layers), strict=True)
    sortings = {each: _Sorting(ids, experts, each) for each in (tiles if kind == "indexed" else [1])}
    if kind == "indexed":  # it gathers the tokens, and leaves the results in the pairs' order
        routes = [sortings[tile].indexed | {"top_k": each} for tile, each in zip(tiles, (ids.shape[1], 1), strict=True)]
        rows, first_step = torch.arange(pairs, dtype=torch.int32, device=ids.device), {}
    else:
        routes, rows = [{"expert_layout": sortings[1].edges}] * 2, sortings[1].rows
        first_step = {"layout": "scatter", "scatter_idx": rows}

    def call() -> Tensor:
        for sorting in sortings.values():
            sorting.run()
        y, out = x, torch.empty_like(x)
        for layer, gemm, route, step in zip(layers, gemms, routes, (first_step, _SWIGLU), strict=True):
            y, by_group, by_row = may_process_input(layer.humming_config, y, **step)
            y = gemm(y, input_scale=by_row if by_group is None else by_group, valid_shape_m=pairs, **route)
        combine(y, rows, weights, out)
        return out

    return call


def moe_settings(name: str, fp8_group: int | None = None) -> dict[str, Prepare]:
    return {f"{name}:{kind}": partial(_moe, kind, fp8_group) for kind in ("indexed", "grouped_contiguous")}
