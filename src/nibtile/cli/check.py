"""`nibtile check`: try every operator on this machine."""

import statistics
import time
from collections.abc import Callable

import torch

import nibtile
from nibtile.cli.trials import Trial, trials

SUMMARY = "run each operator on the best device present, and compare it with its float64 definition"
_ROW = "{:<42} {:<7} {:>8} {:>8} {:>12}  {}"


def run() -> int:
    """Print the table, and return 1 if any result is wrong."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    print(f"nibtile {nibtile.__version__}, torch {torch.__version__}")
    if device.type == "cpu":
        print("No GPU was found, so this checks the CPU path only. No GPU kernel runs.\n")
    elif device.type == "cuda":
        print(f"On {torch.cuda.get_device_name(device)}. Each kernel compiles at its first call.\n")
    else:
        print(f"No CUDA or ROCm GPU was found, so this checks the torch tier on {device.type}.\n")

    print(_ROW.format("operator", "tier", "error", "limit", "eager time", "result"))
    verdicts = [_report(trial, device) for trial in trials(device)]
    if all(verdicts):
        print(f"\nAll {len(verdicts)} results are right. The error is the relative L2 error against float64.")
        return 0
    print(f"\n{verdicts.count(False)} of {len(verdicts)} results are wrong.")
    return 1


def _report(trial: Trial, device: torch.device) -> bool:
    try:
        tier = nibtile.tier_of(trial.call)
        result, expected = trial.call().cpu().double(), trial.expected()
        error = ((result - expected).norm() / expected.norm()).item()
        seconds = statistics.median(_seconds(trial.call, device) for _ in range(5))
    except Exception as failure:  # the other operators are still worth a look
        print(_ROW.format(trial.name, "-", "-", "-", "-", f"FAILED: {type(failure).__name__}: {failure}"), flush=True)
        return False
    right = error <= trial.limit
    cells = f"{error:.1e}", f"{trial.limit:.0e}", f"{seconds * 1e6:,.0f} us", "ok" if right else "WRONG"
    print(_ROW.format(trial.name, tier, *cells), flush=True)
    return right


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start
