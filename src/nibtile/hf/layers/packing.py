"""Keeping packed sequences apart in every layer of a model.

transformers has two ways to mark them, and each layer knows one: attention masks follow `position_ids` that start
again, and only when there is no cache, while recurrent layers follow `cu_seq_lens_q`. A hook supplies both.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nibtile.hf.layers.overrides import is_stock, override, remove_override

_POSITIONAL = "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds"


def change(stack: Module, has_leaky_layers: bool) -> None:
    """`stack` is the model that runs the decoder layers. Leaky ones are recurrent, and know neither mark."""
    restore(stack)
    stack.register_forward_pre_hook(_mark_sequences, with_kwargs=True)
    if has_leaky_layers and is_stock(stack, "forward"):
        override(stack, "forward", _one_at_a_time)


def restore(stack: Module) -> None:
    remove_override(stack, "forward", _one_at_a_time)
    for key in [key for key, hook in stack._forward_pre_hooks.items() if hook is _mark_sequences]:
        del stack._forward_pre_hooks[key], stack._forward_pre_hooks_with_kwargs[key]


def _mark_sequences(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    mask, positions, boundaries = map(given.get, ("attention_mask", "position_ids", "cu_seq_lens_q"))
    has_cache = given.get("past_key_values") is not None or given.get("cache") is not None
    if boundaries is None and (positions is None or mask is not None or has_cache):
        return None
    tokens = given["input_ids"] if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if positions is not None and positions.ndim == 3:  # the first of four rows is the text's, and three rows have none
        positions = positions[0] if len(positions) == 4 else None

    if boundaries is None:
        if (
            positions is None
            or (boundaries := _boundaries_of(stack, given, positions.expand(tokens.shape[:2]))) is None
        ):
            return None
    else:
        if has_cache:
            raise ValueError("cu_seq_lens_q is given with a cache, but a cache holds one sequence for each row")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            if not mask.all():
                raise ValueError("cu_seq_lens_q is given, so attention_mask must not mark any padding")
            given["attention_mask"] = None
        if given.get("position_ids") is positions:
            given["position_ids"] = _restarting(positions, boundaries.to(tokens.device), tokens.shape[:2])
    return (), given | {"cu_seq_lens_q": boundaries.to(tokens.device), "use_cache": False}


def _starts(positions: Tensor) -> Tensor:
    return positions.diff(prepend=positions[:, :1]) != 1


def _boundaries_of(stack: Any, given: dict[str, Any], positions: Tensor) -> Tensor | None:
    """Counted over all the rows, laid end to end. None if no row holds more than one sequence."""
    starts = _starts(positions)
    wants_cache = stack.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    # A compiled graph cannot ask, and need not when it makes no cache: every row may count as packed.
    if (wants_cache or not torch.compiler.is_compiling()) and not starts[:, 1:].any():
        return None
    boundaries = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
    torch._check(boundaries.shape[0] >= 2)
    torch._check(boundaries.shape[0] <= 2**20)
    return boundaries


def _restarting(positions: Tensor | None, boundaries: Tensor, shape: torch.Size) -> Tensor:
    """`positions` if they start again at every boundary, and else ones that do."""
    tokens = torch.arange(shape[0] * shape[1], device=boundaries.device)
    own = (tokens - boundaries[torch.searchsorted(boundaries, tokens, right=True) - 1]).view(shape)
    if positions is None:
        return own
    positions = positions.expand(shape)
    return positions.where((_starts(positions) | (own != 0)).all(), own)


def _one_at_a_time(stack: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cu_seq_lens_q") is None:
        return type(stack).forward(stack, *args, **kwargs)
    return _join_runs(stack, kwargs)


@torch.compiler.disable
def _join_runs(stack: Any, given: dict[str, Any]) -> Any:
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
    return type(runs[0])(**{key: joined([run[key] for run in runs]) for key in runs[0] if key != "attentions"})
