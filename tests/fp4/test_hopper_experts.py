"""Each way through an expert layer on Hopper, and the backward's GEMM."""

import itertools

import pytest
import torch

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.audit.trials.fp4 import EXPERT_LIMITS, FP8_EXPERT_LIMIT
from nibtile.fp4 import reference
from nibtile.fp4.packed import operand_of
from nibtile.fp4.params import LinearBackwardParams, linear_backward_op
from nibtile.fp4.tiers.hopper import heuristics
from nibtile.fp4.tiers.hopper.heuristics import BLOCK_MS, EXPERT_BLOCK_MS, FP8, PACKED, Schedule, tilings
from tests.support.weights import EXPERT_KINDS

pytestmark = pytest.mark.gpu(tier="hopper")
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def force(monkeypatch):
    from nibtile.fp4.tiers.hopper import experts

    def use(tiling, ctas, splits, sorts=False):
        monkeypatch.setattr(experts, "sorts_first", lambda *args: sorts)
        monkeypatch.setattr(experts, "suits_gemvs", lambda *args: False)
        monkeypatch.setattr(experts, "expert_block_m", lambda *args: tiling.block_m)
        monkeypatch.setattr(experts, "expert_schedule", lambda *args: Schedule(tiling, ctas, splits))

    return use


def uneven_layer(block_m, format, dtype):
    """An expert's rows end at each edge of the tile's widths, or just past it. Neither size is whole tiles."""
    first = 1 << block_m.bit_length() - 1
    counts = [0, 1, *(first // each + past for each in (4, 2, 1) for past in (0, 1)), block_m, 2 * block_m + 1]
    ids = torch.arange(-1, len(counts)).repeat_interleave(torch.tensor([3, *counts]))
    ids, weights = (
        ids[torch.randperm(len(ids)), None].cuda(),
        list(random_experts(len(counts), 1056, 352, format, "cuda")),
    )
    biases = {
        name: torch.randn(each.shape[:2], device="cuda") / 4
        for name, each in zip(("gate_up_bias", "down_bias"), weights, strict=True)
    }
    return torch.randn(len(ids), 1056).to("cuda", dtype), weights, (ids, torch.rand(ids.shape).cuda() + 0.5), biases


def worst_row(result, expected):
    return ((result - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)).max()


def name_of(value):
    return f"{value.block_m}x{value.slices}" if isinstance(value, heuristics.Tiling) else str(value)


def kinds(sizes, formats, activations):
    for size, format in zip(EXPERT_BLOCK_MS, itertools.cycle(formats), strict=False):
        yield from ((tiling, format, BF16, activations) for tiling in tilings(size, sizes))


KINDS = [
    *kinds(PACKED, ["mxfp4", "nvfp4"], None),
    *kinds(FP8, ["nvfp4", "mxfp4"], "fp8"),
    *((next(tilings(size, PACKED)), "mxfp4", FP16, None) for size in (16, 160)),
]


@pytest.mark.parametrize(("tiling", "format", "dtype", "activations"), KINDS, ids=name_of)
def test_every_tiling_at_every_width(force, tiling, format, dtype, activations):
    x, weights, routing, biases = uneven_layer(tiling.block_m // (1 + (dtype == FP16)), format, dtype)
    expected = reference.moe(x, *weights, *routing, activations=activations, **biases)
    for ctas, sorts in (5, False), (132, tiling.block_m == 160):
        force(tiling, ctas, 1, sorts)
        result = fp4.moe(x, *map(fp4.pack, weights), *routing, activations=activations, **biases)
        limit = FP8_EXPERT_LIMIT if activations else EXPERT_LIMITS[dtype]
        assert relative_error(result, expected) <= limit
        assert worst_row(result, expected) <= 3 * limit


@pytest.mark.parametrize("block_m", [8, 64, 160])
def test_split_tiles_give_the_same_bits_each_time(force, block_m):
    force(next(tilings(block_m, PACKED)), 132, 2)
    x, weights, routing, biases = uneven_layer(block_m, "mxfp4", BF16)
    first, *others = (fp4.moe(x, *map(fp4.pack, weights), *routing, **biases) for _ in range(4))
    assert worst_row(first, reference.moe(x, *weights, *routing, **biases)) <= EXPERT_LIMITS[BF16]
    assert all(same_bits(first, each) for each in others)


@pytest.mark.parametrize("options", EXPERT_KINDS, ids=str)
def test_every_activation_in_the_epilogue(force, options):
    force(next(tilings(16, PACKED)), 132, 1)
    weights = list(random_experts(3, 96, 48, "nvfp4", "cuda", options.get("gated", True)))
    x, routing = torch.randn(20, 96).to("cuda", BF16), (torch.randint(3, (20, 2)).cuda(), torch.rand(20, 2).cuda())
    result = fp4.moe(x, *map(fp4.pack, weights), *routing, **options)
    assert relative_error(result, reference.moe(x, *weights, *routing, **options)) <= EXPERT_LIMITS[BF16]


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("shift", [-100, -64, 64, 100])
def test_x_and_the_scales_far_apart(tokens, shift):
    """A power of two moves from x to the first matrix, which changes no product."""
    weights = list(random_experts(3, 288, 96, "mxfp4", "cuda"))
    x, routing = torch.randn(tokens, 288).to("cuda", BF16), (torch.randint(3, (tokens, 2)), torch.rand(tokens, 2))
    routing = [each.cuda() for each in routing]
    expected = reference.moe(x, *weights, *routing)
    weights[0].scales.copy_(weights[0].scales.int() + shift)
    result = fp4.moe(x * 2.0**-shift, *map(fp4.pack, weights), *routing)
    assert relative_error(result, expected) <= EXPERT_LIMITS[BF16]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(("tokens", "choices"), [(1, 1), (1, 9), (5, 4), (2, 16)])
def test_gemvs_pass_over_ids_that_name_no_expert(format, tokens, choices):
    weights = list(random_experts(20, 1056, 352, format, "cuda"))
    weights[0].scales[0] = weights[1].scales[0] = 255
    assert heuristics.suits_gemvs(tokens, choices, 20, 1056, 704, 352)
    ids, factors = torch.randint(1, 20, (choices, tokens)).cuda().T, torch.rand(choices, tokens).cuda().T
    ids[0, 1::3], factors[0, 1::3], ids[-1, 2::4] = -1, torch.nan, 2**32 + 1
    x, bias = torch.randn(tokens, 1056).to("cuda", BF16), torch.randn(20, 1056).cuda()
    result = fp4.moe(x, *map(fp4.pack, weights), ids, factors, down_bias=bias)
    assert worst_row(result, reference.moe(x, *weights, ids, factors, down_bias=bias)) <= EXPERT_LIMITS[BF16]


@pytest.mark.parametrize(("tokens", "choices", "width"), [(8, 9, 256), (8, 10, 128), (48, 10, 128), (8, 6, 544)])
def test_gemvs_on_many_short_experts_with_no_bias(tokens, choices, width):
    weights, x = list(random_experts(300, 1056, width, "mxfp4", "cuda")), torch.randn(tokens, 1056).to("cuda", BF16)
    assert heuristics.suits_gemvs(tokens, choices, 300, 1056, 2 * width, width)
    routing = torch.randint(300, (tokens, choices)).cuda(), torch.rand(tokens, choices).cuda()
    first, second = (fp4.moe(x, *map(fp4.pack, weights), *routing) for _ in range(2))
    assert worst_row(first, reference.moe(x, *weights, *routing)) <= EXPERT_LIMITS[BF16]
    assert same_bits(first, second)


@pytest.mark.parametrize(("block_m", "format"), [(160, "nvfp4"), (288, "mxfp4")])
def test_backward_at_every_width(force, block_m, format):
    force(next(tilings(block_m, PACKED)), 132, 2, block_m == 288)
    x, weights, routing, biases = uneven_layer(block_m, format, BF16)
    wide, d_out = x.double().requires_grad_(), torch.randn_like(x)
    (result,) = torch.autograd.grad(fp4.moe(x.requires_grad_(), *map(fp4.pack, weights), *routing, **biases), x, d_out)
    (expected,) = torch.autograd.grad(reference.moe(wide, *weights, *routing, **biases), wide, d_out.double())
    assert worst_row(result, expected) <= EXPERT_LIMITS[BF16]


@pytest.mark.parametrize("block_m", BLOCK_MS[2:])
def test_every_tiling_of_a_linear_layers_backward(monkeypatch, block_m):
    from nibtile.fp4.tiers.hopper import ops

    weight = random_weight(1064, 352, "nvfp4" if block_m % 3 else "mxfp4", "cuda")
    d_out = torch.full((block_m + 4, 1128), torch.nan, dtype=BF16, device="cuda")[:-1, :1064].normal_()
    for ctas, splits in (2, 1), (50, 3):
        schedule = Schedule(next(tilings(block_m, PACKED)), ctas, splits)
        monkeypatch.setattr(ops, "dgrad_schedule", lambda *args, schedule=schedule: schedule)
        params = LinearBackwardParams(d_out, operand_of(fp4.pack(weight)), d_out.new_empty(len(d_out), 352))
        assert nibtile.tier_of(linear_backward_op, params) == "hopper"
        assert relative_error(params.d_x, d_out.double() @ reference.dequantize(weight)) <= 2**-8
