"""Where the plugin comes in: vLLM's own loaders, with one more step between building a model and loading its weights.

By then vLLM has chosen a kernel for each layer, so the plugin can replace just those that it was measured against.
"""

import logging
import os
from collections import Counter

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import model_loader

import nibtile
from nibtile.vllm import SWITCH, logger
from nibtile.vllm.settings import KINDS, obstacle, obstacles_by_kind, obstacles_in

# The others store or share weights that a kernel has already packed.
FORMATS = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "runai_streamer", "dummy"

_originals: dict[str, type] = {}


class _Loader(model_loader.BaseModelLoader):
    _kinds: tuple[str, ...] = ()  # Only `load_model` sets them: vLLM's weight cache builds models for other processes.

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> torch.nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        self._obstacles = obstacles_in(model)
        if kinds := [kind for kind in self._kinds if kind not in self._obstacles]:
            from nibtile.vllm.internals import take_layers

            with set_current_vllm_config(vllm_config):
                self._taken = take_layers(model, kinds)
        return model

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> torch.nn.Module:
        if reason := obstacle(vllm_config, model_config) or _other_format(vllm_config):
            _log(vllm_config, f"nibtile runs no layer: {reason}.")
            if vllm_config.weight_transfer_config is not None:  # one of its engines asks for the loader's exact class
                _register(_originals)
            return super().load_model(vllm_config, model_config, prefix)

        left = obstacles_by_kind(vllm_config, model_config)
        self._kinds, self._taken = tuple(kind for kind in KINDS if kind not in left), []
        _separate_caches(vllm_config, self._kinds)
        model = super().load_model(vllm_config, model_config, prefix)
        taken, self._kinds, self._taken = self._taken, (), []
        if taken:
            from nibtile.vllm.warming import compile_kernels

            compile_kernels([each.dry_runs for each in taken], vllm_config.scheduler_config.max_num_batched_tokens)
        if self._obstacles.keys() == KINDS.keys():
            _log(vllm_config, f"nibtile runs no layer: {self._obstacles['linear']}.")
        else:
            _log(vllm_config, _summary(Counter(each.kind for each in taken), left | self._obstacles, model_config))
        return model


def register_loaders() -> None:
    if not _originals:
        _originals.update({name: model_loader.get_model_loader_cls(LoadConfig(load_format=name)) for name in FORMATS})
        _register({name: type(base.__name__, (_Loader, base), {}) for name, base in _originals.items()})


def _register(loaders: dict[str, type]) -> None:
    """vLLM would warn of each, in every process."""
    notices = logging.getLogger(model_loader.__name__)
    was_disabled, notices.disabled = notices.disabled, True
    for name, loader in loaders.items():
        model_loader.register_model_loader(name)(loader)
    notices.disabled = was_disabled


def _other_format(config: VllmConfig) -> str | None:
    """Such a loader may hand the work on to one of these."""
    name = config.load_config.load_format
    return None if name in FORMATS else f"the load format is {name}"


def _separate_caches(config: VllmConfig, kinds: tuple[str, ...]) -> None:
    """vLLM keys compiled graphs and memory profiles on its config alone. A folder that the user names has no key."""
    name = "-".join(["nibtile", nibtile.__version__, *kinds])
    config.additional_config = config.additional_config | {"nibtile": name}
    folder = config.compilation_config.cache_dir
    if folder and os.path.basename(folder) != name:
        config.compilation_config.cache_dir = os.path.join(folder, name)


def _summary(counts: Counter[str], left: dict[str, str], model: ModelConfig) -> str:
    is_sparse = hasattr(model.hf_text_config, "index_topk")
    may_have = {"linear": model.quantization, "experts": model.is_moe, "gdn": model.is_hybrid}
    may_have |= {"mla": model.use_mla and not is_sparse, "sparse": is_sparse, "indexer": is_sparse}
    taken = ", ".join(f"{counts[kind]} {name}" for kind, name in KINDS.items() if counts[kind]) or "no layer"
    reasons = "".join(f" It leaves {KINDS[kind]} to vLLM: {reason}." for kind, reason in left.items() if may_have[kind])
    return f"nibtile {nibtile.__version__} runs {taken}.{reasons} {SWITCH}=0 turns it off."


def _log(config: VllmConfig, line: str) -> None:
    if config.parallel_config.rank == 0:
        logger.info("%s", line)
