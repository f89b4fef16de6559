"""Compiling kernels off the caller's thread, and many at once. Triton leaves Python's lock while its passes run."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import triton

from nibtile.runtime import building, dry_run
from nibtile.runtime.dispatch import flattened
from nibtile.runtime.dry_run import Launch, instead_of_launching
from nibtile.runtime.kernels.triton_internals import hash_library, wrap_compilation

_T = TypeVar("_T")
_THREADS = threading.Semaphore(min(os.cpu_count() or 1, 16))

observers: list[Callable[[int, int], None]] = []  # told, on any thread, how many more kernels have started and finished


def _tell(started: int, finished: int) -> None:
    for observer in list(observers):
        observer(started, finished)


class _Loader:
    """An executor for Triton's `AsyncCompileMode`. A kernel is loaded before Triton's cache shows it to any thread."""

    def __init__(self, index: int) -> None:
        self._index = index

    def submit(self, compile: Callable[[], Any]) -> Future[Any]:
        _tell(1, 0)
        return building.start(functools.partial(self._compile_and_load, compile))

    def _compile_and_load(self, compile: Callable[[], Any]) -> Any:
        with _THREADS:
            kernel = compile()
            if self._index >= 0:
                with torch.cuda.device(self._index):
                    _ = kernel.run
        _tell(0, 1)
        return kernel


@functools.cache
def start_triton() -> Future[None]:
    """Begins what Triton does before a process's first kernel, even one from disk. That takes half a second."""
    return building.start(hash_library)


def compiling_aside(kernel: Any) -> Any:
    """The kernel, whose launches from now on compile through `building.build`."""
    wrap_compilation(kernel, _compile_aside)
    return kernel


def _compile_aside(run: Callable[[], Any], index: int) -> Any:
    def job() -> Any:
        with triton.AsyncCompileMode(_Loader(index)):
            pending = run()
        return pending.result()

    start_triton().exception()  # any would be raised again
    return run() if building.is_aside() else building.build(job)  # a `_DeviceQueue` is aside already


class _DeviceQueue:
    """Triton's mode keeps one kernel for all devices, so each device has its own. The caller's kernels see none."""

    def __init__(self, index: int) -> None:
        self._index, self._context, self._lock = index, contextvars.Context(), threading.Lock()
        self._mode = triton.AsyncCompileMode(_Loader(index), ignore_errors=True)  # the launch will raise them
        self._context.run(self._mode.__enter__)

    def add(self, launch: Launch) -> None:
        def job() -> None:
            start_triton().exception()
            with self._lock, torch.cuda.device(self._index):
                self._context.run(launch.kernel.warmup, *launch.arguments, grid=launch.grid, **launch.options)

        building.build(job)

    def finish(self) -> None:
        def job() -> None:
            with self._lock:  # an interrupted `add` may still be running
                self._context.run(self._mode.__exit__, None, None, None)

        building.build(job)


@contextlib.contextmanager
def compiling_together(with_results: bool = False) -> Iterator[None]:
    """A dry run, at whose end every kernel that it met is compiled and loaded."""
    queues: dict[int, _DeviceQueue] = {}
    with contextlib.ExitStack() as stack:

        def add(launch: Launch) -> None:
            if launch.device not in queues:
                queues[launch.device] = _DeviceQueue(launch.device)
                stack.callback(queues[launch.device].finish)
            queues[launch.device].add(launch)

        with instead_of_launching(add, with_results):
            yield


def precompiled(kind_of: Callable[[Any], Hashable]) -> Callable[[Callable[[Any], _T]], Callable[[Any], _T]]:
    """For a tier's function whose kernels would take too long to compile in turn.

    The first call of each kind has a dry run. A kind is only a guess at which calls share their kernels. The dry run
    has a thread of its own, so that no interruption can leave the caller's thread in one.
    """

    def decorate(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
        met: set[Hashable] = set()

        def compile_all(stream: torch.cuda.Stream, params: Any) -> None:
            with torch.cuda.device(stream.device), stream, torch.inference_mode(), compiling_together():
                function(params)

        @functools.wraps(function)
        def run(params: Any) -> _T:
            kind = kind_of(params)
            if kind not in met and dry_run.state.listener is None:
                device = flattened(params)[0].device
                if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                    met.add(kind)
                    building.build(functools.partial(compile_all, torch.cuda.current_stream(device), params))
            return function(params)

        return run

    return decorate
