"""One suite for every tier that is present. Without a GPU, Triton's interpreter runs the kernels."""

import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import nibtile
from nibtile.runtime import plans
from tests.support.helpers import gluon_tier, needs_the_cpu_tier

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    from tests.support import interpreter, interpreter_speed

    interpreter.repair()
    interpreter_speed.take_shortcuts()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TRITON = pytest.param(("triton", "cuda" if HAS_GPU else "cpu"), id="triton", marks=[] if HAS_GPU else pytest.mark.slow)
GLUON = pytest.param((gluon_tier(), "cuda"), id=gluon_tier() or "gluon", marks=pytest.mark.gpu(tier="any"))
TIERS = [pytest.param(("torch", "cpu"), id="torch"), pytest.param(("cpu", "cpu"), id="cpu"), TRITON]
if HAS_GPU:
    TIERS.append(pytest.param(("torch", "cuda"), id="torch_on_gpu"))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        also = [GLUON] if metafunc.definition.get_closest_marker("gluon_too") else []
        metafunc.parametrize("device", TIERS + also, indirect=True)


@pytest.fixture
def device(request):
    """Runs a test once for each tier, and gives the device for that tier's tensors."""
    tier, name = request.param
    if tier == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if tier == "cpu":
        needs_the_cpu_tier()
    with nibtile.use_tier(tier):
        yield torch.device(name)


@pytest.fixture
def on_the_torch_tier():
    with nibtile.use_tier("torch"):
        yield


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    plans.forget()


def _patch_and_forget(*args, patch=pytest.MonkeyPatch.setattr, **kwargs):
    """A plan would go on replaying what the code did before."""
    patch(*args, **kwargs)
    plans.forget()


pytest.MonkeyPatch.setattr = _patch_and_forget


@pytest.fixture(autouse=True)
def _poison_new_tensors(request, monkeypatch):
    """Results and scratch start as NaN, or as bytes that decode to it, so that an unwritten value shows."""
    if request.node.get_closest_marker("unpoisoned"):
        return

    def poisoned(*args, allocate=torch.Tensor.new_empty, **kwargs):
        made = allocate(*args, **kwargs)
        return made.fill_(torch.nan if made.is_floating_point() else 0xFF)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(os.cpu_count() or 1, 8)  # each worker holds a CUDA context


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    os.environ["OMP_NUM_THREADS"] = "1"  # for torch and numpy, in the workers and in the programs that they start
    # glibc would give each large tensor's pages back to the system, and fault them in again for the next.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))


def pytest_collection_modifyitems(items):
    """Compiling takes half of a run. Left to the end, it would keep one worker busy while the others wait."""
    items.sort(key=lambda item: item.path.name != "test_compile.py")


def pytest_collection_finish():
    gc.freeze()  # or the interpreter's many small objects make the collector walk all of torch again and again


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        if not HAS_GPU:
            pytest.skip("needs a CUDA device")
        if (tier := marker.kwargs.get("tier")) and (not gluon_tier() or tier not in ("any", gluon_tier())):
            pytest.skip(f"needs a GPU with {'a Gluon' if tier == 'any' else f'the {tier}'} tier")
        if torch.cuda.mem_get_info()[0] < marker.kwargs.get("gib", 0) * 2**30:
            pytest.skip(f"needs {marker.kwargs['gib']} GiB of free GPU memory")


@pytest.hookimpl(trylast=True)  # after the test's patches are undone
def pytest_runtest_teardown(item):
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()  # parallel workers share the card
