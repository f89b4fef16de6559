"""Registration with `torch.library`.

A public function checks its arguments and allocates its results; the registered op only fills them. So one op serves
a call with `out=` and one without, and its fake version has nothing to do.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from nibtile.runtime import dry_run
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.forward_mode import in_forward_mode, refuse_tangents
from nibtile.runtime.tiers import choose_tier, forced_tier, give_up_hopper, note_taken

_P = ParamSpec("_P")
_LIBRARY = torch.library.Library("nibtile", "DEF")
# Each tier's module inside a family. The first is optional, and may decline a call by returning NotImplemented.
_TIER_MODULES = {"hopper": "tiers.hopper", "triton": "tiers.triton", "torch": "tiers.torch"}
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def define_op(family: str, name: str, parameters: str) -> Callable[..., None]:
    """Register `nibtile::{family}_{name}`, which calls the function `name` of the tier chosen for its first tensor.

    The tensors that the op writes come last. `Library.impl` costs the host about 3 us a call, where
    `torch.library.custom_op` costs over 15.
    """

    def run(first: Tensor, *others: Any) -> None:
        tier = choose_tier(first.device, family)
        if tier == "hopper":
            tier = _try_hopper(family, name, first, *others)
        else:
            _implementation(family, tier, name)(first, *others)
        if dry_run.state.with_results and tier != "torch":
            _implementation(family, "torch", name)(first, *others)
        note_taken(tier)
        # Autograd cannot see a kernel's writes, and must know if it had saved one of these tensors.
        torch.autograd.graph.increment_version([each for each in others[-written:] if each is not None])

    op_name, written = f"{family}_{name}", parameters.count("!")
    _LIBRARY.define(f"{op_name}({parameters}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(op_name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(op_name, torch.library.fallthrough_kernel, "Autograd")  # see `without_backward`
    torch.library.register_fake(f"nibtile::{op_name}", lambda *args: None, lib=_LIBRARY)
    op = getattr(torch.ops.nibtile, op_name).default

    def call(*arguments: Any) -> None:
        if in_forward_mode():
            refuse_tangents(f"{family}.{name}", arguments)
        op(*arguments)

    return call


def _try_hopper(family: str, name: str, *arguments: Any) -> str:
    """Returns the tier that served. Hopper's functions only fill their results, so a failed one can be made good."""
    try:
        if _implementation(family, "hopper", name)(*arguments) is not NotImplemented:
            return "hopper"
    except BuildError as error:
        if forced_tier() is not None:
            raise
        _implementation(family, "triton", name)(*arguments)  # if this fails too, the fault is not the tier's
        give_up_hopper(family, error)
    else:
        _implementation(family, "triton", name)(*arguments)
    return "triton"


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether torch has no part in an eager call: no subclass, lazy sign, gradient, mode, transform or tracer."""
    for each in tensors:
        if each is not None and (
            type(each) not in PLAIN_TENSORS or each.is_neg() or (each.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or in_forward_mode()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


@functools.cache
def _implementation(family: str, tier: str, name: str) -> Callable[..., Any]:
    path = f"nibtile.{family}.{_TIER_MODULES[tier]}"
    if tier != "hopper":
        return getattr(importlib.import_module(path), name)
    module = build(lambda: importlib.import_module(path)) if importlib.util.find_spec(path) else None
    return getattr(module, name, lambda *args: NotImplemented)


def plain_torch(function: Callable[_P, None]) -> Callable[_P, None]:
    """Shield torch's operations from the caller's autograd and autocast, which a kernel would not see either."""

    @functools.wraps(function)
    def shielded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        first = args[0]
        assert isinstance(first, Tensor)
        with torch.no_grad(), torch.autocast("cpu" if first.is_meta else first.device.type, enabled=False):
            function(*args, **kwargs)

    return shielded
