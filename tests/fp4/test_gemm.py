import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import compat, fp4
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_weight
from nibtile.fp4 import reference
from nibtile.fp4.packed import takes_fragments
from nibtile.fp4.tiers.torch import gemm as torch_tier
from tests.support.helpers import FLOATS
from tests.support.weights import every_code_and_scale, in_fragments

pytestmark = pytest.mark.gluon_too
# One rounding of the result, and no other error to speak of.
LIMITS = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 5e-6}
both_formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def check(x, weight, bias=None, **options):
    """Where packing changes the layout, both are checked."""
    expected = reference.linear(x, weight, bias, **options)
    for each in (weight, fp4.pack(weight)) if takes_fragments(x.device) else (weight,):
        result = fp4.linear(x, each, bias, **options)
        assert result.dtype == x.dtype
        assert relative_error(result, expected) <= LIMITS[x.dtype]


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


@both_formats
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 9, 33, 130])
def test_linear(device, format, dtype, rows):
    for k in (256, 1024):  # whole and split
        check(normal(device, rows, k, dtype=dtype), random_weight(80, k, format, device))


@pytest.mark.parametrize(
    ("format", "features", "k"),
    [
        ("nvfp4", 1, 32),
        ("mxfp4", 1, 32),
        ("nvfp4", 928, 464),
        ("nvfp4", 2112, 16),
        ("mxfp4", 2112, 96),
        ("nvfp4", 35, 576),
        ("mxfp4", 35, 576),
        ("nvfp4", 35, 2880),
        ("mxfp4", 35, 2880),
    ],
)
@pytest.mark.parametrize("rows", [3, 70])
def test_unaligned_sizes(device, format, features, k, rows):
    x = torch.full((rows + 1, k + 256), torch.nan, dtype=torch.bfloat16, device=device)[:rows, :k].normal_()
    check(x, random_weight(features, k, format, device), normal(device, features))


@both_formats
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [16, 128])
def test_every_code_and_scale_is_exact(device, format, dtype, rows):
    weight = every_code_and_scale(format, device)
    values = reference.dequantize(weight)
    magnitudes = values.abs().where(values != 0, 1)
    in_range = ((magnitudes >= 2.0**-126) & (magnitudes < 2.0**128)).all(1)
    assert in_range.sum() == {"nvfp4": 254, "mxfp4": 251}[format]
    for selector in torch.eye(32, dtype=dtype, device=device).repeat(4, 1).split(rows)[:2]:
        result = fp4.linear(selector, fp4.pack(weight))
        assert torch.equal(result[:, in_range], (selector.double() @ values[in_range].T).to(dtype))
        assert result[:, values.isnan().any(1)].isnan().all()


@pytest.mark.parametrize(("byte", "magnitude"), [(100, 2.0**12), (145, 2.0**-14)])
def test_mxfp4_weights_outside_fp16s_range_with_fp16_rows(device, byte, magnitude):
    weight = random_weight(32, 256, "mxfp4", device)
    weight.scales.fill_(byte)
    check(normal(device, 4, 256, dtype=torch.float16) * magnitude, weight)


def test_the_tensor_scale_applies_to_the_float32_sum(device):
    codes = torch.full((8, 128), 0x77, dtype=torch.uint8, device=device)
    weight = fp4.FP4Tensor(codes, torch.full_like(codes[:, :16], 0x7E), "nvfp4", 1e-4)
    assert (fp4.linear(torch.ones(1, 256, dtype=torch.float16, device=device), fp4.pack(weight)) == 68.8125).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_inf_and_nan_stay_in_their_rows(device, dtype):
    codes = torch.full((8, 16), 0x22, dtype=torch.uint8, device=device)
    x = torch.ones(3, 32, dtype=dtype, device=device)
    x[0, 0], x[1, 0] = torch.inf, torch.nan
    result = fp4.linear(x, fp4.pack(fp4.FP4Tensor(codes, torch.full_like(codes[:, :1], 127), "mxfp4")))
    torch.testing.assert_close(
        result[:, 0].cpu(), torch.tensor([torch.inf, torch.nan, 32], dtype=dtype), equal_nan=True
    )


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("k", [64, 1024])
def test_strided_views_bias_and_a_scale_for_each_feature(device, rows, k):
    weight = random_weight(40, k, "nvfp4", device)
    weight = fp4.FP4Tensor(
        *map(scattered, (weight.codes, weight.scales)), "nvfp4", scattered(torch.rand(40, device=device))
    )
    x, bias = scattered(normal(device, rows, k)), scattered(50 * torch.randn(40, device=device))
    check(x, weight, bias)


