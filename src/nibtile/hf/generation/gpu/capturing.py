"""Capturing a CUDA graph while other threads use the GPU. `torch.cuda.graph` would wait for all of them."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from nibtile.runtime.torch_internals import stop_allocating_to_pool

RANDOM_STATE = threading.Lock()  # see `_begin`
_ATTEMPTS = 8
_one_at_a_time = threading.Lock()


def capture(launch: Callable[[], None], pool: Any, device: torch.device) -> Any:
    """Another thread's `torch.cuda.synchronize` spoils a capture, which is then made again."""
    with _one_at_a_time, _stream_on(device):
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(torch.AcceleratorError):
                return _attempt(launch, pool, device)
        return _attempt(launch, pool, device)


def _attempt(launch: Callable[[], None], pool: Any, device: torch.device) -> Any:
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    _begin(graph, pool, device)
    try:
        with torch.inference_mode():
            launch()
    finally:
        try:
            graph.capture_end()
        except torch.AcceleratorError:
            with contextlib.suppress(RuntimeError):  # unless this torch has done so itself
                stop_allocating_to_pool(device.index, pool)
            raise
    return graph


@functools.cache
def _stream_on(device: torch.device) -> Any:
    """torch hands out each priority's few streams in turn, and other code seldom asks for this one's."""
    return torch.cuda.Stream(device, priority=-1)


def _begin(graph: Any, pool: Any, device: torch.device) -> None:
    """A capture claims the default generator's state, and other threads' draws then raise. So it is given a copy."""
    generator = torch.cuda.default_generators[device.index]
    with RANDOM_STATE:
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        finally:
            generator.graphsafe_set_state(state)
