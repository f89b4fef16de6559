"""A prompt goes through the model's own forward, but with its norms, rotary, SwiGLU and routing as one kernel each.

Up to about a thousand tokens the host sets the pace, and those are most of a layer's launches. The modules that change
are shallow copies, so the model itself and its other threads see nothing of it.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nibtile.fp4.common.activation import activate_rows
from nibtile.fp4.experts import SILU
from nibtile.hf.generation.decoder import Decoder, Experts, Grouped, Latent, Mlp, Projection
from nibtile.hf.generation.describing import stack_of
from nibtile.hf.generation.eligible import CACHE_NAMES
from nibtile.hf.generation.gpu.feed_forward import grouped_experts
from nibtile.hf.generation.gpu.lowering import linear
from nibtile.hf.layers.overrides import copy_with
from nibtile.layers.params import Matrix, Norm, Router
from nibtile.layers.triton.dense_gemm import dense_gemm
from nibtile.layers.triton.rotary import rotate
from nibtile.layers.triton.routing import route_tokens
from nibtile.layers.triton.rows import add_and_normalise
from nibtile.runtime.plans import planned

# Past this, a layer of dense experts takes an H100 longer than transformers' launches do, and torch's GEMM catches up.
MOST_EXPERT_FLOPS = 4e11


def for_prompts(model: Any, decoder: Decoder) -> Any:
    stack, turns, layers = stack_of(model), _Turns(len(decoder.frequencies)), []
    for module, layer in zip(stack.layers, decoder.layers, strict=True):
        parts: dict[str, Any] = {
            "input_layernorm": partial(_normalise, layer.mixer_norm),
            "post_attention_layernorm": partial(_normalise, layer.feed_forward_norm),
        }
        if isinstance(layer.mixer, (Grouped, Latent)):
            parts["self_attn"] = partial(_attend, module.self_attn, layer.mixer, turns)
        name = "mlp" if "mlp" in module._modules else "block_sparse_moe"
        forward: Any = _mlp if isinstance(layer.feed_forward, Mlp) else _experts
        parts[name] = partial(forward, module._modules[name], layer.feed_forward)
        layers.append(copy_with(module, **parts))
    changed = copy_with(stack, layers=layers)
    return copy_with(model, model=changed if stack is model.model else copy_with(model.model, language_model=changed))


def _normalise(norm: Norm, x: Tensor) -> Tensor:
    return add_and_normalise(x.reshape(-1, x.shape[-1]).contiguous(), norm)[1].view(x.shape)


def _project(parent: Any, name: str, projection: Projection, x: Tensor) -> Tensor:
    """Calling the module would cost the host half as much again."""
    weight, bias, activations, adapters = projection
    if adapters:
        return parent._modules[name](x)
    return linear(x, weight, bias, activations)


@planned
def _activated(gate: Tensor, up: Tensor) -> Tensor:
    out, width = gate.new_empty(gate.shape), gate.shape[-1]
    activate_rows(gate.view(-1, width), up.view(-1, width), SILU, out.view(-1, width))
    return out


def _mlp(module: Any, layer: Mlp, x: Tensor) -> Tensor:
    gated = _activated(_project(module, "gate_proj", layer.gate, x), _project(module, "up_proj", layer.up, x))
    return _project(module, "down_proj", layer.down, gated)


@planned
def _routed(x: Tensor, weight: Tensor, bias: Tensor | None, router: Router) -> tuple[Tensor, Tensor]:
    ids, weights = (x.new_empty((len(x), router.choices), dtype=each) for each in (torch.int32, torch.float32))
    dense_gemm(x, [Matrix.of(weight, bias)], logits := weights.new_empty(len(x), len(weight)))
    route_tokens(logits, router, ids, weights)
    return ids, weights


def _experts(module: Any, layer: Experts, x: Tensor) -> Tensor | tuple[Tensor, None]:
    rows, parts = x.flatten(0, 1), module._modules
    ids, weights = _routed(rows, *layer.logits[:2], layer.router)  # type: ignore[arg-type]
    if isinstance(down := layer.down.weight, Tensor) and 6 * ids.numel() * down.shape[1:].numel() > MOST_EXPERT_FLOPS:
        out = module.experts(rows, ids.long(), weights.to(x.dtype))
    else:
        out = grouped_experts(layer, rows, ids, weights)
    if layer.shared is not None:
        shared = _mlp(parts.get("shared_experts", parts.get("shared_expert")), layer.shared, rows)
        if layer.shared_gate is not None:
            shared *= _project(module, "shared_expert_gate", layer.shared_gate, rows).sigmoid()
        out += shared
    return (out.view(x.shape), None) if type(module).__name__ == "GptOssMLP" else out.view(x.shape)


class _Turns:
    """A forward's cosines and sines, as the kernel takes them. All its layers share them."""

    def __init__(self, angles: int) -> None:
        self._angles, self._last = angles, (None, torch.empty(0))

    def __call__(self, given: Any, x: Tensor) -> Tensor:
        """With none `given`, they turn nothing."""
        if given is None and len(self._last[1]) != x.shape[0] * x.shape[1]:
            both = x.new_zeros(x.shape[0] * x.shape[1], 2, self._angles, dtype=torch.float32)
            both[:, 0] = 1
            self._last = None, both
        if given is not self._last[0]:
            parts = (given.real, given.imag) if isinstance(given, Tensor) else given  # DeepSeek-V2's are complex
            both = torch.stack([each[..., : self._angles] for each in parts], 2).float()
            self._last = given, both.expand(len(x), -1, -1, -1).flatten(0, 1).contiguous()
        return self._last[1]


