"""Styles for PyTorch's `parallelize_module`. A rank keeps its share of an FP4 weight, packed for its own device."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as stock
from torch.nn import Module

from nibtile import fp4
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.nn import FP4Experts, FP4Linear
from nibtile.nn.module import FP4Module
from nibtile.parallel.collectives import check_divides, check_mesh, placed, shared
from nibtile.parallel.shares import add_bias_once, axes_of, store_as_dtensors


class ColwiseParallel(stock.ColwiseParallel):
    """PyTorch's style of this name, for `FP4Linear` too: a rank computes some of the output features."""

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, FP4Linear):
            return super()._apply(module, device_mesh)
        check_mesh(device_mesh)
        check_divides("output features", module.out_features, device_mesh.size())
        _split(module, "weight", "bias", 0, device_mesh, self.src_data_rank)
        module.register_forward_pre_hook(partial(_whole_input, device_mesh, self.input_layouts[0]), with_kwargs=True)
        module.register_forward_hook(
            partial(_result, device_mesh, Shard(-1), self.output_layouts[0], self.use_local_output)
        )
        return module


class RowwiseParallel(stock.RowwiseParallel):
    """PyTorch's style of this name, for `FP4Linear` too: a rank takes some whole blocks of the input features."""

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, FP4Linear):
            return super()._apply(module, device_mesh)
        check_mesh(device_mesh)
        check_blocks_divide(module.in_features, module.weight.format, device_mesh.size())
        _split(module, "weight", "bias", 1, device_mesh, self.src_data_rank)
        add_bias_once(module, device_mesh)
        module.register_forward_pre_hook(partial(_own_features, device_mesh, self.input_layouts[0]), with_kwargs=True)
        module.register_forward_hook(
            partial(_result, device_mesh, Partial(), self.output_layouts[0], self.use_local_output)
        )
        return module


class ExpertParallel(stock.ParallelStyle):
    """A rank holds some of the experts of an `FP4Experts`. Every rank gets all the tokens, and the results are added.

    The layouts are those of all three inputs and of the result. `Shard(0)` gives each rank tokens of its own.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self._given, self._ending = input_layouts or Replicate(), (output_layouts or Replicate(), use_local_output)

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, FP4Experts):
            raise TypeError(f"the module is a {type(module).__name__}, but must be an FP4Experts")
        check_mesh(device_mesh)
        check_divides("experts", module.num_experts, device_mesh.size())
        for name in "gate_up", "down":
            _split(module, name, f"{name}_bias", 0, device_mesh, self.src_data_rank)
        first = device_mesh.get_local_rank() * module.down.shape[0]
        module.register_forward_pre_hook(partial(_own_experts, device_mesh, self._given, first), with_kwargs=True)
        module.register_forward_hook(partial(_result, device_mesh, Partial(), *self._ending))
        return module


def check_blocks_divide(features: int, format: str, ranks: int, whose: str = "") -> None:
    size = BLOCK_SIZES[format]
    check_divides(f"blocks of {size} input features", features // size, ranks, whose)


def _split(module: FP4Module, name: str, bias_name: str, axis: int, mesh: DeviceMesh, source: int | None) -> None:
    """As with PyTorch's styles, the values are those of the rank `source`, or each rank's own if that is None."""

    def own(whole: Tensor, is_split: bool = True) -> Tensor:
        placement = Shard(axis) if is_split else Replicate()
        return distribute_tensor(whole.detach().contiguous(), mesh, [placement], src_data_rank=source).to_local()

    whole, bias = fp4.unpack(module._packed(name)), module._parameters[bias_name]
    scale = None if whole.global_scale is None else own(whole.global_scale, whole.global_scale.ndim > axis)
    module._hold(name, fp4.FP4Tensor(own(whole.codes), own(whole.scales), whole.format, scale))
    if bias is not None:
        module._hold_bias(bias_name, own(bias, axis == 0), name)
        module.get_parameter(bias_name).requires_grad_(bias.requires_grad)
    store_as_dtensors(module, mesh, axes_of(module, name, axis))


def _whole_input(mesh: DeviceMesh, given: Placement, module: Module, args: Any, kwargs: Any) -> Any:
    return (shared(args[0] if args else kwargs["x"], mesh, given),), {}


def _own_features(mesh: DeviceMesh, given: Placement, module: Module, args: Any, kwargs: Any) -> Any:
    return (placed(args[0] if args else kwargs["x"], mesh, given, Shard(-1)).to_local(),), {}


def _own_experts(mesh: DeviceMesh, given: Placement, first: int, module: Module, args: Any, kwargs: Any) -> Any:
    """The others' ids fall outside this rank's range, where they add nothing."""
    inputs = [*args, *[kwargs[name] for name in ("x", "expert_ids", "expert_weights")[len(args) :]]]
    x, ids, weights = (shared(each, mesh, given) for each in inputs)
    return (x, ids - first, weights), {}


def _result(
    mesh: DeviceMesh, given: Placement, wanted: Placement, is_local: bool, module: Module, args: Any, out: Tensor
) -> Tensor:
    whole = placed(out, mesh, given, wanted)
    return whole.to_local() if is_local else whole
