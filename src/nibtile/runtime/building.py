"""Building kernels on threads of their own, so that a build's failure is never confused with the caller's exception.

A signal handler, such as a deadline's, raises at whatever line the caller's thread is on, and Triton would wrap that as
a compiler's error. Here that thread only waits, so its exceptions pass as they are and a `BuildError` is the build's.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

_T = TypeVar("_T")
_NAME = "nibtile-build"
_DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)  # no other way of making the call would avoid them


class BuildError(RuntimeError):
    """This Triton or torch cannot import, compile or load something."""


def start(job: Callable[[], _T]) -> Future[_T]:
    """On a plain thread: an executor takes no jobs once the main thread has ended, though a server's others run on."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_NAME, daemon=False).start()
    return future


def is_aside() -> bool:
    return threading.current_thread().name == _NAME


def build(job: Callable[[], _T]) -> _T:
    future = start(job)
    error = future.exception()
    if error is None or isinstance(error, _DEVICE_ERRORS):
        return future.result()
    raise BuildError(_summary_of(error)) from error


def _summary_of(error: BaseException) -> str:
    """Triton wraps a compiler's error in one for each function on the way, and puts the source before its cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
