"""peft's wrappers around packed layers.

peft reads and writes its base layer's weight in a few methods, and has no place to register another kind. So a wrapper
that takes a packed layer gets its own versions of those, which hand peft's a dense twin.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from nibtile.hf.fp4.layers import PACKED, PACKED_EXPERTS, dense_twin, dtype_of, make_dense, plain_twin
from nibtile.hf.layers.overrides import override
from nibtile.nn.module import PackedLinear


def on_wrapping(wrapper: Module, name: str, child: Module | None) -> None:
    """A module registration hook."""
    if name != "base_layer" or child is None or not hasattr(wrapper, "get_base_layer"):
        return
    base = _holder(child).base_layer if "base_layer" in child._modules else child
    if not isinstance(base, PACKED):
        return
    ours: dict[str, Any] = {"merge": _merge, "update_layer": _update_layer}
    if hasattr(wrapper, "get_param"):
        ours |= {"get_param": _get_param, "forward": _forward}
    for method, function in ours.items():
        if hasattr(type(wrapper), method):
            override(wrapper, method, function)


def _holder(wrapper: Any) -> Any:
    """The innermost one."""
    return _holder(wrapper.base_layer) if "base_layer" in wrapper.base_layer._modules else wrapper


@contextlib.contextmanager
def _around(wrapper: Any, twin: Module) -> Iterator[None]:
    modules = _holder(wrapper)._modules
    base, modules["base_layer"] = modules["base_layer"], twin
    try:
        yield
    finally:
        modules["base_layer"] = base


def _update_layer(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """It starts an adapter, perhaps from the weight."""
    base: Any = wrapper.get_base_layer()
    if not isinstance(base, PACKED):
        return type(wrapper).update_layer(wrapper, *args, **kwargs)
    is_experts = isinstance(base, PACKED_EXPERTS)
    twin: Any = dense_twin(base, dtype_of(base), with_values=False) if is_experts else plain_twin(base, torch.float32)
    with _around(wrapper, twin):
        result = type(wrapper).update_layer(wrapper, *args, **kwargs)
    if isinstance(base, PackedLinear) and not twin.weight.is_meta and not torch.equal(twin.weight, base.dequantize()):
        raise ValueError(
            "this init_lora_weights moves part of the weight into the adapter, as PiSSA does, and an FP4 or FP8 weight "
            "cannot become the rest without being rounded again. Use it on the dense model, and quantise what is left."
        )
    return result


def _get_param(wrapper: Any) -> Tensor:
    base = wrapper.get_base_layer()
    if isinstance(base, PACKED_EXPERTS):
        base = dense_twin(base, dtype_of(base), with_values=False)
    return getattr(base, wrapper.parameter_name)


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """peft adds the adapter to all experts' weights. The dense ones exist for one layer's forward or backward."""
    if not isinstance(base := wrapper.get_base_layer(), PACKED):
        return type(wrapper).forward(wrapper, *args, **kwargs)

    def run(*args: Any) -> Any:
        with _around(wrapper, dense_twin(base, dtype_of(base))):
            return type(wrapper).forward(wrapper, *args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


def _merge(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(wrapper.get_base_layer(), PACKED):
        make_dense(_holder(wrapper), "base_layer")
        warnings.warn(
            "an adapter is merged into dense weights, so its layers grow to their size in the model's dtype. To round "
            "them again and see the error, save the model and run `nibtile quantize` on it.",
            stacklevel=2,
        )
    return type(wrapper).merge(wrapper, *args, **kwargs)
