"""What a call does on a Triton that cannot build the Hopper kernels, or launch them directly."""

import functools
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch

import nibtile
from nibtile.audit.table import SMALL
from nibtile.audit.trial import seeded
from nibtile.runtime import library, shortcuts, tiers
from nibtile.runtime.building import BuildError

pytestmark = pytest.mark.filterwarnings("error:nibtile")
NAMES = {"mla": "mla.attention", "fp4": "fp4.linear", "gdn": "gdn.chunk_gated_delta_rule"}
every_family = pytest.mark.parametrize("family", NAMES)


@pytest.fixture(autouse=True)
def _nothing_given_up(monkeypatch):
    monkeypatch.setattr(tiers, "_without_hopper", set())
    for family in NAMES:
        sys.modules[f"nibtile.{family}.shortcut"].known.clear()


@pytest.fixture
def hopper_raises(monkeypatch):
    """The CPU counts as an H100, and the torch tier stands in for the triton tier."""

    def arrange(error, at_import=True):
        def fail(*arguments):
            raise error

        def import_module(path):
            if path.endswith("hopper"):
                return fail() if at_import else SimpleNamespace(linear=fail)
            return importlib.import_module(path.replace("triton", "torch"))

        monkeypatch.setattr(tiers, "_fastest_tier", lambda device: "hopper")
        monkeypatch.setattr(tiers, "_obstacle", lambda tier, device: None)
        monkeypatch.setattr(library, "importlib", SimpleNamespace(import_module=import_module, util=importlib.util))

    monkeypatch.setattr(library, "_implementation", library._implementation.__wrapped__)
    return arrange


def warns_once_and_takes_triton(family, device, cause):
    trial = seeded(SMALL[NAMES[family]], torch.device(device))
    with pytest.warns(RuntimeWarning, match=f"nibtile.{family} cannot build its hopper tier.*{cause}"):
        trial.hold(trial.runner()(), trial.expected())
    assert nibtile.tier_of(trial.runner()) == "triton"
    assert tiers._without_hopper == {family}


@every_family
def test_a_tier_that_cannot_be_imported(family, hopper_raises):
    hopper_raises(ImportError("no name 'warpgroup_mma'"))
    warns_once_and_takes_triton(family, "cpu", "no name 'warpgroup_mma'")


@pytest.mark.gpu(hopper=True)
@every_family
def test_a_kernel_that_cannot_be_compiled(family, monkeypatch):
    from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction

    from nibtile.runtime.kernels.launcher import Launcher

    def refuse(*arguments, **options):
        raise RuntimeError("PassManager::run failed")

    def run_uncached(self, *arguments, run=GluonJITFunction.run, **options):
        self.device_caches.clear()
        return run(self, *arguments, **options)

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(GluonASTSource, "make_ir", refuse)
    monkeypatch.setattr(GluonJITFunction, "run", run_uncached)
    monkeypatch.setattr(Launcher, "stream", lambda self: None)  # as if nothing had been compiled yet
    warns_once_and_takes_triton(family, "cuda", "PassManager")


def test_a_forced_tier_and_a_full_gpu_raise(hopper_raises):
    run = seeded(SMALL["fp4.linear"], torch.device("cpu")).runner()
    hopper_raises(AttributeError("renamed"))
    with nibtile.use_tier("hopper"), pytest.raises(BuildError, match="AttributeError: renamed"):
        run()
    hopper_raises(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        run()
    assert not tiers._without_hopper


@pytest.mark.parametrize("error", [TimeoutError(), RuntimeError("the deadline has passed"), AttributeError()])
def test_an_exception_that_is_not_a_builds_costs_no_tier(error, hopper_raises):
    run = seeded(SMALL["fp4.linear"], torch.device("cpu")).runner()
    hopper_raises(error, at_import=False)
    with pytest.raises(type(error)) as raised:
        run()
    assert raised.value is error
    assert not tiers._without_hopper


def changed_signature(*arguments):
    raise TypeError("it takes 14 arguments")


def test_a_torch_with_other_guards_takes_no_shortcut(monkeypatch):
    monkeypatch.setattr(tiers, "_fastest_tier", lambda device: "hopper")
    monkeypatch.setattr(shortcuts, "_has_guards", shortcuts._has_guards.__wrapped__)
    monkeypatch.setattr(shortcuts, "likeness_test", changed_signature)
    known = shortcuts.Shortcuts("fp4")
    with pytest.warns(RuntimeWarning, match="cannot launch directly.*takes 14 arguments"):
        known.learn(("key",), lambda x: lambda x: x, torch.ones(1))
    assert not known


@pytest.mark.gpu(hopper=True)
def test_a_triton_with_another_launcher_is_called_in_its_own_way(monkeypatch):
    from nibtile.mla.tiers.hopper import launch as attention
    from nibtile.runtime.kernels import launcher

    monkeypatch.setattr(attention, "_launchers", functools.cache(attention._launchers.__wrapped__))
    monkeypatch.setattr(launcher, "_bare_launcher", changed_signature)
    monkeypatch.setattr(launcher.Launcher, "_is_direct", True)
    trial = seeded(SMALL["mla.attention"], torch.device("cuda"))
    with pytest.warns(RuntimeWarning, match="cannot launch directly.*takes 14 arguments"):
        trial.runner()()
    for _ in range(3):
        trial.hold(trial.runner()(), trial.expected())
    assert nibtile.tier_of(trial.runner()) == "hopper"
