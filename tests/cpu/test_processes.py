"""The cpu tier in a fresh process: its threads, its cache and its absence. As a program, this runs one function."""

import contextlib
import dataclasses
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error
from nibtile.fp4 import reference
from nibtile.runtime.cpu import host
from tests.support.helpers import run_python

pytestmark = pytest.mark.slow


def multiply(tier="cpu"):
    x, weight = torch.randn(1, 256).bfloat16(), fp4.quantize(torch.randn(512, 256), "mxfp4")
    assert nibtile.tier_of(fp4.linear, x, weight) == tier
    for _ in range(20):
        assert relative_error(fp4.linear(x, weight), reference.linear(x, weight)) <= 2**-8


def threads_now():
    return len(os.listdir("/proc/self/task"))


def with_threads_and_forks():
    torch.set_num_threads(1)
    multiply()
    alone, x, weight = threads_now(), torch.ones(1, 256).bfloat16(), fp4.quantize(torch.ones(512, 256), "mxfp4")
    torch.set_num_threads(3)
    before = threads_now()  # torch also sizes a pool of another kind
    fp4.linear(x, weight)
    assert threads_now() == before + 2 >= alone
    torch.ones(2**20).exp()
    assert threads_now() == before + 2, "torch has started threads of its own"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(multiply, ["cpu"] * 8))
    if (child := os.fork()) == 0:
        signal.alarm(60)
        multiply()
        fp4.linear(x.float(), weight)  # a new kernel
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.get_num_threads() == 3
    multiply()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with ThreadPoolExecutor(1) as pool:  # its three threads share one core
        pool.submit(multiply).result()


def counting_compilations():
    from nibtile.runtime.cpu import compiling

    compiled, compile = [], compiling.object_code
    compiling.object_code = lambda *args: compiled.append(args) or compile(*args)
    multiply()
    print(len(compiled))


def on_an_untried_instruction_set():
    """As on Arm, the first call of all starts the check."""
    (best,) = [each for each in host.INSTRUCTION_SETS if each.name == os.environ[host.VARIABLE]]
    host.INSTRUCTION_SETS = [dataclasses.replace(best, has_run=False)]
    multiply()
    assert "nibtile.audit.cpu_trial" in sys.modules


def without_llvmlite():
    sys.modules["llvmlite"] = None
    logging.getLogger("nibtile").addHandler(logging.StreamHandler(sys.stdout))
    multiply("torch")
    with contextlib.suppress(RuntimeError), nibtile.use_tier("cpu"):
        fp4.quantize(torch.ones(32), "mxfp4")
        print("a forced tier must raise")


def run(program, **environment):
    return run_python("-m", "tests.cpu.test_processes", program.__name__, **environment)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_it_shares_torchs_threads_and_survives_others_a_fork_and_one_core():
    run(with_threads_and_forks)


def test_later_processes_compile_only_what_is_damaged(tmp_path):
    settings = {"NIBTILE_CACHE_DIR": str(tmp_path / "new")}
    assert int(run(counting_compilations, **settings)) > 3
    assert int(run(counting_compilations, **settings)) == 0
    for path in (tmp_path / "new").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert int(run(counting_compilations, **settings)) > 3


def test_the_first_call_checks_an_untried_instruction_set(tmp_path):
    run(on_an_untried_instruction_set, NIBTILE_CACHE_DIR=str(tmp_path), NIBTILE_CPU_ISA=host.instruction_set().name)


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert int(run(counting_compilations, NIBTILE_CACHE_DIR=str(tmp_path / "file" / "below"))) > 3


def test_without_the_compiler_one_line_says_how_to_get_it():
    (line,) = run(without_llvmlite).splitlines()
    assert "slow torch tier" in line
    assert "pip install llvmlite" in line


if __name__ == "__main__":
    globals()[sys.argv[1]]()