@both_formats
@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.float32), (40, torch.bfloat16)])
def test_every_tier_reads_hoppers_layout(device, format, rows, dtype):
    x, weight = normal(device, rows, 352, dtype=dtype), random_weight(150, 352, format, device)
    assert relative_error(fp4.linear(x, in_fragments(weight)), reference.linear(x, weight)) <= LIMITS[dtype]
    a = random_weight(rows, 352, format, device)
    assert relative_error(fp4.matmul(a, in_fragments(weight)), reference.matmul(a, weight)) <= 2**-8


def test_codes_and_scales_at_odd_addresses(device):
    weight = random_weight(8, 64, "nvfp4", device)
    shifted = (
        torch.cat([each.new_zeros(1), each.flatten()])[1:].view(each.shape) for each in (weight.codes, weight.scales)
    )
    check(normal(device, 2, 64), fp4.FP4Tensor(*shifted, "nvfp4"))


@pytest.mark.parametrize(
    ("leading", "features", "k"),
    [((), 8, 32), ((2, 3), 8, 32), ((0,), 8, 32), ((2, 0), 8, 32), ((2,), 0, 32), ((2,), 8, 0)],
)
def test_leading_axes_and_empty_sizes(device, leading, features, k):
    check(normal(device, *leading, k), random_weight(features, k, "nvfp4", device), normal(device, features))


@both_formats
@pytest.mark.parametrize(
    ("activations", "scale"), [("mxfp4", None), ("nvfp4", None), ("nvfp4", "one"), ("nvfp4", "rows")]
)
@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.bfloat16), (3, torch.float16), (7, torch.float32), (40, torch.float16)]
)
def test_quantised_activations(device, format, activations, scale, rows, dtype):
    x = normal(device, rows, 608, dtype=dtype) * torch.logspace(-1, 0.5, rows, dtype=dtype, device=device)[:, None]
    scales = {None: None, "one": torch.tensor(0.003, device=device), "rows": torch.rand(rows, device=device) / 10}
    check(x, random_weight(48, 608, format, device), activations=activations, input_scale=scales[scale])


