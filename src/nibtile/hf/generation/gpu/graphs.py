"""CUDA graphs that last from call to call, and are never stale.

A graph is found by its step's fingerprint, and values are read when it runs. So changed weights need no new graph, and
replaced or moved ones do not find the old. Nothing here keeps a weight alive.
"""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from nibtile.hf.generation.gpu.arena import Arena
from nibtile.hf.generation.gpu.capturing import Graph, capture, obstacle
from nibtile.hf.generation.gpu.fingerprints import fingerprint
from nibtile.hf.generation.gpu.lowering import FAMILY
from nibtile.hf.generation.gpu.own_forward import ForwardStep
from nibtile.hf.generation.gpu.step import Step
from nibtile.runtime import tiers
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.kernels.compiling import compiling_together

MOST_GRAPHS = 16
_KEPT_SHARE = 64  # An idle arena takes at most this part of the GPU's memory. A larger one's call dwarfs a capture.
_MOST_IDLE = 2

_idle_lock = threading.RLock()
_idle = weakref.WeakKeyDictionary[Any, list["Session"]]()


class Session:
    """An arena and the graphs on it, for one stream and one call at a time."""

    def __init__(self, device: torch.device, stream: Hashable) -> None:
        self.arena, self.stream = Arena(device), stream
        self.weights: weakref.ref[Any] | None = None  # their memory, whose end is this one's
        self._graphs: dict[Hashable, Graph | str] = {}  # the last one used comes last
        self.is_refused = False  # whether this call has a step with no graph
        self._compiled: set[int] = set()  # batch sizes

    @property
    def is_small(self) -> bool:
        device = self.arena.device
        return device.type != "cuda" or self.arena.nbytes * _KEPT_SHARE <= _memory_of(device)

    def launcher(self, step: Step | ForwardStep) -> Callable[[], None]:
        if self.arena.device.type != "cuda":  # Triton's interpreter
            return step.launch
        key = tiers.state.forced, torch.backends.cuda.matmul.fp32_precision, fingerprint(step)
        self._graphs[key] = graph = self._graphs.pop(key, None) or self._graph_for(step)
        if len(self._graphs) > MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        if isinstance(graph, str):
            logging.getLogger("nibtile").debug("generate takes no CUDA graph: %s", graph)
            self.is_refused = True
            return step.launch
        return graph.replay

    def _graph_for(self, step: Step | ForwardStep) -> Graph | str:
        """Or why there is none."""
        if reason := obstacle(uses_cublas=isinstance(step, ForwardStep)):
            return reason
        try:
            return self._build(step)
        except (BuildError, torch.AcceleratorError) as error:
            if isinstance(step, ForwardStep):  # A fault of the device would show again in its first step.
                return str(error)
            if not isinstance(error, BuildError):
                raise
            tier = tiers.best_tier(self.arena.device, FAMILY)
            if tiers.state.forced is not None or tier not in tiers.GLUON_TIERS:
                raise
            tiers.give_up(FAMILY, tier, error, "triton")
            return self._build(step)

    def _build(self, step: Step | ForwardStep) -> Graph:
        """On a thread of its own, where no interruption can leave a capture open."""
        device, forced, batch = self.arena.device, tiers.state.forced, len(step.held.tokens)
        stream = torch.cuda.current_stream(device)
        pool = next((each.pool for each in self._graphs.values() if isinstance(each, Graph)), None)  # They run in turn.

        def job() -> Graph:
            tiers.state.forced = forced
            with torch.cuda.device(device):
                if isinstance(step, Step) and batch not in self._compiled:
                    with stream, torch.inference_mode(), compiling_together():
                        step.launch()
                    self._compiled.add(batch)
                return capture(step.capture, pool, device, uses_cublas=isinstance(step, ForwardStep))

        return build(job)


@functools.cache
def _memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


@contextlib.contextmanager
def session_for(model: Any, weight: Tensor) -> Iterator[Session]:
    """It is kept for a later call, unless this one raises, until the model or that weight's memory is gone."""
    device, storage = weight.device, weight.untyped_storage()
    stream = device, torch.cuda.current_stream(device).cuda_stream if weight.is_cuda else None
    with _idle_lock:
        idle = _idle.setdefault(model, [])
        session = next((each for each in idle if each.stream == stream), None) or Session(device, stream)
        idle[:] = [each for each in idle if each is not session]
    session.is_refused = False
    yield session
    if not session.is_small:
        session.arena.clear()
    session.weights = weakref.ref(storage, functools.partial(_forget, weakref.ref(model)))
    with _idle_lock:
        idle[:] = [session, *idle][:_MOST_IDLE]


def _forget(model: weakref.ref[Any], _: object) -> None:
    if (alive := model()) is not None:
        forget(alive)


def forget(model: Any) -> None:
    with _idle_lock:
        _idle.pop(model, None)
