"""`accelerate` and `restore`."""

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from nibtile.hf.generation import entry
from nibtile.hf.layers import batching, compressed, delta, latent, packing, sparse
from nibtile.hf.report import Report

_KINDS = sparse, compressed, latent, delta


def accelerate(model: Module) -> Report:
    """Move a transformers model's MLA, sparse MLA and gated delta layers onto nibtile's operators, in place.

    Its `generate` also takes a fused decode step, which on a GPU is one CUDA graph.
    Weights, caches and what is saved stay as they are. `restore` undoes it, and a second call changes nothing more.
    """
    report, stacks = Report(), set()
    for name, layer in _check_model(model).named_modules():
        entry.change(layer)
        for kind in _KINDS:
            if not kind.matches(layer):
                continue
            is_double = any(each.dtype == torch.float64 for each in layer.parameters())
            if obstacle := "it is in float64" if is_double else kind.obstacle(layer):
                report.left[name] = obstacle
            else:
                kind.change(layer)
                report.changed[name] = kind.KIND
                stacks.add(_stack_of(model, name))
    for stack in stacks:
        packing.change(stack, any(map(_leaks, stack.modules())))
    for each in model.modules():
        batching.change(each)
    return report


def restore(model: Module) -> None:
    """Give a model back the transformers code that `accelerate` replaced. FP4 layers stay."""
    for layer in _check_model(model).modules():
        entry.restore(layer)
        packing.restore(layer)
        batching.restore(layer)
        for kind in _KINDS:
            if kind.is_changed(layer):
                kind.restore(layer)


def _leaks(layer: Module) -> bool:
    """Whether it would let a packed sequence see the one before."""
    is_sparse = sparse.is_changed(layer) or compressed.is_changed(layer)
    return is_sparse or (hasattr(layer, "conv1d") and not delta.is_changed(layer))


def _check_model(model: Module) -> Module:
    if not isinstance(model, Module) or not any(isinstance(each, PreTrainedModel) for each in model.modules()):
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers model, or a module with one")
    return model


def _stack_of(model: Module, name: str) -> Module:
    """The innermost transformers model around a layer."""
    while name and not isinstance(model.get_submodule(name), PreTrainedModel):
        name = name.rpartition(".")[0]
    return model.get_submodule(name)
