"""The packed layers that stand in for a model's own, and the way back to those."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from transformers.pytorch_utils import Conv1D

from nibtile.fp4 import FP4Tensor
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.fp4.eligible import is_plain, uses_of
from nibtile.hf.fp4.experts import Experts
from nibtile.hf.fp4.mixins import BLOCKS, BlockDiagonal, Dequantizing, Typed
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.layers.overrides import Mixin
from nibtile.nn import FP4Experts, FP4Linear
from nibtile.nn.fp8 import FP8Experts, FP8Linear
from nibtile.nn.module import PackedLinear, dequantized

PACKED_EXPERTS = FP4Experts, FP8Experts
PACKED = PackedLinear, *PACKED_EXPERTS
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"


@dataclass(frozen=True)
class Stock:
    """What a packed layer remembers of the one that it replaces."""

    module: Any  # its weights are on the meta device
    experts: Experts | None = None
    parts: tuple[str, ...] = ()  # what the checkpoint calls an expert's matrices


def weight_keys(plan: Plan, name: str) -> list[str]:
    """The parameters of a module that packing takes."""
    module = plan.source.skeleton.get_submodule(name)
    return [key for key, _ in module.named_parameters()] if name in plan.matches.experts else ["weight"]


def replace(model: Any, plan: Plan, name: str, device: torch.device) -> None:
    """The model's own layer has no values for `weight_keys`."""
    old, matrices = model.get_submodule(name), plan.layers[name]
    if hook := getattr(old, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module, remove_hook_from_module

        remove_hook_from_module(old, recurse=True)
    if experts := plan.matches.experts.get(name):
        new = _experts(plan, name, experts._replace(number=len(matrices) // len(experts.slots)), device)
        parts = tuple(each.name.rpartition(".")[2] for each in matrices[: len(experts.slots)])
        vars(new)["_stock"] = Stock(old, experts, parts)
        _offer_parameters(new, old, plan.source.dtype, device)
        if block := BLOCKS.get(type(old).__name__):
            block.add_to(model.get_submodule(name.rpartition(".")[0]))
    else:
        new = _linear(plan, name, old, device)
    # It follows the model's casts, which a packed weight does not.
    new.register_buffer("_like", torch.empty(0, dtype=plan.source.dtype, device=device), persistent=False)
    if hook:
        add_hook_to_module(new, hook)
    model.set_submodule(name, new.train(old.training))


def _linear(plan: Plan, name: str, old: Any, device: torch.device) -> Module:
    weight, reads = plan.values_of(plan.layers[name][0], device)[0], uses_of(plan.source.skeleton, name) - {"call"}
    if isinstance(weight, FP8Tensor):
        new: Module = FP8Linear(weight, old.bias)
    else:
        new = FP4Linear.from_weight(weight, old.bias, activations=plan.recipe.activations)
    if not is_plain(old):  # its own `forward` runs, and reaches the packed one by `super()`
        for store in "_parameters", "_buffers", "_modules":
            own = {key: value for key, value in getattr(old, store).items() if key not in ("weight", "bias")}
            getattr(new, store).update(own)
        new._non_persistent_buffers_set |= old._non_persistent_buffers_set
        vars(new).update({key: value for key, value in vars(old).items() if key not in vars(new)})
        (BlockDiagonal if type(old).__name__ == "DeepseekV4GroupedLinear" else Dequantizing).add_to(new, type(old))
    elif reads:
        (Dequantizing if "values" in reads else Typed).add_to(new)
    if type(old) is not Linear:
        old.bias = None
        vars(new)["_stock"] = Stock(old)
    return new


def _experts(plan: Plan, name: str, experts: Experts, device: torch.device) -> Module:
    """One dense matrix exists at a time."""
    parts, stacks = len(experts.slots), list[dict[str, Tensor]]([{}, {}])
    for number, matrix in enumerate(plan.layers[name]):
        (expert, part), values = divmod(number, parts), plan.values_of(matrix, device)[0]
        is_down, rows = part == parts - 1, values.shape[0]
        tensors = {"codes": values.codes, "scales": values.scales}
        if isinstance(values, FP4Tensor) and values.global_scale is not None:
            tensors["global_scale"] = values.global_scale.expand(rows)
        if matrix.bias is not None:
            tensors["bias"] = matrix.bias.dense(plan.source.dtype).to(device, plan.source.dtype)
        for key, each in tensors.items():
            if key not in (stack := stacks[is_down]):
                stack[key] = each.new_empty(experts.number, rows * (1 if is_down else parts - 1), *each.shape[1:])
            stack[key][expert].narrow(0, 0 if is_down else part * rows, rows).copy_(each)
    options: Any = experts.activation.options() | {"weigh_inputs": experts.weigh_inputs}
    if (format := plan.report.changed[name]) == "fp8":
        groups = (plan.layers[name][at].values.group for at in (0, -1))
        up, down = (FP8Tensor(each["codes"], each["scales"], group) for each, group in zip(stacks, groups, strict=True))
        return FP8Experts(up, down, **options)
    first, second = (FP4Tensor(each["codes"], each["scales"], format, each.get("global_scale")) for each in stacks)
    biases = {"gate_up_bias": stacks[0].get("bias"), "down_bias": stacks[1].get("bias")}
    activations = "fp8" if plan.recipe.activations == "fp8" else None
    return FP4Experts.from_weights(first, second, activations=activations, **options | biases)


def _offer_parameters(layer: Module, stock: Module, dtype: torch.dtype, device: torch.device) -> None:
    """peft finds the experts to adapt by their parameters' names. These are empty, and are never stored."""
    for key in (key for key, each in stock.named_parameters(recurse=False) if each.ndim == 3):
        layer.register_parameter(key, Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False))
    layer.register_state_dict_post_hook(_drop_offered)
    layer.register_load_state_dict_pre_hook(_add_offered)


def _offered(layer: Module) -> dict[str, Tensor]:
    return {key: each for key, each in layer._parameters.items() if each is not None and key.endswith("_proj")}


def _drop_offered(layer: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in _offered(layer):
        del state[prefix + key]


def _add_offered(layer: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, each in _offered(layer).items():
        state.setdefault(prefix + key, each)


def dtype_of(layer: Any) -> torch.dtype:
    """The model's."""
    like = layer._buffers.get("_like", layer._parameters.get("bias"))
    return torch.get_default_dtype() if like is None else like.dtype


def plain_twin(layer: Any, dtype: torch.dtype) -> Linear:
    twin: Any = Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    twin.weight = Parameter(layer.dequantize(dtype), requires_grad=False)
    twin.bias = None if layer.bias is None else Parameter(layer.bias.to(dtype), layer.bias.requires_grad)
    return twin


@torch.no_grad()
def dense_twin(layer: Any, dtype: torch.dtype, with_values: bool = True) -> Module:
    """A layer of the model's own class that computes the same, with the packed one's hooks."""
    stock = vars(layer).get("_stock")
    if stock is None and isinstance(layer, PACKED_EXPERTS):
        raise TypeError("these experts were not loaded by nibtile.hf, so their dense class is not known")
    if stock is None:
        twin: Any = plain_twin(layer, dtype)
    else:
        config = getattr(stock.module, "config", None)
        twin = copy.deepcopy(stock.module, {id(config): config})
    if stock is not None and stock.experts is not None:
        _fill_experts(twin, layer, stock.experts, dtype, with_values)
    elif stock is not None:
        plain = plain_twin(layer, dtype)
        for store in "_parameters", "_buffers", "_modules":
            getattr(twin, store).update({key: getattr(layer, store).get(key) for key in getattr(twin, store)})
        twin.weight = Parameter(plain.weight.T.contiguous(), False) if isinstance(twin, Conv1D) else plain.weight
        twin.bias = plain.bias
    vars(twin).update({name: copy.copy(getattr(layer, name)) for name in _HOOKS})
    return twin.train(layer.training)


def _fill_experts(twin: Module, layer: Any, experts: Experts, dtype: torch.dtype, with_values: bool) -> None:
    for key, each in list(twin.named_parameters()):
        values = torch.empty(each.shape if with_values else (), dtype=dtype, device=layer.down.device)
        owner, _, leaf = key.rpartition(".")
        twin.get_submodule(owner).register_parameter(leaf, Parameter(values.expand(each.shape), requires_grad=False))
    for name, slots in (("gate_up", experts.slots[:-1]), ("down", experts.slots[-1:])) if with_values else ():
        weights, biases = dequantized(getattr(layer, name), dtype), getattr(layer, f"{name}_bias")
        for place, slot in enumerate(slots):
            slot.within(twin.get_parameter(slot.key), len(weights)).copy_(weights.chunk(len(slots), 1)[place])
            if biases is not None:
                twin.get_parameter(f"{slot.key}_bias")[:, slice(*slot.rows)] = biases.chunk(len(slots), 1)[place]


def make_dense(parent: Any, name: str, dtype: torch.dtype | None = None) -> None:
    """For good, and in place, since peft may hold on to the layer. `parent` may be an adapter's wrapper."""
    layer = parent._modules[name]
    if vars(layer).get("_is_share"):
        raise NotImplementedError("a rank holds only a share of this layer, which cannot be made dense")
    twin, hook = dense_twin(layer, dtype or dtype_of(layer)), getattr(layer, "_hf_hook", None)
    layer.__dict__, layer.__class__ = twin.__dict__, type(twin)
    if hook:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    if name == "base_layer" and isinstance(twin, Conv1D):
        for each in (each for each in parent.modules() if hasattr(each, "fan_in_fan_out")):
            each.fan_in_fan_out = True


def make_all_dense(model: Module, dtype: torch.dtype | None) -> None:
    for parent in list(model.modules()):
        for name in (name for name, child in parent._modules.items() if isinstance(child, PACKED)):
            make_dense(parent, name, dtype)
    for block in model.modules():
        if isinstance(block, tuple(BLOCKS.values())):
            Mixin.remove_from(block)
