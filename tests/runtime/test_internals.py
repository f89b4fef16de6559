"""The private names of torch and Triton stand in one file each. After an upgrade, these tests name what has moved."""

import functools
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import nibtile

SOURCE = Path(nibtile.__file__).parent
OF_TORCH = (SOURCE / "runtime/torch_internals.py").read_text(encoding="utf-8")
OF_TRITON = {
    "runtime.jit": ["JITFunction._do_compile"],
    "runtime.cache": ["triton_key"],
    "knobs": ["runtime.launch_enter_hook"],
    "compiler.compiler": ["CompiledKernel.run"],
    "backends.nvidia.compiler": ["CUDABackend.make_cubin"],
    "backends.nvidia.driver": ["make_tensordesc_arg", "CudaLauncher"],
}


@pytest.mark.parametrize("name", sorted(set(re.findall(r"\b_C\.[\w.]+", OF_TORCH))))
def test_torch_has(name):
    assert callable(functools.reduce(getattr, name.split("."), torch))


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in OF_TRITON.items() for name in names])
def test_triton_has(module, name):
    pytest.importorskip("triton")
    assert functools.reduce(getattr, name.split("."), importlib.import_module(f"triton.{module}")) is not None


def test_tritons_launcher_finds_the_cluster_second_in_the_packed_metadata():
    backend = pytest.importorskip("triton.backends.nvidia.compiler").CUDABackend
    assert backend.pack_metadata(None, SimpleNamespace(num_warps=4, num_ctas=2, shared=1024)) == (4, 2, 1024)


def test_no_other_file_names_them():
    """`torch._check` is documented."""
    private = re.compile(
        r"\btorch\.(?:\w+\.)*_(?!check\b|_)\w+|\btriton\.(?:backends|knobs|runtime|compiler|_[a-z]\w+)"
    )
    others = [path for path in SOURCE.rglob("*.py") if not path.stem.endswith("_internals")]
    assert len(others) > 200
    assert private.search(OF_TORCH)
    assert {path.name: found for path in others if (found := private.findall(path.read_text(encoding="utf-8")))} == {}
