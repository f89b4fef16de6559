"""What the Gluon tiers' expert layers share: which ones they take, and the two GEMVs for a few tokens."""

import torch

from nibtile.fp4.fragments import MAX_K
from nibtile.fp4.params import Layer, MoeParams
from nibtile.layers.ampere.fp4_gemv import fp4_gemv
from nibtile.layers.params import Matrix
from nibtile.layers.triton.gemv import gemv_moe
from nibtile.runtime.tiers import Declined


def declines_experts(layer: Layer) -> Declined | None:
    if layer.up.layout != "fragments" or layer.down.layout != "fragments":
        return Declined("the experts' weights are not packed")
    if max(layer.x.shape[1], layer.up_features) > MAX_K:
        return Declined(f"it needs H and 2 * I of at most {MAX_K}")
    if layer.ids.numel() == 0:
        return Declined("no token has an expert")
    return Declined("x is float32") if layer.x.dtype == torch.float32 else None


def moe_by_gemvs(params: MoeParams) -> None:
    """For an x that `is_in_pairs`."""
    layer, down_bias, _, out = params
    x, ids, weights, activation, width, up, up_bias, down = layer
    first = Matrix.of_operand(up, (layer.experts, layer.up_features, x.shape[1]), up_bias)
    second = Matrix.of_operand(down, (layer.experts, x.shape[1], width), down_bias)
    gemv_moe(fp4_gemv, x, first, second, ids, weights, activation, out)
