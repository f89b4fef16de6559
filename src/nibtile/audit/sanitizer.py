"""Running trials under NVIDIA's compute-sanitizer. As a program, this module is what it watches."""

import ast
import importlib.resources
import linecache
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from nibtile.audit.comparing import Fault
from nibtile.audit.promises import hostile_trials
from nibtile.audit.table import AUDITED
from nibtile.audit.trial import seeded
from nibtile.runtime.checks import INDICES
from nibtile.runtime.tiers import forced_tier, use_tier

# Where racecheck reports reads that a barrier orders. docs/audit.md has the reasons.
_EXPLAINED = {
    "storage.py": {"read_job"},
    "wide.py": {"follow"},
    "scorer.py": {"take_scores"},
    "dequantize.py": {"_read_half", "dequantizer"},
    "consumer.py": {"_start_scoring"},
    "one_wave_gemm.py": {"_add_helpers_sums"},
}
# How those reads' buffers are written. On Triton 3.9, racecheck names no line for some of the reads.
_HANDS_OVER = re.compile(r"(\.job|\.rescale|\.scores|\.has_tile|kv_smem\.present| sums)(\.index\(\w+\))?\.store\(")
_PACKAGE = Path(__file__).parents[1]
_DONE = "calls under the sanitizer:"


class _Access(NamedTuple):
    kind: str  # "Read" or "Write"
    file: str
    line: int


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
    unexplained = [each for each in races if not _is_explained(each)]
    if (count := int(summary[1]) - len(races) + len(unexplained)) > 0:
        raise Fault(f"the sanitizer reports {count} errors:\n" + (_by_line(unexplained) or printed[:4000]))
    return int(calls[1])


def _by_line(reports: Sequence[str]) -> str:
    """Each once, without the instructions' addresses."""
    lines = (re.findall(r"\w+ access at \S+(?: in \S+)?", re.sub(r"\+0x\w+", "", each)) for each in reports)
    return "\n".join(dict.fromkeys(", and ".join(dict.fromkeys(each)) for each in lines))


def _is_explained(report: str) -> bool:
    """A report pairs its first access with each of the others."""
    found = re.findall(r"(\w+) access at \S+(?: in (\S+):(\d+))?", report)
    first, *others = (_Access(kind, name, int(line or 0)) for kind, name, line in found)
    return all(_is_explained_pair(*sorted((first, each))) for each in others)


def _is_explained_pair(access: _Access, write: _Access) -> bool:
    if access.kind != "Read":
        return access == write and _is_reduction(write)
    return _is_explained_read(access) if access.file else _hands_over(write)


def _is_reduction(write: _Access) -> bool:
    """On Triton 3.9 each lane stores its warp's sum to one word, and an FMA makes their last bits differ."""
    folders = _PACKAGE, Path(str(importlib.resources.files("triton")), "language")
    paths = [path for folder in folders for path in folder.rglob("*.py") if path.name == write.file]
    return any(".reduce(" in linecache.getline(str(each), write.line) for each in paths)


def _hands_over(write: _Access) -> bool:
    """Triton 3.9 gives the producer's own lines the name of the kernel's file."""
    paths = [each for path in _hopper_files(write.file) for each in (path, path.with_name("producer.py"))]
    return any(_HANDS_OVER.search(linecache.getline(str(each), write.line)) for each in paths)


def _hopper_files(name: str) -> list[Path]:
    return [each for each in _PACKAGE.glob("*/tiers/hopper/**/*.py") if each.name == name]


def _is_explained_read(read: _Access) -> bool:
    """Triton's own code for starting warpgroups counts as the first line of a kernel."""
    bodies = (ast.parse(path.read_bytes()).body for path in _hopper_files(read.file))
    return any(
        each.name in _EXPLAINED.get(read.file, ()) or (each.name.endswith("_kernel") and read.line == each.lineno)
        for body in bodies
        for each in body
        if type(each) is ast.FunctionDef and each.lineno <= read.line <= (each.end_lineno or 0)
    )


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
