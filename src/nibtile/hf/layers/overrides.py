"""Replacing a method of one module, in a way that survives `deepcopy` and pickling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module


def _slot(module: Module, method: str) -> str:
    """A `device_map`'s hooks take `forward` for themselves, and call the module's own by another name."""
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


def is_overridden(module: Module, method: str, function: Callable[..., Any]) -> bool:
    return getattr(vars(module).get(_slot(module, method)), "func", None) is function


def is_stock(module: Module, method: str) -> bool:
    """Whether nobody has replaced the method on this instance."""
    own = vars(module).get(_slot(module, method))
    return own is None or getattr(own, "__func__", None) is getattr(type(module), method)


def override(module: Module, method: str, function: Callable[..., Any]) -> None:
    vars(module)[_slot(module, method)] = partial(function, module)


def remove_override(module: Module, method: str, function: Callable[..., Any]) -> None:
    if not is_overridden(module, method, function):
        return
    if (slot := _slot(module, method)) == method:
        del vars(module)[slot]
    else:
        vars(module)[slot] = getattr(type(module), method).__get__(module)
