"""`from_pretrained`."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nibtile.fp4.tensor import check_format
from nibtile.hf.checkpoint.errors import fault
from nibtile.hf.checkpoint.weights import Weight
from nibtile.hf.fp4 import saving
from nibtile.hf.fp4.plan import Plan, check_recipe, make_plan
from nibtile.hf.fp4.quantizer import Request
from nibtile.hf.fp4.source import open_source
from nibtile.hf.layers import switching
from nibtile.hf.layers.overrides import override
from nibtile.hf.report import Report

_REFUSED = "quantization_config", "state_dict", "gguf_file", "variant", "tp_plan", "distributed_config"


@dataclass(frozen=True)
class _Lazy:
    """transformers takes this for a safetensors slice, and reads it when its turn comes."""

    weight: Weight
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.weight.dense(self.dtype)[index]


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    fp4: str | None = None,
    rule: str | None = None,
    activations: str | None = None,
    accelerate: bool = True,
    **kwargs: Any,
) -> Any:
    """Load a transformers model from safetensors. FP4 weights stay FP4, and FP8 ones are decoded.

    Args:
        name_or_folder: a model on the hub, or its folder.
        fp4: "nvfp4" or "mxfp4", to quantise the dense layers as they load, a matrix at a time.
        rule: `fp4.quantize`'s.
        activations: a format for FP4 linear layers to quantise their inputs to. None is weights only.
        accelerate: whether to call `accelerate` on the model.
        **kwargs: those of transformers' `from_pretrained`, such as `device_map`, `dtype` and `trust_remote_code`.

    Returns:
        The model. Its `fp4_report` says which layers are FP4 and why others are not, and its `save_pretrained` writes
        the compressed-tensors format.

    Raises:
        CheckpointError: if a file is missing, damaged or in an unknown scheme.
    """
    format, rule = check_recipe(fp4, rule)
    activations = None if activations is None else check_format("activations", activations)
    for name in _REFUSED:
        if kwargs.pop(name, None) is not None:
            raise ValueError(f"{name} is given, but nibtile.hf.from_pretrained does not support it")
    if kwargs.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors is False, but only safetensors files are read")
    source = open_source(name_or_folder, kwargs)
    plan = make_plan(source, format, rule)
    if plan.surprises:
        reasons = Report(left={name: plan.report.left[name] for name in plan.surprises})
        warnings.warn(f"some layers are not FP4:\n{reasons}", stacklevel=2)

    state = {name: _Lazy(weight, source.dtype) for name, weight in plan.others().items() if name in plan.matches.keys}
    if plan.layers:
        kwargs["quantization_config"] = Request(plan, activations)
    if source.generation_config is not None:
        kwargs.setdefault("generation_config", source.generation_config)
    loaded = type(source.skeleton).from_pretrained(
        None, config=source.config, state_dict=state, dtype=source.dtype, **kwargs
    )
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    _check_shapes(model, plan)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    model.fp4_report = plan.report
    if plan.layers:
        override(model, "save_pretrained", saving.save_pretrained)
    if accelerate:
        switching.accelerate(model)
    return loaded


def _check_shapes(model: Any, plan: Plan) -> None:
    """transformers checks none when it has a quantizer, and those that it joined could not be checked before."""
    needed = dict(plan.source.skeleton.named_parameters())
    for name, parameter in model.named_parameters():
        if name in needed and parameter.shape != needed[name].shape:
            sizes = f"shape {list(parameter.shape)}, but the model needs {list(needed[name].shape)}"
            raise fault(plan.source.folder, f"the shards' parts of {name} join to {sizes}")
