"""Running trials under NVIDIA's compute-sanitizer. As a program, this module is what it watches."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from nibtile.audit.comparing import Fault
from nibtile.audit.promises import hostile_trials
from nibtile.audit.races import by_line, is_explained
from nibtile.audit.table import AUDITED
from nibtile.audit.trial import seeded
from nibtile.runtime.checks import INDICES
from nibtile.runtime.tiers import forced_tier, use_tier

_DONE = "calls under the sanitizer:"


def find_sanitizer() -> str | None:
    if torch.version.hip:
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def sanitize(tool: str, names: Sequence[str], device: torch.device) -> int:
    """`tool` is "memcheck" or "racecheck"."""
    return judge(watch(tool, __name__, tool, str(forced_tier()), str(device), *names))


def watch(tool: str, module: str, *arguments: str) -> str:
    """What a Python program and the tool print. Each tensor gets an allocation of its own, with a gap after it."""
    command = [str(find_sanitizer()), "--tool", tool, "--print-limit", "0" if tool == "racecheck" else "20"]
    command += ["--kernel-name-exclude", "kns=_Z"]  # torch's kernels. Racecheck crashes if cuBLAS's are left out too.
    # Triton 3.9 tries a call that older drivers refuse. Any failure that matters raises in the program.
    command += ["--padding", "4096", "--report-api-errors", "no"] if tool == "memcheck" else []
    command += [sys.executable, "-m", module, *arguments]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def judge(printed: str) -> int:
    """The number of calls, if the program ended and all that the sanitizer says is explained."""
    calls, summary = re.search(rf"{_DONE} (\d+)", printed), re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", printed)
    if calls is None or summary is None:
        raise Fault(f"the sanitizer did not finish:\n{printed[:2000]}\n...\n{printed[-2000:]}")
    races = re.findall(r"Race reported.*(?:\n=+ +and .*)+", printed)
    unexplained = [each for each in races if not is_explained(each)]
    if (count := int(summary[1]) - len(races) + len(unexplained)) > 0:
        raise Fault(f"the sanitizer reports {count} errors:\n" + (by_line(unexplained) or printed[:4000]))
    return int(calls[1])


def _watched(tool: str, tier: str, device: str, *names: str) -> None:
    calls = 0
    with use_tier(tier):
        for name in names:
            print(name, flush=True)
            trial = seeded(AUDITED[name], torch.device(device))
            for each in trial, *(hostile_trials(trial, 3, INDICES) if tool == "memcheck" else ()):
                each.runner()()
                calls += 1
            torch.cuda.synchronize(device)
    print(_DONE, calls, flush=True)


if __name__ == "__main__":
    _watched(*sys.argv[1:])
