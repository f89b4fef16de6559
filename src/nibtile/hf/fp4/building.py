"""Handing a plan's weights to transformers, which builds the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nibtile.checkpoint.weights import Weight
from nibtile.hf.fp4.matching import check_shapes
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.quantizer import Request


@dataclass(frozen=True)
class _Lazy:
    """transformers takes this for a safetensors slice, and reads it when its turn comes."""

    weight: Weight
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.weight.dense(self.dtype)[index]


def load(
    plan: Plan,
    weights: dict[str, Weight],
    request: Request | None,
    options: dict[str, Any],
    shape_of: Callable[[str, torch.Size], torch.Size] = lambda key, whole: whole,
) -> Any:
    """What transformers' `from_pretrained` returns. `weights` are those that stay dense."""
    source, options = plan.source, options | ({} if request is None else {"quantization_config": request})
    if source.generation_config is not None:
        options.setdefault("generation_config", source.generation_config)
    state = {name: _Lazy(weight, source.dtype) for name, weight in weights.items()}
    loaded = type(source.skeleton).from_pretrained(
        None, config=source.config, state_dict=state, dtype=source.dtype, **options
    )
    check_shapes(loaded[0] if isinstance(loaded, tuple) else loaded, source, shape_of)
    return loaded
