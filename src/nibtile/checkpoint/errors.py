"""The one error that a checkpoint's faults raise."""

import contextlib
import os
from collections.abc import Iterator


class CheckpointError(OSError, ValueError):
    """A checkpoint cannot be read or written. The message is one line: the file, and the cause."""


def fault(path: str | os.PathLike[str], cause: object) -> CheckpointError:
    return CheckpointError(f"{os.fspath(path)}: {' '.join(str(cause).split())}")


@contextlib.contextmanager
def naming(path: str | os.PathLike[str], action: str, *also: type[Exception]) -> Iterator[None]:
    """Turn the system's errors, and those of the types `also`, into ones that name the file."""
    caught: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except CheckpointError:
        raise
    except caught as error:
        raise fault(path, f"{action}: {getattr(error, 'strerror', None) or error}") from error
