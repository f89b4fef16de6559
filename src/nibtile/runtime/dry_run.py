"""Running operators without launching their kernels, to learn which ones they need."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    device: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class _ThreadState(threading.local):
    listener: Callable[[Launch], None] | None = None
    with_results: bool = False


state = _ThreadState()


@contextlib.contextmanager
def instead_of_launching(listener: Callable[[Launch], None], with_results: bool = False) -> Iterator[None]:
    """This thread's launches go to `listener`. Results are then undefined, unless the torch tier is to give them."""
    before = state.listener, state.with_results
    state.listener, state.with_results = listener, with_results
    try:
        yield
    finally:
        state.listener, state.with_results = before
