"""Gated delta layers, KDA's too. One forward serves every family: they differ in their projections and their gate."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nibtile import gdn
from nibtile.hf.layers.overrides import Mixin, is_stock
from nibtile.hf.layers.plain import is_unhooked
from nibtile.runtime.autograd import wants_gradient

KIND = "gated delta rule"
LAYOUTS = (
    {"conv1d", "norm", "out_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"},  # Qwen3.5
    {"conv1d", "norm", "out_proj", "in_proj_qkvz", "in_proj_ba"},  # Qwen3-Next
    {"conv1d", "o_norm", "o_proj", "q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj"},  # OLMo Hybrid
)
_KDA = {"conv1d", "o_norm", "o_proj", "q_proj", "k_proj", "v_proj", "b_proj", "forget_gate"}
KDA_LAYOUTS = _KDA | {"g_a_proj", "g_b_proj"}, _KDA | {"g_proj"}  # Kimi-Linear and GLM-5-Next; Bailing
# By name, since the rule computes their activation in their place.
_FORGET_GATES = "KimiLinearForgetGate", "Glm5NextTextForgetGate", "BailingHybridForgetGate"
_RECURRENT_TOKENS = 4  # up to here the recurrent kernel is the quicker, and costs the host far less


def matches(module: Module) -> bool:
    return ("Delta" in type(module).__name__ or is_kda(module)) and hasattr(module, "conv1d")


def is_kda(layer: Module) -> bool:
    return "forget_gate" in layer._modules


def is_changed(module: Module) -> bool:
    return isinstance(module, _OnNibtile)


def obstacle(layer: Any) -> str | None:
    layouts, parameters = (KDA_LAYOUTS, set()) if is_kda(layer) else (LAYOUTS, {"A_log", "dt_bias"})
    if set(layer._modules) not in layouts or set(layer._parameters) != parameters:
        return "it has parts that nibtile does not know"
    norm = _output_parts(layer)[0]
    if not type(norm).__name__.endswith("RMSNormGated") or not hasattr(norm, "variance_epsilon"):
        return f"its norm is a {type(norm).__name__}"
    if layer.activation not in ("silu", "swish") or norm.activation not in ("silu", "swish", "sigmoid"):
        return f"its activations are {layer.activation} and {norm.activation}"
    key_width, _, value_width = _head_sizes(layer)
    if key_width > 256 or value_width > 1024 or layer.conv_kernel_size > 16:
        return "its heads or its convolution are wider than the operators take"
    if any(getattr(getattr(part, "_hf_hook", None), "offload", False) for part in (layer.conv1d, norm)):
        return "its weights are offloaded"
    if not is_stock(layer, "forward"):
        return "something else has replaced its forward"
    return None


def change(layer: Module) -> None:
    _OnNibtile.add_to(layer)


def restore(layer: Module) -> None:
    _OnNibtile.remove_from(layer)


class _OnNibtile(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _forward(self, *args, **kwargs)


def _output_parts(layer: Any) -> tuple[Any, Module]:
    return (layer.o_norm, layer.o_proj) if hasattr(layer, "o_norm") else (layer.norm, layer.out_proj)


def _project(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
    """q, k and v side by side, the output's gate, the raw beta, and g with the rule's options for it."""
    if hasattr(layer, "in_proj_qkv"):
        parts = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    elif hasattr(layer, "in_proj_qkvz"):
        *qkv, gate, beta, decay = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
        parts = torch.cat([each.flatten(2) for each in qkv], 2), gate, beta, decay
    else:
        mixed = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
        gate = layer.g_proj(x) if hasattr(layer, "g_proj") else layer.g_b_proj(layer.g_a_proj(x))
        if is_kda(layer):
            return mixed, gate, layer.b_proj(x), *_channel_gate(layer.forget_gate, x)
        parts = mixed, gate, layer.b_proj(x), layer.a_proj(x)
    return *parts, _raw_gate(layer)


def _raw_gate(owner: Any) -> dict[str, Any]:
    return {"use_gate_in_kernel": True, "A_log": owner.A_log, "dt_bias": owner.dt_bias}


def _channel_gate(gate: Any, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A module that is hooked, wrapped, offloaded or of another kind gives its own finished gate."""
    kind, is_offloaded = type(gate), getattr(getattr(gate, "_hf_hook", None), "offload", False)
    is_known = kind.__name__ in _FORGET_GATES and kind.__module__.startswith("transformers.")
    if not (is_known and is_unhooked(gate)) or is_offloaded:
        return gate(x), {}
    raw = gate.f_proj(x) if hasattr(gate, "f_proj") else gate.f_b_proj(gate.f_a_proj(x))
    bound = gate.lower_bound if getattr(gate, "safe_gate", False) else getattr(gate, "safe_gate_lower_bound", None)
    return raw.unflatten(2, (-1, gate.head_dim)), _raw_gate(gate) | {"lower_bound": bound}


