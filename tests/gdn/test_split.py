"""Long sequences, which the kernels cut into segments."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile.audit.inputs.rule import in_kernel, problem
from nibtile.audit.inputs.views import scattered
from nibtile.gdn.common import heuristics
from nibtile.gdn.tiers.hopper import heuristics as hopper_heuristics
from nibtile.runtime import tiers
from nibtile.runtime.device import Gpu
from tests.support.helpers import gluon_tier, gradients
from tests.support.rule import check, check_backward, chunked

pytestmark = pytest.mark.gluon_too
H100 = Gpu("sm_90", 132, 232_448)


@pytest.fixture
def chained(monkeypatch, request):
    """Segments of one chunk. Afterwards, a tier with GPU kernels must have chained some maps."""
    launcher, calls = pytest.importorskip("nibtile.gdn.common.launch"), []
    chain_maps = launcher.chain_maps
    monkeypatch.setattr(launcher, "segment_length", lambda gpu, config, *sizes: config.chunk)
    monkeypatch.setattr(hopper_heuristics, "OVERLAPPED_WHOLE_SEGMENTS", 0)
    monkeypatch.setattr(launcher, "chain_maps", lambda *args: calls.append(chain_maps(*args)))
    yield
    assert calls or request.node.callspec.params["device"][0] in ("torch", "cpu")


@pytest.fixture
def chained_both_ways(monkeypatch, request):
    """The same for the backward."""
    launcher, calls = pytest.importorskip("nibtile.gdn.common.launch"), []
    chain_maps = launcher.chain_maps
    for module in "tiers.triton.backward.rule", "tiers.ampere.ops", "tiers.hopper.heuristics":
        monkeypatch.setattr(f"nibtile.gdn.{module}.backward_segment_length", lambda gpu, config, *sizes: config.chunk)
    monkeypatch.setattr(hopper_heuristics, "NARROW_WHOLE_SEGMENTS", 0)
    monkeypatch.setattr(launcher, "chain_maps", lambda *args: calls.append(chain_maps(*args)))
    yield
    assert calls or request.node.callspec.params["device"][0] in ("torch", "cpu")


@pytest.mark.usefixtures("chained")
@pytest.mark.parametrize("rate", [0, 0.02, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_split_is_exact_whatever_the_gates(device, rate, dtype):
    """Keys reach only half of the features, so with no gate the rest of the first state must arrive unchanged."""
    arguments = problem(device, (1, 330), (1, 1), (64, 128), dtype, rate)
    arguments["k"][..., 32:] = 0
    _, state = check(chunked, arguments)
    assert rate > 0 or torch.allclose(state[:, :, 32:], arguments["initial_state"][:, :, 32:], rtol=1e-5, atol=0)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("start", [50, 180, 300])
def test_operands_that_outgrow_fp16_for_a_while(device, request, is_split, start):
    """One value swings across a chunk's start. A closed gate follows, so the true last state shows nothing of it."""
    if is_split:
        request.getfixturevalue("chained")
    arguments = problem(device, (1, 330), (1, 1), (64, 80), torch.float16) | {"scale": 2.0**-12}
    v, k = arguments["v"][0, start : start + 24, 0], arguments["k"][0, start : start + 24, 0]
    v[:, 70] = 6e4 * (-1) ** torch.arange(24, device=device)
    k[:] = k[0].clone()
    arguments["g"][0, start + 26] = -50
    check(chunked, arguments)


@pytest.mark.usefixtures("chained")
@pytest.mark.parametrize("lengths", [(2, 65), (1, 96), [3, 65, 0, 64, 90], [80, 80], [15, 1, 100]])
@pytest.mark.parametrize("state", [False, True])
def test_batches_of_split_and_whole_sequences(device, lengths, state):
    check(chunked, problem(device, lengths, (1, 2), (24, 20), torch.float32, state=state))


@pytest.mark.usefixtures("chained")
@pytest.mark.parametrize("widths", [(128, 128), (96, 80), (256, 80)])
def test_wide_heads_after_rows_in_no_sequence(device, widths):
    arguments = problem(device, (1, 340), (1, 1), widths) | {"cu_seqlens": torch.tensor([70, 330], device=device)}
    check(chunked, arguments)


