"""An expert layer made of Humming's GEMMs.

Humming leaves the sorting by expert and the weighted sum to its caller. The first is one kernel here, and the second is
nibtile's own.
"""

from functools import lru_cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibtile.bench.peers.humming import layer_of, tuned
from nibtile.bench.timing import Call, Prepare
from nibtile.fp4 import FP4Tensor
from nibtile.fp4.common.combine import combine

_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}
_shared_layer = lru_cache(2)(layer_of)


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
    gemms, tiles = zip(*(tuned(layer, pairs, kind) for layer in layers), strict=True)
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
