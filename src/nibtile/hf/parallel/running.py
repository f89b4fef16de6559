"""Making a split model's blocks work together."""

import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Conv1d, Linear, Module, Parameter

from nibtile.hf.fp4 import adapters
from nibtile.hf.fp4.layers import PACKED_EXPERTS
from nibtile.hf.layers.overrides import override
from nibtile.hf.parallel.blocks import Block
from nibtile.hf.parallel.ranks import from_all
from nibtile.hf.parallel.reading import Split
from nibtile.parallel.collectives import shared, summed
from nibtile.parallel.shares import add_bias_once, axes_of, store_as_dtensors


def shrink(model: Module, split: Split) -> None:
    """Before loading: give the placeholders and the modules' sizes those of a share."""
    for key in split.cuts:
        owner, _, name = key.rpartition(".")
        module, old = model.get_submodule(owner), model.get_parameter(key)
        new = old.new_empty(split.shape_of(key, old.shape))
        module.register_parameter(name, Parameter(new, old.requires_grad))
        if name == "weight" and isinstance(module, Linear):
            module.out_features, module.in_features = new.shape
        elif name == "weight" and isinstance(module, Conv1d):
            module.in_channels = module.out_channels = module.groups = len(new)
    for name, block in split.blocks.items():
        sizes = vars(model.get_submodule(name))
        sizes.update({each: sizes[each] // split.mesh.size() for each in block.sizes if each in sizes})
        if block.repeats:
            sizes["num_key_value_groups"] = block.counts["heads"] // split.mesh.size()


def connect(model: Module, split: Split) -> None:
    """After loading. The collectives stand around each block, so an adapter inside one needs none of its own."""
    mesh = split.mesh
    for name, block in split.blocks.items():
        module = model.get_submodule(name)
        if block.kind == "experts":
            count = block.counts["experts"]
            module.register_forward_pre_hook(partial(_own_experts, mesh, split.own_experts(count)), with_kwargs=True)
        else:
            module.register_forward_pre_hook(partial(_share_input, mesh), with_kwargs=True)
        module.register_forward_hook(partial(_sum_result, mesh))
        _connect_parts(module, block, mesh)
    override(model, "save_pretrained", _refuse_saving)
    share = f"rank_{mesh.get_local_rank()}_of_{mesh.size()}"
    adapters.mark(model, share)
    model.register_state_dict_pre_hook(partial(_claim_adapters_folder, share))
    if hasattr(model, "generate"):
        vars(model)["generate"] = partial(_generate_alike, model, mesh)


def _connect_parts(module: Module, block: Block, mesh: DeviceMesh) -> None:
    if isinstance(module, PACKED_EXPERTS):
        store_as_dtensors(module, mesh, axes_of(module, "gate_up", 0) | axes_of(module, "down", 0))
        return
    store_as_dtensors(module, mesh, dict.fromkeys(module._parameters, 0))
    for name, child in module.named_children():
        if cut := block.cuts.get(name):
            keys = axes_of(child, "weight", cut.axis)
            store_as_dtensors(child, mesh, dict.fromkeys(keys) if cut.sections else keys)
            if cut.axis == 1 and isinstance(child, Linear):
                add_bias_once(child, mesh)
            continue
        for parameter in child.parameters():  # each rank finds only its heads' part of the gradient
            wanted = parameter.requires_grad
            parameter.requires_grad_().register_hook(partial(summed, mesh=mesh))
            parameter.requires_grad_(wanted)
        if heads := block.repeats.get(name):
            child.register_forward_hook(partial(_own_head, heads, mesh.get_local_rank() * heads // mesh.size()))


def _share_input(mesh: DeviceMesh, module: Module, args: Any, kwargs: Any) -> Any:
    if args:
        return (shared(args[0], mesh), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, kwargs | {name: shared(kwargs[name], mesh)}


def _own_experts(mesh: DeviceMesh, own: range, module: Module, args: Any, kwargs: Any) -> Any:
    x, ids, weights = list(args) + list(kwargs.values())
    x, ids, weights = shared(x, mesh), ids - own.start, shared(weights, mesh)
    if isinstance(module, PACKED_EXPERTS):  # there an id outside the range adds nothing
        return (x, ids, weights), {}
    return (x, ids % len(own), torch.where((ids >= 0) & (ids < len(own)), weights, 0)), {}


def _own_head(heads: int, head: int, module: Module, args: Any, out: Tensor) -> Tensor:
    return out.chunk(heads, -1)[head].contiguous()


def _sum_result(mesh: DeviceMesh, module: Module, args: Any, out: Any) -> Any:
    return (summed(out[0], mesh), *out[1:]) if isinstance(out, tuple) else summed(out, mesh)


def _refuse_saving(model: Module, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("a rank holds only a share of this model: save it with torch.distributed.checkpoint")


def _claim_adapters_folder(share: str, model: Module, prefix: str, keep_vars: bool) -> None:
    """Each rank's adapter has the same files and shapes, so one would replace another's unnoticed.

    peft has no hook on saving, and asks for the state before it writes. So the folder is read off its call.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals["__name__"].startswith("peft."):
            (own := Path(frame.f_locals["save_directory"], f".nibtile-{share}")).parent.mkdir(
                parents=True, exist_ok=True
            )
            own.touch()  # first, so that of two ranks at least one sees the other
            if others := [each.name for each in own.parent.glob(".nibtile-rank_*") if each != own]:
                own.unlink()
                raise FileExistsError(f"{own.parent} is for another rank's adapter ({others[0]}): give each a folder")


def _generate_alike(model: Any, mesh: DeviceMesh, *args: Any, **kwargs: Any) -> Any:
    """Ranks that drew different tokens would add up parts of different sequences. So all take the first's generator."""
    generator = torch.get_device_module(model.device) if model.device.type != "cpu" else torch
    generator.set_rng_state(from_all(mesh, generator.get_rng_state())[0])
    return type(model).generate(model, *args, **kwargs)
