"""One query's ordinary attention over a static cache, by MLA's kernel.

PyTorch's own gives each head one block of threads, first copies grouped keys for every head, and reads the cache's
unfilled end. MLA's kernel splits the keys over the whole GPU. It scores by latent and rope features and sums the
latents, so with values for latents, zeros for their queries and keys for the rope features, it is ordinary
attention.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from nibtile import mla
from nibtile.hf.layers.spans import outer_bounds

IMPLEMENTATION = "nibtile_decode"


def suits(model: Any) -> bool:
    """Whether this computes what the model's own choice does. Those with sinks have only "eager" to choose."""
    config = model.config.get_text_config()
    if not model.get_decoder()._can_set_attn_implementation() or getattr(config, "attn_logit_softcapping", None):
        return False
    has_sinks = any(hasattr(each, "sinks") for each in model.modules())
    return config._attn_implementation == ("eager" if has_sinks else "sdpa")


def _mask(config: Any, **options: Any) -> Tensor:
    """The dense mask, which also carries each key head's span. A layer that alters the mask thereby drops those."""
    mask: Any = sdpa_mask(**options | {"allow_is_causal_skip": False})
    if mask.shape[:3] == (1, 1, 1) and not options.get("use_vmap"):  # causal, sliding and chunked masks have no holes
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        mask.spans = [each.int().repeat(heads) for each in outer_bounds(mask[0, 0])]
    return mask


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float | None = None, **options: Any
) -> tuple[Tensor, None]:
    spans, sinks, heads = getattr(mask, "spans", None), options.get("s_aux"), key.shape[1]
    if spans is None or len(spans[0]) != heads or options.get("position_bias") is not None:
        if sinks is not None:
            raise NotImplementedError(f"{type(layer).__name__} has attention sinks, and a mask that is not a span")
        return sdpa_attention_forward(layer, query, key, value, mask, scaling=scaling, **options)
    groups = query.reshape(heads, 1, -1, query.shape[3])  # each key head is a request
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    tensors = groups.new_zeros(*groups.shape[:3], value.shape[3]), groups, value[0], key[0], spans[1]
    if sinks is None:
        out = mla.attention(*tensors, scale=scale, first_key=spans[0])
    else:  # a sink is one more score, whose value is zero
        out, lse = mla.attention(*tensors, scale=scale, first_key=spans[0], return_lse=True)
        out = (out * torch.sigmoid(lse - sinks.view(lse.shape))[..., None]).to(out.dtype)
    return out.view(1, 1, -1, value.shape[3]), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
