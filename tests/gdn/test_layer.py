"""The short convolution and the gated norm."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import gdn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference
from tests.support.helpers import FLOATS

LIMITS = {torch.bfloat16: 2.5e-3, torch.float16: 3e-4, torch.float32: 1e-6}  # one rounding


def convolution(device, lengths=(2, 37), channels=24, taps=4, kept=None, dtype=torch.bfloat16):
    packed = isinstance(lengths, list)
    shape, sequences = ((1, sum(lengths)), len(lengths)) if packed else (lengths, lengths[0])
    made = {"x": torch.randn(*shape, channels), "weight": torch.randn(channels, taps), "bias": torch.randn(channels)}
    if kept is not None:
        made["initial_state"] = torch.randn(sequences, channels, kept)
    made = {name: each.to(device, dtype) for name, each in made.items()}
    return made | ({"cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)], device=device)} if packed else {})


def check_conv(arguments):
    out, state = gdn.causal_conv1d(**arguments, output_final_state=True)
    expected, expected_state = reference.conv(**arguments)
    assert out.dtype == state.dtype == arguments["x"].dtype
    assert relative_error(out, expected) <= LIMITS[out.dtype]
    assert torch.equal(state.double(), expected_state)
    return out


def test_the_convolutions_definition_is_torchs():
    x, weight, bias = convolution("cpu", dtype=torch.float64).values()
    expected = torch.nn.functional.conv1d(x.mT, weight[:, None], bias, padding=3, groups=24)[..., :37].mT
    out, state = reference.conv(x, weight, bias, "silu")
    assert torch.allclose(out, torch.nn.functional.silu(expected))
    assert torch.equal(state, x[:, -4:].mT)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", [None, "silu", "swish"])
def test_the_convolution(device, dtype, activation):
    check_conv(convolution(device, channels=300, dtype=dtype) | {"activation": activation})


@pytest.mark.parametrize(("taps", "kept"), [(1, 0), (1, None), (2, 1), (4, 3), (4, 7), (6, 6), (16, 15)])
@pytest.mark.parametrize("lengths", [(2, 1), (1, 19), [2, 0, 9, 1]])
def test_windows_and_states(device, taps, kept, lengths):
    check_conv(convolution(device, lengths, taps=taps, kept=kept))


def test_without_a_bias_or_a_final_state(device):
    arguments = convolution(device) | {"bias": None}
    out, nothing = gdn.causal_conv1d(**arguments)
    assert nothing is None
    assert same_bits(out, check_conv(arguments))


def test_nan_crosses_no_boundary_and_rows_in_no_sequence_are_zeros(device):
    arguments = convolution(device, (1, 60)) | {"cu_seqlens": torch.tensor([18, 20, 41, 45], device=device)}
    expected, _ = reference.conv(**arguments)
    arguments["x"][:, :20] = arguments["x"][:, 41:] = torch.nan
    out, _ = gdn.causal_conv1d(**arguments)
    assert relative_error(out[:, 20:41], expected[:, 20:41]) <= LIMITS[out.dtype]
    assert not out[:, :18].any()
    assert not out[:, 45:].any()


@pytest.mark.parametrize("lengths", [(2, 20), [3, 20]])
def test_convolving_strided_views(device, lengths):
    check_conv({name: scattered(each) for name, each in convolution(device, lengths, kept=3).items()})


@pytest.mark.parametrize("edges", [[-5, 9, 2**40], [9, 3, 20], [20, 0, 7]])
def test_bad_boundaries_stay_inside_the_tensors(device, edges):
    arguments = {name: scattered(each) for name, each in convolution(device, [10, 10], kept=3).items()}
    arguments["cu_seqlens"], pool = torch.tensor(edges, device=device), arguments["initial_state"]
    gdn.causal_conv1d(**arguments, state_indices=torch.arange(2, device=device))
    assert pool.isfinite().all()


@pytest.mark.parametrize("sizes", [{"lengths": (0, 5)}, {"lengths": (2, 0)}, {"lengths": [0, 0]}, {"channels": 0}])
def test_convolving_nothing(device, sizes):
    check_conv(convolution(device, kept=3, **sizes))


@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=5), kept=st.sampled_from([None, 3, 4]))
def test_any_packed_convolution(device, lengths, kept):
    check_conv(convolution(device, lengths, kept=kept) | {"activation": "silu"})


def test_a_convolution_of_many_passes():
    check_conv(convolution("cpu", [150, 1, 90], 8192, kept=3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(24, 1, 4)}, r"weight has shape \[24, 1, 4\], but must have \[24, W\]"),
        ({"weight": torch.ones(24, 17)}, "weight has 17 columns, but must have from 1 to 16"),
        ({"bias": torch.ones(23)}, "bias has shape"),
        ({"activation": "gelu"}, "activation is 'gelu', but must be None, 'silu' or 'swish'"),
        ({"initial_state": torch.ones(2, 24, 2)}, "initial_state holds 2 inputs, but must hold from 3 to 16"),
        ({"initial_state": torch.ones(3, 24, 3)}, r"initial_state has shape \[3, 24, 3\], but must have \[2, 24, 3\]"),
        ({"cu_seqlens": torch.tensor([0, 37])}, "x has a batch of 2"),
    ],
)
def test_bad_convolutions(change, message):
    with pytest.raises(ValueError, match=message):
        gdn.causal_conv1d(**convolution("cpu") | change)


def check_norm(x, gate, weight=None, **options):
    out = gdn.gated_rms_norm(x, gate, weight, **options)
    assert out.dtype == x.dtype
    assert relative_error(out, reference.norm(x, gate, weight, **options)) <= LIMITS[x.dtype]


def test_the_norms_definition_is_torchs():
    x, gate, weight = torch.randn(3, 40, dtype=torch.float64)
    expected = torch.nn.functional.rms_norm(x, [40], weight, 0.1) * torch.nn.functional.silu(gate)
    assert torch.allclose(reference.norm(x, gate, weight, 0.1), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_norm(device, dtype, activation):
    """The squares pass fp16's range, and the gates that of their exponentials."""
    x, gate = torch.randn(2, 2, 9, 3, 192, device=device).to(dtype)
    check_norm(x * 1000, gate * 60, torch.randn(192, device=device), activation=activation)


@pytest.mark.parametrize(
    "shape", [(128,), (70, 96), (2, 3, 1), (2, 5000), (0, 3, 8), (3, 0, 8), (4, 0), (2, 2, 2, 2, 8)]
)
def test_the_norms_shapes(device, shape):
    check_norm(*torch.randn(2, *shape, device=device), eps=0.5)


def test_a_row_of_zeros_gives_zeros(device):
    assert not gdn.gated_rms_norm(torch.zeros(3, 16, device=device), torch.ones(3, 16, device=device)).any()


def test_norming_strided_views(device):
    x, projection = torch.randn(2, 5, 3, 16, device=device), torch.randn(2, 5, 100, device=device)
    check_norm(scattered(x), projection[..., 52:].unflatten(2, (3, 16)), scattered(torch.randn(16, device=device)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(())}, r"x has shape \[\]"),
        ({"gate": torch.ones(8)}, r"gate has shape \[8\], but must have \[2, 8\]"),
        ({"weight": torch.ones(2)}, "weight has shape"),
        ({"activation": None}, "activation is None"),
        (dict.fromkeys(["x", "gate"], torch.ones(2**14 + 1)), "D, the last axis of x, is 16385"),
    ],
)
def test_bad_norms(change, message):
    with pytest.raises(ValueError, match=message):
        gdn.gated_rms_norm(**{"x": torch.ones(2, 8), "gate": torch.ones(2, 8)} | change)
