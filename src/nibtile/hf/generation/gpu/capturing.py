"""Capturing a CUDA graph while other threads use the GPU, by the CUDA runtime's own calls.

`torch.cuda.graph` waits for all threads' work. torch 2.11's `CUDAGraph` claims the default generator, so their draws
raise. A later torch's frees cuBLAS's workspace with a graph, though others still use it. A step draws nothing, so all
that it needs of torch is a pool of memory.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p
from typing import Any

import torch

from nibtile.runtime import torch_internals

_ATTEMPTS = 8
_RELAXED = 2  # cudaStreamCaptureModeRelaxed, which lets any thread allocate
_AUTO_FREE = ctypes.c_ulonglong(1)  # cudaGraphInstantiateFlagAutoFreeOnLaunch, for the cudaMallocAsync allocator
_PREFIX = "hip" if torch.version.hip else "cuda"

_runtime = ctypes.CDLL(torch_internals.EXTENSION_PATH)  # a look-up there also searches the libraries that it links to
_one_at_a_time = threading.Lock()


def obstacle(uses_cublas: bool) -> str | None:
    """Why this process can have no such graph."""
    if not hasattr(_runtime, f"{_PREFIX}GraphLaunch"):
        return "this build of torch does not link to the CUDA runtime"
    # A pluggable allocator would hand a graph's temporaries to others. cudaMallocAsync has no pool for a workspace.
    allocator = torch.cuda.get_allocator_backend()
    is_safe = allocator == "native" or (allocator == "cudaMallocAsync" and not uses_cublas)
    return None if is_safe else f"the {allocator} allocator cannot keep its memory"


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_runtime, _PREFIX + name)(*arguments):
        getattr(_runtime, f"{_PREFIX}GetLastError")()  # or torch's next launch on this thread would report it
        (describe := getattr(_runtime, f"{_PREFIX}GetErrorString")).restype = ctypes.c_char_p
        raise torch.AcceleratorError(f"{_PREFIX}{name}: {describe(code).decode()}")


class Graph:
    """Of what `launch` puts on the current stream. Its temporaries lie in `pool`, which lasts while a graph has it."""

    def __init__(self, launch: Callable[[], None], pool: Any, device: torch.device) -> None:
        self.pool, self._index = pool or torch.cuda.graph_pool_handle(), device.index
        stream, template, self._executable = self._stream(), c_void_p(), c_void_p()
        with self._allocating():
            _call("StreamBeginCapture", stream, _RELAXED)
            try:
                launch()
            finally:
                _call("StreamEndCapture", stream, byref(template))
                self._at_the_end(_call, "GraphDestroy", template)
        _call("GraphInstantiateWithFlags", byref(self._executable), template, _AUTO_FREE)
        self._at_the_end(_call, "GraphExecDestroy", self._executable)

    def replay(self) -> None:
        _call("GraphLaunch", self._executable, self._stream())

    def _stream(self) -> c_void_p:
        return c_void_p(torch_internals.current_raw_stream(self._index))

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        torch_internals.allocate_to_pool(self._index, self.pool)
        self._at_the_end(torch_internals.release_pool, self._index, self.pool)
        try:
            yield
        finally:
            torch_internals.stop_allocating_to_pool(self._index, self.pool)

    def _at_the_end(self, function: Callable[..., None], *arguments: Any) -> None:
        weakref.finalize(self, function, *arguments).atexit = False


_workspaces: dict[torch.device, Graph] = {}


def capture(launch: Callable[[], None], pool: Any, device: torch.device, uses_cublas: bool) -> Graph:
    with _one_at_a_time, _stream_on(device), torch.inference_mode():
        if uses_cublas:
            _keep_workspaces(device)
        return _persistently(launch, pool, device)


def _persistently(launch: Callable[[], None], pool: Any, device: torch.device) -> Graph:
    """Another thread's `torch.cuda.synchronize` spoils a capture, which is then made again."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(torch.AcceleratorError):
            return Graph(launch, pool, device)
    return Graph(launch, pool, device)


def _keep_workspaces(device: torch.device) -> None:
    """cuBLAS and cuBLASLt allocate theirs at a first GEMM, and torch.compile frees them at will.

    Every later graph writes there, so they get a pool that is never given back.
    """

    def multiply() -> None:
        square = torch.empty(16, 16, dtype=torch.float16, device=device)
        torch.addmm(square[0], square @ square, square)

    _workspaces[device] = _persistently(multiply, getattr(_workspaces.get(device), "pool", None), device)


@functools.cache
def _stream_on(device: torch.device) -> Any:
    """torch hands out each priority's few streams in turn, and other code seldom asks for this one's."""
    return torch.cuda.Stream(device, priority=-1)
