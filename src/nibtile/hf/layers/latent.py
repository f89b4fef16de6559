"""MLA layers. Their `expand_kv` becomes the identity, so the attention function gets the compressed cache."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils import is_tracing

from nibtile import mla
from nibtile.hf.layers.boundaries import LATENT_BOUNDARIES
from nibtile.hf.layers.overrides import (
    is_overridden,
    is_stock,
    override,
    remove_override,
    restore_attention,
    switch_attention,
)
from nibtile.hf.layers.plain import is_linear_map
from nibtile.hf.layers.spans import as_spans, is_spans, outer_bounds, to_dense
from nibtile.runtime.autograd import wants_gradient

KIND = "MLA attention"
IMPLEMENTATION = "nibtile_mla"
_SHORT_PROMPT = 256


def matches(module: Module) -> bool:
    return hasattr(module, "kv_b_proj") and not hasattr(module, "indexer")


def is_changed(module: Module) -> bool:
    return is_overridden(module, "expand_kv", _keep_compressed)


def is_on(layer: Any) -> bool:
    """False once the user has chosen another attention function. A sparse layer's has a longer name."""
    return (layer.config._attn_implementation or "").startswith(IMPLEMENTATION)


def obstacle(layer: Any, takes_sinks: bool = False) -> str | None:
    if not all(hasattr(layer, name) for name in ("expand_kv", "qk_nope_head_dim", "config")):
        return "it expands its keys in a way of its own"
    if (hasattr(layer, "sinks") and not takes_sinks) or getattr(layer.kv_b_proj, "bias", None) is not None:
        return "it has attention sinks, or a bias on its keys"
    if layer.config.output_attentions:  # transformers allows that only with its eager attention
        return "its config asks for attention weights"
    if not is_stock(layer, "expand_kv") and not is_changed(layer):
        return "something else has replaced its expand_kv"
    return None


def change(layer: Any) -> None:
    switch_attention(layer, IMPLEMENTATION)
    override(layer, "expand_kv", _keep_compressed)


def restore(layer: Any) -> None:
    remove_override(layer, "expand_kv", _keep_compressed)
    restore_attention(layer, IMPLEMENTATION)


