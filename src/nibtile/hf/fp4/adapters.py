"""Making a peft adapter remember which weights it was trained on.

peft records only the base model's name, and that leads to dense weights. So the model gets an empty module that is
named after its weights, and a saved adapter lists that in `exclude_modules`. On any other model nothing is excluded,
and peft warns with the name, whether or not nibtile is installed there.
"""

import warnings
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


def _mark_of(model: Module) -> str | None:
    return next((name for name in model._modules if name.startswith(_PREFIX)), None)


def note_in_adapters(model: Any) -> None:
    if (name := _mark_of(model)) is None:
        return
    for config in getattr(model, "peft_config", {}).values():
        excluded = getattr(config, "exclude_modules", "no such option") or ()
        is_free = not isinstance(excluded, str) and all(each.startswith(_PREFIX) for each in excluded)
        if is_free:
            config.exclude_modules = {name}
        if not is_free or getattr(config, "modules_to_save", None):  # peft excludes those too, and so says nothing
            _warn(name)


def _before_state_dict(model: Any, prefix: str, keep_vars: bool) -> None:
    """peft takes the tensors first, and then writes its config."""
    note_in_adapters(model)
    if prefix == "base_model." and not hasattr(model, "peft_config"):  # prompt tuning leaves the model as it is
        _warn(str(_mark_of(model)))


def _warn(name: str) -> None:
    needs = name.removeprefix(_PREFIX).replace("_", " ")
    message = f"this adapter needs {needs}, and peft will not warn if it is loaded onto others"
    warnings.warn(f"{message}: take its base model from the same call of nibtile.hf.from_pretrained", stacklevel=2)
