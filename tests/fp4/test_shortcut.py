"""A call that is like an earlier one skips its checks. One that differs in any way must not."""

import pytest
import torch

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_weight
from nibtile.fp4 import autograd, reference, shortcut
from nibtile.runtime import shortcuts

pytestmark = pytest.mark.gpu(hopper=True)


def operands(rows=3, features=64, format="nvfp4", global_scale=0.37):
    weight = random_weight(features, 256, format, "cuda", global_scale)
    return torch.randn(2, rows, 256).cuda().bfloat16(), weight, torch.randn(features).cuda()


def error(x, weight, bias, **options):
    return relative_error(
        fp4.linear(x, fp4.pack(weight), bias, **options), reference.linear(x, weight, bias, **options)
    )


@pytest.fixture(autouse=True)
def _after_one_call():
    shortcut.known.clear()
    assert error(*operands()) <= 2**-8


@pytest.mark.parametrize(("rows", "features"), [(3, 64), (512, 4096)])
def test_new_tensors_take_the_shortcut(monkeypatch, rows, features):
    error(*operands(rows, features))
    monkeypatch.setattr(autograd, "linear_op", None)
    assert error(*operands(rows, features, global_scale=0.5)) <= 2**-8


def test_the_result_is_an_ordinary_tensor():
    x, weight, bias = operands()
    with torch.inference_mode():
        assert fp4.linear(x, fp4.pack(weight), bias).is_inference()
    result = fp4.linear(x, fp4.pack(weight), bias)
    assert (result.shape, result.stride(), result.device) == ((2, 3, 64), (192, 64, 1), x.device)
    assert not result.is_inference()
    assert result.untyped_storage().nbytes() == result.nbytes


def test_calls_that_differ():
    x, weight, bias = operands()
    misaligned = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    for other in scattered(x), misaligned, x.half(), x[0], torch._neg_view(x):
        assert error(other, weight, bias) <= 2**-8
    for other in None, scattered(bias), bias.half():
        assert error(x, weight, other) <= 2**-8
    for options in {"format": "mxfp4"}, {"global_scale": None}, {"global_scale": torch.rand(64).cuda()}:
        assert error(*operands(**options)) <= 2**-8
    assert error(x, weight, bias, activations="mxfp4") <= 2**-8


def test_bad_arguments_are_still_refused():
    x, weight, bias = operands()
    for other in bias[1:], bias.cpu(), bias.double(), 1.0:
        with pytest.raises((TypeError, ValueError), match="bias"):
            fp4.linear(x, fp4.pack(weight), other)


def test_torch_still_has_its_say():
    x, weight, bias = operands()
    weight = fp4.pack(weight)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fp4.linear(x, weight, bias)
    assert "nibtile::fp4_linear" in [event.name for event in profile.events()]
    with torch.autocast("cuda", torch.float16):
        assert fp4.linear(x, weight, bias).dtype == torch.float16
    with nibtile.use_tier("triton"):
        assert nibtile.tier_of(fp4.linear, x, weight, bias) == "triton"
    fp4.linear(x, weight, bias.requires_grad_()).sum().backward()
    assert bias.grad.eq(x.numel() // x.shape[-1]).all()


def test_it_forgets_rather_than_grows(monkeypatch):
    monkeypatch.setattr(shortcuts, "_MOST_KNOWN", 2)
    for rows in (1, 2, 4):
        assert error(*operands(rows)) <= 2**-8
        assert 1 <= len(shortcut.known) <= 2
