"""An exception at any line of a call reaches the caller as it is, and leaves later calls right and as fast."""

import gc
import itertools
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import nibtile
from nibtile.audit.comparing import same_bits
from nibtile.audit.table import TABLE
from nibtile.audit.trial import seeded
from nibtile.runtime import building, dry_run, plans, tiers, torch_internals
from tests.support.helpers import needs_the_cpu_tier, run_python

SOURCE = str(Path(nibtile.__file__).parent)
# Every way in which kernels or programs hand results to each other, and a decode step.
ON_A_GPU = [
    "mla.attention, 16 heads",
    "mla.attention, 128 heads",
    "mla.prefill, packed",
    "fp4.linear, deep",
    "fp4.moe",
    "gdn.chunk_gated_delta_rule, overlapped",
    "gdn.chunk_kda, overlapped",
    "gdn.fused_recurrent_gated_delta_rule",
]


class Deadline(RuntimeError):
    """Of the type that a compiler raises, so that nothing can tell them apart by that."""


def cut_short(call, line):
    """Raise before the library's line number `line` of the call. Returns whether the call had that many."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise Deadline
        return trace if frame.f_code.co_filename.startswith((SOURCE, "<nibtile plan>")) else None

    before = sys.gettrace()
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # a tracer can raise where `with` is about to restore it
        sys.settrace(trace)
        try:
            call()
        except Deadline:
            return True
        finally:
            sys.settrace(before)
    assert next(lines) <= line, f"the exception at line {line} was swallowed"
    return False


def interrupt_everywhere(name, device, calls_before=0, step=1):
    first, second = (seeded(TABLE[name], torch.device(device), seed).runner() for seed in (1, 2))
    first(), second()
    tier, expected = nibtile.tier_of(second), [each.cpu() for each in second()]
    for line in itertools.count(1, step):
        plans.forget()
        for _ in range(calls_before):
            first()
        if not cut_short(first, line):
            break
        assert not torch_internals.is_observed(), line
        gc.collect(0)  # frees the call's workspace, for the next to take
        if device == "cuda":
            torch.cuda._sleep(500_000)  # as in a model, the host is ahead of the GPU
        assert all(same_bits(found.cpu(), each) for found, each in zip(second(), expected, strict=True)), line
    assert line > 10
    assert nibtile.tier_of(second) == tier


@pytest.mark.parametrize("name", ["mla.attention", "fp4.linear", "gdn.fused_recurrent_gated_delta_rule"])
@pytest.mark.usefixtures("on_the_torch_tier")
def test_on_the_torch_tier(name):
    interrupt_everywhere(name, "cpu", step=7)


@pytest.mark.parametrize("name", ["mla.attention", "fp4.linear"])
@pytest.mark.parametrize("calls_before", [0, 2], ids=["in full", "replayed"])
def test_on_the_cpu_tier(name, calls_before):
    needs_the_cpu_tier()
    interrupt_everywhere(name, "cpu", calls_before, step=[7, 0, 1][calls_before])


@pytest.mark.gpu
@pytest.mark.unpoisoned
@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize("calls_before", [0, 1, 2], ids=["in full", "recorded", "replayed"])
def test_on_a_gpu(name, calls_before):
    interrupt_everywhere(name, "cuda", calls_before, step=[3, 17, 1][calls_before])


@pytest.mark.slow
def test_while_a_call_is_recorded(monkeypatch):
    launch = pytest.importorskip("nibtile.runtime.kernels.launch")

    def untraced(call, through_triton=launch._through_triton):  # the interpreter would wrap the exception
        trace = sys.gettrace()
        sys.settrace(None)
        compiled = through_triton(call)
        sys.settrace(trace)
        return compiled

    monkeypatch.setattr(launch, "_through_triton", untraced)
    with nibtile.use_tier("triton"):
        interrupt_everywhere("gdn.gated_rms_norm", "cuda" if torch.cuda.is_available() else "cpu", 1, step=3)


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_in_a_first_call_with_a_dry_run():
    from nibtile.runtime.kernels.compiling import precompiled

    ones = torch.ones(1, device="cuda")
    for line in itertools.count(1):
        if not cut_short(lambda: precompiled(len)(lambda pair: nibtile.gdn.gated_rms_norm(*pair))((ones, ones)), line):
            break
        assert dry_run.state.listener is None


@pytest.mark.gpu(tier="hopper")
@pytest.mark.unpoisoned
def test_a_merge_that_fails_to_launch(monkeypatch):
    """The attention kernel's flags stay raised, in the workspace that the next call gets."""

    from nibtile.runtime.kernels import launch

    def fail_to_merge(call, through_triton=launch._through_triton):
        if "merge" in call.kernel.__name__:
            raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")
        return through_triton(call)

    first, second = (seeded(TABLE[ON_A_GPU[0]], torch.device("cuda"), seed).runner() for seed in (1, 2))
    expected = second()[0].cpu()
    for _ in range(50):
        with monkeypatch.context() as patch:
            patch.setattr(launch, "_through_triton", fail_to_merge)
            with pytest.raises(RuntimeError, match="too many resources"):
                first()
        gc.collect(0)
        torch.cuda._sleep(1_000_000)
        assert same_bits(second()[0].cpu(), expected)
    assert not tiers.unbuilt


def raise_deadline(*_):
    raise Deadline


def test_a_signal_handlers_exception_during_a_build():
    """The job would take it for a compiler's error, as Triton does."""
    released, main = threading.Event(), threading.main_thread().ident

    def job():
        try:
            signal.pthread_kill(main, signal.SIGUSR1)
            released.wait(60)
        except Exception as error:
            raise SyntaxError from error

    if threading.get_ident() != main:
        pytest.skip("only the main thread takes signals")
    before = signal.signal(signal.SIGUSR1, raise_deadline)
    try:
        with pytest.raises(Deadline):
            building.build(job)
    finally:
        released.set()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.gpu(tier="hopper")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp4.linear, deep", "gdn.chunk_gated_delta_rule"])
def test_a_deadline_while_a_kernel_compiles(name, tmp_path):
    run_python(
        "-W", "error::RuntimeWarning", "-m", "tests.runtime.test_interruptions", name, TRITON_CACHE_DIR=str(tmp_path)
    )


if __name__ == "__main__":
    import triton.compiler.code_generator as generator

    def slow_visit(self, node, visit=generator.CodeGenerator.visit_While):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        generator.CodeGenerator.visit_While = visit
        time.sleep(0.1)
        return visit(self, node)

    trial = seeded(TABLE[sys.argv[1]], torch.device("cuda"))
    run, generator.CodeGenerator.visit_While = trial.runner(), slow_visit
    signal.signal(signal.SIGUSR1, raise_deadline)
    with pytest.raises(Deadline):
        run()
    assert nibtile.tier_of(run) == "hopper"
    trial.hold(run(), trial.expected())
