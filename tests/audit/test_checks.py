"""The audit's checks fail when they should, and its processes outlive their jobs' faults."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from nibtile.audit import large, promises, races, sanitizer, workers
from nibtile.audit.comparing import Fault, relative_error
from nibtile.audit.jobs import Job
from nibtile.audit.table import TABLE
from nibtile.audit.trial import Trial, worst_error
from nibtile.audit.workers import Outcome
from nibtile.cli import main
from tests.support.helpers import ROOT

CPU = torch.device("cpu")


def trial_of(operator, device, **more):
    return Trial(
        operator, lambda x, **others: x.double(), {"x": torch.randn(5, 64, device=device), **more}, 0, {"x": 0}
    )


def test_a_nan_or_a_wrong_infinity_is_never_within_a_limit():
    right = torch.tensor([1.0, -torch.inf])
    assert relative_error(right, right) == 0
    for wrong in [1.0, torch.inf], [1.0, 0.0], [torch.nan, -torch.inf], [2.0, -torch.inf]:
        assert not worst_error([right, torch.tensor(wrong), right], [right] * 3) < 1


def test_a_write_past_a_tensor_is_found():
    def careless(x, slots):
        if (slots > 5).any():
            x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
        return x

    with pytest.raises(Fault, match="wrote outside"):
        promises.hostile_indices(partial(trial_of, careless, slots=torch.arange(5)), CPU)


def test_an_offset_of_32_bits_is_found():
    def narrow(x):
        offsets = [row * x.stride(0) % 2**31 for row in range(len(x))]
        return torch.stack([x.as_strided(x.shape[1:], x.stride()[1:], each) for each in offsets])

    with pytest.raises(Fault, match="the error is"):
        large.far_arguments(partial(trial_of, narrow), CPU)


@pytest.mark.gpu
def test_scratch_that_streams_or_graphs_share_is_found():
    device = torch.device("cuda", 0)
    calls = torch.zeros((), device=device)

    def drifting(x):
        return x + (calls.add_(1) > 3)

    for check, make in (
        (promises.repeats, partial(trial_of, drifting)),
        (promises.graphs, [partial(trial_of, drifting)]),
    ):
        calls.zero_()
        with pytest.raises(Fault, match="other bits"):
            check(make, device)


@pytest.mark.parametrize(
    ("printed", "is_clean"),
    [
        ("calls under the sanitizer: 7\n========= ERROR SUMMARY: 0 errors", True),
        ("calls under the sanitizer: 7\n========= ERROR SUMMARY: 3 errors", False),
        ("Traceback\n========= ERROR SUMMARY: 0 errors", False),
        ("calls under the sanitizer: 7\n", False),
    ],
)
def test_the_sanitizers_verdict(printed, is_clean):
    if is_clean:
        assert sanitizer.judge(printed) == 7
    else:
        with pytest.raises(Fault):
            sanitizer.judge(printed)


def line_of(path, text):
    source = (ROOT / "src/nibtile" / path).read_text(encoding="utf-8")
    return source[: source.index(text)].count("\n") + 1


def is_explained(*accesses):
    """Each is a kind, and then a file and a line if racecheck names them."""
    first, *others = (
        f"{kind} access at kernel+0x1b0" + (" in {}:{}".format(*place) if place else "") for kind, *place in accesses
    )
    report = f"Race reported between {first}" + "".join(f"\n===  and {each} [9 hazards]" for each in others)
    try:
        return sanitizer.judge(f"{report}\ncalls under the sanitizer: 7\nRACECHECK SUMMARY: 1 hazard displayed") == 7
    except Fault:
        return False


@pytest.mark.parametrize(
    ("path", "text", "named", "expected"),
    [
        ("mla/tiers/hopper/producer.py", "job.store(as_vector(job", "producer.py", True),
        ("mla/tiers/hopper/producer.py", "job.store(as_vector((0", "kernel.py", True),
        ("mla/tiers/hopper/expanded/producer.py", "job.store(as_vector((0", "attention.py", True),
        ("mla/tiers/hopper/expanded/producer.py", "present.index(stage).store", "producer.py", True),
        ("mla/tiers/hopper/producer.py", "has_tile.store", "kernel.py", True),
        ("mla/tiers/hopper/wide.py", "rescale.store", "wide.py", True),
        ("mla/tiers/hopper/scorer.py", "scores.index(HALF).store", "scorer.py", True),
        ("fp4/tiers/hopper/one_wave_gemm.py", "sums.store", "one_wave_gemm.py", True),
        ("fp4/tiers/hopper/one_wave_gemm.py", "lines.store", "one_wave_gemm.py", False),
        ("mla/tiers/hopper/wide.py", "staging.store", "wide.py", False),
    ],
)
def test_a_read_with_no_line_is_judged_by_its_buffer(path, text, named, expected):
    write = "Write", named, line_of(path, text)
    assert is_explained(["Read"], write) == is_explained(write, ["Read"]) == expected
    assert not is_explained(write, ["Read"], write)
    assert not is_explained(["Read"], ["Write"])


def test_only_a_reductions_own_writes_may_race():
    standard = pytest.importorskip("triton.language.standard")
    source = Path(standard.__file__).read_text(encoding="utf-8")
    in_sum = "Write", "standard.py", source[: source.index("core.reduce(input, axis, _sum_combine")].count("\n") + 1
    first, second, other = (
        ("Write", "recurrence.py", line_of("gdn/tiers/triton/recurrence.py", text))
        for text in ("overlap, of_query, of_key =", "answer, recalled =", "update =")
    )
    assert is_explained(in_sum, in_sum)
    assert is_explained(first, first, first)
    for pair in (first, second), (other, other), (first, ("Read", *first[1:])), (["Write"], ["Write"]):
        assert not is_explained(*pair)
    two_stores = (f"Write access at kernel+{address} in recurrence.py:{first[2]}" for address in ("0x10", "0x20"))
    assert not races.is_explained("\n".join(two_stores))


def test_only_the_explained_reads_may_race():
    line = line_of("mla/tiers/hopper/storage.py", "q_smem.job.load(")
    known, other, write = ("Read", "storage.py", line), ("Read", "storage.py", line - 20), ("Write", "storage.py", line)
    assert is_explained(known, write, write)
    assert is_explained(write, known)
    for accesses in (other, write), (write, write), (write, known, other), (write, known, write):
        assert not is_explained(*accesses)


@pytest.mark.parametrize("buffer", ["sums", "lines"])
def test_of_the_one_wave_gemms_reads_only_that_of_the_sums_may_race(buffer):
    write, read = (
        (kind, "one_wave_gemm.py", line_of("fp4/tiers/hopper/one_wave_gemm.py", f"{buffer}.{method}("))
        for kind, method in [("Write", "store"), ("Read", "load")]
    )
    assert is_explained(write, read) == (buffer == "sums")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(sanitizer.find_sanitizer() is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize(("tool", "report"), [("memcheck", "Invalid __global__ read"), ("racecheck", "Race reported")])
def test_the_sanitizer_sees_a_faulty_kernel(tool, report, monkeypatch):
    monkeypatch.chdir(ROOT)
    printed = sanitizer.watch(tool, "tests.support.faulty_kernels", tool)
    assert report in printed
    with pytest.raises(Fault, match="the sanitizer reports"):
        sanitizer.judge(f"calls under the sanitizer: 1\n{printed}")


def run_out_of_memory(device):
    raise torch.OutOfMemoryError


def die(device):
    os._exit(1)


def hold(name, device, limit=None):
    trial = TABLE[name](device)
    replace(trial, limit=trial.limit if limit is None else limit).hold(trial.runner()(), trial.expected())
    return 1


@pytest.mark.slow
def test_a_job_that_fails_or_dies_stops_no_other():
    runs = die, partial(hold, "mla.merge", limit=0), run_out_of_memory, partial(hold, "mla.merge")
    outcomes = list(workers.outcomes_of([Job("sweep", "", "torch", run) for run in runs], CPU, 1, 8))
    assert [(each.state, each.calls) for each in outcomes] == [
        ("failed", 0),
        ("failed", 0),
        ("passed", 1),
        ("skipped", 0),
    ]
    assert "died" in outcomes[0].reason
    assert "the error is" in outcomes[1].reason


def leave_pid(folder, device):
    (folder / str(os.getpid())).touch()
    return 1


def launch_only_alone(folder, device):
    others = {int(each.name) for each in folder.iterdir()} - {os.getpid()}
    leave_pid(folder, device)
    if not others or any(map(is_alive, others)):
        raise RuntimeError("Triton Error [CUDA]: out of memory")
    return 1


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.slow
def test_a_launch_that_lacks_memory_is_tried_with_no_other_process(tmp_path):
    jobs = [Job("large", "", "torch", partial(run, tmp_path)) for run in (leave_pid, launch_only_alone)]
    assert [each.state for each in workers.outcomes_of(jobs, CPU, 2, 8)] == ["passed", "passed"]


def test_without_a_gpu_the_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["audit"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("options", [["--jobs", "0"], ["--only", "all"], ["--seed", "x"]])
def test_bad_options(options, capsys):
    assert main(["audit", *options]) == 2
    assert options[0] in capsys.readouterr().err


@pytest.mark.parametrize("state", ["passed", "failed"])
def test_only_takes_several_checks_and_a_failure_sets_the_status(state, monkeypatch, capsys):
    pytest.importorskip("triton")
    command = sys.modules["nibtile.cli.audit"]
    jobs = [Job(check, "a label", "triton", None) for check in ("sweep", "graphs", "large")]
    for name, result in ("is_available", True), ("get_device_name", "a GPU"), ("mem_get_info", (2**36, 2**36)):
        monkeypatch.setattr(torch.cuda, name, lambda *args, result=result: result)
    monkeypatch.setattr(command, "best_tier", lambda *args: "triton")
    monkeypatch.setattr(command, "jobs_of", lambda *args: jobs)
    monkeypatch.setattr(command, "outcomes_of", lambda jobs, *args: [Outcome(each, state, 1234) for each in jobs])
    assert main(["audit", "--only", "large", "sweep", "--seed", "-1"]) == (state == "failed")
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [[check, "1,234", str(int(state == "failed"))] for check in ("sweep", "large")]
