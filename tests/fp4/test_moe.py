import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_experts
from nibtile.fp4 import experts as limits
from nibtile.fp4 import reference
from nibtile.fp4.tiers.torch import experts as torch_tier
from tests.support.helpers import FLOATS, gluon_tier
from tests.support.weights import EXPERT_KINDS, in_fragments

pytestmark = pytest.mark.gluon_too
# Kernels round to x's type after each of the layer's four steps, as a dense layer does.
LIMITS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 5e-6}


def routing(device, tokens, experts, choices, lowest=0):
    return torch.randint(lowest, experts, (tokens, choices)).to(device), torch.randn(tokens, choices).to(device)


def check(x, weights, ids, factors, packing=fp4.pack, **options):
    result = fp4.moe(x, *map(packing, weights), ids, factors, **options)
    assert result.dtype == x.dtype
    assert relative_error(result, reference.moe(x, *weights, ids, factors, **options)) <= LIMITS[x.dtype]
    return result


def layer(device, tokens, experts, hidden=96, width=32, format="mxfp4", dtype=torch.bfloat16):
    return torch.randn(tokens, hidden).to(device, dtype), list(random_experts(experts, hidden, width, format, device))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [3, 100])
def test_silu(device, format, dtype, tokens):
    check(*layer(device, tokens, 3, 160, 96, format, dtype), *routing(device, tokens, 3, 2))


def test_clamped_swiglu_with_biases(device):
    x, weights = layer(device, 9, 4)
    biases = {
        "gate_up_bias": 6 * torch.randn(4, 64, device=device),
        "down_bias": 30 * torch.randn(4, 96, device=device),
    }
    assert biases["gate_up_bias"].view(4, 2, 32).gt(9).any(2).any(0).all()  # both clamps act
    check(x, weights, *routing(device, 9, 4, 2), activation="clamped_swiglu", **biases)


@pytest.mark.parametrize("options", EXPERT_KINDS, ids=str)
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.bfloat16), (9, torch.float32)])
def test_every_kind_of_expert(device, options, tokens, dtype):
    weights = list(random_experts(4, 96, 32, "nvfp4", device, options.get("gated", True)))
    x, bias = torch.randn(tokens, 96).to(device, dtype), 2 * torch.randn(weights[0].shape[:2], device=device)
    ids, factors = routing(device, tokens, 4, 3)
    ids[0, 1], factors[0, 1] = -1, torch.nan
    assert check(x, weights, ids, factors, gate_up_bias=bias, **options).isfinite().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gated": False}, "down has shape"),
        ({"gated": False, "limit": 3}, "a limit needs a gate"),
        ({"gated": False, "activation": "clamped_swiglu"}, "clamped_swiglu needs a gate"),
        *(({"limit": each}, "positive, finite") for each in (0, torch.nan, (1, 2, 3), "7")),
    ],
)
def test_options_that_describe_no_expert(options, cause):
    x, weights = layer("cpu", 2, 4)
    with pytest.raises(ValueError, match=cause):
        fp4.moe(x, *weights, *routing("cpu", 2, 4, 2), **options)


@pytest.mark.parametrize("expert", [0, 2, 4])
def test_every_token_on_one_expert(device, expert):
    x, weights = layer(device, 70, 5)
    ids, factors = routing(device, 70, 5, 1)
    check(x, weights, ids.fill_(expert), factors)


def test_experts_that_nobody_chose_are_not_read(device):
    x, weights = layer(device, 6, 4)
    for weight in weights:
        weight.scales[0::2] = 255
    ids, factors = routing(device, 6, 2, 2)
    assert check(x, weights, 2 * ids + 1, factors).isfinite().all()


@pytest.mark.parametrize("bad", [-1, 3, -(2**40), 2**32])
def test_ids_that_name_no_expert_add_nothing(device, bad):
    x, weights = layer(device, 5, 3)
    ids, factors = routing(device, 5, 3, 2)
    ids[0], ids[1, 0], ids[4, 1] = bad, bad, bad
    factors[ids == bad], x[0] = torch.nan, torch.nan
    bias = torch.ones(3, 96, device=device)
    assert check(x, weights, ids, factors, down_bias=bias)[0].eq(0).all()
    assert check(x, weights, ids.fill_(bad), factors, down_bias=bias).eq(0).all()


def test_no_token_affects_another(device):
    x, weights = layer(device, 5, 2)
    arguments = *map(fp4.pack, weights), *routing(device, 5, 2, 2)
    before = fp4.moe(x, *arguments, activation="clamped_swiglu")
    x[2, 0] = torch.nan
    after = fp4.moe(x, *arguments, activation="Clamped_SwiGLU")
    assert after[2].isnan().all()
    assert same_bits(before[[0, 1, 3, 4]], after[[0, 1, 3, 4]])


@pytest.mark.parametrize("packing", [lambda weight: weight, in_fragments], ids=["plain", "fragments"])
def test_views_leading_axes_mixed_formats_and_one_tensor_scale(device, packing):
    x, (gate_up, _) = layer(device, 6, 3)
    _, down = random_experts(3, 96, 32, "nvfp4", device)
    down = fp4.FP4Tensor(scattered(down.codes), scattered(down.scales), "nvfp4", 0.05)
    ids, factors = routing(device, 6, 3, 2)
    biases = {"gate_up_bias": scattered(torch.randn(3, 64, device=device)), "down_bias": scattered(x[:3])}
    check(scattered(x), (gate_up, down), scattered(ids.int()), scattered(factors.half()), packing, **biases)
    check(x.view(2, 3, 96), (gate_up, down), ids.view(2, 3, 2), factors.view(2, 3, 2), packing)


