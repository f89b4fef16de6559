"""First calls in a fresh process, as servers make them. As a program, this runs one function of this file."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nibtile
from nibtile.audit.table import TABLE
from nibtile.audit.trial import seeded
from tests.support.helpers import run_python

pytestmark = [pytest.mark.gpu(tier="hopper"), pytest.mark.slow]
# All but the last encode TMA descriptors.
NAMES = ["fp4.linear, 300 rows", "mla.prefill, packed", "mla.attention, 128 heads", "gdn.chunk_gated_delta_rule"]


def trials():
    return [(trial, trial.runner()) for trial in (seeded(TABLE[name], torch.device("cuda")) for name in NAMES)]


def on_new_threads():
    """The first call of all, and then repeated ones, whose memory is at hand so that nothing calls CUDA before them."""
    for trial, run in trials():
        for _ in range(3):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(nibtile.tier_of, run).result() == "hopper"
        trial.hold(run(), trial.expected())
    print("done")


def after_the_main_thread():
    def serve():
        threading.main_thread().join()
        assert [nibtile.tier_of(run) for _, run in made] == ["hopper"] * len(NAMES)
        print("done")

    made = trials()
    threading.Thread(target=serve).start()


def in_a_graph():
    for trial, run in trials():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run()
        graph.replay()
        trial.hold(results, trial.expected())
        run()
    print("done")


@pytest.mark.parametrize(
    ("program", "allocator"),
    [
        (on_new_threads, "native"),
        (after_the_main_thread, "native"),
        (in_a_graph, "native"),
        (in_a_graph, "cudaMallocAsync"),
    ],
)
def test_the_process_keeps_its_tier_and_ends_cleanly(program, allocator):
    line = "-W", "error::RuntimeWarning", "-m", "tests.runtime.test_processes", program.__name__
    assert run_python(*line, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}").split() == ["done"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
