"""Whether a layer's part does only what its class says, so that an operator may take its weights in its place."""

from typing import Any

from torch import Tensor
from torch.nn import Identity, Linear, Module, Parameter
from torch.nn.modules import module as modules

from nibtile.hf.layers.overrides import is_stock
from nibtile.nn import FP4Linear
from nibtile.nn.fp8 import FP8Linear


def hooks_of(module: Module) -> list[Any]:
    """Those that run with its forward."""
    kinds = (
        module._forward_hooks,
        module._forward_pre_hooks,
        modules._global_forward_hooks,
        modules._global_forward_pre_hooks,
    )
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def is_unhooked(module: Module) -> bool:
    """A `device_map`'s hooks only move tensors, and do not count."""
    return not hooks_of(module) and is_stock(module, "forward")


def is_plain_lora(module: Any) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and not module.lora_variant


def is_linear_map(module: Any) -> bool:
    """Whether its result on the identity is a weight that gives all its other results.

    That leaves out biases, dropout, rounded inputs, an adapter for each row, and any kind that is not known here.
    """
    if not is_unhooked(module):
        return False
    if type(module) is FP4Linear:
        return module.bias is None and module.activations is None
    if type(module) is FP8Linear:
        return module.bias is None
    if type(module).forward is Linear.forward:
        return module.bias is None and type(module.weight) in (Parameter, Tensor)
    if not is_plain_lora(module):
        return False
    keeps_all = all(
        is_unhooked(each) and (type(each) is Identity or not each.training) for each in module.lora_dropout.values()
    )
    return keeps_all and all(map(is_linear_map, (module.base_layer, *module.lora_A.values(), *module.lora_B.values())))
