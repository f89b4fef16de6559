"""The layers that look back. Each gives the layer that projects its result, and that layer's input."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear

from nibtile.gdn.params import Batch, ConvParams, NormParams, Rule, RuleParams
from nibtile.gdn.tiers.cpu import ops as gdn
from nibtile.hf.generation.cpu.cache import HeldCache
from nibtile.hf.generation.cpu.eligible import check_part, check_stock, check_unhooked, checked, require
from nibtile.hf.generation.cpu.lowering import Lowering
from nibtile.hf.layers import delta, latent
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.attention import History, attend, rotate_and_append
from nibtile.layers.cpu.rows import scale_and_add
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.cpu import attention as mla


class Context(NamedTuple):
    step: Lowering
    cache: HeldCache
    turns: Tensor  # [2, B, rotated features / 2]: the cosines and the sines


def mix(layer: Any, index: int, x: Tensor, context: Context) -> tuple[Any, Tensor]:
    mixer = layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn
    require(getattr(mixer, "layer_idx", None) == index, f"layer {index} has another's attention")
    if hasattr(layer, "linear_attn"):
        return _gated_delta(mixer, x, context.step, *context.cache.buffers[index])
    check_part(mixer, "Attention")
    require(not (mixer.training and mixer.attention_dropout), "its attention has dropout")
    return (_latent if latent.matches(mixer) else _grouped)(mixer, x, context, *context.cache.buffers[index])


def _grouped(layer: Any, x: Tensor, context: Context, keys: Tensor, values: Tensor) -> tuple[Any, Tensor]:
    (step, cache, turns), width = context, layer.head_dim
    key_heads, is_gated = keys.shape[1], type(layer).__name__.startswith("Qwen3_5")
    heads = key_heads * layer.num_key_value_groups
    require(keys.shape == values.shape == (step.batch, key_heads, cache.capacity, width), "its cache has another size")
    require(2 * turns.shape[2] <= width, "its rotation has another size")
    queries, (k, v) = (
        step.rows("q", heads, width * (1 + is_gated)),
        (step.rows(each, key_heads, width) for each in "kv"),
    )
    step.project(x, (layer.q_proj, queries.flatten(1)), (layer.k_proj, k.flatten(1)), (layer.v_proj, v.flatten(1)))
    q, out = queries[..., :width], step.rows("attended", heads, width)
    if "q_norm" in layer._modules:
        step.normalise(layer.q_norm, q, q)
        step.normalise(layer.k_norm, k, k)
    history = History(keys, values, cache.slots, cache.lengths)
    rotate_and_append(q, k, v, turns if getattr(layer, "use_rope", True) else None, history)
    attend(q, history, layer.scaling, out)
    if is_gated:
        scale_and_add(out, out, gate=queries[..., width:])
    return layer.o_proj, out.flatten(1)


def _latent(layer: Any, x: Tensor, context: Context, latents: Tensor, ropes: Tensor) -> tuple[Any, Tensor]:
    """Absorbed: each head's queries go into the latent space, and its sums come out of it."""
    (step, cache, turns), heads, nope = context, layer.num_heads, layer.qk_nope_head_dim
    rank, rope, width = layer.kv_lora_rank, layer.qk_rope_head_dim, layer.v_head_dim
    require(latent.is_changed(layer) and type(layer.kv_b_proj) is Linear, "its keys are expanded in another way")
    check_stock(layer.kv_b_proj)
    require(layer.kv_b_proj.bias is None and rank + rope <= mla.MOST_FEATURES, "its keys have a bias, or are too wide")
    sizes = [(step.batch, 1, cache.capacity, each) for each in (rank, rope)]
    require([latents.shape, ropes.shape] == sizes and rope == 2 * turns.shape[2], "its cache has another size")
    weight = checked(layer.kv_b_proj.weight, heads * (nope + width), rank).unflatten(0, (heads, -1))

    q, compressed = step.rows("q", heads, nope + rope), step.rows("compressed", 1, rank + rope)
    if layer.q_lora_rank is None:
        step.project(x, (layer.q_proj, q.flatten(1)), (layer.kv_a_proj_with_mqa, compressed[:, 0]))
    else:
        low = step.rows("low q", layer.q_lora_rank)
        step.project(x, (layer.q_a_proj, low), (layer.kv_a_proj_with_mqa, compressed[:, 0]))
        step.normalise(layer.q_a_layernorm, low, low)
        step.project(low, (layer.q_b_proj, q.flatten(1)))
    (q_nope, q_rope), (new_latent, new_rope) = q.split([nope, rope], 2), compressed.split([rank, rope], 2)
    step.normalise(layer.kv_a_layernorm, new_latent, new_latent)
    is_v2 = type(layer).__name__.startswith("DeepseekV2")
    order = "pairs" if is_v2 else "pairs to halves" if layer.config.rope_interleave else "halves"
    rotate_and_append(q_rope, new_rope, new_latent, turns, History(ropes, latents, cache.slots, cache.lengths), order)

    absorbed, sums, out = (
        step.rows("absorbed", heads, rank),
        step.rows("sums", heads, rank),
        step.rows("attended", heads, width),
    )
    dense.transposed_gemv(q_nope, weight[:, :nope], absorbed)
    tensors = absorbed[:, None], q_rope[:, None], latents[:, 0], ropes[:, 0], None, cache.lengths, cache.slots
    mla.attend(AttentionParams(*tensors, None, None, layer.scaling, False, False, "slots", sums[:, None], None))
    own_heads = torch.arange(heads, device="cpu").repeat(step.batch)
    dense.chosen_gemv(sums.flatten(0, 1), weight[:, nope:], own_heads, out.flatten(0, 1))
    return layer.o_proj, out.flatten(1)


