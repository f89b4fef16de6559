"""Keeping packed sequences apart in every layer of a model.

transformers has two ways to mark them, and each layer knows one: attention masks follow `position_ids` that start
again, and only when there is no cache, while recurrent layers follow `cu_seq_lens_q`. A hook supplies both.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.generation.continuous_batching import PagedAttentionCache

from nibtile.hf.layers.boundaries import (
    LATENT_BOUNDARIES,
    boundaries_at,
    breaks,
    counts_within,
    refuse_if_any,
    restarts,
)
from nibtile.hf.layers.overrides import is_overridden, is_stock, override, remove_override

_POSITIONAL = "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds"
_JUMPS = "position_ids jump inside a packed sequence, where transformers' masks would start another"


def change(stack: Module, has_leaky_layers: bool) -> None:
    """`stack` is the model that runs the decoder layers. Leaky ones are recurrent or sparse, and know neither mark."""
    restore(stack)
    stack.register_forward_pre_hook(_mark_sequences, with_kwargs=True)
    if has_leaky_layers and is_stock(stack, "forward"):
        override(stack, "forward", _one_at_a_time)


def restore(stack: Module) -> None:
    remove_override(stack, "forward", _one_at_a_time)
    for key in [key for key, hook in stack._forward_pre_hooks.items() if is_own_hook(hook)]:
        del stack._forward_pre_hooks[key], stack._forward_pre_hooks_with_kwargs[key]


def is_own_hook(hook: object) -> bool:
    """It leaves alone a call with a cache and no boundaries."""
    return hook is _mark_sequences


def is_cut(stack: Module) -> bool:
    """Whether it runs packed sequences one at a time. That leaves alone a call with no boundaries."""
    return is_overridden(stack, "forward", _one_at_a_time)


def _mark_sequences(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    mask, positions, boundaries = [given.get(each) for each in ("attention_mask", "position_ids", "cu_seq_lens_q")]
    has_cache = given.get("past_key_values") is not None or given.get("cache") is not None
    if isinstance(given.get("cache"), PagedAttentionCache):  # continuous batching keeps its requests apart itself
        return None
    if boundaries is None and (positions is None or mask is not None or has_cache):
        return None
    tokens = given["input_ids"] if given.get("inputs_embeds") is None else given["inputs_embeds"]
    shape = tokens.shape[:2]
    if positions is not None:
        positions = positions.expand(*positions.shape[:-2], *shape)

    of_attention: Tensor | None
    if boundaries is None:
        if (found := _boundaries_of(stack, given, positions)) is None:
            return None
        boundaries, of_attention = found
    else:
        if has_cache:
            raise ValueError("cu_seq_lens_q is given with a cache, but a cache holds one sequence for each row")
        boundaries = of_attention = boundaries.to(tokens.device)
        counts = _checked_counts(boundaries, shape)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            if not mask.all():
                raise ValueError("cu_seq_lens_q is given, so attention_mask must not mark any padding")
            given["attention_mask"] = None
        elif isinstance(mask, Tensor):
            given["attention_mask"] = _kept_apart(mask, counts)
        elif mask is not None:
            raise ValueError(f"cu_seq_lens_q is given, so attention_mask must be a tensor, not a {type(mask).__name__}")
        if positions is None or positions.ndim == 2:
            given["position_ids"] = _restarting(positions, counts)
    if positions is not None and positions.ndim == 3:  # the first of four rows makes the masks, and nothing else
        given["position_ids"] = torch.cat([counts_within(boundaries, shape)[None], positions[-3:].expand(3, *shape)])
    if mask is not None and given["attention_mask"] is not None:
        of_attention = None  # MLA would follow them, and not the mask
    if not _has_recurrent_layers(stack):
        boundaries = of_attention
    elif hasattr(stack.config, "kv_lora_rank"):
        given[LATENT_BOUNDARIES] = of_attention
    return (), given | {"cu_seq_lens_q": boundaries, "use_cache": False}


def _has_recurrent_layers(stack: Any) -> bool:
    return "linear_attention" in (getattr(stack.config, "layer_types", None) or ())


def _boundaries_of(stack: Any, given: dict[str, Any], positions: Any) -> tuple[Tensor, Tensor] | None:
    """Those of recurrent layers and those of attention, or None if no row holds more than one sequence.

    Positions that jump forward keep their meaning in transformers. With a cache they have none. Without, they cut
    attention's mask, but not a recurrent state.
    """
    wants_cache = stack.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    rows = positions.ndim == 3 and len(positions)
    starts = restarts(positions[0] if rows in (1, 4) else positions)
    # A compiled graph cannot ask, and need not when it makes no cache: every row may count as packed.
    if (wants_cache or not torch.compiler.is_compiling()) and not starts[:, 1:].any():
        return None
    if not rows and wants_cache:
        refuse_if_any(breaks(positions) & ~starts, lambda: _JUMPS)
    of_attention = boundaries_at(starts if rows else breaks(positions))
    return boundaries_at(starts) if _has_recurrent_layers(stack) and not rows else of_attention, of_attention


def _checked_counts(boundaries: Tensor, shape: torch.Size) -> Tensor:
    is_wrong = (boundaries.diff(prepend=boundaries[:1]) < 0) | (boundaries > shape[0] * shape[1]) | (boundaries[0] != 0)
    refuse_if_any(is_wrong, lambda: "cu_seq_lens_q must rise from 0 to at most the number of tokens in all rows")
    counts = counts_within(boundaries, shape)
    refuse_if_any(counts[:, 0] != 0, lambda: "cu_seq_lens_q must start a sequence at the start of every row")
    return counts


def _restarting(positions: Tensor | None, counts: Tensor) -> Tensor:
    """`positions` if they start again at every boundary, and else `counts`."""
    if positions is None:
        return counts
    refuse_if_any(breaks(positions) & (counts != 0), lambda: _JUMPS)
    return positions.where((breaks(positions) | (counts != 0)).all(), counts)


def _kept_apart(mask: Tensor, counts: Tensor) -> Tensor:
    """A mask of four axes, which attention follows in place of any mark."""
    sequences = (counts == 0).cumsum(1)[:, None]
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return mask.where(sequences[..., None] == sequences[:, :, None], hidden)


def _one_at_a_time(stack: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cu_seq_lens_q") is None:
        return type(stack).forward(stack, *args, **kwargs)
    return _join_runs(stack, kwargs)


@torch.compiler.disable
def _join_runs(stack: Any, given: dict[str, Any]) -> Any:
    if given.get("output_attentions", stack.config.output_attentions) or given.get("attention_mask") is not None:
        raise ValueError(
            "this model runs packed sequences one by one, so it has no output_attentions and takes no mask"
        )
    name = "input_ids" if given.get("inputs_embeds") is None else "inputs_embeds"
    shape, tokens, positions = given[name].shape[:2], given[name].flatten(0, 1), given["position_ids"]
    positions = positions.expand(*positions.shape[:-2], *shape).flatten(-2)[..., None, :]
    others = {
        key: value for key, value in given.items() if not key.startswith(("cu_seq_lens", "max_length", "seq_idx"))
    }
    runs = [
        type(stack).forward(
            stack, **others | {name: tokens[None, start:end], "position_ids": positions[..., start:end]}
        )
        for start, end in pairwise(given["cu_seq_lens_q"].tolist())
        if end > start
    ]

    def joined(parts: Any) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(joined(each) for each in zip(*parts, strict=True))
        # A router's logits have no batch axis.
        return torch.cat(parts) if parts[0].ndim == 2 else torch.cat(parts, 1)[0].unflatten(0, shape)

    if isinstance(runs[0], tuple):
        return joined(runs)
    return type(runs[0])(**{key: joined([run[key] for run in runs]) for key in runs[0]})
