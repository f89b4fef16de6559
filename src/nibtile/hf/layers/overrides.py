"""Replacing a method of one module, in ways that survive `deepcopy` and pickling."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch.nn import Module

_BEFORE = "_attention_before_nibtile"


def _slot(module: Module, method: str) -> str:
    """A `device_map`'s hooks take `forward` for themselves, and call the module's own by another name."""
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


def is_stock(module: Module, method: str) -> bool:
    """Whether nobody has replaced the method on this instance."""
    own = vars(module).get(_slot(module, method))
    return own is None or getattr(own, "__func__", None) is getattr(type(module), method)


def is_overridden(module: Module, method: str, function: Callable[..., Any]) -> bool:
    return getattr(vars(module).get(_slot(module, method)), "func", None) is function


def override(module: Module, method: str, function: Callable[..., Any]) -> None:
    vars(module)[_slot(module, method)] = partial(function, module)


def remove_override(module: Module, method: str, function: Callable[..., Any]) -> None:
    if not is_overridden(module, method, function):
        return
    if (slot := _slot(module, method)) == method:
        del vars(module)[slot]
    else:
        vars(module)[slot] = getattr(type(module), method).__get__(module)


def switch_attention(layer: Any, implementation: str) -> None:
    """Of the config that all layers share. The first to change it remembers what it was."""
    if not (layer.config._attn_implementation or "").startswith(implementation):
        vars(layer)[_BEFORE] = layer.config._attn_implementation
        layer.config._attn_implementation_internal = implementation


def restore_attention(layer: Any, implementation: str) -> None:
    if _BEFORE in vars(layer):
        before = vars(layer).pop(_BEFORE)
        if (layer.config._attn_implementation or "").startswith(implementation):
            layer.config._attn_implementation_internal = before


def copy_with(module: Any, **attributes: Any) -> Any:
    """A shallow copy. An instance's own attributes come before its children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


class Mixin:
    """For a `forward` that many layers get: `torch.compile` would compile an instance's own once for each of them."""

    stock_class: Any

    @classmethod
    def add_to(cls, module: Module, *between: type) -> None:
        """The classes `between` come after this one, and before the module's own."""
        if not isinstance(module, cls):
            bases: Any = cls, *between, type(module)
            _set_class(module, _mixed(*bases))

    @classmethod
    def remove_from(cls, module: Any) -> None:
        _set_class(module, module.stock_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_mixed, type(self).__bases__, self.__getstate__()


@cache
def _mixed(*bases: type) -> Any:
    stock = bases[-1]
    return type(stock.__name__, bases, {"stock_class": stock, "__module__": stock.__module__})


def _new_mixed(*bases: type) -> Any:
    return object.__new__(_mixed(*bases))


def _set_class(module: Module, kind: Any) -> None:
    is_bound = _slot(module, "forward") in vars(module) and is_stock(module, "forward")
    module.__class__ = kind
    if is_bound:
        vars(module)[_slot(module, "forward")] = kind.forward.__get__(module)
