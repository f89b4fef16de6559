import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import fp4
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.fp4 import reference
from tests.support.helpers import FLOATS

RULES = [("nvfp4", "nearest"), ("nvfp4", "search"), *[("mxfp4", rule) for rule in ("even", "floor", "rceil", "ceil")]]
every_rule = pytest.mark.parametrize(("format", "rule"), RULES)


def check(x, format, rule=None, global_scale=None):
    result = fp4.quantize(x, format, rule=rule, global_scale=global_scale)
    expected = reference.quantize(x, format, rule, global_scale)
    assert result.shape == x.shape
    assert torch.equal(result.scales, expected.scales)
    assert torch.equal(result.codes, expected.codes)
    assert result.global_scale is None if format == "mxfp4" else torch.equal(result.global_scale, expected.global_scale)
    return result


def block(values, device):
    return torch.tensor(values + [0.0] * (32 - len(values)), device=device)


@every_rule
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_bytes_of_the_definition(device, format, rule, dtype):
    x = torch.randn(3, 13, 18, 32) * (2 * torch.randn(3, 13, 18, 1)).exp()
    check(x.flatten(2).to(device, dtype), format, rule)


@every_rule
def test_every_bf16_value(device, format, rule):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(-1, 256).to(device)
    check(x, format, rule, torch.tensor(1.0, device=device) if format == "nvfp4" else None)


@every_rule
@pytest.mark.parametrize("magnitude", [1e-42, 1e-36, 1e-20, 5e37])
def test_extreme_magnitudes(device, format, rule, magnitude):
    check((torch.randn(4, 64) * magnitude).to(device), format, rule)


@every_rule
@pytest.mark.parametrize("dtype", FLOATS)
def test_finite_values_stay_finite(device, format, rule, dtype):
    """Blocks whose largest values are the dtype's, or a little less. NVFP4 also under tensor scales of all sizes."""
    peaks = torch.finfo(dtype).max * torch.linspace(1, 0.6, 48, dtype=torch.float64)[:, None]
    x = (peaks * torch.linspace(-1, 1, 32, dtype=torch.float64) ** 3).to(device, dtype)
    given = (peaks[0] / torch.logspace(0, 3.5, 48, dtype=torch.float64)).float().to(device)
    for global_scale in [None, given] if format == "nvfp4" else [None]:
        values = check(x, format, rule, global_scale).dequantize(dtype)
        assert ((values.double() - x.double()).abs() <= 0.34 * peaks.to(device)).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_value_takes_the_largest_finite_code(device, dtype):
    x = torch.full((1, 32), -torch.finfo(dtype).max, dtype=dtype, device=device)
    expected = torch.full_like(x, -3 * 2.0 ** (14 if dtype == torch.float16 else 126))
    assert torch.equal(fp4.quantize(x, "mxfp4").dequantize(dtype), expected)
    identity = fp4.quantize(torch.eye(32, device=device), "mxfp4")
    assert torch.equal(fp4.linear(x, identity, activations="mxfp4"), expected)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_ties_go_to_the_even_code(device, format):
    x = block([6, 0.25, 1.25, 2.5, 5, 0.75, 1.75, 3.5, -0.25, -5], device)
    values = fp4.quantize(x, format, global_scale=1.0 if format == "nvfp4" else None).dequantize()
    assert same_bits(values[:10], torch.tensor([6, 0, 1, 2, 4, 1, 2, 4, -0.0, -4]))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("floor", [125, 125, 125, 125, 125, 125]),
        ("even", [125, 125, 125, 125, 125, 126]),
        ("rceil", [125, 125, 125, 126, 126, 126]),
        ("ceil", [125, 126, 126, 126, 126, 126]),
    ],
)
def test_where_each_mxfp4_rule_steps_up(device, rule, expected):
    x = torch.stack([block([amax], device) for amax in (1, 1 + 2**-23, 1.5, 1.5 + 2**-23, 1.75 - 2**-23, 1.75)])
    assert check(x, "mxfp4", rule).scales.flatten().tolist() == expected


def test_nvfp4_scales_match_torchs_e4m3(device):
    x = torch.randn(64, 256) * torch.logspace(-4, 0, 64)[:, None]
    g = x.abs().max() / torch.tensor(2688.0)
    expected = (x.view(64, 16, 16).abs().amax(-1) / torch.tensor(6.0) / g).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    result = fp4.quantize(x.to(device), "nvfp4")
    assert same_bits(result.scales, expected)
    assert same_bits(result.global_scale, g)