@pytest.mark.parametrize("activations", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("rows", [2, 20])
def test_no_token_affects_another(device, activations, rows):
    x, weight = normal(device, rows, 256), fp4.pack(random_weight(32, 256, "nvfp4", device))
    before = fp4.linear(x, weight, activations=activations)
    x[0, :2] = torch.tensor([torch.inf, 1e4])
    x[0, 100] = 1e6
    after = fp4.linear(x, weight, activations=activations)
    assert after[0].isnan().all()
    assert same_bits(before[1:], after[1:])


def test_linear_follows_autocast(device):
    x, weight = normal(device, 4, 64, dtype=torch.float32), random_weight(8, 64, "nvfp4", device)
    with torch.autocast(device.type, torch.float16):
        result = fp4.linear(x, weight)
    assert result.dtype == torch.float16
    assert same_bits(result, fp4.linear(x.half(), weight))


@both_formats
@pytest.mark.parametrize("left_format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(("rows", "k"), [(5, 96), (16, 1024), (130, 576)])
def test_matmul(device, format, left_format, rows, k):
    a = random_weight(rows, k, left_format, device, torch.rand(rows, device=device))
    b = random_weight(50, k, format, device)
    assert relative_error(fp4.matmul(a, fp4.pack(b), out_dtype=torch.float32), reference.matmul(a, b)) <= 5e-6


def test_matmul_results(device):
    a, b = fp4.quantize(normal(device, 2, 3, 64), "nvfp4"), random_weight(8, 64, "nvfp4", device)
    exact = fp4.matmul(a, b, out_dtype=torch.float32)
    assert same_bits(fp4.matmul(a, b), exact.bfloat16())
    for left, expected in ((a, exact), (fp4.FP4Tensor(a.codes[0], a.scales[0], "nvfp4", a.global_scale), exact[0])):
        out = scattered(torch.full_like(expected, torch.nan, dtype=torch.float16))
        assert fp4.matmul(left, b, out=out) is out
        assert same_bits(out, expected.half())


@pytest.mark.gluon_too
def test_copies_of_the_rows_go_in_passes(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("nibtile.fp4.common.dense_rows._COPY_ELEMENTS", 128 * 256)
    x, weight = normal(device, 300, 256), random_weight(64, 256, "nvfp4", device)
    expected = reference.linear(x, weight, activations="nvfp4")
    assert relative_error(fp4.linear(x, fp4.pack(weight), activations="nvfp4"), expected) <= 2**-8
    a = random_weight(300, 256, "nvfp4", device, torch.rand(300, device=device))
    assert relative_error(fp4.matmul(a, weight), reference.matmul(a, weight)) <= 2**-8

    a, b = ([random_weight(rows, 256, "nvfp4", device, None) for _ in range(2)] for rows in (300, 64))
    codes = (torch.stack([each.codes for each in side]).permute(1, 2, 0) for side in (a, b))
    scales = (fp4.layouts.to_permuted(torch.stack([each.scales for each in side], -1)) for side in (a, b))
    c = x.new_empty((2, 300, 64)).permute(1, 2, 0)
    compat.nvfp4_gemm.custom_kernel((*codes, None, None, *scales, c))
    assert relative_error(c, torch.stack(list(map(reference.matmul, a, b)), -1)) <= 2**-8


@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tier_in_many_passes(monkeypatch):
    monkeypatch.setattr(torch_tier, "_LEFT_ELEMENTS", 1)
    weight = random_weight(300, 8192, "nvfp4", "cpu", torch.rand(300))
    check(normal("cpu", 260, 8192), weight, normal("cpu", 300), activations="nvfp4", input_scale=torch.rand(260))
    assert relative_error(fp4.matmul(weight, in_fragments(weight)), reference.matmul(weight, weight)) <= 2**-8


@given(
    rows=st.integers(1, 140),
    features=st.integers(1, 140),
    blocks=st.integers(1, 40),
    format=st.sampled_from(["nvfp4", "mxfp4"]),
)
def test_any_shape(device, rows, features, blocks, format):
    torch.manual_seed(rows)
    check(normal(device, rows, 32 * blocks), random_weight(features, 32 * blocks, format, device))


@pytest.mark.gpu
@both_formats
@pytest.mark.parametrize("rows", [1, 16, 32, 64, 1100])
@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_sizes(format, rows, dtype):
    for features, k in ((14336, 1024), (2112, 7168)):
        check(normal("cuda", rows, k, dtype=dtype), random_weight(features, k, format, "cuda"))


@pytest.mark.gpu(gib=14)
def test_operands_of_more_than_2_to_the_31_elements():
    weight = random_weight(2**18 + 32, 16384, "mxfp4", "cuda")
    x, last = normal("cuda", 2, 16384), fp4.FP4Tensor(weight.codes[-64:], weight.scales[-64:], "mxfp4")
    for each in (weight, fp4.pack(weight)):
        assert relative_error(fp4.linear(x, each)[:, -64:], reference.linear(x, last)) <= 2**-8
    del weight, each
    x = torch.randn(2**17 + 32, 16384, dtype=torch.bfloat16, device="cuda")
    for each in (last, fp4.pack(last)):
        assert relative_error(fp4.linear(x, each)[-64:], reference.linear(x[-64:], last)) <= 2**-8
    x[-1, -1] = 100
    assert same_bits(fp4.quantize(x, "nvfp4").codes[-4:], reference.quantize(x[-4:], "nvfp4").codes)


X, W = torch.zeros(2, 48), random_weight(8, 48, "nvfp4", "cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp4.linear(X, X), "weight is a Tensor, but must come from fp4.quantize or fp4.pack"),
        (lambda: fp4.linear(X[:, :32], W), r"x has shape \[2, 32\], but must have \[..., 48\] to match weight"),
        (lambda: fp4.linear(X.double(), W), "x has dtype torch.float64"),
        (lambda: fp4.linear(X, W.to("meta")), "weight is on meta, but must be on cpu"),
        (
            lambda: fp4.linear(X, fp4.quantize(X[None], "nvfp4")),
            r"weight has shape \[1, 2, 48\], but must have \[N, K\]",
        ),
        (lambda: fp4.linear(X, W, X[0]), r"bias has shape \[48\], but must have \[8\]"),
        (lambda: fp4.linear(X, W, activations="int8"), "activations is 'int8'"),
        (lambda: fp4.linear(X, W, activations="mxfp4"), "K = 48, but K must be a multiple of mxfp4's block size, 32"),
        (lambda: fp4.linear(X, W, input_scale=1.0), "input_scale is given for the format None"),
        (lambda: fp4.matmul(X, W), "a is a Tensor, but must be an FP4Tensor"),
        (lambda: fp4.matmul(W, W, out_dtype=torch.int32), "out_dtype is torch.int32"),
        (lambda: fp4.matmul(W, W, out=X), r"out has shape \[2, 48\], but must have \[8, 8\]"),
        (lambda: fp4.matmul(W, W, out_dtype=torch.float16, out=torch.empty(8, 8)), "out has dtype torch.float32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
