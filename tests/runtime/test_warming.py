"""`warm_up` gives right results, and leaves nothing to compile. As a program, this starts with no kernel loaded."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import nibtile
from nibtile.audit.table import SMALL
from nibtile.audit.trial import seeded
from nibtile.runtime import dry_run
from tests.support.helpers import run_python

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_any_code_runs_inside_and_an_error_ends_it(monkeypatch):
    """The queue only listens, so the results inside cannot have come from a kernel."""
    compiling, heard = pytest.importorskip("nibtile.runtime.kernels.compiling"), []
    queue = SimpleNamespace(add=lambda call: heard.append(call.kernel.__name__), finish=lambda: heard.append("end"))
    trial = seeded(SMALL["gdn.gated_rms_norm, backward"], DEVICE)
    monkeypatch.setattr(compiling, "_DeviceQueue", lambda index: queue)

    def fail_inside():
        with monkeypatch.context() as patch, ExitStack() as stack:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            stack.enter_context(nibtile.warm_up())
            patch.undo()
            trial.hold(trial.runner()(), trial.expected())
            raise KeyError

    with nibtile.use_tier("triton"):
        with pytest.raises(KeyError):
            fail_inside()
        assert dry_run.state.listener is None
        trial.hold(trial.runner()(), trial.expected())
    assert heard == ["_gated_norm_kernel", "_norm_backward_kernel", "end"]


@pytest.mark.gpu
@pytest.mark.slow
def test_nothing_compiles_afterwards():
    during, after = map(int, run_python("-m", "tests.runtime.test_warming").split()[-2:])
    assert during >= 30
    assert after == 0


if __name__ == "__main__":
    import triton

    trials, compiled = [seeded(make, DEVICE) for make in SMALL.values()], []
    triton.knobs.compilation.listener = lambda **facts: compiled.append(facts["src"].name)  # it hears cache hits too
    with nibtile.warm_up():
        for trial in trials:
            trial.hold(trial.runner()(), trial.expected())
    during = len(compiled)
    for trial in trials:
        trial.hold(trial.runner()(), trial.expected())
    print(compiled[during:], during, len(compiled) - during)
