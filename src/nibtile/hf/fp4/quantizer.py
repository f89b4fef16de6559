"""The quantizer that transformers calls around its own loading.

transformers loads what stays dense. Each FP4 layer first gives up its weights for a buffer of their packed size, which
a `device_map` counts and places, and is then built on that buffer's device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibtile.fp4 import FP4Tensor
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.hf.fp4 import saving
from nibtile.hf.fp4.eligible import activation_of
from nibtile.hf.fp4.plan import Plan
from nibtile.nn import FP4Experts, FP4Linear

_METHOD = "nibtile"


class Request(QuantizationConfigMixin):
    """Carries a plan through `from_pretrained`. `prepare` gets the model before it has weights."""

    def __init__(self, plan: Plan, activations: str | None, prepare: Callable[[Any], None] | None = None) -> None:
        self.quant_method: Any = _METHOD
        self.plan, self.activations, self.prepare = plan, activations, prepare

    def __deepcopy__(self, memo: object) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class FP4Quantizer(HfQuantizer):
    quantization_config: Any
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("device_map offloads some layers to the CPU or the disk, which FP4 layers cannot do")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        plan = self.quantization_config.plan
        if self.quantization_config.prepare is not None:
            self.quantization_config.prepare(model)
        for name in plan.layers:
            module, block = model.get_submodule(name), BLOCK_SIZES[plan.report.changed[name]]
            count = 0
            for key in ["weight"] if isinstance(module, Linear) else list(module._parameters):
                # It stays as a plain attribute on the meta device, for the model's initialiser to find.
                vars(module)[key] = module._parameters.pop(key)
                count += vars(module)[key].numel()
                tied = model.all_tied_weights_keys
                for each in [each for each in tied if f"{name}.{key}" in (each, tied[each])]:
                    del tied[each]
            module.register_buffer(
                "room", torch.empty(count // 2 + count // block, dtype=torch.uint8), persistent=False
            )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request = self.quantization_config
        devices = {name: model.get_submodule(name)._buffers.pop("room").device for name in request.plan.layers}
        self.expert_parts = saving.expert_parts(request.plan)
        for name, matrices in request.plan.layers.items():
            torch.cuda.empty_cache()  # or a small weight would pin a large block that a temporary has left
            old = model.get_submodule(name)
            if isinstance(old, Linear):
                weight = request.plan.values_of(matrices[0], devices[name])[0]
                new: Module = FP4Linear.from_weight(weight, old.bias, activations=request.activations)
            else:
                new = _experts(request.plan, name, devices[name])
            if hasattr(old, "_hf_hook"):
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(new, old._hf_hook)
            model.set_submodule(name, new.eval())
        torch.cuda.empty_cache()
        self.quantization_config = model.config.quantization_config = saving.settings_of(model, self.expert_parts)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return saving.tensors_of(model, self.expert_parts), {}


def _experts(plan: Plan, name: str, device: torch.device) -> FP4Experts:
    """One dense matrix exists at a time."""
    matrices, dtype = plan.layers[name], plan.source.dtype
    activation = str(activation_of(plan.source.skeleton.get_submodule(name)))
    count, (hidden, width), format = len(matrices) // 3, matrices[2].values.shape, plan.formats[matrices[0].name]
    weights, biases = [], []
    for rows, columns in (2 * width, hidden), (hidden, width):
        codes = torch.empty(count, rows, columns // 2, dtype=torch.uint8, device=device)
        scales = codes.new_empty(count, rows, columns // BLOCK_SIZES[format])
        row_scales = codes.new_empty(count, rows, dtype=torch.float32) if format == "nvfp4" else None
        weights.append(FP4Tensor(codes, scales, format, row_scales))
        biases.append(None if matrices[0].bias is None else codes.new_empty(count, rows, dtype=dtype))
    for number, matrix in enumerate(matrices):
        (expert, part), values = divmod(number, 3), plan.values_of(matrix, device)[0]
        place = expert, slice(part * width, (part + 1) * width) if part < 2 else slice(None)
        whole, bias = weights[part // 2], biases[part // 2]
        whole.codes[place], whole.scales[place] = values.codes, values.scales
        if whole.global_scale is not None and values.global_scale is not None:
            whole.global_scale[place] = values.global_scale
        if bias is not None and matrix.bias is not None:
            bias[place] = matrix.bias.dense(dtype).to(device)
    return FP4Experts.from_weights(*weights, activation=activation, gate_up_bias=biases[0], down_bias=biases[1])
