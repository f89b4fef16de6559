"""The gradients of the short convolution and of the gated norm, against float64 autograd."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibtile import gdn
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference
from tests.support.helpers import FLOATS, check_gradients, gradients

LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 2e-6}
conv = partial(gdn.causal_conv1d, output_final_state=True)


def conv_problem(device, lengths, taps=4, kept=4, channels=20, dtype=torch.float32):
    shape, count = ((1, sum(lengths)), len(lengths)) if isinstance(lengths, list) else (lengths, lengths[0])
    shapes = {"x": (*shape, channels), "weight": (channels, taps), "bias": (channels,)}
    if kept is not None:
        shapes["initial_state"] = count, channels, kept
    made = {name: torch.randn(each).to(device, dtype) for name, each in shapes.items()}
    if isinstance(lengths, list):
        made["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    return made | {"activation": "silu"}


@pytest.mark.parametrize("dtype", FLOATS)
def test_conv(device, dtype):
    check_gradients(conv, reference.conv, conv_problem(device, (2, 130), channels=260, dtype=dtype), LIMITS[dtype])


@pytest.mark.parametrize(("taps", "kept"), [(1, 0), (2, None), (4, 3), (3, 9), (16, 16)])
def test_conv_windows_and_sequences_shorter_than_them(device, taps, kept):
    arguments = conv_problem(device, [2, 0, 17, 1], taps, kept) | {"activation": None, "bias": None}
    arguments = {name: scattered(each) if torch.is_tensor(each) else each for name, each in arguments.items()}
    check_gradients(conv, reference.conv, arguments, LIMITS[torch.float32])


@settings(max_examples=5)
@given(lengths=st.lists(st.sampled_from([0, 1, 3, 124, 125, 127]), min_size=1, max_size=3))
def test_conv_in_any_packing(device, lengths):
    check_gradients(conv, reference.conv, conv_problem(device, [*lengths, 2], channels=3), LIMITS[torch.float32])


def test_conv_never_reads_rows_in_no_sequence(device):
    arguments = conv_problem(device, [20, 20]) | {"cu_seqlens": torch.tensor([2, 9, 30], device=device)}
    seeds = [torch.randn_like(arguments[name]) for name in ("x", "initial_state")]
    expected = check_gradients(conv, reference.conv, arguments, LIMITS[torch.float32], seeds)
    for each in arguments["x"], seeds[0]:
        each[:, :2] = each[:, 30:] = torch.nan
    found, _ = gradients(conv, arguments, seeds)
    assert all(same_bits(found[name], expected[name]) for name in found)


@pytest.mark.parametrize("lengths", [(2, 0), (0, 3), [0]])
def test_conv_of_no_tokens(device, lengths):
    found, seeds = gradients(conv, conv_problem(device, lengths))
    assert torch.equal(found["initial_state"], seeds[1])
    assert not found["weight"].any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "activation"), [((2, 37, 3, 96), "silu"), ((5, 2100), "sigmoid"), ((7,), "silu")])
def test_norm(device, dtype, shape, activation):
    x, gate = (3 * torch.randn(2, *shape)).to(device, dtype)
    arguments = {"x": x, "gate": scattered(gate), "weight": torch.randn(shape[-1]).to(x), "activation": activation}
    check_gradients(gdn.gated_rms_norm, reference.norm, arguments, LIMITS[dtype])


def test_norm_without_a_weight_or_an_epsilon_or_rows(device):
    x, gate = torch.randn(2, 3, 16, device=device)
    check_gradients(gdn.gated_rms_norm, reference.norm, {"x": x, "gate": gate, "eps": 0.0}, LIMITS[torch.float32])
    found, _ = gradients(gdn.gated_rms_norm, {"x": x[:0], "gate": gate[:0], "weight": x[0]})
    assert not found["weight"].any()
