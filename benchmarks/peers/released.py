"""nibtile 0.1.0, beside today's. `python -m benchmarks.peers.released FOLDER` copies it there, for PYTHONPATH."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from nibtile.runtime.device import gpu_of

_COMMIT, _NAME = "f51dca2", "nibtile_0_1_0"


def attention(*arguments: Any, **options: Any) -> Any:
    """It does not follow TRITON_OVERRIDE_ARCH, so it is told today's facts."""
    from nibtile_0_1_0.runtime import device

    facts = gpu_of(torch.device("cuda", 0))
    device.Gpu = lambda *given, kind=type(device._INTERPRETER): dataclasses.replace(
        kind(*given), arch=facts.arch, shared_bytes=facts.shared_bytes
    )
    from nibtile_0_1_0 import mla

    return mla.attention(*arguments, **options)


def copy_to(folder: Path) -> None:
    """Under another name, since torch's ops have one namespace a process."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], text=True)

    for name in git("ls-tree", "-r", "--name-only", f"{_COMMIT}:src/nibtile").split():
        (path := folder / _NAME / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(git("show", f"{_COMMIT}:src/nibtile/{name}").replace("nibtile", _NAME), encoding="utf-8")


if __name__ == "__main__":
    copy_to(Path(sys.argv[1]))
