"""A prompt goes through the model's own forward, but with its norms, rotary and SwiGLU as one kernel each.

Up to about a thousand tokens the host sets the pace, and those are most of a layer's launches. The modules that change
are shallow copies, so the model itself and its other threads see nothing of it.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nibtile import fp4
from nibtile.fp4.common.activation import swiglu
from nibtile.hf.generation.decoder import Decoder, Grouped, Mlp, Projection
from nibtile.hf.generation.describing import stack_of
from nibtile.hf.generation.eligible import CACHE_NAMES
from nibtile.layers.params import Norm
from nibtile.layers.triton.rotary import rotate
from nibtile.layers.triton.rows import add_and_normalise
from nibtile.runtime.plans import planned


def copy_with(module: Any, **attributes: Any) -> Any:
    """An instance's own attributes come before its children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


def for_prompts(model: Any, decoder: Decoder) -> Any:
    stack, turns, layers = stack_of(model), _Turns(len(decoder.frequencies)), []
    for module, layer in zip(stack.layers, decoder.layers, strict=True):
        parts: dict[str, Any] = {
            "input_layernorm": partial(_normalise, layer.mixer_norm),
            "post_attention_layernorm": partial(_normalise, layer.feed_forward_norm),
        }
        if isinstance(layer.mixer, Grouped):
            parts["self_attn"] = partial(_attend, module.self_attn, layer.mixer, turns)
        if isinstance(layer.feed_forward, Mlp):
            parts["mlp"] = partial(_mlp, module.mlp, layer.feed_forward)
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
    return (
        linear(x, weight, bias) if isinstance(weight, Tensor) else fp4.linear(x, weight, bias, activations=activations)
    )


@planned
def _activated(gate: Tensor, up: Tensor) -> Tensor:
    out, width = gate.new_empty(gate.shape), gate.shape[-1]
    swiglu(gate.view(-1, width), up.view(-1, width), "silu", out.view(-1, width))
    return out


def _mlp(module: Any, layer: Mlp, x: Tensor) -> Tensor:
    gated = _activated(_project(module, "gate_proj", layer.gate, x), _project(module, "up_proj", layer.up, x))
    return _project(module, "down_proj", layer.down, gated)


class _Turns:
    """A forward's cosines and sines, as the kernel takes them. All its layers share them."""

    def __init__(self, angles: int) -> None:
        self._angles, self._last = angles, (None, torch.empty(0))

    def __call__(self, given: Any, batch: int) -> Tensor:
        if given is not self._last[0]:
            both = torch.stack([each[..., : self._angles] for each in given], 2).float()
            self._last = given, both.expand(batch, -1, -1, -1).flatten(0, 1).contiguous()
        return self._last[1]


def _attend(
    module: Any,
    layer: Grouped,
    turns_of: _Turns,
    hidden_states: Tensor,
    position_embeddings: Any,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    (batch, tokens, _), heads, width = hidden_states.shape, layer.heads, layer.width
    caches, turns = [options.pop(each, None) for each in CACHE_NAMES], turns_of(position_embeddings, batch)
    q = _project(module, "q_proj", layer.q, hidden_states).view(batch * tokens, -1, width * (1 + layer.is_gated))
    k = _project(module, "k_proj", layer.k, hidden_states).view(batch * tokens, -1, width)
    turned = rotate(q[..., :width], heads.q_norm, turns, heads.rotates), rotate(k, heads.k_norm, turns, heads.rotates)
    queries, keys, values = (
        each.view(batch, tokens, -1, width).transpose(1, 2)
        for each in (*turned, _project(module, "v_proj", layer.v, hidden_states))
    )
    keys, values = next(each for each in caches if each is not None).update(keys, values, module.layer_idx)
    options |= {"sliding_window": heads.window} | ({} if heads.sinks is None else {"s_aux": heads.sinks})
    eager = sys.modules[type(module).__module__].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    out = attend(module, queries, keys, values, attention_mask, dropout=0.0, scaling=heads.scale, **options)[0]
    out = out.reshape(batch, tokens, -1)
    out = out * q[..., width:].sigmoid().view(out.shape) if layer.is_gated else out
    return _project(module, "o_proj", layer.out, out), None
