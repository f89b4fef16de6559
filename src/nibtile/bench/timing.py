"""Check and time a case, by the method of docs/performance.md."""

import importlib.metadata
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nibtile.runtime.tiers import use_tier

COLD_BYTES = 300_000_000  # six times an H100's L2
WORST_ERROR = 2e-2  # a time counts only if the output was right; the tests hold the real tolerances
# A capture frees torch's spare memory, and the card then has less bandwidth for some milliseconds.
_REST_SECONDS = 0.1
_HOST_SECONDS = 0.05  # A shared host can run at half its speed for some milliseconds.
_PEER_PACKAGES = ["fla-core", "flash-qla", "flashinfer-python", "humming-kernels", "nvidia-cudnn-frontend", "vllm"]
Call = Callable[[], Any]
# Takes one set of inputs, does any planning or packing, and returns the call to time.
Prepare = Callable[..., Call]


@dataclass(frozen=True)
class Case:
    group: str
    shape: tuple[int, ...]
    read_bytes: int  # by one call
    make_inputs: Callable[[], tuple[Any, ...]]
    error: Callable[..., float]  # of (contender's name, its output, *inputs)
    ours: Prepare
    peers: Mapping[str, Prepare] = field(default_factory=dict)  # of several `name:setting`, the fastest counts
    before_peers: Callable[[], None] = lambda: None
    worst_peer_error: float = WORST_ERROR
    worst_error: float = WORST_ERROR


def on_tier(tier: str, prepare: Prepare) -> Prepare:
    return lambda *inputs: use_tier(tier)(use_tier(tier)(prepare)(*inputs))


def relative_error(result: Tensor, expected: Tensor) -> float:
    return ((result.double().flatten() - expected.flatten()).norm() / expected.norm()).item()


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def device_micros(calls: Sequence[Call]) -> float:
    """The median time of a call, from replays of one graph that holds them all."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    time.sleep(_REST_SECONDS)
    graph.replay()
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def host_micros(call: Call) -> float:
    """The median time that an eager call keeps the host, without waiting for the GPU."""
    times, end = list[float](), time.perf_counter() + _HOST_SECONDS
    while not times or time.perf_counter() < end:
        for _ in range(31):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        torch.cuda.synchronize()
    return statistics.median(times)


def workspace_mib(call: Call) -> float:
    """The most memory that a call holds beyond its result."""
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return round((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20, 1)


def peak_mib(call: Call) -> float:
    """The most memory that a call holds, its results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)


def check_error(name: str, error: float, group: str, shape: tuple[int, ...], worst: float = WORST_ERROR) -> None:
    if not error <= worst:
        raise ArithmeticError(f"{name} errs by {error:.1e} on {group} {shape}")


def describe(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}"[:200]


def _inputs(case: Case) -> list[tuple[Any, ...]]:
    torch.manual_seed(0)
    return [case.make_inputs() for _ in range(max(2, math.ceil(COLD_BYTES / case.read_bytes)))]


def _contender(
    case: Case, inputs: Sequence[tuple[Any, ...]], name: str, prepare: Prepare, row: dict[str, Any]
) -> tuple[float, float, float]:
    calls = [prepare(*each) for each in inputs]
    error = case.error(name, calls[0](), *inputs[0])
    check_error(name, error, case.group, case.shape, case.worst_error if name == "nibtile" else case.worst_peer_error)
    if "training" in case.group:
        row.setdefault("peak_mib", {})[name] = peak_mib(calls[0])
    return round(device_micros(calls), 2), float(f"{error:.2e}"), round(host_micros(calls[0]), 1)


def measure(case: Case, with_peers: bool) -> dict[str, Any]:
    inputs, row = _inputs(case), dict[str, Any](group=case.group, case=list(case.shape))
    row["us"], row["error"], row["host_us"] = _contender(case, inputs, "nibtile", case.ours, row)
    row["workspace_mib"] = workspace_mib(case.ours(*inputs[0]))
    measure_peers(case if with_peers else replace(case, peers={}), row, inputs)
    return row


def measure_peers(case: Case, row: dict[str, Any], inputs: Sequence[tuple[Any, ...]] = ()) -> None:
    """Into the `row`."""
    times, errors, host_times = (row.setdefault(each, {}) for each in ("peers", "peer_errors", "peer_host_us"))
    case.before_peers()
    for key, prepare in case.peers.items():
        name, _, setting = key.partition(":")
        try:
            inputs = inputs or _inputs(case)
            measured = _contender(case, inputs, name, prepare, row)
        except Exception as failure:  # a peer that is absent or broken leaves a visible gap
            row.setdefault("peer_failures", {})[key] = describe(failure)
            continue
        if setting:
            row.setdefault("peer_settings", {})[key] = measured[0]
        if measured[0] < times.get(name, math.inf):
            times[name], errors[name], host_times[name] = measured


def peer_versions() -> dict[str, str]:
    found = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions() if each.name}
    return {name: found[name] for name in _PEER_PACKAGES if name in found}
