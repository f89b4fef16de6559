"""Which files of a folder are its model's. Only those may be replaced or deleted, and never by a pattern."""

import contextlib
import filecmp
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import transformers

from nibtile.checkpoint.errors import CheckpointError, fault
from nibtile.checkpoint.folder import (
    CONFIG,
    INDEX,
    JOINED,
    JOINED_INDEX,
    MODELOPT_CONFIG,
    SETTINGS_FILES,
    SINGLE,
    TEMPLATES,
    UNUSED_SCALES,
    read_json,
    shard_of_tensors,
)

_TOKENIZER_CONFIG = "tokenizer_config.json"
_ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def outdated_files(
    folder: Path, staged: Path, new: Collection[str], *, with_tokenizer: bool, sources: Iterable[Path] = ()
) -> list[str]:
    """What must leave `folder` for the files `new`, of which `staged` holds those that are written so far.

    Raises if a new file would take the place of one that is not the model's, or if one of `sources` would go.
    """
    weights, settings = _weight_files(folder), _settings_files(folder)
    own = {*weights, *settings, *_ADAPTER_FILES, *_code_files(folder)}
    for name in new:
        path = folder / name
        if path.is_dir() or not _is_inside(folder, name):
            raise fault(path, "is in the way of the model's file of that name")
        is_own = name in own or _SHARD.fullmatch(name)
        if os.path.lexists(path) and not is_own and not _are_equal(path, staged / name):
            raise fault(path, "would be replaced, but is not known to be part of the model here; move it away first")
    # An adapter has no config, and replaces no model.
    names = {*new, *(weights if CONFIG in new else ()), *(settings if with_tokenizer else ())}
    old = [name for name in names if os.path.lexists(folder / name) and not (folder / name).is_dir()]
    read = set(map(os.path.realpath, sources))
    for name in old:
        if str((folder / name).parent.resolve() / Path(name).name) in read:
            raise fault(folder / name, "is part of the model being read, which would be lost")
    return sorted(old)


def _are_equal(path: Path, other: Path) -> bool:
    return path.is_file() and other.is_file() and filecmp.cmp(path, other, shallow=False)


def _is_inside(folder: Path, name: str) -> bool:
    """Whether its own folder is, which may be a link. A file in that folder's place is in the way too."""
    parent = (folder / name).parent
    return parent.resolve().is_relative_to(folder.resolve()) and not parent.is_file()


def _json_in(folder: Path, name: str) -> dict[str, Any]:
    with contextlib.suppress(CheckpointError):
        return read_json(folder, name)
    return {}


def _weight_files(folder: Path) -> set[str]:
    names = {SINGLE, INDEX, JOINED, JOINED_INDEX, MODELOPT_CONFIG, UNUSED_SCALES}
    with contextlib.suppress(CheckpointError):
        names |= {name for name in shard_of_tensors(folder).values() if _is_inside(folder, name)}
    return names | ({CONFIG} if _json_in(folder, CONFIG).keys() & {"model_type", "architectures"} else set())


def _settings_files(folder: Path) -> set[str]:
    """A vocabulary has a name that other files may have too, so it counts only if the tokenizer's class reads it."""
    kind = getattr(transformers, str(_json_in(folder, _TOKENIZER_CONFIG).get("tokenizer_class")), None)
    vocabularies = vars(kind).get("vocab_files_names", {}).values() if isinstance(kind, type) else ()
    templates = (f"{TEMPLATES}/{path.name}" for path in (folder / TEMPLATES).glob("*.jinja"))
    return {name for name in (*SETTINGS_FILES, *vocabularies, *templates) if _is_inside(folder, name)}


def _code_files(folder: Path) -> set[str]:
    """The modules that its configs name."""
    maps = str([_json_in(folder, name).get("auto_map") for name in (CONFIG, _TOKENIZER_CONFIG)])
    return {f"{module}.py" for module in re.findall(r"'(\w+)\.\w+'", maps)}
