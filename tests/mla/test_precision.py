"""Attention at the edges of float32, and how much of bf16's precision a split call keeps."""

import pytest
import torch

from nibtile import mla
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.caches import FULL, LIMITS, in_fp8, problem
from nibtile.mla import reference
from tests.support.caches import check

pytestmark = pytest.mark.gluon_too
# With a scale on top, fp16 reaches the same scores. 2^26 lies between the second and the third.
GAINS = [1e4, 2e6, 3e7, 1e12, 1e25]


def with_huge_scores(arguments, gain, sign):
    """Each row's scores are far enough apart for float32 to order them, and one key stands twice at the top."""
    keys = arguments["rope_cache"].shape[1]
    for name in ("q_latent", "q_rope"):
        arguments[name].zero_()
    ranks = torch.randperm(keys).clamp(max=keys - 2)
    arguments["rope_cache"][..., 0], arguments["rope_cache"][..., 1] = ranks // 64 + sign * 64, ranks % 64
    arguments["q_rope"][..., 0] = 1 + torch.rand(arguments["q_rope"].shape[:-1])
    arguments["q_rope"][..., 1] = 2.0**-6
    return arguments | {"scale": gain / 97}


def hold(results, expected):
    assert relative_error(results[0], expected[0]) <= LIMITS[results[0].dtype]
    torch.testing.assert_close(results[1].double(), expected[1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_huge_scores(device, heads, dtype):
    if device.type == "cpu" and (heads, dtype) != (16, torch.bfloat16):
        pytest.skip("the others matter only to a GPU's kernels")
    for gain in GAINS:
        for sign in 1, -1:
            arguments = problem(device, [300, 64], 1, heads, page_size=None, dtype=dtype, capacity=300)
            arguments = with_huge_scores(arguments, gain, sign)
            hold(mla.attention(**arguments, return_lse=True), reference.attention(**arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_huge_scores_in_a_prompt(dtype):
    for gain in GAINS:
        for sign in 1, -1:
            arguments = problem("cuda", [1024], 1024, 2, FULL, None, dtype, capacity=1024)
            arguments = with_huge_scores(arguments, gain, sign)
            weight = torch.randn(2, 256, 512, device="cuda").to(dtype) / 23
            arguments |= {"q_nope": arguments.pop("q_latent")[..., :128], "kv_b_weight": weight}
            hold(mla.prefill(**arguments, return_lse=True), reference.prefill(**arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "fp8"), [(16, False), (32, False), (128, False), (16, True), (128, True)])
def test_huge_queries_pick_one_key(heads, fp8):
    arguments = problem("cuda", [3000, 700], 1, heads, FULL, 64)
    arguments = in_fp8(arguments) if fp8 else arguments
    for name in ("q_latent", "q_rope"):
        arguments[name].mul_(1e12)
    hold(mla.attention(**arguments, return_lse=True), reference.attention(**arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize(("batch", "length"), [(2, 8192), (64, 2000)])
def test_split_keys_cost_no_precision(heads, batch, length):
    """On such inputs, FlashMLA's own test holds its cosine distance from the rounded definition below 5e-6.

    Rounding the result to bf16 errs by 1.66e-3, and the weights add a little. A second rounding would make it 2.3e-3.
    """
    arguments = problem("cuda", torch.randint(length // 2, length, (batch,)).tolist(), 1, heads, FULL, 64)
    for name in ("q_latent", "q_rope", "latent_cache", "rope_cache"):
        arguments[name].div_(10)
    arguments["scale"] = 576**-0.5
    found, expected = mla.attention(**arguments).double(), reference.attention(**arguments)[0]
    rounded = expected.bfloat16().double()
    assert 1 - 2 * (found * rounded).sum() / (found.square() + rounded.square()).sum() < 5e-6
    assert relative_error(found, expected) < 2.1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_small_features_beside_a_massive_one(heads):
    arguments = problem("cuda", [3000], 1, heads, page_size=64)
    arguments["latent_cache"][..., 5], arguments["q_latent"][..., 5] = 2.0**20, 0
    found, expected = check(arguments)[0], reference.attention(**arguments)[0]
    assert relative_error(found[..., 6:], expected[..., 6:]) <= LIMITS[torch.bfloat16]
