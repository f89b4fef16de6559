"""`nibtile bench`: time each operator on this GPU."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tqdm import tqdm

import nibtile
from nibtile.cli.tables import print_table
from nibtile.runtime.device import gpu_of
from nibtile.runtime.tiers import best_tier

_NUMERIC = "time", "floor", "of floor", "PyTorch"


def bench(
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, writable=True, help="Also write the results to this file.")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time the other libraries that are installed, too.")] = True,
) -> None:
    """Time each operator on this GPU, against its memory floor, PyTorch and any peer that is installed.

    The status is 1 if an operator failed or was wrong, and 2 if there is no GPU to time.
    """
    if json_file is not None and not os.access(json_file.parent, os.W_OK | os.X_OK):
        raise typer.BadParameter(f"{json_file.parent} is no folder that can be written to", param_hint="--json")
    if not torch.cuda.is_available() or best_tier(device := torch.device("cuda", 0), "mla") == "torch":
        print("nibtile bench: it needs a GPU that Triton supports. `nibtile check` tries any device.", file=sys.stderr)
        raise typer.Exit(2)
    import triton

    from nibtile.bench import running, suite, timing

    gpu, name, bandwidth = gpu_of(device), torch.cuda.get_device_name(device), running.copy_bandwidth()
    print(f"nibtile {nibtile.__version__}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"On {name}, as {gpu.arch}. A copy moves {bandwidth / 1e9:,.0f} GB/s. Kernels compile first.\n", flush=True)
    entries = suite.entries_for(gpu, peers)
    running.compile_all(entries)
    steps = len(entries) + sum(bool(each.peers) for each in entries)
    rows = list(tqdm(running.rows_of(entries, bandwidth), total=steps, leave=False, disable=None))[: len(entries)]

    print_table(("operator", "sizes", "tier", *_NUMERIC, "peers"), map(_cells, rows), _NUMERIC)
    print("\nTimes are microseconds on the GPU. In brackets is how many times as fast nibtile is.")
    for row in rows:
        for who, failure in (row.get("peer_failures", {}) | {"nibtile": row.get("failure")}).items():
            if failure:
                print(f"{who} failed on {row['operator']}, {row['sizes']}: {failure}")
    if json_file is not None:
        facts = {"gpu": name, "arch": gpu.arch, "sms": gpu.num_sms, "copy_gb_s": round(bandwidth / 1e9)}
        versions = {"nibtile": nibtile.__version__, "torch": torch.__version__, "triton": triton.__version__}
        report = facts | versions | {"peers": timing.peer_versions(), "rows": rows}
        json_file.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    raise typer.Exit(any("failure" in row for row in rows))


def _cells(row: dict[str, Any]) -> list[str]:
    if "failure" in row:
        return [row["operator"], row["sizes"], "FAILED", *"-----"]
    others = {name: f"{micros:,.1f} ({micros / row['us']:.2f}x)" for name, micros in row["peers"].items()}
    times = (
        f"{row['us']:,.1f}",
        f"{row['floor_us']:,.1f}",
        f"{row['floor_us'] / row['us']:.0%}",
        others.pop("pytorch", "-"),
    )
    return [row["operator"], row["sizes"], row["tier"], *times, ", ".join(map(" ".join, others.items()))]
