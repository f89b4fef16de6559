"""`from_pretrained`."""

import os
from typing import Any

import torch

from nibtile.hf.calibration.request import Calibration, Text
from nibtile.hf.fp4.building import load
from nibtile.hf.fp4.plan import Plan, make_plan
from nibtile.hf.fp4.quantizer import Request, check_device_map
from nibtile.hf.fp4.recipe import Globs, check_recipe
from nibtile.hf.fp4.saving import take_over_saving
from nibtile.hf.fp4.source import open_source
from nibtile.hf.layers import switching

_REFUSED = "quantization_config", "state_dict", "gguf_file", "variant", "distributed_config"


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    fp4: str | None = None,
    rule: str | None = None,
    activations: str | None = None,
    skip: Globs = (),
    include: Globs = (),
    calibration: Text = None,
    calibration_tokens: int | None = None,
    calibration_seed: int = 0,
    accelerate: bool = True,
    tp_plan: str | None = None,
    device_mesh: Any = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers model from safetensors. FP4 weights stay FP4, and FP8 ones FP8.

    Args:
        name_or_folder: a model on the hub, or its folder.
        fp4: "nvfp4" or "mxfp4", to quantise the dense layers as they load, a matrix at a time.
        rule: one of `fp4.quantize`'s. By default "search" for NVFP4, and "even" for MXFP4.
        activations: `fp4.linear`'s, for the FP4 linear layers. "fp8" applies to experts too. None is weights only.
        skip: globs of modules that `fp4` is to leave as they are stored, such as "*.down_proj".
        include: globs of modules that it is to quantise too, such as "lm_head". `skip` comes first.
        calibration: text to fit the FP4 weights to: the path of a file of text or of JSON Lines, a list of texts and
            chats, or True for text that the model writes. That takes minutes, and gives far better weights.
        calibration_tokens: how many to use. By default from 32,768 to 131,072, by the model's width.
        calibration_seed: for drawing or writing them.
        accelerate: whether to call `accelerate` on the model.
        tp_plan: "auto", to split the model across all ranks. Each then reads and holds only its share.
        device_mesh: the ranks to split it across instead: a mesh with one axis, or with one named "tp".
        **kwargs: those of transformers' `from_pretrained`, such as `device_map`, `dtype` and `trust_remote_code`.

    Returns:
        The model. Its `fp4_report` says which layers are FP4 and why others are not, and its `save_pretrained` writes
        the compressed-tensors format.

    Raises:
        CheckpointError: if a file is missing, damaged or in an unknown scheme.
    """
    recipe = check_recipe(fp4, rule, activations, skip, include)
    for name in _REFUSED:
        if kwargs.pop(name, None) is not None:
            raise ValueError(f"{name} is given, but nibtile.hf.from_pretrained does not support it")
    if kwargs.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors is False, but only safetensors files are read")
    calibrates, trusted = calibration is not None and calibration is not False, kwargs.get("trust_remote_code") is True
    if calibrates and fp4 is None:
        raise ValueError("calibration is given, but there is no format to quantise to")
    if calibrates and (tp_plan is not None or device_mesh is not None):
        raise ValueError("calibration cannot be split across ranks: save a calibrated model first, and split that")
    if not calibrates and (calibration_tokens is not None or calibration_seed != 0):
        raise ValueError("calibration_tokens or calibration_seed is given, but no calibration")

    def planned() -> Plan:
        plan = make_plan(open_source(name_or_folder, kwargs), recipe)
        plan.warn_of_surprises()
        return plan

    if tp_plan is None and device_mesh is None:
        plan = planned()
        if calibrates:
            Calibration(plan, calibration, calibration_tokens, calibration_seed, trusted).run(
                _device_of(kwargs.get("device_map")),
                lambda matrix, weight: plan.calibrated.update({matrix.name: weight.to("cpu")}),
            )
        loaded = load(plan, plan.dense_weights(), Request(plan) if plan.layers else None, kwargs)
        take_over_saving(loaded[0] if isinstance(loaded, tuple) else loaded, plan)
    else:
        from nibtile.hf.parallel.loading import load_share  # torch may have been built without its distributed part

        plan, loaded = load_share(planned, tp_plan, device_mesh, kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    model.fp4_report = plan.report
    if accelerate:
        switching.accelerate(model)
    return loaded


def _device_of(device_map: Any) -> torch.device:
    """Where to calibrate: the first device that the model is to have."""
    check_device_map(device_map)
    place = next(iter(device_map.values()), None) if isinstance(device_map, dict) else device_map
    if place in ("auto", "balanced", "balanced_low_0", "sequential"):
        place = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    if (device := torch.empty(0, device=place).device).type == "meta":
        raise ValueError("calibration is given, but the meta device computes nothing")
    return device
