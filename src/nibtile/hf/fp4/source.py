"""A checked checkpoint, with the weightless model that it is for."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from nibtile.checkpoint.errors import fault, naming
from nibtile.checkpoint.folder import (
    CONFIG,
    GUARD,
    GUARD_KEY,
    INDEX,
    JOINED_INDEX,
    SINGLE,
    UNUSED_SCALES,
    VLLM_GUARD,
    copy_side_files,
    member,
    read_json,
    write_json,
)
from nibtile.checkpoint.hub import HUB_OPTIONS, locate
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.checkpoint.schemes import Scheme, take_scheme
from nibtile.checkpoint.shards import Entry, entries_in, pickled_entries_in, read_entries
from nibtile.checkpoint.weights import Weight, gather_scales, gather_weights, nvfp4_inputs
from nibtile.hf.fp4.limits import check_sizes, fillable_from
from nibtile.runtime.checks import FLOATS, check_choice

_SAME_AS = {"kimi_k2": "deepseek_v3"}  # types that transformers has under another name


@dataclass(frozen=True)
class Source:
    folder: Path
    settings: dict[str, Any]  # config.json, without its scheme
    weights: dict[str, Weight]
    calibration: Leftovers  # the scales among its tensors
    skeleton: Any  # on the meta device
    config: Any  # as given, before a model chose its attention
    generation_config: Any
    dtype: torch.dtype


@contextlib.contextmanager
def _plain_view(folder: Path, settings: dict[str, Any]) -> Iterator[Path]:
    """The small files in a form that transformers can read: no byte order mark, and no scheme that it would act on."""
    with tempfile.TemporaryDirectory() as room:
        view = Path(room, "model")
        write_json(view / CONFIG, settings)
        copy_side_files(folder, view)
        yield view


def open_source(name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> Source:
    """Takes from `options` what concerns the hub, the config, the dtype and remote code."""
    folder = locate(name_or_folder, **{key: options.pop(key) for key in HUB_OPTIONS if key in options})
    settings, scheme = _read_config(folder)
    check_sizes(folder / CONFIG, options)
    entries = {name: each for name, each in read_entries(folder).items() if name != VLLM_GUARD}
    weights, scales = gather_weights(entries, scheme), gather_scales(entries, scheme)
    unused = entries_in(member(folder, UNUSED_SCALES)) if os.path.lexists(folder / UNUSED_SCALES) else {}
    calibration = Leftovers({}, unused | scales, nvfp4_inputs(scales, weights, scheme))
    trusted, asked = options.pop("trust_remote_code", None) is True, options.pop("torch_dtype", None)
    asked = options.pop("dtype", asked)

    kind = str(settings.get("model_type"))
    kind = kind if trusted or kind in transformers.CONFIG_MAPPING else _SAME_AS.get(kind, kind)
    if not trusted and kind not in transformers.CONFIG_MAPPING:
        cause = (
            f"has the model_type {settings.get('model_type')!r}, which transformers {transformers.__version__} lacks"
        )
        hint = "; its own code runs only with trust_remote_code" if "auto_map" in settings else ""
        raise fault(folder / CONFIG, cause + hint)
    with _plain_view(folder, settings | ({"model_type": kind} if "model_type" in settings else {})) as view:
        with naming(folder / CONFIG, "describes no model that transformers can build", Exception):
            if (config := copy.deepcopy(options.pop("config", None))) is None:
                config, passed_on = AutoConfig.from_pretrained(
                    view, trust_remote_code=trusted, return_unused_kwargs=True, **options
                )
                for key in options.keys() - passed_on.keys():
                    del options[key]
            for each in config, config.get_text_config():
                vars(each).pop("quantization_config", None)
                vars(each).pop(GUARD_KEY, None)
            with torch.device("meta"), fillable_from(weights, folder / CONFIG):
                skeleton = _build(copy.deepcopy(config), trusted)
        generation = None
        if (view / "generation_config.json").exists():
            with naming(folder / "generation_config.json", "is not valid", ValueError, TypeError):
                generation = GenerationConfig.from_pretrained(view)
    dtype = _dtype_of(asked, config, weights)
    return Source(folder, settings, weights, calibration, skeleton, config, generation, dtype)


def source_of_files(skeleton: Any, files: Sequence[str] | None) -> Source:
    """For a dense checkpoint that transformers has found, and will read too."""
    if not files:
        raise ValueError("FP4Config reads a checkpoint's files, and a state_dict is given in their place")
    entries: dict[str, Entry] = {}
    for path in map(Path, files):
        entries |= entries_in(path) if path.suffix == ".safetensors" else pickled_entries_in(path)
    for entry in entries.values():
        if entry.dtype.itemsize == 1 and entry.dtype != torch.bool and len(entry.shape) > 1 and "weight" in entry.name:
            cause = f"{entry.name} is {entry.dtype}, but FP4Config is for dense checkpoints"
            raise fault(entry.path, f"{cause}: load a quantised one with nibtile.hf.from_pretrained")
    folder, dtype = Path(files[0]).parent, skeleton.config.dtype
    check_choice("dtype", dtype, FLOATS)
    settings = _read_config(folder)[0] if (folder / CONFIG).exists() else {}
    return Source(folder, settings, gather_weights(entries, None), Leftovers(), skeleton, skeleton.config, None, dtype)


def _read_config(folder: Path) -> tuple[dict[str, Any], Scheme | None]:
    """Without what it says of the files: their scheme, and where transformers is to look for them."""
    settings = read_json(folder, CONFIG)
    with naming(folder / CONFIG, "is nested too deeply", RecursionError):
        check_sizes(folder / CONFIG, settings)
    if (named := settings.pop(GUARD_KEY, None)) not in (None, GUARD, JOINED_INDEX, SINGLE, INDEX):
        raise fault(folder / CONFIG, f"puts the weights in {named!r}, but only {SINGLE} and its shards are read")
    return settings, take_scheme(folder, settings)


def _build(config: Any, trusted: bool) -> Any:
    """The class that the checkpoint was saved from, so that none of its parts is dropped."""
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
    if is_model and named is not None and named.config_class is type(config):
        return named(config)
    has_code = trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = has_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_named_so = any(each.endswith("ForConditionalGeneration") for each in config.architectures or ())
    if is_multimodal and not has_code and (is_named_so or not is_causal):
        return transformers.AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
    return AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)


def _dtype_of(asked: object, config: Any, weights: dict[str, Weight]) -> torch.dtype:
    if asked in (None, "auto"):
        stored = [each.data for each in weights.values() if each.data.dtype in FLOATS]
        largest = max(stored, key=lambda entry: entry.nbytes).dtype if stored else torch.bfloat16
        asked = config.dtype if config.dtype in FLOATS else largest
    dtype: Any = getattr(torch, asked.lower(), asked) if isinstance(asked, str) else asked
    check_choice("dtype", dtype, FLOATS)
    return dtype


def load_tokenizer(folder: Path, trusted: bool) -> Any:
    with _plain_view(folder, _read_config(folder)[0]) as view:
        if not any(
            any(view.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*", "*.model", "*tiktoken", "tekken*")
        ):
            raise fault(folder / "tokenizer.json", "the file is missing, and there is no other tokenizer")
        with naming(folder / "tokenizer.json", "gives no tokenizer", Exception):
            return AutoTokenizer.from_pretrained(view, trust_remote_code=trusted)