def _gated_delta(layer: Any, x: Tensor, step: Lowering, window: Tensor, state: Tensor) -> tuple[Any, Tensor]:
    require(
        delta.is_changed(layer) and set(layer._modules) == delta.LAYOUTS[0], "its recurrent layer is of another kind"
    )
    check_unhooked(layer)
    check_part(layer.norm, "RMSNormGated")
    heads, key_width, width = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    channels, taps = 2 * layer.key_dim + heads * width, layer.conv_kernel_size
    sizes = (step.batch, channels, taps), (step.batch, heads, key_width, width)
    require(
        (window.shape, state.shape) == sizes and heads % (layer.key_dim // key_width) == 0, "its cache has another size"
    )

    mixed, convolved = (step.rows(name, 1, channels) for name in ("mixed", "convolved"))
    gate, out = (step.rows(name, 1, heads, width) for name in ("gate", "recalled"))
    beta, decay = (step.rows(name, 1, heads) for name in ("beta", "decay"))
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    step.project(x, *zip(projections, (each.flatten(1) for each in (mixed, gate, beta, decay)), strict=True))
    weight, bias = checked(layer.conv1d.weight, channels, 1, taps)[:, 0], layer.conv1d.bias
    bias = None if bias is None else checked(bias, channels)
    gdn.conv(ConvParams(mixed, weight, bias, True, Batch(None, window, None, None, convolved, window)))

    q, k, v = convolved.split([layer.key_dim, layer.key_dim, heads * width], 2)
    q, k, v = q.unflatten(2, (-1, key_width)), k.unflatten(2, (-1, key_width)), v.unflatten(2, (heads, width))
    rule = Rule(
        q, k, v, decay, beta, checked(layer.A_log, heads), checked(layer.dt_bias, heads), key_width**-0.5, True, 1
    )
    gdn.recurrent_rule(RuleParams(rule, False, Batch(None, state, None, None, out, state)))
    norm, is_silu = layer.norm, layer.norm.activation != "sigmoid"
    gdn.norm(NormParams(out[:, 0], gate[:, 0], checked(norm.weight, width), norm.variance_epsilon, is_silu, out))
    return layer.out_proj, out.flatten(1)