@pytest.mark.parametrize(
    ("tokens", "choices", "hidden", "width"), [(0, 2, 32, 32), (3, 0, 32, 32), (3, 2, 0, 32), (3, 2, 32, 0)]
)
def test_empty_sizes(device, tokens, choices, hidden, width):
    bias = torch.randn(2, hidden, device=device)
    check(*layer(device, tokens, 2, hidden, width), *routing(device, tokens, 2, choices), down_bias=bias)


def test_many_passes(device, monkeypatch):
    monkeypatch.setattr(limits, "_WORKSPACE_BYTES", 12_000)
    check(*layer(device, 20, 3), *routing(device, 20, 3, 2, lowest=-1))


def test_follows_autocast(device):
    x, weights = layer(device, 2, 2, dtype=torch.float32)
    arguments = *weights, *routing(device, 2, 2, 1)
    with torch.autocast(device.type, torch.bfloat16):
        result = fp4.moe(x, *arguments)
    assert same_bits(result, fp4.moe(x.bfloat16(), *arguments))


@settings(max_examples=6)
@given(tokens=st.integers(1, 150), experts=st.integers(1, 9), choices=st.integers(1, 10), blocks=st.integers(1, 5))
def test_any_routing(device, tokens, experts, choices, blocks):
    torch.manual_seed(tokens)
    check(*layer(device, tokens, experts, 32 * blocks), *routing(device, tokens, experts, choices, lowest=-1))


@given(ids=st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_the_torch_tiers_padded_tiles_hold_each_pair_once(ids):
    tiles = list(torch_tier._padded_groups(torch.tensor(ids), 5))
    found = [(pair, expert.item()) for expert, pairs in tiles for pair in pairs.tolist() if pair < len(ids)]
    assert sorted(found) == [(pair, expert) for pair, expert in enumerate(ids) if expert < 5]


@pytest.mark.gpu(gib=6)
@pytest.mark.parametrize("tokens", [1, 64, 1500])
@pytest.mark.parametrize(("experts", "choices", "hidden", "width"), [(6, 4, 2880, 2880), (130, 8, 512, 192)])
def test_layer_sizes(tokens, experts, choices, hidden, width):
    check(*layer("cuda", tokens, experts, hidden, width), *routing("cuda", tokens, experts, choices, lowest=-1))


def test_a_graph_follows_new_routing(device):
    if device.type != "cuda":
        pytest.skip("needs a CUDA device")
    x, weights = layer(device, 40, 8, 1024, 512)
    ids, factors = routing(device, 40, 8, 2)
    arguments, graph = (x, *map(fp4.pack, weights), ids, factors), torch.cuda.CUDAGraph()
    fp4.moe(*arguments)
    with torch.cuda.graph(graph):
        result = fp4.moe(*arguments)
    for lowest, end in (7, 8), (-1, 0), (-1, 8), (0, 2):
        ids.random_(lowest, end)
        graph.replay()
        assert relative_error(result, reference.moe(x, *weights, ids, factors)) <= LIMITS[x.dtype]


@pytest.mark.gpu(tier="any")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packed_experts_take_the_gluon_tier(dtype):
    x, weights = layer("cuda", 3, 3, dtype=dtype)
    assert nibtile.tier_of(fp4.moe, x, *map(fp4.pack, weights), *routing("cuda", 3, 3, 2)) == gluon_tier()


X, (UP, DOWN) = layer("cpu", 2, 3)
IDS, FACTORS = routing("cpu", 2, 3, 2)
MANY = [fp4.quantize(torch.ones(4097, rows, 32, device="meta"), "mxfp4") for rows in (64, 32)]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, X, DOWN, IDS, FACTORS), {}, "gate_up is a Tensor"),
        ((X, fp4.quantize(X, "mxfp4"), DOWN, IDS, FACTORS), {}, r"gate_up has shape \[2, 96\], but must have \[E, 2"),
        ((X, UP, UP, IDS, FACTORS), {}, r"down has shape \[3, 64, 96\], but must have \[3, 96, 32\]"),
        ((X[:, :32], UP, DOWN, IDS, FACTORS), {}, r"x has shape \[2, 32\], but must have \[..., 96\]"),
        ((X, UP, DOWN.to("meta"), IDS, FACTORS), {}, "down is on meta"),
        ((X[:, :32].to("meta"), *MANY, IDS, FACTORS), {}, "4097 experts, but must have 1 to 4096"),
        ((X, UP, DOWN, FACTORS, FACTORS), {}, "expert_ids has dtype torch.float32"),
        ((X, UP, DOWN, IDS[:1], FACTORS), {}, r"expert_ids has shape \[1, 2\], but must have \[2, top_k\]"),
        ((X, UP, DOWN, IDS, FACTORS[:, :1]), {}, r"expert_weights has shape \[2, 1\], but must have \[2, 2\]"),
        ((X, UP, DOWN, *routing("cpu", 2, 3, 4097)), {}, "top_k is 4097, but must be at most 4096"),
        ((X, UP, DOWN, IDS, FACTORS), {"activation": "tanh"}, "activation is 'tanh'"),
        ((X, UP, DOWN, IDS, FACTORS), {"down_bias": X}, r"down_bias has shape \[2, 96\], but must have \[3, 96\]"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp4.moe(*arguments, **options)
