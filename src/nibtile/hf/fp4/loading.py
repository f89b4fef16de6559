"""`from_pretrained`."""

import os
from typing import Any

from nibtile.hf.fp4.building import load
from nibtile.hf.fp4.plan import Plan, make_plan
from nibtile.hf.fp4.quantizer import Request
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
    accelerate: bool = True,
    tp_plan: str | None = None,
    device_mesh: Any = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers model from safetensors. FP4 weights stay FP4, and FP8 ones FP8.

    Args:
        name_or_folder: a model on the hub, or its folder.
        fp4: "nvfp4" or "mxfp4", to quantise the dense layers as they load, a matrix at a time.
        rule: `fp4.quantize`'s.
        activations: `fp4.linear`'s, for the FP4 linear layers. "fp8" applies to experts too. None is weights only.
        skip: globs of modules that `fp4` is to leave as they are stored, such as "*.down_proj".
        include: globs of modules that it is to quantise too, such as "lm_head". `skip` comes first.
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

    def planned() -> Plan:
        plan = make_plan(open_source(name_or_folder, kwargs), recipe)
        plan.warn_of_surprises()
        return plan

    if tp_plan is None and device_mesh is None:
        plan = planned()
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
