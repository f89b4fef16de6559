"""The rule's gradients, against float64 autograd through the definition."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.rule import in_kernel, problem
from nibtile.audit.inputs.views import scattered
from nibtile.audit.trials.gdn import GRADIENTS, rule_definition
from tests.support.helpers import FLOATS, check_gradients, gradients
from tests.support.rule import check_backward, chunked, recurrent

pytestmark = pytest.mark.gluon_too
with_state = partial(chunked, output_final_state=True)
WIDE = (64, 80)  # the narrowest that the Hopper kernels take


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rate", [0.002, 1, 8])
def test_correlated_keys_under_weak_and_strong_gates(device, dtype, rate):
    check_backward(problem(device, (1, 150), (1, 2), WIDE, dtype, rate))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rate", [0.01, 5])
def test_the_gates_parameters_and_l2norm(device, dtype, rate):
    check_backward(in_kernel(problem(device, [70, 0, 1, 64], (2, 4), WIDE, dtype), rate))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gate_of_minus_twenty_has_its_own_tiny_gradient(device, dtype):
    arguments = problem(device, (1, 130), (1, 1), WIDE, dtype)
    found = check_backward(arguments | {"g": arguments["g"] - 20})
    assert 0 < found["g"].abs().max() < 1e-6


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [
        *(((3, 1), torch.float32), ((5, 7), torch.bfloat16), ((96, 192), torch.bfloat16), ((32, 16), torch.bfloat16)),
        *(((128, 128), torch.bfloat16), ((256, 48), torch.bfloat16), ((192, 24), torch.float32)),
        ((128, 40), torch.float32),
    ],
)
def test_widths(device, widths, dtype):
    check_backward(problem(device, (2, 67), (1, 1), widths, dtype))


def test_keys_of_one_feature_which_are_all_one_key(device):
    """Each write all but erases the one before, so the gate's gradient is a small sum of large terms."""
    check_gradients(with_state, rule_definition, problem(device, (2, 67), (1, 1), (1, 1), torch.float32), 1e-4)
    check_backward(problem(device, (1, 1), (1, 1), (1, 1), torch.float32))


@pytest.mark.parametrize("heads", [(2, 2), (1, 3), (1, 5)])
def test_grouped_heads(device, heads):
    check_backward(problem(device, (1, 66), heads, WIDE, state=False) | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_beta_of_zero_still_has_its_gradient(device, dtype):
    arguments = problem(device, (1, 90), (1, 1), WIDE, dtype)
    for beta in 0, 1e-20, -1e-7:
        closed = arguments | {"beta": arguments["beta"].where(torch.arange(90, device=device)[:, None] % 3 > 0, beta)}
        found, seeds = gradients(with_state, closed)
        expected, _ = gradients(rule_definition, closed, seeds, wide=True)
        assert relative_error(found["beta"][:, ::3], expected["beta"][:, ::3]) <= GRADIENTS[dtype]


def test_keys_that_are_not_unit_vectors_and_beta_up_to_two(device):
    arguments = problem(device, (1, 100), (1, 2), WIDE)
    lengths = torch.tensor([0, 0.01, 1.3, 0.5], device=device).repeat(25)[:, None, None].bfloat16()
    check_backward(arguments | {"k": arguments["k"] * lengths, "q": arguments["q"] * 7, "scale": 0.3})
    check_backward(in_kernel(arguments, 0.05) | {"allow_neg_eigval": True})


def test_no_gate_no_beta_and_values_first(device):
    arguments = problem(device, (2, 65), (1, 1), WIDE)
    arguments["initial_state"] = arguments["initial_state"].mT.bfloat16().contiguous()
    check_backward(arguments | {"g": None, "beta": None, "state_v_first": True})


@pytest.mark.parametrize("used", [0, 1])
def test_a_loss_of_only_one_result(device, used):
    arguments = problem(device, (1, 70), (1, 1), WIDE)
    seeds = [torch.randn_like(arguments[name]) for name in ("v", "initial_state")]
    check_backward(arguments, seeds=[seed if place == used else None for place, seed in enumerate(seeds)])


def test_the_recurrent_form_and_strided_inputs(device):
    arguments = in_kernel(problem(device, (2, 3)))
    check_backward({name: scattered(x) if torch.is_tensor(x) else x for name, x in arguments.items()}, recurrent)


def test_rows_in_no_sequence_get_zeros_and_are_never_read(device):
    arguments = in_kernel(problem(device, (1, 140), (1, 2), WIDE, state=False))
    arguments["cu_seqlens"] = torch.tensor([3, 3, 68, 100], device=device)
    seeds = [torch.randn_like(arguments["v"]), None]
    expected = check_backward(arguments, seeds=seeds)
    for each in seeds[0], *(arguments[name] for name in ("q", "k", "v", "g", "beta")):
        each[:, :3] = each[:, 100:] = torch.nan
    found, _ = gradients(with_state, arguments, seeds)
    assert all(same_bits(found[name], expected[name]) for name in found)
    assert not any(found[name][:, 100:].any() or found[name][:, :3].any() for name in ("q", "k", "v", "g", "beta"))


def test_an_infinite_gate_cuts_the_sequence(device):
    arguments = problem(device, (1, 80), (1, 1), WIDE)
    arguments["g"][:, 30] = -torch.inf
    check_backward(arguments)


@pytest.mark.parametrize("lengths", [(2, 0), (0, 5), [0, 0]])
def test_no_tokens_hand_the_gradient_on(device, lengths):
    found, seeds = gradients(with_state, problem(device, lengths))
    assert torch.equal(found["initial_state"], seeds[1])


def test_the_same_bits_twice_and_with_one_tensor_for_q_and_k(device):
    arguments = problem(device, (1, 70), (1, 2), WIDE)
    del arguments["q"]
    first, seeds = gradients(shared := lambda k, **others: with_state(k, k, **others), arguments)
    again, _ = gradients(shared, arguments, seeds)
    expected, _ = gradients(lambda k, **others: rule_definition(q=k, k=k, **others), arguments, seeds, wide=True)
    assert all(same_bits(first[name], again[name]) for name in first)
    assert relative_error(first["k"], expected["k"]) <= GRADIENTS[torch.bfloat16]


def test_hostile_boundaries_stay_inside_the_tensors(device):
    arguments = problem(device, [40, 30, 30], (1, 1), WIDE)
    found, _ = gradients(with_state, arguments | {"cu_seqlens": torch.tensor([-5, 2**30, 7, 2**40], device=device)})
    assert found["q"].shape == arguments["q"].shape


@settings(max_examples=6)
@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3), rate=st.sampled_from([0.003, 0.3, 3]))
def test_any_packing(device, lengths, rate):
    torch.manual_seed(0)
    check_backward(in_kernel(problem(device, [*lengths, 9], (1, 2), WIDE), rate))


@pytest.mark.usefixtures("on_the_torch_tier")
def test_many_passes_of_the_torch_tier():
    check_backward(problem("cpu", [200, 3, 70], (4, 32), (128, 8), torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(3, 1000), [1500, 1, 0, 700, 63]])
def test_long_sequences_on_a_full_gpu(device, lengths):
    arguments = in_kernel(problem(device, lengths, (4, 8), (128, 128)), 0.01)
    seeds = [torch.randn_like(arguments[name]) for name in ("v", "initial_state")]
    expected = check_backward(arguments, seeds=seeds)
    for _ in range(20):
        found, _ = gradients(with_state, arguments, seeds)
        assert all(same_bits(found[name], expected[name]) for name in found)
