import copy
import io
import pickle
import re

import pytest
import safetensors.torch
import torch

from nibtile import fp4, nn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.fp4 import packed, reference

BEST = "cuda" if torch.cuda.is_available() else "cpu"


class Linear:
    keys = ("weight", "weight_scale", "weight_scale_2", "bias")

    def __init__(self, format, device):
        self.weights, bias = [random_weight(70, 96, format, device, 0.123456789)], torch.randn(70, device=device)
        self.layer, self.inputs = nn.FP4Linear.from_weight(*self.weights, bias), [torch.randn(3, 96).bfloat16()]
        self.expected = reference.linear(self.inputs[0].to(device), *self.weights, bias)
        self.blank = lambda **options: nn.FP4Linear(96, 70, format=format, **options)


class Experts:
    keys = tuple(name + suffix for name in ("gate_up", "down") for suffix in ("", "_scale", "_scale_2", "_bias"))

    def __init__(self, format, device):
        self.weights = list(random_experts(3, 96, 32, format, device))
        biases = {"gate_up_bias": torch.randn(3, 64, device=device), "down_bias": torch.randn(3, 96, device=device)}
        options = {"activation": "clamped_swiglu"}
        self.layer = nn.FP4Experts.from_weights(*self.weights, **options, **biases)
        self.inputs = [torch.randn(3, 96).bfloat16(), torch.randint(0, 3, (3, 2)), torch.rand(3, 2)]
        x, *routing = (each.to(device) for each in self.inputs)
        self.expected = reference.moe(x, *self.weights, *routing, **options, **biases)
        self.blank = lambda **more: nn.FP4Experts(3, 96, 32, True, format=format, **options, **more)


@pytest.fixture(
    params=[(kind, format) for kind in (Linear, Experts) for format in ("nvfp4", "mxfp4")],
    ids=lambda each: f"{each[0].__name__}-{each[1]}",
)
def case(request, monkeypatch):
    if BEST == "cpu":  # so that the layout in memory is not the stored one
        monkeypatch.setattr(packed, "best_tier", lambda device, family: "hopper" if device.type == "cpu" else "torch")
    kind, format = request.param
    return kind(format, BEST)


def assert_intact(case, layer, device=BEST):
    held = [layer.weight] if isinstance(case, Linear) else [layer.gate_up, layer.down]
    for mine, given in zip(map(fp4.unpack, held), case.weights, strict=True):
        assert mine.device.type == device
        assert torch.equal(mine.codes.cpu(), given.codes.cpu())
        assert torch.equal(mine.scales.cpu(), given.scales.cpu())
        assert given.global_scale is None or same_bits(mine.global_scale, given.global_scale)
    assert relative_error(layer(*(each.to(device) for each in case.inputs)), case.expected) <= 2**-7


def test_only_the_packed_layout_is_held(case):
    assert_intact(case, case.layer)
    assert sum(each.nbytes for each in case.layer.buffers()) == sum(fp4.pack(each).nbytes for each in case.weights)
    assert all(name.endswith("bias") and not each.requires_grad for name, each in case.layer.named_parameters())
    assert not any(isinstance(each, (torch.Tensor, fp4.FP4Tensor)) for each in vars(case.layer).values())


def test_moves_and_casts(case):
    model = torch.nn.Sequential(case.layer)
    assert_intact(case, model.cpu().share_memory()[0], "cpu")
    for cast in (lambda: model.to(BEST, torch.float16), lambda: model.type(torch.float32), model.bfloat16):
        assert_intact(case, cast()[0])
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert all(each.is_meta for each in model.to("meta").buffers())


def test_copies_share_nothing(case):
    file = io.BytesIO()
    torch.save(case.layer, file)
    file.seek(0)
    twin = copy.deepcopy(case.layer)
    for each in (*case.layer.buffers(), *case.layer.parameters()):
        each.zero_()
    assert_intact(case, twin)
    assert_intact(case, torch.load(file, map_location="cpu", weights_only=False), "cpu")


