"""Making a peft adapter remember which weights it was trained on.

peft records only the base model's name, and that leads to dense weights. So the model gets an empty module that is
named after its weights, and a saved adapter lists that in `exclude_modules`. On any other model nothing is excluded,
and peft warns with the name, whether or not nibtile is installed there. Where `exclude_modules` cannot do that,
the name becomes a key of the saved config. peft warns of a key that it does not know, on any model.
"""

import copy
import traceback
from functools import partial
from typing import Any

from torch.nn import Identity, Module

_PREFIX = "adapter_needs_"


def mark(model: Module, words: str) -> None:
    """`words` go into the module's name, after any that it has."""
    if (name := _mark_of(model)) is None:
        model.register_state_dict_pre_hook(_before_state_dict)
    else:
        delattr(model, name)
    model.add_module(f"{_PREFIX}{words}" if name is None else f"{name}_and_{words}", Identity())


def unmark(model: Module) -> None:
    """Adapters that the model has now still name the weights that they were trained on."""
    note_in_adapters(model)
    if (name := _mark_of(model)) is not None:
        delattr(model, name)


def _mark_of(model: Module) -> str | None:
    return next((name for name in model._modules if name.startswith(_PREFIX)), None)


def note_in_adapters(model: Any, owner: Any = None) -> None:
    """`owner` holds the adapters' configs, if `model` does not."""
    if (name := _mark_of(model)) is None:
        return
    for config in getattr(model if owner is None else owner, "peft_config", {}).values():
        excluded = getattr(config, "exclude_modules", "no such option") or ()
        is_free = not isinstance(excluded, str) and all(each.startswith(_PREFIX) for each in excluded)
        if is_free:
            config.exclude_modules = {name}
        if not is_free or getattr(config, "modules_to_save", None):  # peft excludes those too, and so says nothing
            config.save_pretrained = partial(_save_with_key, config, name)
            config.__reduce_ex__ = partial(_reduce_without_key, config)


def _before_state_dict(model: Any, prefix: str, keep_vars: bool) -> None:
    """peft takes the tensors first, and then writes its config."""
    note_in_adapters(model)
    if prefix.endswith("base_model.") and not hasattr(model, "peft_config"):  # prompt tuning only wraps the model
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        wrappers = (each for each in callers if isinstance(each, Module) and each._modules.get("base_model") is model)
        note_in_adapters(model, next(wrappers, None))


def _save_with_key(config: Any, key: str, *args: Any, **kwargs: Any) -> None:
    saved = copy.copy(config)
    saved.to_dict = lambda: config.to_dict() | {key: True}
    type(config).save_pretrained(saved, *args, **kwargs)


def _reduce_without_key(config: Any, protocol: int) -> tuple[Any, ...]:
    """A copy is a plain config. With the original's `save_pretrained` it would save the original's values."""
    state = {name: value for name, value in vars(config).items() if name not in ("save_pretrained", "__reduce_ex__")}
    return object.__new__, (type(config),), state
