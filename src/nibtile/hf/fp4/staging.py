"""A model is written beside its destination, and takes that name only when it is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nibtile.checkpoint.errors import CheckpointError, fault, naming
from nibtile.checkpoint.folder import CONFIG
from nibtile.hf.fp4.replacing import outdated_files


@contextlib.contextmanager
def staged(
    destination: Path, needed_bytes: int, *, with_tokenizer: bool = False, sources: Sequence[Path] = ()
) -> Iterator[Path]:
    """Gives an empty folder. If the block ends well, its files replace the model in `destination`.

    `replacing.outdated_files` takes the options, and says which files go. All others stay.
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
    folder, aside, is_whole = room / "new" / target.name, room / "old", False
    try:
        with naming(destination, "cannot be written"):
            folder.mkdir(parents=True)
        yield folder
        _flush(folder)
        with naming(destination, "cannot be written"):
            new = files_in(folder)  # of several ranks, only one writes any
            if target.exists():
                old = outdated_files(destination, folder, new, with_tokenizer=with_tokenizer, sources=sources)
                _swap_in(folder, new, target, old, aside)
            elif new:
                folder.rename(target)
        is_whole = True
    except CheckpointError as error:  # the user knows the files by their final names
        raise CheckpointError(str(error).replace(str(folder), str(destination))) from error.__cause__
    finally:
        # Old files that could not be put back stay where they are.
        shutil.rmtree(room if is_whole or not files_in(aside) else folder.parent, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in paths]


def _flush(folder: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with naming(path, "cannot be written"), path.open("r+b") as file:
            os.fsync(file.fileno())


def _swap_in(folder: Path, new: list[str], target: Path, old: list[str], aside: Path) -> None:
    """The config leaves first and arrives last, so no mixture of two models can be loaded. A failure undoes it."""
    moves = [(target / name, aside / name) for name in sorted(old, key=lambda name: name != CONFIG)]
    moves += [(folder / name, target / name) for name in sorted(new, key=lambda name: name == CONFIG)]
    done = []
    try:
        for source, goal in moves:
            goal.parent.mkdir(parents=True, exist_ok=True)
            done.append((source, goal))
            source.rename(goal)
    except BaseException:
        for source, goal in reversed(done):
            if not os.path.lexists(source):
                goal.rename(source)
        raise