def _attend(
    module: Any,
    layer: Grouped | Latent,
    turns_of: _Turns,
    hidden_states: Tensor,
    attention_mask: Any,
    position_embeddings: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    (batch, tokens, _), x, gate = hidden_states.shape, hidden_states.flatten(0, 1), None
    caches, turns = [options.pop(each, None) for each in CACHE_NAMES], turns_of(position_embeddings, hidden_states)
    if isinstance(layer, Grouped):
        parts, gate = _grouped_heads(module, layer, x, turns)
        options |= {"scaling": layer.heads.scale, "sliding_window": layer.heads.window}
        options |= {} if layer.heads.sinks is None else {"s_aux": layer.heads.sinks}
    else:
        parts, options["scaling"] = _latent_heads(module, layer, x, turns), layer.scale
    queries, *pair = (each.view(batch, tokens, *each.shape[1:]).transpose(1, 2) for each in parts)
    pair = next(each for each in caches if each is not None).update(*pair, module.layer_idx)
    pair = module.expand_kv(*pair) if isinstance(layer, Latent) else pair
    eager = sys.modules[type(module).__module__].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    out = attend(module, queries, *pair, attention_mask, dropout=0.0, **options)[0].reshape(batch, tokens, -1)
    return _project(module, "o_proj", layer.out, out if gate is None else out * gate.sigmoid().view(out.shape)), None


def _grouped_heads(module: Any, layer: Grouped, x: Tensor, turns: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """The queries, keys and values as `[tokens, heads, width]`, and the result's gate."""
    heads, width = layer.heads, layer.width
    q = _project(module, "q_proj", layer.q, x).view(len(x), -1, width * (1 + layer.is_gated))
    k = _project(module, "k_proj", layer.k, x).view(len(x), -1, width)
    v = _project(module, "v_proj", layer.v, x).view(len(x), -1, width)
    turned = rotate(q[..., :width], heads.q_norm, turns, heads.rotates), rotate(k, heads.k_norm, turns, heads.rotates)
    return [*turned, v], q[..., width:] if layer.is_gated else None


def _latent_heads(module: Any, layer: Latent, x: Tensor, turns: Tensor) -> list[Tensor]:
    """The queries, the latents and the keys' rotary part."""
    if layer.q_down is None:
        q = _project(module, "q_proj", layer.q, x)
    else:
        low = add_and_normalise(_project(module, "q_a_proj", layer.q_down, x), layer.q_norm)[1]
        q = _project(module, "q_b_proj", layer.q, low)
    compressed = _project(module, "kv_a_proj_with_mqa", layer.kv, x)
    return list(_turned_latents(q.view(len(x), layer.heads, -1), compressed, layer.kv_norm, turns, layer.order))


@planned
def _turned_latents(q: Tensor, compressed: Tensor, norm: Norm, turns: Tensor, order: str) -> tuple[Tensor, ...]:
    rope = 2 * turns.shape[2]
    q_rope, key = (rotate(each[..., -rope:], None, turns, True, order) for each in (q, compressed[:, None]))
    return torch.cat([q[..., :-rope], q_rope], 2), add_and_normalise(compressed[:, :-rope], norm)[1][:, None], key