def test_search_lowers_the_error(device):
    x = torch.randn(32, 256, device=device)
    found = fp4.quantize(x, "nvfp4", rule="search")
    nearest = fp4.quantize(x, "nvfp4", global_scale=found.global_scale)
    errors = [(each.dequantize() - x).view(-1, 16).square().sum(-1) for each in (found, nearest)]
    assert (errors[0] <= errors[1] * (1 + 1e-5)).all()
    assert errors[0].sum() < 0.85 * errors[1].sum()


@every_rule
def test_zero_blocks_and_zero_tensors(device, format, rule):
    x = torch.zeros(2, 64, device=device)
    zero = check(x, format, rule)
    assert (zero.dequantize() == 0).all()
    assert zero.global_scale == 1 if format == "nvfp4" else (zero.scales == 0).all()
    x[0, 0] = 0.01
    assert (check(x, format, rule).dequantize().flatten()[1:] == 0).all()


@pytest.mark.parametrize("rule", ["nearest", "search"])
def test_values_beyond_a_given_scale_saturate(device, rule):
    result = check(block([1e6, -1e30], device), "nvfp4", rule, torch.tensor(0.5, device=device))
    assert result.dequantize()[:3].tolist() == [1344, -1344, 0]


@every_rule
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_fault_marks_its_block_and_no_other(device, format, rule, fault):
    x = torch.randn(2, 64, device=device)
    x[1, 3], x[1, 4] = fault, 1e9
    result = check(x, format, rule)
    size = 16 if format == "nvfp4" else 32
    assert result.scales[1, 0] == (0x7F if format == "nvfp4" else 0xFF)
    assert result.dequantize().isnan().nonzero().tolist() == [[1, column] for column in range(size)]
    assert format == "mxfp4" or result.global_scale < 1


def test_a_scale_for_each_row(device):
    check(torch.randn(2, 5, 48, device=device), "nvfp4", "search", scattered(torch.rand(2, 5, device=device) / 100))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_strided_long_and_empty_inputs(device, format):
    check(scattered(torch.randn(5, 96, device=device)), format)
    long = torch.randn(2, 20_032, device=device)
    long[1, -40] = 77
    check(long[:, :20_000], format)
    for shape in ((0, 64), (3, 0), (2, 0, 32)):
        assert fp4.quantize(torch.empty(shape, device=device), format).dequantize().shape == shape


@given(values=st.lists(st.floats(width=32), min_size=32, max_size=32), choice=st.sampled_from(RULES))
def test_any_floats(device, values, choice):
    check(torch.tensor(values, device=device), *choice)


def test_names_in_any_letter_case():
    assert fp4.quantize(torch.ones(32), "MXFP4", rule="Floor").format == "mxfp4"


@pytest.mark.gpu
@every_rule
def test_a_large_tensor(format, rule):
    check(torch.randn(512, 1024, device="cuda") * torch.randn(512, 1, device="cuda").exp(), format, rule)


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (torch.ones(2, 232), "nvfp4", {}, "K = 232, but K must be a multiple of nvfp4's block size, 16"),
        (torch.ones(2, 464), "mxfp4", {}, "K = 464, but K must be a multiple of mxfp4's block size, 32"),
        (torch.ones(()), "mxfp4", {}, "x has no axes"),
        (torch.ones(32).int(), "mxfp4", {}, "x has dtype torch.int32"),
        (torch.ones(32), "int4", {}, "format is 'int4', but must be 'nvfp4' or 'mxfp4'"),
        (torch.ones(32), "nvfp4", {"rule": "even"}, "rule, for nvfp4, is 'even', but must be 'nearest' or 'search'"),
        (torch.ones(32), "mxfp4", {"global_scale": 1.0}, "only 'nvfp4' has a tensor scale"),
        (torch.ones(32), "nvfp4", {"global_scale": 0.0}, "global_scale is 0.0, but must be positive"),
        (torch.ones(2, 32), "nvfp4", {"global_scale": torch.ones(3)}, r"has shape \[3\], but must have \[\] or \[2\]"),
    ],
)
def test_bad_arguments(x, format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp4.quantize(x, format, **options)
