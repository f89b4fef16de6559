"""A progress bar for kernels that compile, once they have taken longer than loading them would."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from transformers.utils import logging

from nibtile.runtime.kernels import compiling

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def showing_compilation() -> Iterator[None]:
    """transformers' `disable_progress_bar` hides it."""
    bars: list[Any] = []
    lock = threading.Lock()

    def count(started: int, finished: int) -> None:
        with lock:
            if not bars:
                words = {"desc": "nibtile is compiling kernels, once for this machine", "unit": "kernel"}
                bars.append(logging.tqdm(total=0, delay=_QUIET_SECONDS, leave=False, miniters=0, **words))
            bars[0].total += started
            bars[0].update(finished)

    if not logging.is_progress_bar_enabled():
        yield
        return
    try:
        compiling.observers.append(count)
        yield
    finally:
        compiling.observers.remove(count)
        for bar in bars:
            bar.close()
