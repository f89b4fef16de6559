"""The kernel for GPUs with FP4 units, with each one's tiles, run wherever `dot_scaled` is emulated."""

from dataclasses import replace

import pytest
import torch

import nibtile
from nibtile import compat, fp4
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_weight
from nibtile.fp4 import layouts, reference

triton = pytest.importorskip("triton")
from nibtile.fp4.tiers.triton import ops  # noqa: E402
from tests.support.offline import GPUS  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow
KINDS = [("sm_100", "nvfp4"), ("sm_100", "mxfp4"), ("sm_120", "nvfp4"), ("sm_120", "mxfp4"), ("gfx950", "mxfp4")]


@pytest.fixture
def pretend(monkeypatch):
    """Takes another GPU's rules. Returns the list of launches of its kernel."""

    def as_on(arch, format=None):
        old = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)
        if format == "nvfp4" and DEVICE == "cuda" and old and torch.cuda.get_device_capability() < (10, 0):
            pytest.skip("this Triton cannot emulate NVFP4 on this GPU")
        launches, launch = [], ops.scaled_gemm

        def launch_here(*args):  # emulation takes more shared memory
            launches.append(args[-1])
            launch(*args[:-1], replace(args[-1], stages=1))

        monkeypatch.setattr(ops, "gpu_of", lambda device: GPUS[arch])
        monkeypatch.setattr(ops, "scaled_gemm", launch_here)
        return launches

    with nibtile.use_tier("triton"):
        yield as_on


@pytest.mark.parametrize(("arch", "format"), KINDS)
@pytest.mark.parametrize(("rows", "k"), [(5, 96), (40, 1056), (130, 1280), (520, 288)])
def test_matmul(pretend, arch, format, rows, k):
    launches = pretend(arch, format)
    a, b = (
        random_weight(rows, k, format, DEVICE, torch.rand(rows, device=DEVICE)),
        random_weight(300, k, format, DEVICE),
    )
    assert relative_error(fp4.matmul(a, b, out_dtype=torch.float32), reference.matmul(a, b)) <= 5e-6
    assert [config.splits > 1 for config in launches] == [k > 512]


@pytest.mark.parametrize(("arch", "format"), KINDS)
def test_linear_with_quantised_rows(pretend, arch, format):
    launches, weight = pretend(arch, format), random_weight(70, 320, format, DEVICE)
    x, bias = torch.randn(9, 320, device=DEVICE), torch.randn(70, device=DEVICE)
    expected = reference.linear(x, weight, bias, format)
    assert relative_error(fp4.linear(x, fp4.pack(weight), bias, activations=format), expected) <= 5e-6
    assert len(launches) == 1


@pytest.mark.parametrize("arch", ["sm_100", "sm_120", "gfx950"])
@pytest.mark.parametrize("rows", [4, 70])
def test_preshuffled_layouts(pretend, arch, rows):
    launches, weight = pretend(arch), random_weight(176, 576, "mxfp4", DEVICE)
    x = torch.randn(rows, 576, device=DEVICE).bfloat16()
    scales = layouts.to_aiter_scales(weight.scales)
    scales[layouts.to_aiter_scales(torch.ones_like(weight.scales)) == 0] = 0xFF
    result = compat.mxfp4_mm.custom_kernel((x, None, None, layouts.to_aiter_codes(weight.codes), scales))
    assert relative_error(result, reference.linear(x, weight, None, "mxfp4")) <= 2**-8
    assert len(launches) == 1


def gemm_error(rows, features, k, blocked=True, place=lambda c: c):
    a, b = ([random_weight(count, k, "nvfp4", DEVICE, None) for _ in range(2)] for count in (rows, features))
    codes = (torch.stack([each.codes for each in side]).permute(1, 2, 0) for side in (a, b))
    scales = [torch.stack([each.scales for each in side], -1) for side in (a, b)]
    if blocked:
        scales = (
            None,
            None,
            *(layouts.to_permuted(each).masked_fill(layouts.to_permuted(each) == 0, 0x7F) for each in scales),
        )
    c = place(torch.full((2, rows, features), torch.nan, dtype=torch.float16, device=DEVICE).permute(1, 2, 0))
    compat.nvfp4_gemm.custom_kernel((*codes, *scales, c))
    return relative_error(c, torch.stack(list(map(reference.matmul, a, b)), -1))


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
@pytest.mark.parametrize(("rows", "features", "k"), [(20, 136, 576), (130, 144, 336)])
def test_blocked_scales_in_shapes_that_cublas_refuses(pretend, arch, rows, features, k):
    launches = pretend(arch, "nvfp4")
    assert gemm_error(rows, features, k) <= 2**-11
    assert len(launches) == 1


@pytest.mark.parametrize("blocked", [True, False])
@pytest.mark.parametrize("place", [lambda c: c, scattered], ids=["dense", "scattered"])
def test_other_shapes_go_to_torch(pretend, monkeypatch, blocked, place):
    """torch checks the arguments, on the meta device, and the definition stands in for cuBLAS."""
    launches, checked, calls = pretend("sm_100"), torch._scaled_mm, []

    def stand_in(a, b, a_scales, b_scales, *, out_dtype, out=None):
        calls.append(checked(*(each.to("meta") for each in (a, b, a_scales, b_scales)), out_dtype=out_dtype))
        operands = (
            fp4.FP4Tensor(codes, layouts.from_blocked(scales, len(codes), codes.shape[1] // 8), "nvfp4")
            for codes, scales in ((a, a_scales), (b.T, b_scales))
        )
        result = reference.matmul(*operands).to(out_dtype)
        return result if out is None else out.copy_(result)

    monkeypatch.setattr("nibtile.fp4.tiers.triton.cublas.scaled_mm", stand_in)
    assert gemm_error(130, 144, 320, blocked, place) <= 2**-11
    assert (len(calls), launches) == (2, [])
