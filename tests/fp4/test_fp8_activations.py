import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nibtile
from nibtile import fp4, nn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.audit.trials.fp4 import FP8_EXPERT_LIMIT, FP8_SUM_LIMIT
from nibtile.fp4 import reference
from tests.support.helpers import FLOATS
from tests.support.weights import EXPERT_KINDS, in_fragments

pytestmark = pytest.mark.gluon_too
formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def linear(x, weight, bias=None, packing=fp4.pack):
    return fp4.linear(x, packing(weight), bias, activations="fp8")


def check(x, weight, bias=None, packing=fp4.pack):
    result = linear(x, weight, bias, packing)
    assert result.dtype == x.dtype
    limit = max(torch.finfo(x.dtype).eps / 2, FP8_SUM_LIMIT)
    assert relative_error(result, reference.linear(x, weight, bias, "fp8")) <= limit


def every_code_under_every_scale(format, largest):
    """Row r has all scale bytes up to `largest[r]`, of which MXFP4 takes the top 24."""
    steps = torch.arange(127 if format == "nvfp4" else 24)
    scales = (torch.tensor(largest)[:, None] - steps).clamp(min=0).byte()
    codes = (torch.arange(0, 16, 2) + 16 * torch.arange(1, 16, 2)).byte()
    return fp4.FP4Tensor(codes.repeat(len(largest), len(steps) * (1 + (format == "mxfp4"))), scales, format)


@formats
def test_weights_round_as_defined(device, format):
    """Each result is one product, so a wrong code would show by at least 6%."""
    largest = [0, 1, 2, 5, 8, 23, *range(56, 64), 126] if format == "nvfp4" else [30, 60, 127, 200, 240]
    weight = every_code_under_every_scale(format, largest)
    if format == "nvfp4":
        weight.scales[:, 1::3] |= 128
    result = linear(torch.eye(weight.shape[1], device=device), weight.to(device))
    torch.testing.assert_close(result.T.double().cpu(), reference.fp8_weight(weight), rtol=1e-6, atol=0)


def test_mxfp4_is_exact_for_scales_within_2_to_the_14_of_a_rows_largest():
    weight = every_code_under_every_scale("mxfp4", [30, 127, 250])
    is_exact = (reference.fp8_weight(weight) == reference.dequantize(weight)).view(3, 24, 32).all(2)
    assert is_exact[:, :15].all()
    assert not is_exact[:, 15:].any()


def test_nvfp4_loses_little():
    weight = fp4.quantize(torch.randn(64, 1024), "nvfp4")
    assert 0.01 < relative_error(reference.fp8_weight(weight), reference.dequantize(weight)) < 0.016


@pytest.mark.parametrize("dtype", FLOATS)
def test_rows_round_as_torch_does(device, dtype):
    """The first row has ties, and the second values that are subnormal in E4M3."""
    x = torch.randn(6, 128) * torch.tensor([1, 1, 1e-3, 1, 50, 0])[:, None]
    x[0], x[1] = torch.arange(128) / 4, torch.logspace(-4, 2, 128)
    x = x.to(dtype)
    x[0, 0] = -448
    scale = (x.float().abs().amax(1, keepdim=True) / torch.tensor(448.0)).clamp(min=2.0**-118)
    expected = (x.float() * (1 / scale)).to(torch.float8_e4m3fn).double() * scale
    assert torch.equal(reference.fp8_rows(x), expected)
    result = linear(x.to(device), fp4.quantize(torch.eye(128, device=device), "mxfp4"))
    torch.testing.assert_close(result.cpu(), expected.to(dtype), rtol=torch.finfo(dtype).eps * 2, atol=0)


@formats
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (40, torch.float16), (70, torch.float32)])
def test_products(device, format, rows, dtype):
    weight = random_weight(75, 352, format, device, torch.rand(75, device=device) + 0.1)
    x = torch.randn(rows, 352) * torch.logspace(-2, 0, rows)[:, None]
    check(x.to(device, dtype), weight, torch.randn(75, device=device))


@pytest.mark.parametrize("packing", [lambda weight: weight, in_fragments], ids=["plain", "fragments"])
def test_views_and_rows_longer_than_a_tile(device, packing):
    x = torch.randn(3, 8320, device=device)
    x[1, -1] = 100
    check(scattered(x.bfloat16()), random_weight(9, 8320, "nvfp4", device), packing=packing)


@settings(max_examples=6)
@given(rows=st.integers(0, 150), features=st.integers(0, 140), blocks=st.integers(0, 12))
def test_any_size(device, rows, features, blocks):
    check(
        torch.randn(rows, 16 * blocks).to(device, torch.bfloat16), random_weight(features, 16 * blocks, "nvfp4", device)
    )


