"""Which of racecheck's reports are harmless. docs/audit.md has the reasons."""

import ast
import importlib.resources
import linecache
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Where racecheck reports reads that a barrier orders.
_EXPLAINED = {
    "storage.py": {"read_job"},
    "wide.py": {"follow"},
    "scorer.py": {"take_scores"},
    "dequantize.py": {"_read_half", "dequantizer"},
    "consumer.py": {"_start_scoring"},
    "one_wave_gemm.py": {"_add_helpers_sums"},
}
# How those reads' buffers are written. From Triton 3.8 on, racecheck names no line for some of the reads.
_HANDS_OVER = re.compile(r"(\.job|\.rescale|\.scores|\.has_tile|kv_smem\.present| sums)(\.index\(\w+\))?\.store\(")
_PACKAGE = Path(__file__).parents[1]


class _Access(NamedTuple):
    kind: str  # "Read" or "Write"
    address: str  # of the instruction
    file: str
    line: int


def by_line(reports: Sequence[str]) -> str:
    """Each once, without the instructions' addresses."""
    lines = (re.findall(r"\w+ access at \S+(?: in \S+)?", re.sub(r"\+0x\w+", "", each)) for each in reports)
    return "\n".join(dict.fromkeys(", and ".join(dict.fromkeys(each)) for each in lines))


def is_explained(report: str) -> bool:
    """A report pairs its first access with each of the others."""
    found = re.findall(r"(\w+) access at (\S+)(?: in (\S+):(\d+))?", report)
    first, *others = (_Access(kind, address, name, int(line or 0)) for kind, address, name, line in found)
    return all(_is_explained_pair(*sorted((first, each))) for each in others)


def _is_explained_pair(access: _Access, write: _Access) -> bool:
    if access.kind != "Read":
        return access == write and _is_reduction(write)
    return _is_explained_read(access) if access.file else _hands_over(write)


def _is_reduction(write: _Access) -> bool:
    """From Triton 3.8 on, each lane stores its warp's sum to one word, and an FMA makes their last bits differ."""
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
