"""Compiling kernels off the caller's thread, and many at once. Triton leaves Python's lock while its passes run."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
import triton

from nibtile.runtime import building, dry_run
from nibtile.runtime.dry_run import Launch, instead_of_launching

_THREADS = threading.Semaphore(min(os.cpu_count() or 1, 16))


class _Loader:
    """An executor for Triton's `AsyncCompileMode`. A kernel is loaded before Triton's cache shows it to any thread."""

    def __init__(self, index: int) -> None:
        self._index = index

    def submit(self, compile: Callable[[], Any]) -> Future[Any]:
        return building.start(functools.partial(self._compile_and_load, compile))

    def _compile_and_load(self, compile: Callable[[], Any]) -> Any:
        with _THREADS:
            kernel = compile()
            if self._index >= 0:
                with torch.cuda.device(self._index):
                    _ = kernel.run
        return kernel


def compiling_aside(kernel: Any) -> Any:
    """The kernel, whose launches from now on compile through `building.build`."""
    if "_do_compile" not in vars(kernel):
        kernel._do_compile = functools.partial(_compile_aside, type(kernel)._do_compile, kernel)
    return kernel


def _compile_aside(compile: Callable[..., Any], kernel: Any, key: str, signature: Any, index: int, *others: Any) -> Any:
    run = functools.partial(compile, kernel, key, signature, index, *others)

    def job() -> Any:
        with triton.AsyncCompileMode(_Loader(index)):
            pending = run()
        return pending.result()

    return run() if building.is_aside() else building.build(job)  # a `_DeviceQueue` is aside already


class _DeviceQueue:
    """Triton's mode keeps one kernel for all devices, so each device has its own. The caller's kernels see none."""

    def __init__(self, index: int) -> None:
        self._index, self._context, self._lock = index, contextvars.Context(), threading.Lock()
        self._mode = triton.AsyncCompileMode(_Loader(index), ignore_errors=True)  # the launch will raise them
        self._context.run(self._mode.__enter__)

    def add(self, launch: Launch) -> None:
        def job() -> None:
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


def precompiled(kind_of: Callable[..., Hashable]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a tier's function whose kernels would take too long to compile in turn. It must only fill its results.

    The first call of each kind is rehearsed. A kind is only a guess at which calls share their kernels. The dry run
    has a thread of its own, so that no interruption can leave the caller's thread rehearsing.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        met: set[Hashable] = set()

        def rehearse(stream: torch.cuda.Stream, arguments: tuple[Any, ...]) -> None:
            with torch.cuda.device(stream.device), stream, torch.inference_mode(), compiling_together():
                function(*arguments)

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            kind = kind_of(*arguments)
            if kind not in met and _may_dry_run(arguments[0]):
                met.add(kind)
                building.build(functools.partial(rehearse, torch.cuda.current_stream(arguments[0].device), arguments))
            return function(*arguments)

        return run

    return decorate


def _may_dry_run(first: torch.Tensor) -> bool:
    return first.is_cuda and dry_run.state.listener is None and not torch.cuda.is_current_stream_capturing()
