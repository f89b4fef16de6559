"""A model is written beside its destination, and takes that name only when it is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from nibtile.hf.checkpoint.errors import CheckpointError, fault, naming
from nibtile.hf.checkpoint.folder import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE

_WEIGHT_FILES = SINGLE, INDEX, MODELOPT_CONFIG, "model-[0-9]*-of-[0-9]*.safetensors"


@contextlib.contextmanager
def staged(destination: Path, needed_bytes: int, outdated: tuple[str, ...] = ()) -> Iterator[Path]:
    """Gives an empty folder. If the block ends well, its files replace the model in `destination`.

    The old weights go, and so do files that match a pattern in `outdated`. All others stay.
    """
    target = Path(os.path.realpath(destination))
    if target.exists() and not target.is_dir():
        raise fault(destination, "is a file, but must be a folder")
    with naming(destination, "cannot be written"):
        # A folder that exists may be a mount point, or the only one there that is writable.
        home = target if target.exists() else target.parent
        home.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(home).free) < needed_bytes:
            raise fault(destination, f"no space left on the disk: {needed_bytes:,} bytes are needed, and {free:,} free")
        room = Path(tempfile.mkdtemp(prefix=".nibtile-partial-", dir=home))
    folder = room / "new" / target.name
    try:
        with naming(destination, "cannot be written"):
            folder.mkdir(parents=True)
        yield folder
        _flush(folder)
        with naming(destination, "cannot be written"):
            _swap_in(folder, target, room / "old", outdated) if target.exists() else folder.rename(target)
    except CheckpointError as error:  # the user knows the files by their final names
        raise CheckpointError(str(error).replace(str(folder), str(destination))) from error.__cause__
    finally:
        shutil.rmtree(room, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with naming(path, "cannot be written"), path.open("r+b") as file:
            os.fsync(file.fileno())


def _swap_in(folder: Path, target: Path, aside: Path, outdated: tuple[str, ...]) -> None:
    """The config leaves first and arrives last, so no mixture of two models can be loaded. A failure undoes it."""
    new = sorted((path.name for path in folder.iterdir()), key=lambda name: name == CONFIG)
    patterns = (*_WEIGHT_FILES, *outdated) if CONFIG in new else ()  # an adapter has no config, and replaces no model
    old = [name for name in os.listdir(target) if name in new or any(fnmatchcase(name, each) for each in patterns)]
    moves = [(target / name, aside / name) for name in sorted(old, key=lambda name: name != CONFIG)]
    moves += [(folder / name, target / name) for name in new]
    aside.mkdir()
    done = []
    try:
        for source, goal in moves:
            done.append((source, goal))
            source.rename(goal)
    except BaseException:
        for source, goal in reversed(done):
            if not os.path.lexists(source):
                goal.rename(source)
        raise
