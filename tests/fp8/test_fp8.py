"""FP8 weights on every tier, against torch's own reading of E4M3 in float64."""

import pytest
import torch

from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.table import FP8
from nibtile.fp4.experts import check_activation
from nibtile.fp4.reference import activated
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor
from nibtile.nn.fp8 import FP8Linear

LIMITS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 5e-6}
on_a_gpu = pytest.mark.gpu


def random_weight(device, group, *shape):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.2 + torch.rand(*shape[:-1], -(-shape[-1] // group))) / (100 * shape[-1] ** 0.5)
    values = codes.double() * scales.double().repeat_interleave(group, -1)[..., : shape[-1]]
    return FP8Tensor(codes.view(torch.uint8), scales, group).to(device), values.to(device)


def test_every_code_is_exact(device):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128).clone()
    codes[:, 127] = 0
    weight = FP8Tensor(codes, torch.full((2, 1), 0.5), 128).to(device)
    expected, x = codes.view(torch.float8_e4m3fn).float().to(device) / 2, torch.eye(128, device=device).bfloat16()
    assert same_bits(fp8.dequantize(weight), expected)
    for rows in slice(None), slice(1, 2), slice(120, 127):
        assert torch.equal(fp8.linear(x[rows], weight).float(), expected.T[rows])


@pytest.mark.parametrize(
    ("rows", "n", "k", "group", "dtype"),
    [
        (0, 8, 32, 32, torch.bfloat16),
        (1, 37, 200, 200, torch.bfloat16),
        (1, 37, 304, 128, torch.float16),
        (1, 9, 96, 32, torch.float32),
        (11, 37, 201, 201, torch.float32),
        (11, 37, 304, 128, torch.bfloat16),
        (70, 37, 96, 16, torch.float16),
        (130, 37, 304, 128, torch.bfloat16),
        *(
            pytest.param(rows, 2051, 7168, group, dtype, marks=on_a_gpu)
            for rows in (1, 16, 128, 300)
            for group, dtype in [(128, torch.bfloat16), (7168, torch.bfloat16), (32, torch.float16)]
        ),
    ],
)
def test_linear(device, rows, n, k, group, dtype):
    if k > 1000 and torch.device(device).type == "cpu":
        pytest.skip("too large for a CPU's tests")
    (weight, values), bias = random_weight(device, group, n, k), torch.randn(n, device=device)
    x = torch.randn(k, rows, 1).to(device, dtype).permute(1, 2, 0)
    for _ in range(3):  # the last is a plan's
        out = fp8.linear(x := x.roll(1, 2), weight, bias)
        assert out.dtype == dtype
        assert relative_error(out, x.double() @ values.T + bias) <= LIMITS[dtype]


@pytest.mark.parametrize(("rows", "size"), [(1, 64), (2, 10), (130, 64)])
def test_a_block_diagonal_weight(device, rows, size):
    weight, values = random_weight(device, 32, 3 * size, 64)
    for wants_gradient in False, False, False, True:
        x = torch.randn(rows, 192, device=device, requires_grad=wants_gradient)
        assert relative_error(fp8.linear(x, weight, None, 3), x.double() @ torch.block_diag(*values.chunk(3)).T) < 5e-6


def experts_of(device, gated, group):
    return random_weight(device, group or 96, 4, 48 * (1 + gated), 96), random_weight(device, group or 48, 4, 96, 48)


def exact_moe(x, up, down, ids, weights, *kind):
    results = torch.einsum("tei,ehi->teh", activated(torch.einsum("th,eih->tei", x.double(), up), *kind), down)
    shares = (weights.double()[..., None] * (ids[..., None] == torch.arange(4, device=x.device))).sum(1)
    return torch.einsum("teh,te->th", results, shares)


@pytest.mark.parametrize(
    ("tokens", "group", "dtype", "kind"),
    [
        (1, 32, torch.bfloat16, ("silu", True, None)),
        (3, 16, torch.float32, ("gelu", True, 1.0)),
        (40, None, torch.float32, ("relu2", False, None)),
    ],
)
def test_moe_and_its_gradients(device, tokens, group, dtype, kind):
    (up, up_values), (down, down_values) = experts_of(device, kind[1], group)
    x, weights = torch.randn(tokens, 96).to(device, dtype), torch.randn(tokens, 3, device=device)
    ids = torch.randint(0, 4, (tokens, 3), device=device)
    ids[0, 0] = -1
    for _ in range(3):
        out = fp8.moe(x, up, down, ids := ids.roll(1, 1), weights, check_activation(*kind))
        assert relative_error(out, exact_moe(x, up_values, down_values, ids, weights, *kind)) <= LIMITS[dtype]
    inputs, given = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x)
    found = torch.autograd.grad(fp8.moe(x, up, down, ids, weights, check_activation(*kind)), inputs, given)
    expected = torch.autograd.grad(exact_moe(x, up_values, down_values, ids, weights, *kind), inputs, given.double())
    assert all(relative_error(*pair) <= 2 * LIMITS[dtype] for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", FP8)
def test_the_audits_trials(device, name):
    trial = FP8[name](torch.device(device))
    trial.hold(trial.runner()(), trial.expected())


def test_a_gradient_keeps_no_dense_weight(device):
    (weight, values), x = random_weight(device, 32, 40, 64), torch.randn(3, 64, device=device, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        out = fp8.linear(x, weight)
    assert all(each.numel() <= x.numel() for each in kept)
    assert relative_error(torch.autograd.grad(out.sum(), x)[0], values.sum(0).expand(3, -1)) < 5e-6


@pytest.mark.unpoisoned
def test_the_layer_survives_casts_and_compiles():
    (weight, values), x = random_weight("cpu", 32, 40, 64), torch.randn(3, 64).bfloat16()
    layer = FP8Linear(weight, torch.zeros(40)).bfloat16()
    assert layer.bias.dtype == torch.bfloat16
    assert same_bits(layer.weight.scales, weight.scales)
    assert relative_error(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), x.double() @ values.T) < 2**-7
