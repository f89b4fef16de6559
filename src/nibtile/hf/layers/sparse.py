"""Sparse MLA layers. They are changed as dense ones are, and the attention function also gets the chosen keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface

from nibtile.hf.layers import indexers, latent
from nibtile.hf.layers.overrides import override, remove_override
from nibtile.hf.layers.spans import is_spans

KIND = "sparse MLA attention"
# transformers turns the chosen keys into a dense mask, unless the attention function's name has "flash" in it.
_IMPLEMENTATION = f"{latent.IMPLEMENTATION}_sparse_like_flash"
_LAYERS = "DeepseekV32Attention", "GlmMoeDsaAttention", "AXK2Attention", "HYV4Attention", "Glm5NextTextAttention"
_OWN_MASK = "build_attention_mask_from_topk"


class _LayerConfig:
    """The model's config, as a layer sees it. The model itself must not take that name for FlashAttention."""

    def __init__(self, config: Any) -> None:
        self.__dict__["stock"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # asked while a copy is still empty
            raise AttributeError(name)
        value = getattr(self.stock, name)
        return _IMPLEMENTATION if name == "_attn_implementation" and value == latent.IMPLEMENTATION else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)


def matches(module: Module) -> bool:
    """`generate` asks this of every module, and a Module is slow to say that it lacks an attribute."""
    return "kv_b_proj" in module._modules and hasattr(module, "indexer")


def is_changed(module: Module) -> bool:
    return isinstance(vars(module).get("config"), _LayerConfig)


def is_on(module: Any) -> bool:
    return is_changed(module) and latent.is_changed(module) and latent.is_on(module)


def obstacle(layer: Any) -> str | None:
    if type(layer).__name__ not in _LAYERS:
        return "it is sparse attention of another kind"
    return latent.obstacle(layer, takes_sinks=True) or (layer.indexer and indexers.obstacle(layer.indexer))


def change(layer: Any) -> None:
    latent.change(layer)
    if not is_changed(layer):
        layer.config = _LayerConfig(layer.config)
    if layer.indexer is not None:
        indexers.change(layer.indexer)
    if hasattr(layer, _OWN_MASK):
        override(layer, _OWN_MASK, _indices_for_mask)


def restore(layer: Any) -> None:
    layer.config = layer.config.stock
    latent.restore(layer)
    remove_override(layer, _OWN_MASK, _indices_for_mask)
    if layer.indexer is not None:
        indexers.restore(layer.indexer)


def _indices_for_mask(layer: Any, topk_indices: Tensor, **others: Any) -> Tensor:
    """GLM-5-Next before transformers 5.26 gives its attention function only a mask."""
    return topk_indices if latent.is_on(layer) else getattr(type(layer), _OWN_MASK)(layer, topk_indices, **others)


def as_slots(indices: Tensor, keys: int) -> Tensor:
    """From positions `[B, S, k]`, in a cache of `[B, keys]`."""
    if len(indices) == 1:
        return indices
    firsts = torch.arange(len(indices), dtype=indices.dtype, device=indices.device) * keys
    return (indices + firsts[:, None, None]).masked_fill_(indices < 0, -1)


def as_mask(indices: Tensor, keys: int) -> Tensor:
    """Boolean `[B, 1, S, keys]`."""
    mask = indices.new_zeros((*indices.shape[:2], 1 + keys), dtype=torch.bool)
    return mask.scatter_(2, indices.long() + 1, True)[:, None, :, 1:]


def _attend(
    layer: Any, query: Tensor, latents: Tensor, rope: Tensor, mask: Any, *, indices: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Before transformers 5.26 a dense mask comes too, and its own indexer may have chosen keys that this hides."""
    if indices is None:
        indices, mask = mask, None
    keys, sinks, seen = latents.shape[2], options.get("s_aux"), None
    if mask is not None and mask.dtype == torch.bool:
        is_shown = mask[:, 0].expand(len(indices), -1, -1).gather(2, indices.clamp(min=0).long())
        indices = indices.where(is_shown, -1)
    if mask is None or is_spans(mask) or mask.dtype == torch.bool:
        seen = {"lengths": None, "indices": as_slots(indices, keys), "sinks": sinks}
        if query.shape[2] > 1 and 0 < keys <= 4 * indices.shape[2]:  # then many queries' indices end in a run of -1
            seen["topk_length"] = indices.shape[2] - (indices.flip(2) >= 0).byte().argmax(2)

    def dense_mask() -> Tensor:
        chosen = as_mask(indices, keys)
        return chosen if seen is not None else mask.where(chosen, torch.finfo(mask.dtype).min)

    return latent.attend(layer, query, latents, rope, seen, dense_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _attend)
