"""An expert layer: gather each expert's tokens, and run them through its two GEMMs in float32."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from nibtile.fp4.experts import token_passes
from nibtile.fp4.params import FP4Operand, MoeBackwardParams, MoeParams
from nibtile.fp4.tiers.torch.activation import activate, slopes
from nibtile.fp4.tiers.torch.fp8 import fp8_rows
from nibtile.fp4.tiers.torch.gemm import dgrad_gemm, gemm
from nibtile.runtime.integers import ceil_div


def moe(params: MoeParams) -> None:
    layer, down_bias, activations, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    experts, hidden, choices = layer.experts, x.shape[1], ids.shape[1]
    if ids.numel() == 0:
        out.zero_()
        return
    for part in token_passes(ids, hidden, width, 4):
        tokens, chosen = x[part], ids[part].flatten().long()
        routed = (chosen >= 0) & (chosen < experts)
        results = x.new_empty((len(chosen) + 1, hidden), dtype=torch.float32)  # the last row takes what is not wanted
        for expert, pairs in (exact_groups if x.is_cpu else _padded_groups)(chosen.where(routed, experts), experts):
            a, fp8 = tokens[(pairs // choices).clamp(max=len(tokens) - 1)], activations == "fp8"
            gated = activate(_project(a, up, up_bias, expert, layer.up_features, fp8), activation)
            results[pairs] = _project(gated.to(x.dtype) if fp8 else gated, down, down_bias, expert, hidden, fp8)
        terms = results[:-1].mul_(weights[part].reshape(-1, 1)).masked_fill_(~routed[:, None], 0)
        out[part] = terms.view(len(tokens), choices, hidden).sum(1)


def moe_backward(params: MoeBackwardParams) -> None:
    layer, d_out, d_x, d_weights, d_up_bias = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    experts, hidden, choices = layer.experts, x.shape[1], ids.shape[1]
    if d_up_bias is not None:
        d_up_bias.zero_()
    if ids.numel() == 0:
        d_x.zero_()
        return
    for part in token_passes(ids, hidden, width, 4):
        chosen, strengths = ids[part].flatten().long(), weights[part].flatten()
        routed = (chosen >= 0) & (chosen < experts)
        d_rows, d_strengths = (x.new_zeros((len(chosen) + 1, size), dtype=torch.float32) for size in (hidden, 1))
        for expert, pairs in (exact_groups if x.is_cpu else _padded_groups)(chosen.where(routed, experts), experts):
            inside = pairs.clamp(max=len(chosen) - 1)
            both = _project(x[part][inside // choices], up, up_bias, expert, layer.up_features)
            d_gated = _project_back(d_out[part][inside // choices].float(), down, expert, width)
            d_strengths[pairs] = (d_gated * activate(both, activation)).sum(1, keepdim=True)
            d_both = (slopes(both, activation) * (d_gated * strengths[inside, None])[:, None]).flatten(1)
            d_rows[pairs] = _project_back(d_both, up, expert, hidden)
            if d_up_bias is not None:
                d_up_bias[expert] += d_both.where((pairs == inside)[:, None], 0).sum(0)
        d_x[part] = d_rows[:-1].view(len(chosen) // choices, choices, hidden).sum(1)
        d_weights[part] = d_strengths[:-1].view(-1, choices)


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs' numbers in the order of their experts, and where each expert's begin."""
    ordered, pairs = ids.sort(stable=True)
    return pairs, torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device))


def exact_groups(ids: Tensor, experts: int) -> Iterator[tuple[slice | Tensor, Tensor]]:
    """Experts, each as an index that keeps its axis, with the numbers of the pairs that chose it."""
    pairs, edges = _sort(ids, experts)
    for expert, (start, end) in enumerate(pairwise(edges.tolist())):
        if end > start:
            yield slice(expert, expert + 1), pairs[start:end]


def _padded_groups(ids: Tensor, experts: int) -> Iterator[tuple[slice | Tensor, Tensor]]:
    """The same without waiting for the device: as many tiles as any routing needs, padded with a pair past the last."""
    (pairs, edges), size = _sort(ids, experts), ceil_div(len(ids), experts)
    tile_counts = (edges.diff() + size - 1) // size
    tile_ends = tile_counts.cumsum(0)
    tiles = torch.arange(min(len(ids), len(ids) // size + experts), device=ids.device)[:, None]
    owners = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=experts - 1)
    rows = edges[owners] + (tiles - (tile_ends - tile_counts)[owners]) * size + torch.arange(size, device=ids.device)
    return zip(owners, pairs[rows.clamp(max=len(ids) - 1)].where(rows < edges[owners + 1], len(ids)), strict=True)


def _operand(weight: FP4Operand, expert: slice | Tensor) -> FP4Operand:
    codes, scales, format, layout, scale = weight
    if scale is not None and scale.ndim:
        scale = scale[expert][0]
    return FP4Operand(codes[expert][0], scales[expert][0], format, layout, scale)


def _project_back(a: Tensor, weight: FP4Operand, expert: slice | Tensor, k: int) -> Tensor:
    out = a.new_empty((len(a), k))
    dgrad_gemm(a, _operand(weight, expert), out)
    return out


def _project(
    a: Tensor, weight: FP4Operand, bias: Tensor | None, expert: slice | Tensor, features: int, fp8: bool = False
) -> Tensor:
    def read_a(rows: slice) -> tuple[Tensor, Tensor | None]:
        return fp8_rows(a[rows]) if fp8 else (a[rows].float(), None)

    out = a.new_empty((len(a), features), dtype=torch.float32)
    gemm(read_a, _operand(weight, expert), a.shape[1], None if bias is None else bias[expert][0], out, fp8)
    return out
