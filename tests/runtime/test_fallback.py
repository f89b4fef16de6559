"""What a call does on a Triton that cannot build the Hopper kernels, or launch them directly."""

import sys

import pytest
import torch

import nibtile
from nibtile.audit.table import SMALL
from nibtile.audit.trial import seeded
from nibtile.runtime import library, tiers
from nibtile.runtime.shortcuts import Shortcuts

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

    def arrange(error):
        def fail(*arguments):
            raise error

        def implementation(family, tier, name, real=library._implementation):
            return fail if tier == "hopper" else real(family, "torch", name)

        monkeypatch.setattr(tiers, "_fastest_tier", lambda device: "hopper")
        monkeypatch.setattr(tiers, "_obstacle", lambda tier, device: None)
        monkeypatch.setattr(library, "_implementation", implementation)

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
    from triton.experimental.gluon._runtime import GluonJITFunction

    from nibtile.runtime.kernels.launch import Launcher

    def refuse(*arguments, **options):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr(GluonJITFunction, "run", refuse)
    monkeypatch.setattr(Launcher, "stream", lambda self: None)  # as if nothing had been compiled yet
    warns_once_and_takes_triton(family, "cuda", "PassManager")


def test_a_forced_tier_and_a_full_gpu_raise(hopper_raises):
    run = seeded(SMALL["fp4.linear"], torch.device("cpu")).runner()
    hopper_raises(AttributeError("renamed"))
    with nibtile.use_tier("hopper"), pytest.raises(AttributeError, match="renamed"):
        run()
    hopper_raises(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        run()
    assert not tiers._without_hopper


@pytest.mark.parametrize("fails_at", ["learning", "repeating"])
def test_a_shortcut_that_fails_is_closed(fails_at, monkeypatch):
    def fail(*arguments):
        raise TypeError("the launcher takes 14 arguments")

    monkeypatch.setattr(tiers, "_fastest_tier", lambda device: "hopper")
    known, x = Shortcuts("fp4"), torch.ones(1)

    def call_twice():
        known.learn(("key",), fail if fails_at == "learning" else lambda x: fail, x)
        return known.take(("key",), x)

    assert known.serve(x.device)
    with pytest.warns(RuntimeWarning, match="cannot launch directly.*takes 14 arguments"):
        assert call_twice() is None
    assert not known.serve(x.device)
