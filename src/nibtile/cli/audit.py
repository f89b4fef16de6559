"""`nibtile audit`: hold every kernel to the library's promises on this GPU."""

import argparse
import os
import sys
import time
from collections import defaultdict

import torch

import nibtile
from nibtile.audit.jobs import jobs_of
from nibtile.audit.sanitizer import find_sanitizer
from nibtile.audit.workers import Outcome, outcomes_of
from nibtile.cli.models import up_to
from nibtile.runtime.tiers import best_tier

SUMMARY = "stress every kernel on this GPU: random shapes, bad indices, repeats, graphs, large tensors and sanitizers"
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
_ROW = "{:<10} {:>8} {:>7} {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CHECKS, metavar="CHECK", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep (default: 0)")
    parser.add_argument(
        "--jobs", type=up_to(2**10), help="processes that share the GPU (default: one a core, up to 16)"
    )


def run(options: argparse.Namespace) -> int:
    """Print the table. Returns 1 if a check failed, and 2 if there is no GPU to check."""
    if not torch.cuda.is_available() or best_tier(device := torch.device("cuda", 0), "mla") == "torch":
        print("nibtile audit: it needs a GPU that Triton supports. `nibtile check` tries any device.", file=sys.stderr)
        return 2
    import triton

    print(f"nibtile {nibtile.__version__}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"On {torch.cuda.get_device_name(device)}. Most of the time goes into compiling.", flush=True)
    checks = [each for each in CHECKS if each in (options.only or CHECKS)]
    unable = [] if find_sanitizer() else [each for each in checks if each.endswith("check")]
    jobs = [each for each in jobs_of(device, options.seed) if each.check in checks and each.check not in unable]
    gib = torch.cuda.mem_get_info(device)[0] / 2**30
    processes = options.jobs or max(1, min(len(os.sched_getaffinity(0)), 16, int(gib / 4)))

    start, by_check = time.monotonic(), defaultdict[str, list[Outcome]](list)
    for done, outcome in enumerate(outcomes_of(jobs, device, processes, gib - processes * _PROCESS_GIB), 1):
        job = outcome.job
        by_check[job.check].append(outcome)
        if outcome.state != "passed":
            print(f"{outcome.state.upper()} {job.check}, {job.tier} tier, {job.label}: {outcome.reason}", flush=True)
        if done % 100 == 0:
            print(f"{done} of {len(jobs)} jobs, {time.monotonic() - start:.0f} s", flush=True)

    print(f"\n{_ROW.format('check', 'calls', 'failed', 'skipped', 'what it holds')}")
    for check in checks:
        states, calls = [each.state for each in by_check[check]], sum(each.calls for each in by_check[check])
        if check in unable:
            print(_ROW.format(check, 0, "-", "all", "NOT RUN: compute-sanitizer, of the CUDA toolkit, was not found"))
        else:
            print(_ROW.format(check, f"{calls:,}", states.count("failed"), states.count("skipped"), CHECKS[check]))
    return int(any(each.state == "failed" for outcomes in by_check.values() for each in outcomes))
