"""`nibtile check`: try every operator on this machine."""

import statistics
import time
from collections.abc import Callable

import torch
import typer
from tqdm import tqdm

import nibtile
from nibtile.audit.table import PLAIN
from nibtile.audit.trial import Maker, seeded, worst_error
from nibtile.cli.tables import print_table


def check() -> None:
    """Run each operator on the best device present, and compare it with its float64 definition."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    print(f"nibtile {nibtile.__version__}, torch {torch.__version__}")
    if device.type == "cpu":
        print("No GPU was found, so this checks the CPU path only. No GPU kernel runs.\n")
    elif device.type == "cuda":
        print(f"On {torch.cuda.get_device_name(device)}. Each kernel compiles at its first call.\n")
    else:
        print(f"No CUDA or ROCm GPU was found, so this checks the torch tier on {device.type}.\n")

    rows = [[name, *_cells(make, device)] for name, make in tqdm(PLAIN.items(), leave=False, disable=None)]
    numeric = "error", "limit", "eager time"
    print_table(("operator", "tier", *numeric, "result"), rows, numeric)
    if wrong := sum(row[-1] != "ok" for row in rows):
        print(f"\n{wrong} of {len(rows)} results are wrong.")
        raise typer.Exit(1)
    print(f"\nAll {len(rows)} results are right. The error is the relative L2 error against float64.")


def _cells(make: Maker, device: torch.device) -> list[str]:
    """Inputs and answers are made on the CPU, since not every device has float64."""
    try:
        trial = seeded(make, torch.device("cpu"))
        call = trial.mapped(lambda tensor: tensor.to(device)).runner()
        tier, error = nibtile.tier_of(call), worst_error(call(), trial.expected())
        seconds = statistics.median(_seconds(call, device) for _ in range(5))
    except Exception as failure:  # the other operators are still worth a look
        return [*"----", f"FAILED: {type(failure).__name__}: {failure}"]
    verdict = "ok" if error <= trial.limit else "WRONG"
    return [tier, f"{error:.1e}", f"{trial.limit:.0e}", f"{seconds * 1e6:,.0f} us", verdict]


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start
