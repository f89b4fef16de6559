"""nibtile 0.1.0, beside today's. `python -m benchmarks.peers.released FOLDER` copies it there, for PYTHONPATH."""

import dataclasses
import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

_COMMIT, _NAME = "f51dca2", "nibtile_0_1_0"


@functools.cache
def _as_sm_80(shared_kib: int) -> Any:
    from nibtile_0_1_0.runtime.device import gpu_of

    return dataclasses.replace(gpu_of(torch.device("cuda", 0)), arch="sm_80", shared_bytes=1024 * shared_kib)


def attention(shared_kib: int, *arguments: Any, **options: Any) -> Any:
    """As on an sm_80 GPU with so much shared memory. It does not follow TRITON_OVERRIDE_ARCH itself."""
    from nibtile_0_1_0 import mla, use_tier
    from nibtile_0_1_0.mla.kernels import split_attention

    split_attention.gpu_of = lambda device: _as_sm_80(shared_kib)
    with use_tier("triton"):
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
