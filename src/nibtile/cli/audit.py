"""`nibtile audit`: hold every kernel to the library's promises on this GPU."""

import enum
import os
import sys
from collections import defaultdict
from typing import Annotated

import torch
import typer
from tqdm import tqdm

import nibtile
from nibtile.audit.jobs import jobs_of
from nibtile.audit.sanitizer import find_sanitizer
from nibtile.audit.workers import Outcome, outcomes_of
from nibtile.cli.tables import print_table
from nibtile.runtime.tiers import best_tier

CHECKS = {
    "sweep": "random shapes, strides and dtypes match float64",
    "indices": "bad pages, lengths, slots and experts do no harm",
    "repeats": "two streams under load give the same bits",
    "graphs": "graphs replay in any order",
    "large": "tensors past 2^31 elements match float64",
    "memcheck": "no access is out of bounds, with bad indices too",
    "racecheck": "shared memory has no unexplained race",
}
_PROCESS_GIB = 0.75  # a CUDA context, and the kernels that it has loaded


Check = enum.StrEnum("Check", list(CHECKS))  # type: ignore[misc]


def audit(
    only: Annotated[list[Check] | None, typer.Option(help="Run only the checks that follow.")] = None,
    others: Annotated[list[Check] | None, typer.Argument(hidden=True, metavar="[CHECK]...")] = None,
    seed: Annotated[int, typer.Option(help="Of the sweep.")] = 0,
    processes: Annotated[
        int | None,
        typer.Option("--jobs", min=1, max=2**10, help="Processes on the GPU. By default one a core, up to 16."),
    ] = None,
) -> None:
    """Stress every kernel on this GPU: random shapes, bad indices, repeats, graphs, large tensors and sanitizers.

    The status is 1 if a check failed, and 2 if there is no GPU to check.
    """
    if not torch.cuda.is_available() or best_tier(device := torch.device("cuda", 0), "mla") == "torch":
        print("nibtile audit: it needs a GPU that Triton supports. `nibtile check` tries any device.", file=sys.stderr)
        raise typer.Exit(2)
    import triton

    print(f"nibtile {nibtile.__version__}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"On {torch.cuda.get_device_name(device)}. Most of the time goes into compiling.", flush=True)
    checks = [each for each in CHECKS if each in ([*(only or ()), *(others or ())] or CHECKS)]
    unable = [] if find_sanitizer() else [each for each in checks if each.endswith("check")]
    jobs = [each for each in jobs_of(device, seed) if each.check in checks and each.check not in unable]
    gib = torch.cuda.mem_get_info(device)[0] / 2**30
    processes = processes or max(1, min(len(os.sched_getaffinity(0)), 16, int(gib / 4)))

    by_check = defaultdict[str, list[Outcome]](list)
    outcomes = outcomes_of(jobs, device, processes, gib - processes * _PROCESS_GIB)
    for outcome in tqdm(
        outcomes, total=len(jobs), unit="job", leave=False, mininterval=1 if sys.stderr.isatty() else 30
    ):
        job = outcome.job
        by_check[job.check].append(outcome)
        if outcome.state != "passed":
            tqdm.write(f"{outcome.state.upper()} {job.check}, {job.tier} tier, {job.label}: {outcome.reason}")

    def row(check: str) -> tuple[object, ...]:
        if check in unable:
            return check, 0, "-", "all", "NOT RUN: compute-sanitizer, of the CUDA toolkit, was not found"
        states, calls = [each.state for each in by_check[check]], sum(each.calls for each in by_check[check])
        return check, f"{calls:,}", states.count("failed"), states.count("skipped"), CHECKS[check]

    numeric = "calls", "failed", "skipped"
    print_table(("check", *numeric, "what it holds"), map(row, checks), numeric)
    raise typer.Exit(any(each.state == "failed" for outcomes in by_check.values() for each in outcomes))