@formats
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_fault_shows_in_its_own_row_and_feature(device, format, bad):
    x, weight = torch.randn(4, 64, device=device), random_weight(5, 64, format, device)
    expected = linear(x, weight)
    x[1, 3], weight.scales[2, 1] = bad, 255
    expected[1], expected[:, 2] = torch.nan, torch.nan
    torch.testing.assert_close(linear(x, weight), expected, rtol=0, atol=0, equal_nan=True)


def test_gradients_pass_straight_through(device):
    x, weight = torch.randn(5, 64, device=device, requires_grad=True), random_weight(32, 64, "nvfp4", device)
    d_out = torch.randn(5, 32, device=device)
    assert same_bits(
        *(torch.autograd.grad(out, x, d_out)[0] for out in (linear(x, weight), fp4.linear(x, fp4.pack(weight))))
    )
    layer = (
        *map(fp4.pack, random_experts(2, 64, 32, "mxfp4", device)),
        torch.ones(5, 1, device=device).long(),
        d_out[:, :1],
    )
    results = (fp4.moe(x, *layer, activations=each) for each in ("fp8", None))
    assert same_bits(*(torch.autograd.grad(out, x, x.detach())[0] for out in results))


@pytest.mark.parametrize(
    ("tokens", "format", "dtype", "options"),
    [
        (1, "mxfp4", torch.bfloat16, {}),
        (70, "nvfp4", torch.bfloat16, {}),
        (20, "mxfp4", torch.float16, EXPERT_KINDS[3]),
        (20, "nvfp4", torch.float32, EXPERT_KINDS[5]),
    ],
)
def test_experts(device, tokens, format, dtype, options):
    weights = list(random_experts(4, 160, 288, format, device, options.get("gated", True)))
    weights[0].scales[3] = weights[1].scales[3] = 255
    x, ids = torch.randn(tokens, 160).to(device, dtype), torch.randint(-1, 3, (tokens, 3)).to(device)
    ids[0, 0] = 1
    routing = ids, torch.rand(tokens, 3, device=device)
    biases = {"gate_up_bias": torch.randn(weights[0].shape[:2], device=device), "down_bias": x.new_ones(4, 160) / 8}
    result = fp4.moe(x, *map(fp4.pack, weights), *routing, activations="FP8", **biases, **options)
    expected = reference.moe(x, *weights, *routing, activations="fp8", **biases, **options)
    assert relative_error(result, expected) <= FP8_EXPERT_LIMIT
    assert relative_error(result, reference.moe(x, *weights, *routing, **biases, **options)) > FP8_EXPERT_LIMIT


def test_modules(device):
    x, weight = torch.randn(3, 64, device=device), random_weight(32, 64, "nvfp4", device)
    assert same_bits(nn.FP4Linear.from_weight(weight, activations="fp8")(x), linear(x, weight))
    layer = nn.FP4Experts.from_weights(*random_experts(2, 64, 32, "mxfp4", device), activations="fp8")
    routing = torch.ones(3, 1, device=device).long(), x[:, :1]
    assert same_bits(layer(x, *routing), fp4.moe(x, layer.gate_up, layer.down, *routing, activations="fp8"))
    assert "activations='fp8'" in repr(layer)


def test_options_that_do_not_apply():
    x, weights = torch.randn(3, 64), list(random_experts(2, 64, 32, "mxfp4", "cpu"))
    with pytest.raises(ValueError, match="only 'nvfp4' has a tensor scale"):
        fp4.linear(x, random_weight(32, 64, "nvfp4", "cpu"), activations="fp8", input_scale=1.0)
    with pytest.raises(ValueError, match="activations is 'nvfp4'"):
        fp4.moe(x, *weights, torch.ones(3, 1).long(), x[:, :1], activations="nvfp4")
    with pytest.raises(ValueError, match="activations is 'mxfp4'"):
        nn.FP4Experts.from_weights(*weights, activations="mxfp4")


@pytest.mark.gpu(tier="hopper")
def test_packed_weights_take_the_hopper_tier():
    x, weight = torch.randn(3, 64, device="cuda").half(), random_weight(32, 64, "nvfp4", "cuda")
    assert nibtile.tier_of(fp4.linear, x, fp4.pack(weight), activations="fp8") == "hopper"
    assert nibtile.tier_of(fp4.linear, x, weight, activations="fp8") == "triton"
    layer = *map(fp4.pack, random_experts(2, 64, 32, "mxfp4", "cuda")), torch.ones(3, 1).cuda().long(), x[:, :1]
    assert nibtile.tier_of(fp4.moe, x, *layer, activations="fp8") == "hopper"
