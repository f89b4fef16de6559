"""The quantizer that transformers calls around its own loading.

transformers loads what stays dense. Each packed layer first gives up its weights for a buffer of their packed size,
which a `device_map` counts and places, and is then built on that buffer's device, straight from the files.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.core_model_loading import rename_source_key
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.hf.fp4 import adapters, layers, peft_layers, saving, storing
from nibtile.hf.fp4.matching import by_kind, check_shapes, match
from nibtile.hf.fp4.plan import Plan, make_plan
from nibtile.hf.fp4.recipe import METHOD, FP4Config
from nibtile.hf.fp4.source import source_of_files
from nibtile.hf.layers import switching
from nibtile.hf.report import Report

register_module_module_registration_hook(peft_layers.on_wrapping)


def check_device_map(device_map: Any) -> None:
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError("device_map offloads some layers to the CPU or the disk, which FP4 layers cannot do")


class Request(QuantizationConfigMixin):
    """Carries a plan through `from_pretrained`. `prepare` gets the model before it has weights.

    Unless it `packs`, the layers to be packed stay the model's own, with their weights on the meta device.
    """

    def __init__(self, plan: Plan, prepare: Callable[[Any], None] | None = None, packs: bool = True) -> None:
        self.quant_method: Any = METHOD
        self.plan, self.prepare, self.packs = plan, prepare, packs

    def __deepcopy__(self, memo: object) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


class Settings(QuantizationConfigMixin):
    """A loaded model's `quantization_config`: how it is saved. Tools would take a dict for one to act on."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings)


@register_quantizer(METHOD)
class FP4Quantizer(HfQuantizer):
    quantization_config: Any
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        check_device_map(device_map)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if isinstance(request := self.quantization_config, FP4Config):
            self._waiting = model, checkpoint_files
            return
        if request.prepare is not None:
            request.prepare(model)
        self._make_room(model, request.plan, request.packs)

    def update_weight_conversions(self, transforms: list[Any], *args: Any) -> list[Any]:
        """With an `FP4Config`, this is the first that is known of how the files' names map to the model's."""
        if waiting := self.__dict__.pop("_waiting", None):
            model, files = waiting
            if getattr(model.config, "distributed_config", None) is not None:
                raise ValueError(
                    "FP4Config cannot split a model across ranks: use nibtile.hf.from_pretrained's tp_plan"
                )
            source = source_of_files(copy.deepcopy(model), files)
            plan = make_plan(source, self.quantization_config._recipe(), match(source, transforms))
            plan.warn_of_surprises()
            self._make_room(model, plan)
            taken = plan.matches.keys.keys() - plan.dense_weights().keys()
            expected = {rf"^{re.escape(rename_source_key(name, *by_kind(transforms))[0])}$" for name in taken}
            expected |= {rf"^{re.escape(name)}$" for name in taken if len(plan.source.weights[name].shape) != 2}
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *expected}
        return transforms

    def _make_room(self, model: Any, plan: Plan, packs: bool = True) -> None:
        self._plan = plan
        if plan.unties:
            model.all_tied_weights_keys.clear()
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        for name, format in plan.report.changed.items():
            count = 0
            for owner, key in self._weights_of(model, name):
                # It stays as a plain attribute on the meta device, for the model's initialiser to find.
                vars(owner)[key] = owner._parameters.pop(key)
                count += vars(owner)[key].numel()
            size = count if format == "fp8" else count // 2 + count // BLOCK_SIZES[format]
            room = torch.empty(size if packs else 0, dtype=torch.uint8, device="meta")
            model.get_submodule(name).register_buffer("room", room, persistent=False)

    def _weights_of(self, model: Any, name: str) -> list[tuple[Any, str]]:
        paths = (f"{name}.{key}".rpartition(".") for key in layers.weight_keys(self._plan, name))
        return [(model.get_submodule(owner), key) for owner, _, key in paths]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        plan, is_ours = self._plan, isinstance(self.quantization_config, Request)
        devices = {name: model.get_submodule(name)._buffers.pop("room").device for name in plan.layers}
        for owner, key in (each for name in plan.layers for each in self._weights_of(model, name)):
            owner._parameters[key] = vars(owner).pop(key)
        if is_ours and not self.quantization_config.packs:
            return
        for name in plan.layers:
            torch.cuda.empty_cache()  # or a small weight would pin a large block that a temporary has left
            layers.replace(model, plan, name, devices[name])
        torch.cuda.empty_cache()
        del self._plan
        if formats := sorted(set(plan.formats.values()) & BLOCK_SIZES.keys()):
            adapters.mark(model, f"{'_and_'.join(formats)}_weights")
        model._weight_conversions = plan.matches.transforms  # a save undoes these, also where only we needed them
        self.quantization_config = model.config.quantization_config = Settings(**storing.settings_of(model))
        if not is_ours:
            check_shapes(model, plan.source)
            saving.take_over_saving(model, plan, type(model).__name__ in (model.config.architectures or ()))
            model.fp4_report = plan.report
            switching.accelerate(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        layers.make_all_dense(model, dtype)
        adapters.unmark(model)
        for each in model.modules():
            vars(getattr(each, "config", self)).pop("_is_quantized", None)
        model.fp4_report = Report()
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """transformers would take the dtype that the model was loaded in, and forget the checkpoint's names."""
        transforms = model._weight_conversions
        self.remove_quantization_config(self._dequantize(model, dtype))
        model._weight_conversions = transforms
        return model if dtype is None else model.to(dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return storing.tensors_of(model), {}
