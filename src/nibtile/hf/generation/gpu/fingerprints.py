"""What tells one step from another: the addresses, shapes and settings of everything that it was built from."""

from collections.abc import Hashable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig

from nibtile.fp4.packed import PackedFP4Tensor, operand_of

_SETTINGS = NoneType, int, float, str, torch.dtype
# Each module's dozen tables of hooks. One that changes a forward takes transformers' loop.
_HOOKS = frozenset(name for name in vars(Module()) if "hook" in name)


def fingerprint(step: Any) -> Hashable:
    """It keeps no tensor alive."""
    configs: dict[int, Any] = {}  # every layer has the same one

    def of(value: Any) -> Any:
        if isinstance(value, _SETTINGS):
            return value
        if isinstance(value, (tuple, list, set)):
            return tuple(map(of, value))
        if isinstance(value, dict):
            return tuple(map(of, value.items()))
        if isinstance(value, Module):  # with its parts and weights
            return type(value), *[(name, of(each)) for name, each in vars(value).items() if name not in _HOOKS]
        if isinstance(value, Tensor):
            return value.data_ptr(), value.shape, value.stride(), value.dtype
        if isinstance(value, PackedFP4Tensor):
            return value.shape, of(operand_of(value))
        if isinstance(value, PreTrainedConfig):
            if id(value) not in configs:
                configs[id(value)] = type(value), of(vars(value))
            return configs[id(value)]
        return type(value), id(value) if callable(value) else None

    return of(step)
