"""What only the hopper tier has: its layout, its plans, and its way of passing partial sums."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.weights import random_weight
from nibtile.fp4 import layouts, reference
from nibtile.fp4.params import FP4Operand, LinearParams, linear_op
from nibtile.fp4.tiers.hopper.heuristics import (
    BLOCK_MS,
    BRIEF,
    FP8,
    PACKED,
    UNPACKED,
    OneWaveTiling,
    Schedule,
    SmallTiling,
    gemm_schedule,
    one_wave_tiling,
    tilings,
)
from nibtile.runtime.device import Gpu
from tests.support.weights import in_fragments

on_hopper = pytest.mark.gpu(tier="hopper")
H100 = Gpu("sm_90", 132, 232_448)


def every_tiling(*tables):
    found = dict.fromkeys(tiling for sizes in tables for rows in BLOCK_MS for tiling in tilings(rows, sizes))
    return pytest.mark.parametrize("tiling", found, ids=lambda each: f"{each.block_m}x{each.slices}-{each.registers}")


def rows_of(count, k, dtype=torch.bfloat16):
    """With NaN beside and below them."""
    return torch.full((count + 1, k + 64), torch.nan, dtype=dtype, device="cuda")[:count, :k].normal_()


@pytest.fixture
def force(monkeypatch):
    from nibtile.fp4.tiers.hopper import ops

    monkeypatch.setattr(ops, "suits_rows", lambda *args: True)
    monkeypatch.setattr(ops, "one_wave_tiling", lambda *args: None)

    def use(plan):
        monkeypatch.setattr(ops, "gemm_schedule", lambda *args: plan)

    return use


@given(
    leading=st.sampled_from([(), (1,), (3,)]),
    features=st.integers(1, 200),
    blocks=st.integers(1, 12),
    format=st.sampled_from([("nvfp4", 16), ("mxfp4", 32)]),
)
def test_fragments_unpack_to_the_same_bytes(leading, features, blocks, format):
    codes = torch.randint(0, 256, (*leading, features, blocks * format[1] // 2), dtype=torch.uint8)
    weight = fp4.FP4Tensor(codes, torch.randint_like(codes[..., :blocks], 0, 256), format[0])
    plain = fp4.unpack(in_fragments(weight))
    assert torch.equal(plain.codes, weight.codes)
    assert torch.equal(plain.scales, weight.scales)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fragments_of_whole_units_take_one_more_unit_of_scales_a_panel(format):
    weight = random_weight(192, 2880, format, "cpu")
    assert in_fragments(weight).nbytes == weight.nbytes + 3 * (256 if format == "nvfp4" else 128)


@settings(max_examples=200)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 9000), st.integers(1, 60_000), st.integers(1, 2000)),
    terms=st.integers(1, 2),
    packed=st.booleans(),
)
def test_plans_keep_the_schedules_conditions(sizes, terms, packed):
    """A CTA with an empty share would never raise the flag that its tile's owner waits for."""
    *others, blocks = sizes
    tiling, ctas, splits, _ = gemm_schedule(H100, *others, 16 * blocks, terms, packed)
    assert 1 <= splits <= min(-(-16 * blocks // tiling.block_k), 128)
    assert 1 <= ctas <= H100.num_sms
    assert tiling.block_m % terms == 0


@on_hopper
@every_tiling(PACKED, BRIEF)
def test_every_tiling_under_every_kind_of_schedule(force, tiling):
    x, weight = rows_of(2 * tiling.block_m + 1, 4112), random_weight(328, 4112, "nvfp4", "cuda")
    packed, expected = fp4.pack(weight), reference.linear(x, weight)
    for ctas, splits in (1, 1), (4, 1), (4, 5), (7, 2), (132, 2), (132, 5), (50, 5):
        force(Schedule(tiling, ctas, splits))
        assert relative_error(result := fp4.linear(x, packed), expected) <= 2**-8
        if tiling.block_m in (2, 16, 96, 256):
            force(Schedule(tiling, ctas, splits, polls=0))  # every owner hands over, unless it is the last to come
            assert same_bits(fp4.linear(x, packed), result)


@on_hopper
@pytest.mark.parametrize("tiling", [None, *tilings(16, PACKED), *tilings(256, PACKED)], ids=str)
def test_mxfp4_is_exact_whatever_scales_share_a_tile(request, tiling):
    """Every row has scales from 2^-127 to 2. One row of each panel but the first also has a larger one, or NaN.

    With no tiling the weight is not packed, and takes one wave.
    """
    scales = torch.randint(129, (65, 64, 8), dtype=torch.uint8)
    scales[..., :2] = torch.tensor([0, 128])
    scales[range(1, 65), range(64), 5] = torch.tensor([129, 130, 200, 252, 255] * 13, dtype=torch.uint8)[:64]
    codes = torch.randint(256, (65 * 64, 128), dtype=torch.uint8)
    weight = fp4.FP4Tensor(codes, scales.flatten(0, 1), "mxfp4").to("cuda")
    x = torch.eye(256, dtype=torch.bfloat16, device="cuda")
    if tiling is None:
        assert one_wave_tiling(H100, 1, 256, 65 * 64, 256)
    else:
        request.getfixturevalue("force")(Schedule(tiling, 132, 1))
    result = fp4.linear(x, weight if tiling is None else fp4.pack(weight))
    torch.testing.assert_close(result.double(), reference.linear(x, weight), rtol=0, atol=0, equal_nan=True)


@on_hopper
@every_tiling(FP8)
def test_every_tiling_in_fp8(force, tiling):
    x, weight = rows_of(2 * tiling.block_m + 1, 4112), random_weight(328, 4112, "nvfp4", "cuda")
    expected = reference.linear(x.mul_(torch.rand(len(x), 1, device="cuda") + 0.1), weight, None, "fp8")
    for ctas, splits in (4, 1), (50, 5):
        force(Schedule(tiling, ctas, splits))
        assert relative_error(fp4.linear(x, fp4.pack(weight), activations="fp8"), expected) <= 2**-8


@on_hopper
@pytest.mark.parametrize("block_m", [96, 160, 192])
@pytest.mark.parametrize(("dtype", "activations"), [(torch.float16, None), (torch.bfloat16, "nvfp4")])
def test_tiles_of_two_parts_with_the_last_row_in_either(force, block_m, dtype, activations):
    """The first kind takes two terms a row, and the second a scale for each row."""
    weight, bias = random_weight(200, 1056, "mxfp4", "cuda"), torch.randn(200, device="cuda")
    tile = block_m if activations else block_m // 2
    for rows, splits in (3, 1), (tile - 1, 3), (tile + 2, 3), (2 * tile - 5, 1):
        force(Schedule(next(tilings(block_m, PACKED)), 12, splits))
        x = rows_of(rows, 1056, dtype).mul_(torch.rand(rows, 1, device="cuda") + 0.1)
        result = fp4.linear(x, fp4.pack(weight), bias, activations=activations)
        assert relative_error(result, reference.linear(x, weight, bias, activations)) <= torch.finfo(dtype).eps / 2


@on_hopper
@every_tiling(UNPACKED)
@pytest.mark.parametrize(("format", "layout"), [("nvfp4", "plain"), ("mxfp4", "aiter")])
def test_every_tiling_on_weights_that_are_not_packed(force, tiling, format, layout):
    x, weight = rows_of(tiling.block_m + 1, 2112), random_weight(176, 2112, format, "cuda")
    stored = weight.codes, weight.scales
    if layout == "aiter":
        stored = layouts.to_aiter_codes(weight.codes), layouts.to_aiter_scales(weight.scales)
    for ctas, splits in (3, 1), (40, 3):
        force(Schedule(tiling, ctas, splits))
        out = x.new_empty((len(x), 176))
        assert (
            nibtile.tier_of(
                linear_op,
                LinearParams(x, None, None, FP4Operand(*stored, format, layout, weight.global_scale), None, out),
            )
            == "hopper"
        )
        assert relative_error(out, reference.linear(x, weight)) <= 2**-8


@on_hopper
@pytest.mark.parametrize(("rows", "cluster"), [(64, 2), (64, 4), (128, 2), (128, 4)])
@pytest.mark.parametrize(
    ("format", "layout"), [("nvfp4", "plain"), ("mxfp4", "plain"), ("mxfp4", "aiter"), ("nvfp4", "blocked")]
)
def test_one_wave(monkeypatch, rows, cluster, format, layout):
    """K ends in the first step, in a second one, and after the stages have gone round. One CTA has no features."""
    from nibtile.fp4.tiers.hopper import ops

    monkeypatch.setattr(ops, "one_wave_tiling", lambda *args: OneWaveTiling(rows, cluster))
    for k in (128, 256, 1664) if (format, layout) == ("mxfp4", "plain") else (64, 192, 1728):
        x, weight, bias = rows_of(rows + 1, k), random_weight(176, k, format, "cuda"), torch.randn(176).cuda()
        stored, out = (weight.codes, weight.scales), x.new_empty((len(x), 176))
        if layout != "plain":
            to_scales = layouts.to_aiter_scales if layout == "aiter" else layouts.to_blocked
            stored = (
                layouts.to_aiter_codes(weight.codes) if layout == "aiter" else weight.codes,
                to_scales(weight.scales),
            )
            stored[1][stored[1] == 0] = 0xFF
        params = LinearParams(x, "nvfp4", None, FP4Operand(*stored, format, layout, weight.global_scale), bias, out)
        assert nibtile.tier_of(linear_op, params) == "hopper"
        assert relative_error(out, reference.linear(x, weight, bias, "nvfp4")) <= 2**-8


@on_hopper
def test_bf16_rows_round_to_mxfp4_as_quantize_does():
    """Every bf16 is the largest of one block, and a lesser value of others."""
    from nibtile.fp4.common.dense_rows import dense_rows

    largest = torch.arange(2**15)[:, None]
    bits = (largest - torch.randint(800, (2**15, 32))).clamp(min=0).scatter(1, largest % 32, largest)
    x = (bits - 2**15 * torch.randint(2, bits.shape)).short().view(torch.bfloat16).view(-1, 256)
    expected = fp4.quantize(x, "mxfp4").dequantize(torch.bfloat16)
    torch.testing.assert_close(dense_rows(x.cuda(), "mxfp4").cpu(), expected, rtol=0, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("layout", ["plain", "aiter"])
@pytest.mark.parametrize("tiling", [SmallTiling(*tile, warps) for tile in ((8, 16), (16, 32)) for warps in (4, 8)])
def test_every_small_tiling(monkeypatch, tiling, layout):
    from nibtile.fp4.tiers.hopper import ops

    monkeypatch.setattr(ops, "small_tiling", lambda *args: tiling)
    for rows, k in (1, 128), (19, 2176 if layout == "plain" else 2112):
        x, weight, bias = rows_of(rows, k), random_weight(176, k, "mxfp4", "cuda"), torch.randn(176).cuda()
        stored, out = (weight.codes, weight.scales), x.new_empty((rows, 176))
        if layout == "aiter":
            stored = layouts.to_aiter_codes(weight.codes), layouts.to_aiter_scales(weight.scales)
            stored[1][stored[1] == 0] = 0xFF
        assert (
            nibtile.tier_of(
                linear_op, LinearParams(x, "mxfp4", None, FP4Operand(*stored, "mxfp4", layout, None), bias, out)
            )
            == "hopper"
        )
        assert relative_error(out, reference.linear(x, weight, bias, "mxfp4")) <= 2**-8


@on_hopper
def test_the_small_product_rounds_every_bf16_as_quantize_does():
    """Each value goes beside its neighbours, and again beside others that are up to 16 times as large."""
    values = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.bfloat16)
    x = torch.cat([values, values.view(-1, 32, 16).mT.flatten()]).view(-1, 128)
    identity = fp4.quantize(torch.eye(128, device="cuda"), "mxfp4")
    assert nibtile.tier_of(fp4.linear, x[:8], identity, activations="mxfp4") == "hopper"
    result = torch.cat([fp4.linear(rows, identity, activations="mxfp4") for rows in x.split(8)])
    rounded = reference.dequantize(reference.quantize(x, "mxfp4")).bfloat16()
    expected = reference.linear(rounded, identity).bfloat16()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packed_weights_of_any_size_take_the_tier(format, dtype):
    weight = fp4.pack(random_weight(35, 96, format, "cuda"))
    assert nibtile.tier_of(fp4.linear, rows_of(3, 96, dtype), weight) == "hopper"
    assert nibtile.tier_of(fp4.matmul, random_weight(3, 96, "nvfp4", "cuda"), weight) == "hopper"
    assert nibtile.tier_of(fp4.linear, rows_of(3, 96, torch.float32), weight) == "triton"


@on_hopper
def test_one_compilation_serves_other_strides_and_alignments():
    """The first call has every value that Triton likes to specialise on."""
    weight = random_weight(64, 1024, "nvfp4", "cuda", torch.rand(64, device="cuda"))
    odd = fp4.FP4Tensor(weight.codes, weight.scales, "nvfp4", 0.5)
    biases = torch.randn(129, device="cuda")
    for x, each, bias in (
        (torch.randn(1, 1024, device="cuda").bfloat16(), weight, biases[:64]),
        (rows_of(2, 1032)[:, 8:], odd, biases[1::2]),
    ):
        assert relative_error(fp4.linear(x, fp4.pack(each), bias), reference.linear(x, each, bias)) <= 2**-8


@on_hopper
@pytest.mark.unpoisoned
@pytest.mark.parametrize("polls", [128, 2, 0])
@pytest.mark.parametrize("ctas", [128, 100, 500])
def test_scratch_that_is_used_again_uncleared(force, ctas, polls):
    """A flag left raised would let the next call add the last call's partial sums. 500 CTAs do not fit at once."""
    weight, inputs = fp4.pack(random_weight(4096, 4096, "nvfp4", "cuda")), [rows_of(16, 4096) for _ in range(3)]
    force(Schedule(next(tilings(16, BRIEF)), ctas, 16 if ctas > 132 else 4, polls))
    expected, graph = [fp4.linear(x, weight) for x in inputs], torch.cuda.CUDAGraph()
    assert relative_error(expected[0], reference.linear(inputs[0], fp4.unpack(weight))) <= 2**-8
    with torch.cuda.graph(graph):
        results = [fp4.linear(inputs[turn % 3], weight) for turn in range(60)]
    for _ in range(5):
        graph.replay()
        assert all(same_bits(result, expected[turn % 3]) for turn, result in enumerate(results))


@on_hopper
@pytest.mark.unpoisoned
def test_a_weight_that_was_packed_just_before():
    x, weight, graph = rows_of(1, 4096), random_weight(4096, 4096, "mxfp4", "cuda"), torch.cuda.CUDAGraph()
    fp4.linear(x, fp4.pack(weight))
    with torch.cuda.graph(graph):
        result = fp4.linear(x, fp4.pack(weight))
    for _ in range(3):
        weight.codes.random_()
        graph.replay()
        assert relative_error(result, reference.linear(x, weight)) <= 2**-8
