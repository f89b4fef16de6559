"""Long sequences, which the kernels cut into segments."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile.gdn import tuning, tuning_hopper
from nibtile.runtime.device import Gpu
from tests.support.helpers import scattered
from tests.support.rule import check, chunked, problem

pytestmark = pytest.mark.hopper_too
H100 = Gpu("sm_90", 132, 232_448)


@pytest.fixture
def chained(monkeypatch, request):
    """Segments of one chunk. Afterwards, a tier with kernels must have chained some maps."""
    launcher, calls = pytest.importorskip("nibtile.gdn.kernels.chunked"), []
    chain_maps = launcher.chain_maps
    monkeypatch.setattr(launcher, "segment_length", lambda gpu, config, *sizes: config.chunk)
    monkeypatch.setattr(tuning_hopper, "OVERLAPPED_WHOLE_SEGMENTS", 0)
    monkeypatch.setattr(launcher, "chain_maps", lambda *args: calls.append(chain_maps(*args)))
    yield
    assert calls or request.node.callspec.params["device"][0] == "torch"


@pytest.mark.usefixtures("chained")
@pytest.mark.parametrize("rate", [0, 0.02, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_split_is_exact_whatever_the_gates(device, rate, dtype):
    """Keys reach only half of the features, so with no gate the rest of the first state must arrive unchanged."""
    arguments = problem(device, (1, 330), (1, 1), (64, 128), dtype, rate)
    arguments["k"][..., 32:] = 0
    _, state = check(chunked, arguments)
    assert rate > 0 or torch.allclose(state[:, :, 32:], arguments["initial_state"][:, :, 32:], rtol=1e-5, atol=0)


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


def test_one_long_sequence_fills_an_h100():
    config = tuning.scan_config(H100, 128, 128, 2)
    segments = 32768 // tuning.segment_length(H100, config, 32768, 8, 128, 128, 2)
    assert 132 <= segments * 8 * 128 // config.value_tile <= 2 * 132


@given(tokens=st.integers(1, 2**22), heads=st.integers(1, 64))
def test_scratch_is_at_most_twice_the_result(tokens, heads):
    for key_width, value_width, size in itertools.product([1, 96, 256], [16, 18, 20, 36, 68, 128, 1024], [2, 4]):
        if config := tuning.scan_config(H100, key_width, value_width, size):
            length = tuning.segment_length(H100, config, tokens, heads, key_width, value_width, size)
            maps = (tokens - 1) // length * (value_width + key_width) * key_width * 4
            assert tokens * (2 * config.chunk * size + 16) + maps <= 2 * tokens * value_width * size
        else:
            assert value_width < 20 or (size, key_width) == (4, 256)
