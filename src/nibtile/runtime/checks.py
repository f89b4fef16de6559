"""Argument checks. Each error names the argument, what it was and what is needed."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
BYTES = (torch.float8_e4m3fn, torch.uint8, torch.int8)
# Positions and row numbers are 32-bit in the kernels, with room to round up to a tile.
MAX_COUNT = 2**30


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str] | None,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Check a tensor. In `shape` a number is a required size and a string names a free one; None is any shape."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, but must have {_either(dtypes)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on {device} with the other arguments")
    if shape is not None and not _fits(value.shape, shape):
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have [{', '.join(map(str, shape))}]")


def check_output(
    name: str, value: Tensor, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], like: Tensor
) -> None:
    """Check a tensor that an operator writes into."""
    check_tensor(name, value, shape, dtypes, like.device)
    for size, stride in zip(value.shape, value.stride(), strict=True):
        if stride == 0 and size > 1 and value.numel() > 0:
            raise ValueError(f"{name} has strides {value.stride()}, but its elements must not share memory")


def check_boundaries(name: str, value: Tensor, device: torch.device) -> None:
    """Check the boundaries of packed sequences."""
    check_tensor(name, value, ("sequences + 1",), INDICES, device)
    if value.shape[0] == 0:
        raise ValueError(f"{name} is empty, but must hold one more entry than there are sequences")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be {_either(choices)}")


def check_count(what: str, count: int, most: int = MAX_COUNT) -> None:
    if count > most:
        raise ValueError(f"{what} is {count}, but must be at most {most}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, needed in zip(sizes, shape, strict=True):  # noqa: SIM110 (a generator doubles the cost of a check)
        if not isinstance(needed, str) and size != needed:
            return False
    return True


def _either(choices: Collection[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last