def test_pickles_name_only_public_things(case):
    names = re.findall(rb"c(nibtile[\w.]*)\n(\w+)\n", pickle.dumps(case.layer, protocol=2))
    assert {module for module, _ in names} == {b"nibtile.nn", b"nibtile.fp4"}


@pytest.mark.parametrize("target", ["cpu", BEST])
def test_the_state_dict_is_plain_and_loads_anywhere(case, target):
    state = safetensors.torch.load(safetensors.torch.save(torch.nn.ModuleDict({"a": case.layer}).state_dict()))
    assert set(state) == {f"a.{key}" for key in case.keys if case.weights[0].format == "nvfp4" or key[-2:] != "_2"}
    assert torch.equal(state[f"a.{case.keys[0]}"], case.weights[0].codes.cpu())
    assert same_bits(state[f"a.{case.keys[1]}"], case.weights[0].scales)
    model = torch.nn.ModuleDict({"a": case.blank(device=target)})
    model.load_state_dict(state)
    for each in state.values():
        each.zero_()
    assert_intact(case, model.a, target)


def test_loading_into_a_layer_on_the_meta_device(case):
    assigned, emptied = case.blank(device="meta"), case.blank(device="meta").to_empty(device=BEST)
    assigned.load_state_dict(case.layer.state_dict(), assign=True)
    emptied.load_state_dict(case.layer.state_dict())
    assert_intact(case, assigned)
    assert_intact(case, emptied)


def test_loading_keeps_the_addresses_that_a_graph_holds(case):
    state, addresses = copy.deepcopy(case.layer.state_dict()), [each.data_ptr() for each in case.layer.buffers()]
    for each in case.layer.buffers():
        each.zero_()
    case.layer.load_state_dict(state)
    assert [each.data_ptr() for each in case.layer.buffers()] == addresses
    assert_intact(case, case.layer)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        (0, lambda codes: codes.float(), "is not an .* weight of shape .*codes has dtype torch.float32"),
        (1, lambda scales: scales[..., :-1], "scales has shape"),
        (1, None, "cannot be loaded without .*_scale"),
        (-1, lambda bias: bias[1:], "bias must be a tensor of shape"),
    ],
)
def test_a_bad_state_dict_changes_nothing(case, key, spoil, message):
    state = case.blank().state_dict()
    good = state.pop(case.keys[key])
    if spoil is not None:
        state[case.keys[key]] = spoil(good)
    with pytest.raises(RuntimeError, match=message):
        case.layer.load_state_dict(state, strict=False)
    assert_intact(case, case.layer)


def test_missing_and_unexpected_keys_are_reported(case):
    report = case.layer.load_state_dict({"other": torch.zeros(1)}, strict=False)
    assert (set(report.missing_keys), report.unexpected_keys) == (set(case.layer.state_dict()), ["other"])


def test_from_linear():
    dense, x = torch.nn.Linear(64, 8), torch.randn(2, 64)
    layer = nn.FP4Linear.from_linear(dense, "NVFP4", rule="search", activations="mxfp4")
    weight = reference.quantize(dense.weight.detach(), "nvfp4", "search")
    assert relative_error(layer(x), reference.linear(x, weight, dense.bias.detach(), "mxfp4")) <= 5e-6
    assert "in_features=64, out_features=8, bias=True, format='nvfp4'" in repr(layer)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.FP4Linear(232, 8), "K = 232, but K must be a multiple of nvfp4's block size"),
        (lambda: nn.FP4Linear(32, 8, format="fp8"), "format is 'fp8'"),
        (lambda: nn.FP4Linear.from_linear(torch.ones(8, 32)), "linear is a Tensor"),
        (lambda: nn.FP4Linear.from_weight(nn.FP4Experts(1, 32, 32).down), r"must have \[N, K\]"),
        (lambda: nn.FP4Linear.from_weight(nn.FP4Linear(32, 8).weight, torch.ones(9)), r"bias has shape \[9\]"),
        (lambda: nn.FP4Experts(2, 32, 32, activation="tanh"), "activation is 'tanh'"),
        (lambda: nn.FP4Experts.from_weights(*[nn.FP4Experts(1, 32, 32).down] * 2), "down has shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
