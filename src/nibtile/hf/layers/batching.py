"""transformers' continuous batching, whose paged cache only its own attention functions can read."""

from functools import partial
from typing import Any

from nibtile.hf.layers import latent
from nibtile.hf.layers.overrides import is_stock, override, remove_override

_METHOD = "init_continuous_batching"


def change(model: Any) -> None:
    if hasattr(type(model), _METHOD) and is_stock(model, _METHOD) and any(map(latent.is_changed, model.modules())):
        override(model, _METHOD, _start)


def restore(model: Any) -> None:
    remove_override(model, _METHOD, _start)


def _start(model: Any, *args: Any, **kwargs: Any) -> Any:
    """MLA layers are transformers' own until the manager stops."""
    layers = [each for each in model.modules() if latent.is_changed(each)]
    for layer in layers:
        latent.restore(layer)
    try:
        manager = getattr(type(model), _METHOD)(model, *args, **kwargs)
    except BaseException:
        _change_again(layers)
        raise
    if layers:
        vars(manager)["stop"] = partial(_stop, manager, layers)
    return manager


def _stop(manager: Any, layers: list[Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return type(manager).stop(manager, *args, **kwargs)
    finally:
        if not manager.is_running():  # it may have been told not to wait
            _change_again(layers)


def _change_again(layers: list[Any]) -> None:
    for layer in layers:
        latent.change(layer)
