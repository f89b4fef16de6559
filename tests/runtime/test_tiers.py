import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nibtile
from nibtile.runtime import tiers
from nibtile.runtime.device import Gpu
from tests.support.helpers import best_on_the_cpu, run_python


def taken(device):
    return nibtile.tier_of(nibtile.gdn.chunk_local_cumsum, torch.ones(1, 4, 1, device=device), chunk_size=16)


def test_a_cpu_takes_its_own_tier_where_that_has_a_kernel():
    assert nibtile.tier_of(nibtile.fp4.quantize, torch.ones(32), "mxfp4") == best_on_the_cpu()
    assert taken("cpu") == "torch"
    assert list(taken("cpu").declined) == ["hopper", "ampere", "triton", "cpu"]
    assert taken("cpu").declined["hopper"] == "it needs an sm_90 GPU"
    with nibtile.use_tier("torch"):
        assert json.dumps(taken("cpu")) == '"torch"'


@pytest.mark.slow
def test_a_tier_says_why_it_declines():
    """On an H100 that is not there."""
    pytest.importorskip("triton")
    assert json.loads(run_python("-m", "tests.support.dry_runs", "reasons").splitlines()[-1]) == {
        "bf16 rows": ["hopper", {}],
        "float32 rows": ["triton", {"hopper": "x is float32"}],
        "a plain weight": [
            "triton",
            {"hopper": "the weight is not packed, and with so few rows the triton tier is faster"},
        ],
        "a narrow cache": ["triton", {"hopper": "it needs L of 128 (not FP8), 256 or 512, and R of 0, 32 or 64"}],
        "an fp16 rule": ["triton", {"hopper": "it needs bf16"}],
        "a solve": ["triton", {"hopper": "it has no kernel for gdn.kkt"}],
        "forced": ["triton", {"hopper": "use_tier forces triton"}],
    }


@pytest.mark.gpu
def test_without_a_hopper_kernel_a_gpu_takes_the_triton_tier():
    assert taken("cuda") == "triton"


def test_forcing_nests_and_holds_for_one_thread():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with nibtile.use_tier("triton"):
        with nibtile.use_tier("torch"):
            assert taken(device) == "torch"
        assert taken(device) == "triton"
        with ThreadPoolExecutor() as pool:
            assert pool.submit(taken, "cpu").result() == "torch"
    assert taken("cpu") == "torch"


def test_a_forced_tier_that_cannot_run_raises():
    printed = run_python(
        "-c",
        "import torch, nibtile\n"
        "try:\n"
        "    with nibtile.use_tier('triton'): nibtile.fp4.quantize(torch.ones(32), 'mxfp4')\n"
        "except RuntimeError as error: print(error)",
    )
    assert printed.startswith("the triton tier cannot run on cpu")


def test_the_hopper_tier_needs_its_gpu():
    with pytest.raises(RuntimeError, match="hopper tier cannot run on cpu"), nibtile.use_tier("hopper"):
        taken("cpu")


@pytest.mark.parametrize(
    ("arch", "tier"),
    [
        ("sm_80", "ampere"),
        ("sm_89", "ampere"),
        ("sm_120", "ampere"),
        ("sm_90", "hopper"),
        ("sm_100", "triton"),
        ("gfx90a", "triton"),
    ],
)
def test_each_gpus_fastest_tier(monkeypatch, arch, tier):
    pytest.importorskip("triton")
    monkeypatch.setattr(tiers, "gpu_of", lambda device: Gpu(arch, 100, 65536))
    monkeypatch.setattr(tiers, "_obstacles", tiers._obstacles.__wrapped__)
    assert tiers.best_tier(torch.device("cuda", 0), "mla") == tier


def test_a_gpu_never_falls_back_in_silence(monkeypatch):
    monkeypatch.setattr(tiers, "gpu_of", lambda device: Gpu("sm_75", 40, 65536))
    with pytest.warns(RuntimeWarning, match="slow torch tier on cuda:99"):
        assert tiers.best_tier(torch.device("cuda", 99), "mla") == "torch"


def test_bad_arguments():
    with (
        pytest.raises(ValueError, match="name is 'cuda', but must be 'hopper', 'ampere', 'triton', 'cpu' or 'torch'"),
        nibtile.use_tier("cuda"),
    ):
        pass
    with pytest.raises(ValueError, match="ran no nibtile operator"):
        nibtile.tier_of(torch.ones, 3)


def test_what_tma_can_describe():
    pytest.importorskip("triton")
    from nibtile.runtime.kernels.gluon import tma_can_describe

    rows = torch.zeros(4, 64, dtype=torch.bfloat16)
    far = torch.empty_strided((2, 8), (2**39, 1), dtype=torch.bfloat16, device="meta")
    many = torch.empty(2**31, 8, dtype=torch.bfloat16, device="meta")
    assert all(map(tma_can_describe, [rows, rows[1:, 8:20], many[1:]]))
    refused = rows[:, 4:], rows.view(-1, 4), rows[:, ::2], rows[:1].expand(4, 64), rows[:0], rows[:, :0], far, many
    assert not any(map(tma_can_describe, refused))
