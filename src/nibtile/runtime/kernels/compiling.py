"""Compiling many kernels at once. Triton leaves Python's lock while its passes, LLVM and ptxas run."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton

from nibtile.runtime import rehearsal
from nibtile.runtime.rehearsal import Launch, instead_of_launching

_MOST_THREADS = 16


class _DeviceQueue:
    """Triton's mode keeps one kernel for all devices, so each device has its own. The caller's kernels see none."""

    def __init__(self, pool: ThreadPoolExecutor, index: int) -> None:
        self._pool, self._index, self._context = pool, index, contextvars.Context()
        self._mode = triton.AsyncCompileMode(self, ignore_errors=True)  # the launch will raise them
        self._context.run(self._mode.__enter__)

    def add(self, launch: Launch) -> None:
        with torch.cuda.device(self._index):
            self._context.run(launch.kernel.warmup, *launch.arguments, grid=launch.grid, **launch.options)

    def submit(self, build: Callable[[], Any]) -> Future[Any]:
        return self._pool.submit(self._build_and_load, build)

    def _build_and_load(self, build: Callable[[], Any]) -> Any:
        kernel = build()
        if self._index >= 0:
            with torch.cuda.device(self._index):
                _ = kernel.run
        return kernel

    def finish(self) -> None:
        self._context.run(self._mode.__exit__, None, None, None)


@contextlib.contextmanager
def compiling_together(with_results: bool = False) -> Iterator[None]:
    """A rehearsal, at whose end every kernel that it met is compiled and loaded."""
    queues: dict[int, _DeviceQueue] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool, contextlib.ExitStack() as stack:

        def add(launch: Launch) -> None:
            if launch.device not in queues:
                queues[launch.device] = _DeviceQueue(pool, launch.device)
                stack.callback(queues[launch.device].finish)
            queues[launch.device].add(launch)

        with instead_of_launching(add, with_results):
            yield


def rehearsed(kind_of: Callable[..., Hashable]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a tier's function whose kernels would take too long to compile in turn. It must only fill its results.

    The first call of each kind is rehearsed. A kind is only a guess at which calls share their kernels.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        met: set[Hashable] = set()

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            kind = kind_of(*arguments)
            if kind not in met and _may_rehearse(arguments[0]):
                met.add(kind)
                with compiling_together():
                    function(*arguments)
            return function(*arguments)

        return run

    return decorate


def _may_rehearse(first: torch.Tensor) -> bool:
    return first.is_cuda and rehearsal.state.listener is None and not torch.cuda.is_current_stream_capturing()
