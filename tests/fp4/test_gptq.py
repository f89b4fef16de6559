"""GPTQ against its textbook form in float64, which goes a column at a time by the inverse Hessian."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import fp4
from nibtile.audit.comparing import relative_error
from nibtile.audit.table import CALIBRATION
from nibtile.audit.trial import seeded
from nibtile.fp4 import reference
from nibtile.fp4.formats import BLOCK_SIZES, GPTQ_SCALES
from nibtile.fp4.gptq import Gptq

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
every_format = pytest.mark.parametrize("format", BLOCK_SIZES)


def candidates(block, format):
    amax, (first, count) = block.abs().amax(1), GPTQ_SCALES[format]
    steps = torch.arange(first, first + count)[:, None]
    if format == "nvfp4":
        return E4M3[((amax[:, None] / 6 - E4M3).abs().argmin(1) + steps).clamp(1, 126)]
    return 2.0 ** (amax.log2().floor() - 2 + steps).clamp(-126, 125)


def textbook(weight, hessian, format):
    size, energy = BLOCK_SIZES[format], hessian.diagonal().tolist()
    blocks = [range(start, start + size) for start in range(0, len(energy), size)]
    blocks.sort(key=lambda block: -sum(energy[each] for each in block))
    order = torch.tensor([each for block in blocks for each in sorted(block, key=lambda each: -energy[each])])
    upper = torch.linalg.cholesky(hessian.double()[order][:, order].inverse(), upper=True)
    rest = weight.double()[:, order]
    for start in range(0, len(order), size):
        scales = candidates(rest[:, start : start + size], format)
        tried, loss = rest.repeat(len(scales), 1, 1), 0
        for i in range(start, start + size):
            value = tried[..., i]
            rounded = E2M1[((value.abs() / scales)[..., None] - E2M1).abs().argmin(-1)] * scales * value.sign()
            error = (value - rounded) / upper[i, i]
            tried[..., i + 1 :] -= error[..., None] * upper[i, i + 1 :]
            tried[..., i], loss = rounded, loss + error.square()
        rest = tried[loss.argmin(0), torch.arange(len(rest))]
    return rest[:, order.argsort()]


def hessian_of(width, tokens=512):
    """Of inputs that go together, and differ in strength."""
    x = (torch.randn(tokens, 8) @ torch.randn(8, width) + torch.randn(tokens, width)) * torch.randn(width).exp()
    hessian = x.T @ x
    return hessian / hessian.diagonal().mean() + 0.03 * torch.eye(width)


def quantized(weight, hessian, format, device):
    scale = fp4.quantize(weight.to(device), format, rule="search" if format == "nvfp4" else None).global_scale
    result = Gptq(hessian.to(device), format).quantize(weight.to(device), scale)
    return reference.dequantize(result).cpu(), 1.0 if scale is None else scale.item()


def cost(values, weight, hessian):
    return ((values - weight) @ hessian.double() * (values - weight)).sum()


@every_format
@pytest.mark.parametrize("rows", [1, 37])
def test_it_is_the_textbooks(device, format, rows):
    weight, hessian = torch.randn(rows, 96) * torch.randn(rows, 1).exp(), hessian_of(96)
    found, scale = quantized(weight, hessian, format, device)
    torch.testing.assert_close(found, textbook(weight / scale, hessian, format) * scale, rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", CALIBRATION)
@pytest.mark.parametrize("seed", [0, 1])
def test_the_audits_trials(device, name, seed):
    trial = seeded(CALIBRATION[name], device, seed)
    trial.hold(trial.runner()(), trial.expected())


def test_its_factor_solves_with_the_hessian(device):
    hessian, right = hessian_of(96), torch.randn(96, 5)
    found = Gptq(hessian.to(device), "nvfp4").solve(right.to(device)).cpu()
    assert relative_error(found, torch.linalg.solve(hessian.double(), right.double())) < 1e-4


@every_format
def test_it_beats_every_rule_under_its_hessian(device, format):
    weight, hessian = torch.randn(32, 128), hessian_of(128)
    found = cost(quantized(weight, hessian, format, device)[0], weight, hessian)
    for rule in fp4.formats.RULES[format]:
        assert found < 0.4 * cost(reference.dequantize(reference.quantize(weight, format, rule)), weight, hessian)


@every_format
@given(seed=st.integers(0, 2**16), exponent=st.integers(-60, 60), tokens=st.sampled_from([1, 7, 512]))
def test_zeros_stay_and_the_rest_stays_near_at_any_magnitude_and_rank(format, seed, exponent, tokens):
    torch.manual_seed(seed)
    weight, hessian = torch.randn(5, 64) * 2.0**exponent, hessian_of(64, tokens)
    weight[1] = 0
    found = quantized(weight, hessian, format, "cpu")[0]
    assert not found[1].any()
    assert (found - weight).norm() < 0.3 * weight.double().norm()


@every_format
def test_values_that_the_format_holds_stay(device, format):
    weight = E2M1[torch.randint(8, (19, 64))].float() * torch.randn(19, 64).sign()
    weight[:, ::16] = 6
    assert torch.allclose(quantized(weight, hessian_of(64), format, device)[0], weight.double(), rtol=1e-6, atol=0)
