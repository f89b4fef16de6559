"""Other forwards for FP4 layers and what stands between them, in use only during a decode step.

nibtile's kernels let the next one start early, so that an FP4 GEMM is already reading its weight when its input
arrives. One of torch's kernels in between undoes that. A module is recognised by trying it, not by its name.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nibtile import fp4, gdn
from nibtile.fp4.params import ActivateParams, activate_op
from nibtile.hf.fp4.eligible import MERGED_LINEARS
from nibtile.hf.generation.merged_linear import MergedLinear, join
from nibtile.nn import FP4Linear

Forwards = dict[Module, Callable[..., Tensor]]
_OPEN_GATE = 30.0  # its sigmoid is 1 in float32
_WIDEST_NORM = 2**14


@torch.no_grad()
def forwards_for(model: Module, dtype: torch.dtype) -> Forwards:
    forwards: Forwards = {}
    for parent in model.modules():
        for names in MERGED_LINEARS:
            if (group := join(parent, names)) is None:
                continue
            gated = partial(_gated_mlp, group, parent._modules.get("down_proj"))
            if _is_gated_mlp(parent, group) and _agree(
                parent, gated, group.weight.shape[1], dtype, group.weight.device
            ):
                forwards[parent] = gated
            else:
                forwards |= {
                    layer: partial(MergedLinear.result, group, place) for place, layer in enumerate(group.layers)
                }
        # The norms of a decoder layer. Those of heads lie deeper, and fuse with the rotations.
        if any(isinstance(each, FP4Linear) for child in parent.children() for each in child.children()):
            forwards |= {each: norm for each in parent.children() if (norm := _norm_like(each, dtype))}
    return forwards


@contextlib.contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def _agree(module: Module, forward: Callable[..., Tensor], width: int, dtype: torch.dtype, device: Any) -> bool:
    """Small inputs show an epsilon, and large ones a clamp."""
    if "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return False
    x = torch.randn(1, 1, width, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    rounding = max(2 * torch.finfo(dtype).eps, 1e-4)
    for size in 1e-3, 1, 30:
        found, expected = forward(x * size), module.forward(x * size)
        if not isinstance(expected, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        if not (found.float() - expected.float()).norm() <= rounding * expected.float().norm():
            return False
    return True


def _is_gated_mlp(parent: Any, group: MergedLinear) -> bool:
    down = parent._modules.get("down_proj")
    return isinstance(down, FP4Linear) and group.sizes == [down.in_features] * 2


def _gated_mlp(group: MergedLinear, down: Any, x: Tensor) -> Tensor:
    both = fp4.linear(x.reshape(-1, x.shape[-1]), group.weight, group.bias)
    gated = both.new_empty(len(both), group.sizes[0])
    activate_op(ActivateParams(both, "silu", gated))
    return down(gated.view(*x.shape[:-1], -1))


def _norm_like(module: Any, dtype: torch.dtype) -> Callable[..., Tensor] | None:
    weight, eps = module._parameters.get("weight"), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or weight is None or not isinstance(eps, float):
        return None
    if weight.ndim != 1 or len(weight) > _WIDEST_NORM:
        return None
    gate = torch.full_like(weight, _OPEN_GATE)
    tries = (partial(_norm, each, gate, eps) for each in (weight, 1 + weight.float()))
    return next((each for each in tries if _agree(module, each, len(weight), dtype, weight.device)), None)


def _norm(weight: Tensor, gate: Tensor, eps: float, x: Tensor) -> Tensor:
    return gdn.gated_rms_norm(x, gate.expand(x.shape), weight, eps=eps, activation="sigmoid")
