"""What a call does on a Triton that cannot build the Hopper kernels."""

from types import SimpleNamespace

import pytest
import torch

import nibtile
from nibtile.audit.table import SMALL
from nibtile.audit.trial import seeded
from nibtile.runtime import dispatch, tiers
from nibtile.runtime.building import BuildError

pytestmark = pytest.mark.filterwarnings("error:nibtile")
NAMES = {"mla": "mla.attention", "fp4": "fp4.linear", "gdn": "gdn.chunk_gated_delta_rule"}
every_family = pytest.mark.parametrize("family", NAMES)


@pytest.fixture(autouse=True)
def _nothing_given_up(monkeypatch):
    monkeypatch.setattr(tiers, "unbuilt", {})


@pytest.fixture
def hopper_raises(monkeypatch):
    """The CPU counts as an H100, and the torch tier stands in for the triton tier."""

    def arrange(error, at_import=True):
        def fail(*arguments):
            raise error

        def loaded(load, tier):
            if tier != "hopper":
                return load("torch")
            return real(fail, tier) if at_import else SimpleNamespace(linear=fail, __all__=["linear"])

        monkeypatch.setattr(tiers, "_obstacles", lambda device, forced: {"ampere": "an H100 has better"})
        monkeypatch.setattr(dispatch, "_loaded", loaded)

    real = dispatch._loaded.__wrapped__
    return arrange


def warns_once_and_takes_triton(family, device, cause):
    trial = seeded(SMALL[NAMES[family]], torch.device(device))
    with pytest.warns(RuntimeWarning, match=f"nibtile.{family} cannot build its hopper tier.*{cause}"):
        trial.hold(trial.runner()(), trial.expected())
    assert nibtile.tier_of(trial.runner()) == "triton"
    assert list(tiers.unbuilt) == [(family, "hopper")]
    assert cause in nibtile.tier_of(trial.runner()).declined["hopper"]


@every_family
def test_a_tier_that_cannot_be_imported(family, hopper_raises):
    hopper_raises(ImportError("no name 'warpgroup_mma'"))
    warns_once_and_takes_triton(family, "cpu", "no name 'warpgroup_mma'")


@pytest.mark.gpu(tier="hopper")
@every_family
def test_a_kernel_that_cannot_be_compiled(family, monkeypatch):
    from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction

    def refuse(*arguments, **options):
        raise RuntimeError("PassManager::run failed")

    def run_uncached(self, *arguments, run=GluonJITFunction.run, **options):
        self.device_caches.clear()
        return run(self, *arguments, **options)

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(GluonASTSource, "make_ir", refuse)
    monkeypatch.setattr(GluonJITFunction, "run", run_uncached)
    warns_once_and_takes_triton(family, "cuda", "PassManager")


def test_a_forced_tier_and_a_full_gpu_raise(hopper_raises):
    run = seeded(SMALL["fp4.linear"], torch.device("cpu")).runner()
    hopper_raises(AttributeError("renamed"))
    with nibtile.use_tier("hopper"), pytest.raises(BuildError, match="AttributeError: renamed"):
        run()
    hopper_raises(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        run()
    assert not tiers.unbuilt


@pytest.mark.parametrize("error", [TimeoutError(), RuntimeError("the deadline has passed"), AttributeError()])
def test_an_exception_that_is_not_a_builds_costs_no_tier(error, hopper_raises):
    run = seeded(SMALL["fp4.linear"], torch.device("cpu")).runner()
    hopper_raises(error, at_import=False)
    with pytest.raises(type(error)) as raised:
        run()
    assert raised.value is error
    assert not tiers.unbuilt
