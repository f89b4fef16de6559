"""The gradients of `linear` and `moe`, against float64 autograd."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibtile import fp4, nn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.fp4 import experts as limits
from nibtile.fp4 import reference
from nibtile.fp4.tiers.torch import experts as torch_tier
from tests.support.helpers import FLOATS, check_gradients, gradients
from tests.support.weights import EXPERT_KINDS, in_fragments

pytestmark = pytest.mark.gluon_too
LIMITS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 5e-6}
packings = pytest.mark.parametrize("packing", [lambda plain: plain, in_fragments], ids=["plain", "fragments"])
formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def check_linear(weight, rows, dtype=torch.bfloat16, packing=fp4.pack):
    arguments = {"x": torch.randn(*rows, weight.shape[1]), "bias": torch.randn(weight.shape[0])}
    arguments = {name: each.to(weight.device, dtype) for name, each in arguments.items()}
    ours, definition = partial(fp4.linear, weight=packing(weight)), partial(reference.linear, weight=weight)
    check_gradients(ours, definition, arguments, LIMITS[dtype])


@packings
@formats
@pytest.mark.parametrize(("rows", "dtype"), [*(((2, 3), each) for each in FLOATS), ((260,), torch.bfloat16)])
def test_linear(device, packing, format, rows, dtype):
    check_linear(random_weight(70, 160, format, device), rows, dtype, packing)


@pytest.mark.parametrize("rows", [100, 300])
def test_linear_with_a_scale_for_each_row_of_the_weight(device, rows):
    check_linear(random_weight(40, 48, "nvfp4", device, 0.01 + torch.rand(40, device=device)), (rows,))


@settings(max_examples=6)
@given(rows=st.integers(0, 140), features=st.integers(0, 200), blocks=st.integers(1, 9))
def test_linear_of_any_size(device, rows, features, blocks):
    check_linear(random_weight(features, 16 * blocks, "nvfp4", device), (rows,), packing=in_fragments)


def test_gradients_pass_straight_through_quantised_activations(device):
    weight, x = random_weight(32, 64, "nvfp4", device), torch.randn(5, 64, device=device, requires_grad=True)
    fp4.linear(x, weight, activations="nvfp4").sum().backward()
    assert relative_error(x.grad, reference.dequantize(weight).sum(0).expand(5, 64)) <= LIMITS[torch.float32]


def test_autocast_hands_back_the_inputs_dtype(device):
    weight, x = random_weight(32, 64, "mxfp4", device), torch.randn(5, 64, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        fp4.linear(x, weight).sum().backward()
    assert relative_error(x.grad, reference.dequantize(weight).sum(0).expand(5, 64)) <= LIMITS[torch.bfloat16]


def test_a_tensor_scale_has_no_gradient():
    weight = random_weight(32, 64, "nvfp4", "cpu", torch.tensor(0.5, requires_grad=True))
    with pytest.raises(NotImplementedError, match=r"fp4\.linear has no backward"):
        fp4.linear(torch.randn(2, 64, requires_grad=True), weight).sum().backward()


def test_nothing_dense_is_kept_for_the_backward(device):
    linear = nn.FP4Linear.from_weight(random_weight(96, 64, "nvfp4", device))
    experts, kept = nn.FP4Experts.from_weights(*random_experts(3, 96, 32, "mxfp4", device)), []
    x, routing = torch.randn(5, 64, device=device, requires_grad=True), expert_problem(device, 5)[1]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        experts(hidden := linear(x), routing["expert_ids"], routing["expert_weights"])
    allowed = [*linear.buffers(), *experts.buffers(), hidden, routing["expert_ids"], routing["expert_weights"]]
    assert {each.data_ptr() for each in kept} == {each.data_ptr() for each in allowed}


def expert_problem(device, tokens, experts=3, choices=2, widths=(96, 32), format="nvfp4", dtype=torch.bfloat16):
    """Some ids name no expert, and some name one twice."""
    shapes = {"x": (tokens, widths[0]), "expert_weights": (tokens, choices)}
    shapes |= {"gate_up_bias": (experts, 2 * widths[1]), "down_bias": (experts, widths[0])}
    arguments = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    arguments["expert_ids"] = torch.randint(-1, experts + 1, (tokens, choices)).to(device)
    return dict(zip(("gate_up", "down"), random_experts(experts, *widths, format, device), strict=True)), arguments


def check_moe(weights, arguments, packing=fp4.pack):
    ours = partial(fp4.moe, **{name: packing(each) for name, each in weights.items()})
    return check_gradients(ours, partial(reference.moe, **weights), arguments, LIMITS[arguments["x"].dtype])


@formats
@pytest.mark.parametrize(("tokens", "dtype"), [*((7, each) for each in FLOATS), (130, torch.bfloat16)])
def test_moe(device, format, tokens, dtype):
    check_moe(*expert_problem(device, tokens, widths=(160, 96), format=format, dtype=dtype), in_fragments)


@pytest.mark.parametrize("values", [2**14, 2**10])
def test_weights_too_large_to_decode_at_once(device, monkeypatch, values):
    pytest.importorskip("triton")
    for module in "tiers.triton.heuristics", "tiers.triton.backward.gemm":
        monkeypatch.setattr(f"nibtile.fp4.{module}.DEQUANTIZED_VALUES", values)
    check_moe(*expert_problem(device, 130), in_fragments)
    check_linear(random_weight(70, 160, "nvfp4", device), (130,), packing=in_fragments)


def test_moe_with_both_clamps_at_work(device):
    weights, arguments = expert_problem(device, 9, dtype=torch.float32)
    arguments["gate_up_bias"] *= 6
    check_moe(weights, arguments | {"activation": "clamped_swiglu"}, lambda plain: plain)


@pytest.mark.parametrize("options", EXPERT_KINDS, ids=str)
def test_every_kind_of_expert(device, options):
    weights, arguments = expert_problem(device, 9, dtype=torch.float32)
    if not options.get("gated", True):
        weights["gate_up"], _ = random_experts(*weights["down"].shape, "nvfp4", device, gated=False)
        arguments["gate_up_bias"] = arguments["gate_up_bias"].chunk(2, 1)[0]
    check_moe(weights, arguments | options)


def test_moe_without_biases_in_several_passes_on_strided_inputs(device, monkeypatch):
    monkeypatch.setattr(limits, "_WORKSPACE_BYTES", 2**14)
    weights, arguments = expert_problem(device, 25)
    check_moe(weights, {name: scattered(each) for name, each in arguments.items() if "bias" not in name})


@pytest.mark.usefixtures("on_the_torch_tier")
def test_moe_in_the_groups_that_need_no_host(monkeypatch):
    monkeypatch.setattr(torch_tier, "exact_groups", torch_tier._padded_groups)
    check_moe(*expert_problem("cpu", 11, dtype=torch.float32))


def test_the_weight_of_no_expert_is_never_read_and_the_bits_repeat(device):
    weights, arguments = expert_problem(device, 20)
    expected, seeds = gradients(partial(fp4.moe, **weights), arguments)
    unrouted = (arguments["expert_ids"] < 0) | (arguments["expert_ids"] > 2)
    arguments["expert_weights"][unrouted] = torch.nan
    found, _ = gradients(partial(fp4.moe, **weights), arguments, seeds)
    assert all(same_bits(found[name], expected[name]) for name in found)
    assert unrouted.any()
    assert not found["expert_weights"][unrouted].any()


@pytest.mark.parametrize(("tokens", "choices"), [(0, 2), (3, 0)])
def test_moe_of_nothing(device, tokens, choices):
    weights, arguments = expert_problem(device, tokens, choices=choices)
    assert not any(each.any() for each in gradients(partial(fp4.moe, **weights), arguments)[0].values())


@pytest.mark.gpu
@formats
def test_a_layers_real_sizes(device, format):
    for rows in 200, 1000:
        check_linear(random_weight(2880, 4096, format, device), (rows,))
    for tokens in 300, 1500:
        check_moe(*expert_problem(device, tokens, 8, 4, (2880, 1440), format))


@pytest.mark.gluon_too
@pytest.mark.parametrize("activations", [None, "mxfp4"])
def test_the_linear_layers_tangent(device, activations):
    weight = fp4.quantize(torch.randn(48, 64, device=device), "nvfp4")
    (x, d_x), (bias, d_bias) = torch.randn(2, 3, 64, device=device), torch.randn(2, 48, device=device)

    def layer(x, bias):
        return fp4.linear(x, weight, bias, activations=activations)

    out, tangent = torch.func.jvp(layer, (x, bias), (d_x, d_bias))
    assert torch.equal(out, layer(x, bias))
    assert relative_error(tangent, reference.linear(d_x, weight, d_bias)) <= 5e-6
    assert torch.equal(torch.func.jvp(lambda bias: layer(x, bias), (bias,), (d_bias,))[1], d_bias.expand(3, 48))
    with pytest.raises(NotImplementedError, match="nested jvp"):
        torch.func.jvp(lambda x: torch.func.jvp(lambda bias: layer(x, bias), (bias,), (d_bias,))[0], (x,), (d_x,))
    with pytest.raises(NotImplementedError, match="linearize"):
        torch.func.linearize(layer, x, bias)
