"""The `mma.sync` GEMM's schedules, and its two ways on a GPU. An H100 runs them too, with PDL."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.weights import random_weight
from nibtile.audit.launches import launches_of
from nibtile.audit.trials import fp4 as trials
from nibtile.fp4 import reference
from nibtile.fp4.tiers.ampere.heuristics import EXPERT_TILINGS, TILINGS, Schedule, cublas_rows, gemm_schedule
from nibtile.runtime.device import gpu_of

pytest.importorskip("triton")
from nibtile.fp4.tiers.ampere import cublas, ops
from tests.support.offline import GPUS

CUDA = torch.device("cuda", 0)


@pytest.fixture
def on_the_ampere_tier():
    with nibtile.use_tier("ampere"):
        yield


@pytest.mark.parametrize("tiling", TILINGS + EXPERT_TILINGS, ids=str)
def test_an_sm_of_100_kib_holds_its_ctas(tiling):
    assert tiling.resident * (tiling.stages * tiling.stage_bytes + 128 + 1024) <= 100 * 1024
    assert tiling.resident * tiling.warps * 32 * tiling.registers <= 2**16


@given(st.sampled_from(["sm_80", "sm_89"]), st.integers(1, 9000), st.integers(1, 200_000), st.integers(1, 4000))
def test_every_cta_of_a_schedule_is_resident_and_has_work(arch, m, n, blocks):
    tiling, ctas, splits, _ = gemm_schedule(GPUS[arch], m, n, 16 * blocks)
    tiles = math.ceil(m / tiling.block_m) * math.ceil(n / tiling.block_n)
    assert 0 < ctas <= min(tiling.resident * GPUS[arch].num_sms, tiles * splits)
    assert splits <= math.ceil(16 * blocks / tiling.block_k)


def test_choices_follow_the_facts():
    a100 = GPUS["sm_80"]
    assert cublas_rows(replace(a100, bandwidth=a100.bandwidth / 2)) == pytest.approx(2 * cublas_rows(a100))
    assert 1500 < cublas_rows(a100) < 2500 < 20_000 < cublas_rows(GPUS["sm_89"])
    assert gemm_schedule(replace(a100, num_sms=28), 1, 8192, 4096).ctas <= 56 < gemm_schedule(a100, 1, 8192, 4096).ctas


@pytest.mark.gpu(tier="any")
@pytest.mark.usefixtures("on_the_ampere_tier")
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_each_tiling_split_in_any_way(tiling, monkeypatch):
    trial = trials.linear(CUDA, 2 * tiling.block_m + 3, 2 * tiling.block_n + 20, 2064, bias=True)
    expected, results = trial.expected(), {}
    for ctas, splits, polls in (2, 1, 128), (7, 3, 128), (7, 3, 1), (27, 3, 128):
        monkeypatch.setattr(ops, "gemm_schedule", lambda *sizes, given=(ctas, splits, polls): Schedule(tiling, *given))
        trial.hold(result := trial.runner()(), expected)
        assert torch.equal(results.setdefault(ctas, result[0]), result[0])


@pytest.mark.gpu(tier="any")
@pytest.mark.usefixtures("on_the_ampere_tier")
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_cublas_rounds_once_in_every_piece(format, monkeypatch):
    """Rounding the weight, or the sum before its scale or its bias, would add two fifths to the error."""
    monkeypatch.setattr(cublas, "PIECE_VALUES", 1024 * 288)
    trial = trials.linear_by_cublas(CUDA, 2104, 288, format=format)
    run, (expected,) = trial.runner(), trial.expected()
    assert [each.kernel.__name__ for each in launches_of(run)] == ["_dequantize_fragments_kernel"] * 3
    for _ in range(3):
        assert relative_error(run()[0], expected) <= 1.02 * relative_error(expected.bfloat16(), expected)
    ones = torch.ones(8, 8, device=CUDA)
    assert torch.equal(ones @ ones, 8 * ones)  # torch has its handle back as it was


@pytest.mark.gpu(tier="any")
@pytest.mark.usefixtures("on_the_ampere_tier")
def test_a_graph_replays_cublas_on_new_rows():
    weight = random_weight(264, 512, "nvfp4", CUDA)
    packed, x = fp4.pack(weight), torch.zeros(math.ceil(cublas_rows(gpu_of(CUDA))), 512, device=CUDA).bfloat16()
    fp4.linear(x, packed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fp4.linear(x, packed)
    x.normal_()
    graph.replay()
    assert relative_error(result, reference.linear(x, weight)) <= trials.LIMITS[x.dtype]
