"""Run a script's cases on one card, and keep its results."""

import argparse
import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nibtile.bench.timing import Case, measure, peer_versions

RESULTS = Path(__file__).parent / "results"


def _compile_share(cases: Sequence[Case], with_peers: bool, index: int, count: int) -> None:
    """Call a share of all contenders once, so that their kernels reach the caches on disk."""
    pairs = [(case, each) for case in cases for each in (case.ours, *(case.peers.values() if with_peers else ()))]
    for case, prepare in pairs[index::count]:
        try:
            prepare(*case.make_inputs())()
        except Exception:  # `measure` meets the same failure, and reports it
            continue
        torch.cuda.empty_cache()  # the workers share the card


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
        peers = with_recorded_peers(path, peer_versions()) if options.group else peer_versions()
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