@pytest.mark.usefixtures("chained")
def test_strided_views(device):
    arguments = problem(device, (1, 70), widths=(16, 24), dtype=torch.float16)
    check(chunked, {name: scattered(each) for name, each in arguments.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [1e-5, 1])
def test_one_long_sequence_with_few_heads(device, rate):
    check(chunked, problem(device, (1, 16384), (1, 2), (128, 128), rate=rate) | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.usefixtures("chained_both_ways")
@pytest.mark.parametrize(("rate", "dtype"), [(0, torch.bfloat16), (0, torch.float32), (5, torch.bfloat16)])
def test_the_backwards_split_is_exact_whatever_the_gates(device, rate, dtype):
    """With no gate, the features that no key or query reaches must hand the last state's gradient on unchanged."""
    arguments = problem(device, (1, 270), (1, 1), (64, 80), dtype, rate)
    arguments["k"][..., 32:] = arguments["q"][..., 32:] = 0
    seeds = [torch.randn_like(arguments[name]) for name in ("v", "initial_state")]
    found = check_backward(arguments, seeds=seeds)["initial_state"]
    assert rate > 0 or torch.allclose(found[:, :, 32:], seeds[1][:, :, 32:], rtol=1e-5, atol=0)


@pytest.mark.usefixtures("chained_both_ways")
@pytest.mark.parametrize("lengths", [(2, 129), [3, 160, 0, 128, 135]])
@pytest.mark.parametrize("state", [False, True])
def test_gradients_of_split_and_whole_sequences(device, lengths, state):
    check_backward(problem(device, lengths, (1, 2), (24, 12), torch.float32, state=state))


@pytest.mark.usefixtures("chained_both_ways")
@pytest.mark.parametrize("widths", [(96, 80), (256, 16)])
def test_gradients_of_wide_heads_after_rows_in_no_sequence(device, widths):
    arguments = problem(device, (1, 340), (1, 1), widths) | {"cu_seqlens": torch.tensor([70, 330], device=device)}
    check_backward(arguments)


@pytest.mark.usefixtures("chained_both_ways")
@pytest.mark.parametrize("edges", [[-5, 2**30, 7, 2**40], [290, 3, 299, 0]])
def test_hostile_boundaries_keep_the_backwards_maps_inside_their_tensor(monkeypatch, device, edges):
    launcher, guards = pytest.importorskip("nibtile.gdn.common.launch"), []

    def guarded(*args, split_for=launcher.split_for, **options):
        split = split_for(*args, **options)
        if split.maps is None:  # the forward's
            return split
        before, maps, after = split.maps.new_full((3, *split.maps.shape), 7.0)
        guards.extend([before, after])
        return split._replace(maps=maps)

    monkeypatch.setattr(launcher, "split_for", guarded)
    gradients(chunked, problem(device, [100] * 3, (1, 1), (16, 80)) | {"cu_seqlens": torch.tensor(edges).to(device)})
    assert guards or tiers.forced_tier() in ("torch", "cpu")
    assert all((each == 7).all() for each in guards)


@pytest.mark.gpu(gib=12)
@pytest.mark.parametrize("tier", ["triton", pytest.param(gluon_tier(), marks=pytest.mark.gpu(gib=12, tier="any"))])
@pytest.mark.parametrize(("lengths", "rate"), [((1, 4200), 1e-5), ([70, 2300, 0, 1800], 0.01)])
def test_gradients_of_a_long_sequence_with_few_heads(tier, lengths, rate):
    with nibtile.use_tier(tier):
        check_backward(in_kernel(problem("cuda", lengths, (1, 2), (128, 128)), rate))


def test_one_long_sequence_fills_an_h100():
    config = heuristics.scan_config(H100, 128, 128, 2)
    segments = 32768 // heuristics.segment_length(H100, config, 32768, 8, 128, 128, 2)
    assert 132 <= segments * 8 * 128 // config.block_v <= 2 * 132


@given(tokens=st.integers(1, 2**22), heads=st.integers(1, 64))
def test_scratch_is_at_most_twice_the_result(tokens, heads):
    for key_width, value_width, size in itertools.product([1, 96, 256], [16, 18, 20, 36, 68, 128, 1024], [2, 4]):
        if config := heuristics.scan_config(H100, key_width, value_width, size):
            length = heuristics.segment_length(H100, config, tokens, heads, key_width, value_width, size)
            maps = (tokens - 1) // length * (value_width + key_width) * key_width * 4
            assert tokens * (2 * config.chunk * size + 16) + maps <= 2 * tokens * value_width * size
        else:
            assert value_width < 20 or (size, key_width) == (4, 256)
