"""FP4 experts, behind vLLM's router and in front of its all-reduce."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from nibtile import fp4
from nibtile.fp4.experts import MAX_EXPERTS
from nibtile.vllm.weights import by_row, store

# vLLM's names. With "_no_mul" there is no gate.
_ACTIVATIONS = {name: name for name in ("silu", "gelu", "gelu_tanh", "relu2")} | {"swigluoai": "clamped_swiglu"}


def options_of(layer: Any) -> dict[str, Any] | None:
    """`fp4.moe`'s, or None if it cannot compute this layer."""
    name, experts = layer.activation.value, layer.local_num_experts
    function = _ACTIVATIONS.get(name.removesuffix("_no_mul"))
    if function is None or layer.swiglu_alpha is not None or layer.swiglu_beta is not None:
        return None
    if (layer.swiglu_limit is not None and name != "silu") or not 1 <= experts <= MAX_EXPERTS:
        return None
    if layer.expert_map is not None:  # This rank's must be a run of them.
        own = (layer.expert_map >= 0).nonzero().flatten().tolist()
        if layer.expert_map[own[0] : own[0] + experts].tolist() != list(range(experts)):
            return None
    options = {"activation": function, "gated": layer.activation.is_gated, "limit": layer.swiglu_limit}
    return options | {"weigh_inputs": layer.apply_router_weight_on_input}


def _gate_first(rows: Tensor) -> Tensor:
    """gpt-oss's gate and up projection take turns along the second axis."""
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


class NibtileExperts:
    """vLLM's log shows this name."""

    def __init__(self, layer: Any, options: dict[str, Any]) -> None:
        self._options = options
        self._first = 0 if layer.expert_map is None else int((layer.expert_map >= 0).nonzero()[0])

    def pack_nvfp4(self, layer: Any, up_scales: Tensor, down_scales: Tensor) -> None:
        """The tensor scales multiply, and are `[E, projections]` and `[E]`. For a NaN the gate's stands in."""
        up_scales = up_scales.where(~up_scales.isnan(), up_scales[:, :1])
        rows, hidden, parts = layer.w13_weight.shape[1], layer.w2_weight.shape[1], up_scales.shape[1]
        scales = by_row(up_scales, [rows // parts] * parts), by_row(down_scales[:, None], [hidden])
        self._slots = [
            store(
                layer,
                name,
                fp4.FP4Tensor(getattr(layer, name).data, getattr(layer, f"{name}_scale").data, "nvfp4", scale),
            )
            for name, scale in zip(("w13_weight", "w2_weight"), scales, strict=True)
        ]

    def pack_gpt_oss(self, layer: Any) -> None:
        up = fp4.FP4Tensor(_gate_first(layer.w13_weight.data), _gate_first(layer.w13_weight_scale.data), "mxfp4")
        down = fp4.FP4Tensor(layer.w2_weight.data, layer.w2_weight_scale.data, "mxfp4")
        self._slots = [store(layer, "w13_weight", up), store(layer, "w2_weight", down)]
        replace_parameter(layer, "w13_bias", _gate_first(layer.w13_bias.data))

    def __call__(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Another rank's experts fall outside 0 to E - 1, and so add nothing."""
        up, down = (slot.weight(layer) for slot in self._slots)
        up_bias, down_bias = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        ids = ids - self._first if self._first else ids
        return fp4.moe(x, up, down, ids, weights, gate_up_bias=up_bias, down_bias=down_bias, **self._options)

    def dry_runs(self, layer: Any) -> tuple[Hashable, Callable[[int], object]]:
        def call(tokens: int) -> Tensor:
            new = layer.w2_weight.new_empty
            x = new((tokens, self._slots[0].shape[2]), dtype=torch.bfloat16)
            return self(layer, x, *(new((tokens, layer.top_k), dtype=each) for each in (torch.int32, torch.float32)))

        return (*self._slots, layer.top_k, *self._options.values()), call