def _forward(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **options: Any
) -> Tensor:
    cache, index = options.pop("cache_params", cache), layer.layer_idx  # the cache's older name
    if hasattr(cache, "get_recurrent_states_to_keep") and cache.get_recurrent_states_to_keep(index):
        # Assisted generation wants a state for each drafted token, in transformers' own lists.
        return layer.stock_class.forward(layer, hidden_states, cache, attention_mask, **options)
    shape, boundaries = hidden_states.shape, options.get("cu_seq_lens_q")
    x = hidden_states if attention_mask is None else hidden_states * attention_mask[..., None].to(hidden_states.dtype)
    mixed, gate, beta, decay, gating = _project(layer, x)  # first, since each row may have an adapter of its own
    if boundaries is not None:
        mixed, beta, decay = (each.flatten(0, 1)[None] for each in (mixed, beta, decay))

    kept = cache.layers[index] if cache is not None and cache.has_previous_state(index, state_idx=0) else None
    taps = layer.conv_kernel_size
    window, state, is_pool = None, None, False
    if kept is not None:
        window, state = _last_inputs(kept.conv_states[0], taps), kept.recurrent_states[0]
        if torch.is_grad_enabled() and _is_trained(layer, gating, mixed, beta, decay, window, state):
            window, state = window.clone(), state.clone()  # the cache overwrites them, and a backward needs them
        else:
            is_pool = not kept.record_past
    convolved, _ = gdn.causal_conv1d(
        mixed,
        layer.conv1d.weight[:, 0],
        layer.conv1d.bias,
        activation="silu",
        initial_state=window,
        cu_seqlens=boundaries,
    )
    if cache is not None:
        cache.update_conv_state(mixed.mT, index, conv_kernel_size=taps)

    keys = layer.qkv_dim if is_kda(layer) else layer.key_dim
    q, k, v = convolved.tensor_split([keys, 2 * keys], 2)
    q, k, v = (each.unflatten(2, (-1, size)) for each, size in zip((q, k, v), _head_sizes(layer), strict=True))
    arguments = gating | {
        "g": decay,
        "beta": beta,
        "use_beta_sigmoid_in_kernel": True,
        "use_qk_l2norm_in_kernel": True,
        "allow_neg_eigval": getattr(layer, "allow_neg_eigval", False),
        "initial_state": state,
        "cu_seqlens": boundaries,
    }
    chunked: Any = gdn.chunk_kda if is_kda(layer) else gdn.chunk_gated_delta_rule
    recurrent: Any = gdn.fused_recurrent_kda if is_kda(layer) else gdn.fused_recurrent_gated_delta_rule
    is_brief = q.shape[1] <= _RECURRENT_TOKENS
    if is_brief and is_pool:
        slots = torch.arange(len(q), dtype=torch.int32, device=q.device)  # the cache is a pool, updated in place
        out, _ = recurrent(q, k, v, **arguments, state_indices=slots)
    else:
        out, state = (recurrent if is_brief else chunked)(q, k, v, **arguments, output_final_state=cache is not None)
        if cache is not None:
            cache.update_recurrent_state(state, index)

    norm, projection = _output_parts(layer)
    gate = gate.reshape(out.shape)
    if type(norm).__name__.endswith("RMSNormGated") and is_unhooked(norm):
        out = gdn.gated_rms_norm(out, gate, norm.weight, eps=norm.variance_epsilon, activation=norm.activation)
    else:  # it has since been hooked or wrapped
        out = norm(out.flatten(0, 2), gate.flatten(0, 2))
    return projection(out.reshape(*shape[:2], -1))


def _is_trained(layer: Any, gating: dict[str, Any], *inputs: Tensor) -> bool:
    """Whether a gradient will pass through the convolution or the rule."""
    return wants_gradient(*inputs, layer.conv1d.weight, layer.conv1d.bias, gating.get("A_log"), gating.get("dt_bias"))


def _head_sizes(layer: Any) -> tuple[int, int, int]:
    key, value = (layer.head_dim, layer.head_dim) if is_kda(layer) else (layer.head_k_dim, layer.head_v_dim)
    return key, key, value


def _last_inputs(window: Tensor, taps: int) -> Tensor:
    """A cache that records its past holds all the inputs so far, which may be more or fewer than `taps`."""
    return window if window.shape[2] == taps else torch.nn.functional.pad(window, (taps - window.shape[2], 0))
