"""Check and time nibtile and its peers on one card, by the method of docs/performance.md."""

import argparse
import importlib.metadata
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

RESULTS = Path(__file__).parent / "results"
COLD_BYTES = 300_000_000  # six times an H100's L2
WORST_ERROR = 2e-2  # a time counts only if the output was right; the tests hold the real tolerances
# A capture frees torch's spare memory, and the card then has less bandwidth for some milliseconds.
_REST_SECONDS = 0.1
_HOST_SECONDS = 0.05  # A shared host can run at half its speed for some milliseconds.
_PEER_PACKAGES = ["fla-core", "flash-qla", "flashinfer-python", "humming-kernels", "vllm"]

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
    peers: dict[str, Prepare] = field(default_factory=dict)  # of several `name:setting`, the fastest counts
    before_peers: Callable[[], None] = lambda: None
    worst_peer_error: float = WORST_ERROR
    worst_error: float = WORST_ERROR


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
    times, end = [], time.perf_counter() + _HOST_SECONDS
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


def measure(case: Case, with_peers: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = [case.make_inputs() for _ in range(max(2, math.ceil(COLD_BYTES / case.read_bytes)))]

    def contender(name: str, prepare: Prepare) -> tuple[float, float, float]:
        calls = [prepare(*each) for each in inputs]
        error = case.error(name, calls[0](), *inputs[0])
        check_error(
            name, error, case.group, case.shape, case.worst_error if name == "nibtile" else case.worst_peer_error
        )
        if case.group.startswith("training"):
            row.setdefault("peak_mib", {})[name] = peak_mib(calls[0])
        return round(device_micros(calls), 2), float(f"{error:.2e}"), round(host_micros(calls[0]), 1)

    row: dict[str, Any] = {"group": case.group, "case": list(case.shape)}
    row["us"], row["error"], row["host_us"] = contender("nibtile", case.ours)
    row["workspace_mib"] = workspace_mib(case.ours(*inputs[0]))
    row |= {"peers": {}, "peer_errors": {}, "peer_host_us": {}}
    case.before_peers()
    for key, prepare in case.peers.items() if with_peers else ():
        name, _, setting = key.partition(":")
        try:
            measured = contender(name, prepare)
        except Exception as failure:  # a peer that is absent or broken leaves a visible gap
            row.setdefault("peer_failures", {})[key] = f"{type(failure).__name__}: {failure}"[:200]
            continue
        if setting:
            row.setdefault("peer_settings", {})[key] = measured[0]
        if measured[0] < row["peers"].get(name, math.inf):
            row["peers"][name], row["peer_errors"][name], row["peer_host_us"][name] = measured
    return row


def _compile_share(cases: Sequence[Case], with_peers: bool, index: int, count: int) -> None:
    """Call a share of all contenders once, so that their kernels reach the caches on disk."""
    pairs = [(case, each) for case in cases for each in (case.ours, *(case.peers.values() if with_peers else ()))]
    for case, prepare in pairs[index::count]:
        try:
            prepare(*case.make_inputs())()
        except Exception:  # `measure` meets the same failure, and reports it
            continue
        torch.cuda.empty_cache()  # the workers share the card


def _versions() -> dict[str, str]:
    found = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions() if each.name}
    return {name: found[name] for name in _PEER_PACKAGES if name in found}


def write_results(path: Path, facts: dict[str, Any], rows: Sequence[dict[str, Any]]) -> None:
    """One row a line, so that a rerun makes a readable diff."""
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.write_text(f'{json.dumps(facts)[:-1]}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")


def parse_options(script: str, groups: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=f"Run the {script} benchmark, on nibtile and its peers.")
    parser.add_argument("--group", action="append", choices=groups, help="only this group")
    parser.add_argument("--no-peers", action="store_true", help="time only nibtile")
    parser.add_argument("--jobs", type=int, default=0, help="first compile in this many processes")
    parser.add_argument("--out", type=Path, help=f"the results' file; a full run defaults to results/{script}.json")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; `python -m benchmarks.cpu` measures the CPU")
    return options


def compile_in_parallel(script: str, jobs: int) -> None:
    """Run the script once for each `--share` of its kernels."""
    command = [sys.executable, "-m", f"benchmarks.{script}", *sys.argv[1:], "--share"]
    for worker in [subprocess.Popen([*command, str(index)]) for index in range(jobs)]:
        worker.wait()


def _read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _agree(first: dict[str, str], second: dict[str, str]) -> bool:
    return all(first[name] == second[name] for name in first.keys() & second.keys())


def with_recorded_peers(path: Path, installed: dict[str, str]) -> dict[str, str]:
    """A group that needs no peer can be rerun without them. Another version of one outdates the whole file."""
    recorded = _read_results(path).get("peers", {})
    return recorded | installed if _agree(installed, recorded) else installed


def among_recorded(
    path: Path, facts: dict[str, Any], rows: Sequence[dict[str, Any]], by: Sequence[str] = ("group",)
) -> list[dict[str, Any]]:
    """Some groups' new `rows`, with the file's other groups if those came from the same card and versions."""
    recorded = _read_results(path)
    groups: dict[object, list[dict[str, Any]]] = {}

    def key(row: dict[str, Any]) -> str:
        return json.dumps([row[name] for name in by])

    holds = "rows" in recorded and all(
        _agree(value, recorded.get(name, {})) if name == "peers" else value == recorded.get(name)
        for name, value in facts.items()
    )
    for source in recorded["rows"] if holds else [], rows:
        groups |= {key(row): [each for each in source if key(each) == key(row)] for row in source}
    return [row for group in groups.values() for row in group]


def record(script: str, options: argparse.Namespace, rows: Sequence[dict[str, Any]]) -> None:
    path = options.out or (None if options.group or options.no_peers else RESULTS / f"{script}.json")
    if path is not None:
        peers = with_recorded_peers(path, _versions()) if options.group else _versions()
        facts: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        facts |= {"triton": importlib.metadata.version("triton"), "peers": peers}
        write_results(path, facts, among_recorded(path, facts, rows) if options.group else rows)


def main(family: str, cases: Sequence[Case]) -> None:
    options = parse_options(family, sorted({case.group for case in cases}))
    cases = [case for case in cases if options.group is None or case.group in options.group]
    if options.share is not None:
        _compile_share(cases, not options.no_peers, options.share, options.jobs)
        return
    compile_in_parallel(family, options.jobs)

    rows = []
    for number, case in enumerate(cases):
        rows.append(row := measure(case, not options.no_peers))
        print(case.group, case.shape, f"{row['us']} us", row["peers"], row.get("peer_failures", ""), flush=True)
        left = {each.group for each in cases[number + 1 :]}
        if not left or (options.group and case.group not in left):  # so that an interrupted run keeps whole groups
            record(family, options, [each for each in rows if each["group"] not in left])
