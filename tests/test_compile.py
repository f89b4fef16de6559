"""Every configuration that a GPU's rules select compiles for that GPU, and fits it. No GPU is needed."""

import json

import pytest

from tests.support.helpers import run_python

pytest.importorskip("triton")
from tests.support.offline import GPUS

pytestmark = pytest.mark.slow
TENSOR_CORES = {
    "sm_80": {"mma.sync"},
    "sm_90": {"wgmma"},
    "sm_100": {"tcgen05.mma", "mma.sync"},
    "sm_120": {"mma.sync"},
    "gfx950": {"v_mfma"},
}


def compiled(task, arch):
    return json.loads(run_python("-m", "tests.support.offline", task, arch).splitlines()[-1])


@pytest.mark.parametrize("family", ["mla", "fp4", "gdn"])
@pytest.mark.parametrize("arch", GPUS)
def test_kernels_compile_and_fit(arch, family):
    kernels, gpu = compiled(family, arch), GPUS[arch]
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > gpu.shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory_columns"] > 512] == []
    assert any(TENSOR_CORES[arch] & set(kernel["instructions"]) for kernel in kernels)
    assert all(("griddepcontrol.wait" in kernel["instructions"]) == gpu.has_dependent_launch for kernel in kernels)


def test_new_lengths_and_batch_sizes_compile_nothing():
    assert compiled("sweep", "sm_90") == []
