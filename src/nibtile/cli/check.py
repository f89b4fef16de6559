"""`nibtile check`: try every operator on this machine."""

import statistics
import time
from collections.abc import Callable

import torch

import nibtile
from nibtile.audit.table import PLAIN
from nibtile.audit.trial import Maker, seeded, worst_error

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
    verdicts = [_report(name, make, device) for name, make in PLAIN.items()]
    if all(verdicts):
        print(f"\nAll {len(verdicts)} results are right. The error is the relative L2 error against float64.")
        return 0
    print(f"\n{verdicts.count(False)} of {len(verdicts)} results are wrong.")
    return 1


def _report(name: str, make: Maker, device: torch.device) -> bool:
    """Inputs and answers are made on the CPU, since not every device has float64."""
    try:
        trial = seeded(make, torch.device("cpu"))
        call = trial.mapped(lambda tensor: tensor.to(device)).runner()
        tier, error = nibtile.tier_of(call), worst_error(call(), trial.expected())
        seconds = statistics.median(_seconds(call, device) for _ in range(5))
    except Exception as failure:  # the other operators are still worth a look
        print(_ROW.format(name, "-", "-", "-", "-", f"FAILED: {type(failure).__name__}: {failure}"), flush=True)
        return False
    right = error <= trial.limit
    cells = f"{error:.1e}", f"{trial.limit:.0e}", f"{seconds * 1e6:,.0f} us", "ok" if right else "WRONG"
    print(_ROW.format(name, tier, *cells), flush=True)
    return right


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start