def _keep_compressed(layer: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return (latent, rope) if is_on(layer) else type(layer).expand_kv(layer, latent, rope)


def _mask(batch_size: int, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """Spans where they say all that the mask does, and else the dense mask."""
    padding, device = options.get("attention_mask"), options.get("device")
    is_causal = options.get("mask_function", causal_mask_function) is causal_mask_function
    if is_causal and options.get("kv_offset", 0) == 0:
        end = torch.full((batch_size,), q_length, device=device) + options.get("q_offset", 0)
        is_square = bool(q_length == kv_length) and q_length > 1
        if padding is None:
            return as_spans(None if is_square else torch.zeros_like(end), end)
        if not is_tracing(padding):
            # Padding on the right needs no bound of its own: only padded queries come after it.
            first, last = outer_bounds(padding)
            if torch.equal(last - first, padding.sum(1)):
                return as_spans(None if is_square and padding.all() else first, end)
    return sdpa_mask(batch_size, q_length, kv_length, **options | {"allow_is_causal_skip": False})


def _attend(
    layer: Any, query: Tensor, latent: Tensor, rope: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    (batch, _, queries, _), keys = query.shape, latent.shape[2]
    seen = _keys_seen(mask, options.get(LATENT_BOUNDARIES, options.get("cu_seq_lens_q")), batch, queries, keys)
    dense_mask = partial(to_dense, mask, queries, keys) if is_spans(mask) else lambda: mask
    return attend(layer, query, latent, rope, seen, dense_mask, **options)


def attend(
    layer: Any,
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    seen: dict[str, Any] | None,
    dense_mask: Callable[[], Tensor | None],
    *,
    scaling: float,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`query` is `[B, H, S, nope + R]`, and the caches `[B, 1, T, features]`. Returns `[B, S, H, v]`.

    `seen` has the operators' arguments for the mask, if there are any. Where the operators cannot give the stock
    layer's result, the keys are expanded as they are there.
    """
    (batch, _, queries, _), sinks = query.shape, options.get("s_aux")
    wants_weights = options.get("output_attentions", layer.config.output_attentions)
    is_packed = seen is not None and "cu_seqlens_q" in seen
    if not _may_absorb(layer, query, latent, rope, sinks) or (
        not is_packed and _is_short_on_a_cpu(query, latent.shape[2])
    ):
        seen = None
    if seen is None or wants_weights or options.get("dropout") or options.get("is_causal") is False:
        key, value = type(layer).expand_kv(layer, latent, rope) if is_changed(layer) else (latent, rope)
        function: Any = _attend_eagerly if wants_weights or sinks is not None else sdpa_attention_forward
        return function(layer, query, key, value, dense_mask(), scaling=scaling, **options)

    nope, heads = layer.qk_nope_head_dim, query.shape[1]
    q, latent, rope = query.transpose(1, 2), latent[:, 0].to(query.dtype), rope[:, 0].to(query.dtype)
    weight = _weight_of(layer.kv_b_proj, latent).unflatten(0, (heads, -1))
    if is_packed:  # one page holds all the sequences
        q, latent, rope = q.flatten(0, 1), latent.flatten(0, 1)[None], rope.flatten(0, 1)[None]
    elif queries == 1:  # `attention` costs the host a tenth of what `prefill` does
        absorbed = q[:, 0, :, :nope].transpose(0, 1).bmm(weight[:, :nope]).transpose(0, 1)[:, None]
        sums = mla.attention(absorbed, q[..., nope:], latent, rope, scale=scaling, **seen)
        return sums[:, 0].transpose(0, 1).bmm(weight[:, nope:].mT).transpose(0, 1)[:, None], None
    out = mla.prefill(
        q[..., :nope], q[..., nope:], latent, rope, kv_b_weight=weight.contiguous(), scale=scaling, **seen
    )
    return out.view(batch, queries, heads, -1), None


def _is_short_on_a_cpu(query: Tensor, keys: int) -> bool:
    """Then transformers' own form is the quicker."""
    if not query.is_cpu or torch.compiler.is_compiling():
        return False
    return keys <= (_SHORT_PROMPT if query.shape[2] == keys else _SHORT_PROMPT // 16)


def _may_absorb(layer: Any, *inputs: Tensor | None) -> bool:
    if not is_changed(layer) or wants_gradient(*inputs, *layer.kv_b_proj.parameters()):
        return False
    return is_linear_map(layer.kv_b_proj)


def _attend_eagerly(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """By the model's own function, which gives the weights too. It adds its mask to the scores."""
    if mask is None:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool)
        mask = mask.tril() if query.shape[2] > 1 and options.get("is_causal") is not False else mask
    if mask.dtype == torch.bool:
        mask = query.new_zeros(()).where(mask, torch.finfo(query.dtype).min)
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, query, key, value, mask, **options)


def _keys_seen(mask: Any, boundaries: Tensor | None, batch: int, queries: int, keys: int) -> dict[str, Any] | None:
    """The operators' arguments for a mask, or None if they cannot express it."""
    if boundaries is not None:
        table = boundaries.new_zeros(len(boundaries) - 1, 1)
        return {
            "lengths": boundaries[1:],
            "first_key": boundaries[:-1],
            "block_table": table,
            "cu_seqlens_q": boundaries,
        }
    if is_spans(mask):
        return {"lengths": mask[-1, 0, 0], "first_key": mask[0, 0, 0] if len(mask) == 2 else None}
    if mask is not None and mask.dtype == torch.bool and mask.shape[1:] == (1, 1, keys) and queries == 1:
        slots = torch.arange(batch * keys, dtype=torch.int32, device=mask.device).view(batch, 1, keys)
        return {"lengths": None, "indices": slots.where(mask[:, 0], -1)}
    return None


def _weight_of(projection: Module, latent: Tensor) -> Tensor:
    """A quantised, adapted or offloaded layer has no weight to read, but its result on the identity is one."""
    if type(projection) is Linear and "forward" not in vars(projection):
        return projection.weight.to(latent.dtype)
    return projection(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)).T.to(latent.dtype)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
