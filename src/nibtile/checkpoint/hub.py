"""Finding a model's folder, on disk or on the hub."""

import contextlib
import fnmatch
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from nibtile.checkpoint.errors import CheckpointError, fault
from nibtile.checkpoint.folder import (
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    SIDE_FILES,
    SINGLE,
    UNUSED_SCALES,
    shard_of_tensors,
)

HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"
_DOWNLOADS_AT_ONCE = 8


def locate(name_or_folder: str | os.PathLike[str], subfolder: str | None = None, **hub_options: Any) -> Path:
    """A local folder, or the hub's copy of a model, of which only the files that are read here are fetched."""
    folder, name, subfolder = Path(name_or_folder).expanduser(), os.fspath(name_or_folder), subfolder or ""
    if folder.is_dir():
        return folder / subfolder
    if folder.exists():
        raise fault(name, "is a file, but must be a model's folder")
    if folder.is_absolute() or name.startswith("."):
        raise fault(name, "no such folder")
    try:
        return _from_hub_or_cache(name, PurePosixPath(subfolder), hub_options)
    except CheckpointError:
        raise
    except HFValidationError as error:
        raise fault(name, "no such folder, and no name of a model on the hub") from error
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise fault(name, f"no such folder, and it could not be fetched from the hub: {cause}") from error


def _from_hub_or_cache(name: str, subfolder: PurePosixPath, options: dict[str, Any]) -> Path:
    """Not by `snapshot_download`. A mirror may name a commit that it cannot list, and then that either fails, or gives
    whichever of the files are in the cache.
    """
    if options.get("local_files_only"):
        return _fetch(name, subfolder, [], options)
    try:  # unlike the other requests, this one gives up at once where there is no network
        files = huggingface_hub.model_info(name, revision=options.get("revision"), token=options.get("token")).siblings
    except Exception:
        if not options.get("force_download"):
            with contextlib.suppress(LocalEntryNotFoundError):
                return _fetch(name, subfolder, [], options | {"local_files_only": True})
        raise
    paths = [PurePosixPath(each.rfilename) for each in files or ()]
    listed = [str(each.relative_to(subfolder)) for each in paths if subfolder in each.parents]
    return _fetch(name, subfolder, listed, options)


def _fetch(name: str, subfolder: PurePosixPath, listed: list[str], options: dict[str, Any]) -> Path:
    """Every file comes from the config's commit."""

    def download(file: str, **changes: Any) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(name, str(subfolder / file), **options | changes))
        except RemoteEntryNotFoundError as error:
            raise fault(f"{name}/{subfolder / file}", "the file is missing") from error

    def download_if_there(file: str) -> None:
        with contextlib.suppress(CheckpointError):  # the list may be of a later commit
            download(file, revision=commit)

    folder = download(CONFIG).parent
    commit, patterns = folder.parts[-1 - len(subfolder.parts)], (MODELOPT_CONFIG, INDEX, UNUSED_SCALES, *SIDE_FILES)
    small = [file for file in listed if any(fnmatch.fnmatchcase(file, each) for each in patterns)]
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(download_if_there, small))
        shards = sorted(set(shard_of_tensors(folder).values())) if (folder / INDEX).exists() else [SINGLE]
        list(pool.map(lambda file: download(file, revision=commit), shards))
    return folder
