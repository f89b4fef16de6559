"""What a module needs once it holds only a rank's share of its weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Module

from nibtile import fp4
from nibtile.fp8 import api as fp8
from nibtile.nn import FP4Linear
from nibtile.nn.fp8 import FP8Linear
from nibtile.parallel.collectives import shared


def store_as_dtensors(module: Module, mesh: DeviceMesh, axes: Mapping[str, int | None]) -> None:
    """`axes` has the split axis for some keys of its `state_dict`. None is a new first axis, which counts the ranks."""
    vars(module)["_is_share"] = True
    module.register_state_dict_post_hook(partial(_wrap, mesh, axes))
    module.register_load_state_dict_pre_hook(partial(_unwrap, axes))


def _wrap(
    mesh: DeviceMesh, axes: Mapping[str, int | None], module: Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    for name, axis in axes.items():
        if (own := state.get(prefix + name)) is not None and own.ndim > (axis or 0):
            own = own[None] if axis is None else own
            state[prefix + name] = DTensor.from_local(own, mesh, [Shard(axis or 0)], run_check=False)


def _unwrap(axes: Mapping[str, int | None], module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, axis in axes.items():
        if isinstance(whole := state.get(prefix + name), DTensor):
            own = whole.redistribute(placements=[Shard(axis or 0)]).to_local()
            state[prefix + name] = own[0] if axis is None else own


def axes_of(module: Module, weight: str, axis: int) -> dict[str, int | None]:
    """A weight's keys, be it dense, FP4 or FP8. A bias, and a scale for each row, are split with the rows."""
    keys, bias = [weight, f"{weight}_scale", f"{weight}_codes"], "bias" if weight == "weight" else f"{weight}_bias"
    if (scales := module._buffers.get(f"{weight}_scales")) is not None and (not axis or scales.shape[axis] > 1):
        keys.append(f"{weight}_scales")
    elif scales is not None:  # a rank's whole rows may have been one block of several
        return dict.fromkeys(keys, axis) | {f"{weight}_scales": None}
    return dict.fromkeys([*keys, *([] if axis else [f"{weight}_scale_2", bias])], axis)


def add_bias_once(layer: torch.nn.Linear, mesh: DeviceMesh) -> None:
    """For a linear layer whose results the ranks add up."""
    if layer.bias is not None:
        vars(layer)["forward"] = partial(_with_first_ranks_bias, layer, mesh, float(mesh.get_local_rank() == 0))


def _with_first_ranks_bias(layer: Any, mesh: DeviceMesh, is_first: float, x: Tensor) -> Tensor:
    bias = shared(layer.bias, mesh) * is_first
    if isinstance(layer, FP4Linear):
        return fp4.linear(x, layer._packed("weight"), bias, activations=layer.activations)
    if isinstance(layer, FP8Linear):
        return fp8.linear(x, layer._packed("weight"), bias)
    return torch.nn.functional.linear(x, layer.weight, bias)
