"""The layers that look back. Each gives the input of the projection of its result."""

from typing import NamedTuple

import torch
from torch import Tensor

from nibtile.gdn.params import Batch, ConvParams, NormParams, Rule, RuleParams
from nibtile.gdn.tiers.cpu import ops as gdn
from nibtile.hf.generation.cpu.cache import HeldCache
from nibtile.hf.generation.cpu.lowering import Lowering, normalise
from nibtile.hf.generation.decoder import Delta, Grouped, Latent
from nibtile.hf.generation.eligible import Unsupported, require
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.attention import attend, rotate_and_append
from nibtile.layers.cpu.rows import scale_and_add
from nibtile.layers.params import History
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.cpu import attention as mla


class Context(NamedTuple):
    step: Lowering
    cache: HeldCache
    turns: Tensor  # [2, B, rotated features / 2]: the cosines and the sines


def mix(layer: Grouped | Latent | Delta, index: int, x: Tensor, context: Context) -> Tensor:
    buffers = context.cache.buffers[index]
    if isinstance(layer, Delta):
        return _gated_delta(layer, x, context.step, *buffers)
    return _latent(layer, x, context, *buffers) if isinstance(layer, Latent) else _grouped(layer, x, context, *buffers)


def _grouped(layer: Grouped, x: Tensor, context: Context, keys: Tensor, values: Tensor) -> Tensor:
    (step, cache, turns), width = context, layer.width
    require(layer.heads.window is None and layer.heads.sinks is None, "it has a sliding window, or sinks")
    heads, key_heads = layer.out.weight.shape[1] // width, layer.k.n // width
    queries = step.rows("q", heads, width * (1 + layer.is_gated))
    k, v = (step.rows(each, key_heads, width) for each in "kv")
    step.project(x, (layer.q, queries.flatten(1)), (layer.k, k.flatten(1)), (layer.v, v.flatten(1)))
    q, out = queries[..., :width], step.rows("attended", heads, width)
    normalise(layer.heads.q_norm, q, q)
    normalise(layer.heads.k_norm, k, k)
    history = History(keys, values, cache.slots, cache.lengths)
    rotate_and_append(q, k, v, turns if layer.heads.rotates else None, history)
    attend(q, history, layer.heads.scale, out)
    if layer.is_gated:
        scale_and_add(out, out, gate=queries[..., width:])
    return out.flatten(1)


def _latent(layer: Latent, x: Tensor, context: Context, latents: Tensor, ropes: Tensor) -> Tensor:
    """Absorbed: each head's queries go into the latent space, and its sums come out of it."""
    (step, cache, turns), heads, nope, weight = context, layer.heads, layer.nope, layer.kv_up.weight
    rank, rope, width = latents.shape[3], ropes.shape[3], layer.kv_up.n // heads - nope
    require(rank + rope <= mla.MOST_FEATURES, "its keys are too wide")
    if not isinstance(weight, Tensor) or layer.kv_up.adapters:
        raise Unsupported("its keys are expanded in another way")
    weight = weight.unflatten(0, (heads, -1))

    q, compressed = step.rows("q", heads, nope + rope), step.rows("compressed", 1, rank + rope)
    if layer.q_down is None:
        step.project(x, (layer.q, q.flatten(1)), (layer.kv, compressed[:, 0]))
    else:
        low = step.rows("low q", layer.q_down.n)
        step.project(x, (layer.q_down, low), (layer.kv, compressed[:, 0]))
        normalise(layer.q_norm, low, low)
        step.project(low, (layer.q, q.flatten(1)))
    (q_nope, q_rope), (new_latent, new_rope) = q.split([nope, rope], 2), compressed.split([rank, rope], 2)
    normalise(layer.kv_norm, new_latent, new_latent)
    history = History(ropes, latents, cache.slots, cache.lengths)
    rotate_and_append(q_rope, new_rope, new_latent, turns, history, layer.order)

    absorbed, sums = (step.rows(name, heads, rank) for name in ("absorbed", "sums"))
    out = step.rows("attended", heads, width)
    dense.transposed_gemv(q_nope, weight[:, :nope], absorbed)
    tensors = absorbed[:, None], q_rope[:, None], latents[:, 0], ropes[:, 0], None, cache.lengths, cache.slots
    mla.attend(AttentionParams(*tensors, None, None, layer.scale, False, False, "slots", sums[:, None], None))
    own_heads = torch.arange(heads, device="cpu").repeat(step.batch)
    dense.chosen_gemv(sums.flatten(0, 1), weight[:, nope:], own_heads, out.flatten(0, 1))
    return out.flatten(1)


def _gated_delta(layer: Delta, x: Tensor, step: Lowering, window: Tensor, state: Tensor) -> Tensor:
    require(len(layer.inputs) > 2, "its recurrent layer's projections are cut by head")
    (_, heads, key_width, width), keys = state.shape, layer.key_heads * layer.key_width
    taps, taps_bias, A_log, dt_bias, norm, activation = layer.recurrence
    mixed, convolved = (step.rows(name, 1, len(taps)) for name in ("mixed", "convolved"))
    gate, out = (step.rows(name, 1, heads, width) for name in ("gate", "recalled"))
    beta, decay = step.rows("beta", 1, heads), step.rows("decay", 1, *dt_bias.shape)
    if layer.raising:
        lows = [step.rows(name, key_width) for name in ("low gate", "low decay")]
        step.project(x, *zip(layer.inputs, (*mixed[:, 0].chunk(3, 1), lows[0], beta[:, 0], lows[1]), strict=True))
        for low, projection, raised in zip(lows, layer.raising, (gate, decay), strict=True):
            step.project(low, (projection, raised.flatten(1)))
    else:
        step.project(x, *zip(layer.inputs, (each.flatten(1) for each in (mixed, gate, beta, decay)), strict=True))
    gdn.conv(ConvParams(mixed, taps, taps_bias, True, Batch(None, window, None, None, convolved, window)))

    q, k, v = convolved.split([keys, keys, heads * width], 2)
    q, k, v = q.unflatten(2, (-1, key_width)), k.unflatten(2, (-1, key_width)), v.unflatten(2, (heads, width))
    rule = Rule(q, k, v, decay, beta, A_log, dt_bias, key_width**-0.5, True, 1)
    gdn.recurrent_rule(RuleParams(rule, False, Batch(None, state, None, None, out, state)))
    gdn.norm(NormParams(out[:, 0], gate[:, 0], norm.weight, norm.eps, activation == "silu", out))
    return out.flatten(1)
