"""The small files in a model's folder."""

import fnmatch
import json
import math
import os
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from nibtile.checkpoint.errors import fault, naming

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
UNUSED_SCALES = "unused_scales.safetensors"
# Where transformers would misread a checkpoint, its config sends that to a file which is not there.
GUARD_KEY = "transformers_weights"
GUARD = "TRANSFORMERS-WOULD-MISREAD-THIS-MODEL--OPEN-IT-WITH-nibtile.hf.from_pretrained.safetensors"
# Where it needs some tensors in another form than other readers do, it is sent to an index of its own.
JOINED, JOINED_INDEX = "for-transformers.safetensors", "for-transformers.safetensors.index.json"
VLLM_GUARD = "VLLM-WOULD-MISREAD-THIS-MODEL--IT-KNOWS-gpt-oss-ONLY-WITH-MXFP4-EXPERTS-AND-DENSE-ATTENTION"  # a tensor
_LARGEST_SIDE_FILE = 2**28
TEMPLATES = "additional_chat_templates"
# What a model needs beside its config and its weights, under names that nothing else has.
SETTINGS_FILES = (
    *("generation_config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
# Patterns of all that is copied with a model.
SIDE_FILES = (
    *(*SETTINGS_FILES, f"{TEMPLATES}/*.jinja", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
    *("tokenizer.*.json", "*.py", "LICENSE*", "NOTICE*"),
)
_TEXT_SUFFIXES = ".json", ".txt", ".jinja"


def member(folder: Path, name: str) -> Path:
    """The path of a file in the folder. A link may lead out of it only as the hub's cache does, to its `blobs`."""
    path = folder / name
    target, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    if not target.is_relative_to(home):
        blobs = [each.parent / "blobs" for each in home.parents if each.name == "snapshots"]
        is_cached = path.is_symlink() and Path(os.path.realpath(path.parent / path.readlink().parent)) in blobs
        if not is_cached:
            raise fault(path, f"is a link to {target}, outside the model's folder")
    if not path.is_file():
        raise fault(path, "is not a regular file" if path.exists() else "the file is missing")
    return path


def shard_of_tensors(folder: Path) -> dict[str, str]:
    """The index's map, with every shard's name checked."""
    shards = read_json(folder, INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(each, str) for each in shards.values()):
        raise fault(folder / INDEX, "has no weight_map from tensors to files")
    for name in set(shards.values()):
        if name.startswith("/") or ".." in name.split("/") or any(each in name for each in "\\:\0"):
            raise fault(folder / INDEX, f"names the shard {name!r}, which is outside the model's folder")
        if not name.lower().endswith(".safetensors"):
            raise fault(folder / INDEX, f"names the shard {name!r}, but only safetensors files are read")
    return shards


def text_of(data: bytes) -> str | None:
    """With LF line ends, from UTF-8 or from UTF-16 with its mark. Any other would be a guess, and gives None."""
    found = from_bytes(data, cp_isolation=["utf_8", "utf_16"], threshold=math.inf, preemptive_behaviour=False).best()
    return None if found is None else str(found).replace("\r\n", "\n")


def _read(folder: Path, name: str) -> bytes:
    """Text comes back as plain UTF-8 with LF line ends, which is all that transformers reads."""
    path = member(folder, name)
    with naming(path, "cannot be read"):
        if path.stat().st_size > _LARGEST_SIDE_FILE:
            raise fault(path, f"is larger than the limit of {_LARGEST_SIDE_FILE >> 20} MiB")
        data = path.read_bytes()
    if path.suffix not in _TEXT_SUFFIXES:
        return data
    if (text := text_of(data)) is None:
        raise fault(path, "cannot be read as UTF-8 text")
    return text.encode()


def read_json(folder: Path, name: str) -> dict[str, Any]:
    with naming(folder / name, "is not valid JSON", ValueError, RecursionError):
        content = json.loads(_read(folder, name))
    if not isinstance(content, dict):
        raise fault(folder / name, f"holds a {type(content).__name__}, but must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode())


def write_file(path: Path, data: bytes) -> None:
    with naming(path, "cannot be written"):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)


def copy_side_files(folder: Path, target: Path) -> None:
    """The tokenizer, chat templates, generation settings, licence and any code."""
    for path in sorted([*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]):
        name = path.relative_to(folder).as_posix()
        if not path.is_dir() and any(fnmatch.fnmatchcase(name, pattern) for pattern in SIDE_FILES):
            if path.suffix == ".json" and name != "tokenizer.json":  # that one is large, and its reader checks it
                read_json(folder, name)
            write_file(target / name, _read(folder, name))
