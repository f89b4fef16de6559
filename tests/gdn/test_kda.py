"""The rule with a gate for each key channel. All that it shares with the scalar rule is tested with that."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibtile import gdn
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs import rule as inputs
from nibtile.audit.inputs.rule import in_kernel
from nibtile.audit.inputs.views import scattered
from nibtile.audit.trials.gdn import GRADIENTS
from nibtile.gdn import reference
from tests.support import rule
from tests.support.helpers import FLOATS, gradients
from tests.support.rule import check

pytestmark = pytest.mark.gluon_too
chunked, recurrent = gdn.chunk_kda, gdn.fused_recurrent_kda
both = pytest.mark.parametrize("operator", [chunked, recurrent], ids=["chunked", "recurrent"])
check_backward = partial(rule.check_backward, operator=chunked)
WIDE = (64, 80)  # the narrowest that the Hopper kernels take
BF16_AND_FLOAT32 = [torch.bfloat16, torch.float32]


def problem(device, lengths=(1, 70), heads=(1, 1), widths=WIDE, *args, **options):
    return inputs.problem(device, lengths, heads, widths, *args, by_channel=True, **options)


def sized(operator, device, **options):
    return problem(device, (1, 70) if operator is chunked else (2, 3), **options)


def test_the_definition_on_a_worked_example():
    q, k = torch.tensor([[1.0, 0], [0, 2]]).view(1, 2, 1, 2), torch.tensor([[1.0, 0], [1, 1]]).view(1, 2, 1, 2)
    v, beta = torch.tensor([4.0, 3]).view(1, 2, 1, 1), torch.full((1, 2, 1), 0.5)
    g = torch.tensor([[0.5, 1], [0, 0.25]]).log().view(1, 2, 1, 2)
    # The state goes (2, 4) -> (1, 4) -> (2.5, 4) -> (0, 1) -> (1, 2).
    out, state = reference.rule(q, k, v, g, beta, 2.0, torch.tensor([2.0, 4]).view(1, 1, 2, 1))
    assert out.flatten().tolist() == pytest.approx([5, 8])
    assert state.flatten().tolist() == pytest.approx([1, 2])


@both
@pytest.mark.parametrize("dtype", FLOATS)
def test_slow_and_fast_channels_in_one_head(device, operator, dtype):
    check(operator, problem(device, (2, 130 if operator is chunked else 4), (1, 2), (128, 128), dtype))


@both
@pytest.mark.parametrize("widths", [(1, 1), (60, 40), (100, 80), (48, 96), (256, 48)])
def test_head_sizes_with_huge_values_just_after_the_gate(device, operator, widths):
    arguments = sized(operator, device, widths=widths)
    padded = torch.nn.functional.pad(arguments["g"], (0, 16), value=1e30)
    check(operator, arguments, g=padded[..., :-16])


@both
@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("dtype", BF16_AND_FLOAT32)
def test_raw_gates(device, operator, bound, dtype):
    arguments = in_kernel(sized(operator, device, heads=(1, 2), dtype=dtype), 16, bound)
    check(operator, arguments | {"g": arguments["g"].to(dtype)})


@both
def test_the_gates_parameters_in_their_other_forms(device, operator):
    arguments = in_kernel(sized(operator, device, heads=(1, 2)), bound=-2)
    out, _ = check(operator, arguments)
    others = {"A_log": arguments["A_log"].view(1, 1, 2, 1), "dt_bias": arguments["dt_bias"].view(2, -1)}
    assert same_bits(operator(**arguments | others)[0], out)
    check(operator, arguments | {"A_log": None, "dt_bias": None})


def hostile(arguments, kind):
    g = arguments["g"]
    if kind == "scattered":
        g[torch.rand_like(g) < 0.03] = -1000
        g[torch.rand_like(g) < 0.01] = -torch.inf
    elif kind == "strong, then weak":
        g[:, 1:35] -= 77.7
    elif kind == "rising":
        g[:, 5:45, :, ::2] = 0.3
    else:
        g[:] = kind
    return arguments


@both
@pytest.mark.parametrize("kind", ["scattered", "strong, then weak", -5, -30, 0])
@pytest.mark.parametrize("dtype", BF16_AND_FLOAT32)
def test_any_gate(device, operator, kind, dtype):
    check(operator, hostile(problem(device, dtype=dtype), kind))


def test_gates_that_rise_past_the_range_of_fp16(device):
    arguments = hostile(problem(device), "rising")
    check(chunked, arguments | {"beta": 0 * arguments["beta"] + 1e-6})


def test_a_huge_state_under_a_strong_gate(device):
    arguments = problem(device, (1, 5))
    check(chunked, hostile(arguments, -25) | {"initial_state": arguments["initial_state"] * 1e15})


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_key_repeated(device, dtype):
    arguments = problem(device, (1, 130), dtype=dtype, rate=1e-7)
    arguments["k"][:] = arguments["q"][:] = arguments["k"][:, :1].clone()
    check(chunked, arguments | {"beta": torch.full_like(arguments["beta"], 0.999)})


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3), (torch.float32, 2e-5)])
def test_beta_near_2_on_correlated_keys(device, dtype, limit):
    arguments = problem(device, dtype=dtype, rate=1e-5)
    check(chunked, arguments | {"beta": arguments["beta"] + 1.15}, limit=limit)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("l2norm", [False, True])
def test_vectors_of_all_lengths_with_large_values(device, dtype, l2norm):
    arguments = problem(device, (1, 80), dtype=dtype) | {"use_qk_l2norm_in_kernel": l2norm}
    lengths = torch.tensor([0, 1, 0.002, 0.5], device=device).repeat(20)[:, None, None]
    arguments["k"] *= lengths * (300 if l2norm else 1)
    arguments["q"] *= 4 * lengths.flip(0)
    arguments["v"] *= 1000
    check(chunked, arguments)


@both
def test_a_later_gate_changes_no_earlier_result(device, operator):
    arguments = sized(operator, device)
    before, _ = operator(**arguments)
    arguments["g"][:, -1] = -1000
    after, _ = operator(**arguments)
    assert same_bits(before[:, :-1], after[:, :-1])
    assert not same_bits(before, after)


def test_a_gate_below_a_bf16_step_still_decays(device):
    arguments = hostile(problem(device, (1, 192)), -1e-5)
    _, state = check(chunked, arguments | {"beta": 0 * arguments["beta"]})
    assert relative_error(state, arguments["initial_state"].double() * torch.tensor(-192e-5).double().exp()) <= 1e-6


@both
def test_rows_in_no_sequence_are_zeros_and_go_unread(device, operator):
    arguments = in_kernel(problem(device, (1, 110), (1, 2), state=False))
    for name in "q", "k", "v", "g", "beta":
        arguments[name][:, :3] = arguments[name][:, 100:] = torch.nan
    out, _ = check(operator, arguments | {"cu_seqlens": torch.tensor([3, 3, 68, 100], device=device)})
    assert not out[:, 100:].any()


@both
@pytest.mark.parametrize("edges", [[-5, 9, 2**40], [9, 3, 20], [20, 0, 7]])
def test_bad_boundaries_stay_inside_the_tensors(device, operator, edges):
    arguments = problem(device, [10, 10]) | {"cu_seqlens": torch.tensor(edges, device=device)}
    assert operator(**arguments, output_final_state=True)[1].isfinite().all()


@both
def test_strided_views_and_values_first(device, operator):
    arguments = in_kernel(sized(operator, device, heads=(1, 2))) | {"state_v_first": True}
    arguments["initial_state"] = arguments["initial_state"].mT
    check(operator, arguments | {name: scattered(arguments[name]) for name in ("g", "beta", "A_log", "dt_bias")})


@both
@pytest.mark.parametrize("sizes", [{"lengths": (0, 5)}, {"lengths": [0, 0]}, {"heads": (0, 0)}, {"widths": (8, 0)}])
def test_empty_batches(device, operator, sizes):
    check(operator, problem(device, **sizes))


def test_drafts_on_a_pool(device):
    arguments = in_kernel(problem(device, (2, 3), (1, 2), dtype=torch.float32), bound=-5)
    first, pool = arguments.pop("initial_state"), torch.full((7, 2, *WIDE), torch.nan, device=device)
    slots, accepted = torch.tensor([[6, 0, 3], [1, 5, 2]], device=device), torch.tensor([3, 1], device=device)
    pool[[3, 1]] = first
    out, _ = recurrent(**arguments, initial_state=pool, state_indices=slots, num_accepted_tokens=accepted)
    for token in range(3):
        so_far = {name: arguments[name][:, : token + 1] for name in ("q", "k", "v", "g", "beta")}
        expected, state = check(recurrent, arguments | so_far | {"initial_state": first})
        assert relative_error(pool[slots[:, token]], state.double()) <= 1e-6
    assert relative_error(out, expected.double()) <= 1e-6
    assert pool[4].isnan().all()


@pytest.mark.parametrize("lengths", [(1, 330), [70, 0, 260]])
def test_the_split_keeps_what_no_key_reaches(device, monkeypatch, lengths):
    monkeypatch.setattr("nibtile.gdn.common.launch.segment_length", lambda *args: 64)
    arguments = problem(device, lengths, rate=1e-5)
    arguments["k"][..., 32:] = 0
    check(chunked, arguments)


@settings(max_examples=6)
@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3), rate=st.sampled_from([0.003, 0.3, 30]))
def test_any_packing_with_gradients(device, lengths, rate):
    torch.manual_seed(0)
    arguments = in_kernel(problem(device, [*lengths, 9]), rate)
    check(chunked, arguments)
    found, seeds = gradients(partial(chunked, output_final_state=True), arguments)
    expected, _ = gradients(rule.rule_definition, arguments, seeds, wide=True)
    # One head's is a single sum of terms of both signs, which may be near zero by chance. So they give its scale.
    raw, error = arguments["g"] + arguments["dt_bias"], found.pop("A_log") - expected["A_log"]
    terms = expected["g"] * torch.nn.functional.softplus(raw) / raw.sigmoid()
    assert error.abs() <= GRADIENTS[torch.bfloat16] * max(terms.norm(), terms.sum().abs())
    assert all(relative_error(found[name], expected[name]) <= GRADIENTS[torch.bfloat16] for name in found)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients(device, dtype):
    check_backward(problem(device, (1, 143), (1, 2), dtype=dtype))


@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("dtype", BF16_AND_FLOAT32)
def test_gradients_of_raw_gates(device, bound, dtype):
    arguments = in_kernel(problem(device, [70, 0, 1], (2, 2), dtype=dtype), 16, bound)
    check_backward(arguments | {"g": arguments["g"].to(dtype), "A_log": arguments["A_log"].view(1, 1, 2, 1)})


@pytest.mark.parametrize("kind", ["scattered", "strong, then weak", -5, -20])
@pytest.mark.parametrize("dtype", BF16_AND_FLOAT32)
def test_gradients_under_any_gate(device, kind, dtype):
    arguments = hostile(problem(device, dtype=dtype), kind)
    assert not check_backward(arguments)["g"][arguments["g"] <= -1000].any()


@pytest.mark.parametrize("widths", [(5, 7), (16, 64), (100, 24), (128, 128), (48, 208), (256, 48)])
def test_gradients_at_other_widths(device, widths):
    check_backward(problem(device, (1, 67), widths=widths) | {"use_qk_l2norm_in_kernel": True})


def test_a_beta_of_zero_still_has_its_gradient(device):
    arguments = problem(device)
    arguments["beta"][:, ::3] = 0
    found, seeds = gradients(partial(chunked, output_final_state=True), arguments)
    expected, _ = gradients(rule.rule_definition, arguments, seeds, wide=True)
    assert relative_error(found["beta"][:, ::3], expected["beta"][:, ::3]) <= GRADIENTS[torch.bfloat16]


def test_the_decay_rates_gradient_on_correlated_keys(device):
    """It sums over every pair of tokens, and those terms nearly cancel."""
    arguments = in_kernel(problem(device, (1, 400), (6, 6), state=False), bound=-5.0)
    check_backward(arguments, seeds=[torch.randn_like(arguments["v"]), None])


def along_the_decay_rate(arguments):
    """How the result moves with A_log. With a random seed, one head's gradient is a single sum, perhaps near zero."""
    wide = {name: rule.wide(each) for name, each in arguments.items()}
    above, below = (rule.rule_definition(**wide | {"A_log": wide["A_log"] + step})[0] for step in (1e-4, -1e-4))
    return ((above - below) / (above - below).std()).to(arguments["v"])


@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("heads", [1, 16])
def test_gradients_of_rows_in_no_sequence_and_of_infinite_raw_gates(device, bound, heads):
    arguments = in_kernel(problem(device, (1, 110), (heads, heads), state=False), bound=bound)
    arguments["cu_seqlens"] = torch.tensor([3, 3, 68, 100], device=device)
    arguments["g"][:, 20, :, :9], arguments["g"][:, 30, :, :9] = 1e4, -1e4
    seeds = [along_the_decay_rate(arguments) if heads == 1 else torch.randn_like(arguments["v"]), None]
    expected = check_backward(arguments, seeds=seeds)
    arguments["g"][:, 20, :, :9], arguments["g"][:, 30, :, :9] = torch.inf, -torch.inf
    for each in seeds[0], *(arguments[name] for name in ("q", "k", "v", "g", "beta")):
        each[:, :3] = each[:, 100:] = torch.nan
    found, _ = gradients(partial(chunked, output_final_state=True), arguments, seeds)
    assert all(torch.equal(found[name], expected[name]) for name in found)


def test_the_recurrent_form_has_gradients_too(device):
    rule.check_backward(in_kernel(problem(device, (2, 3))), recurrent)


def test_the_gates_parameters_have_their_gradients_under_create_graph():
    arguments = in_kernel(problem("cpu", (1, 5), (2, 2)))
    parameters = [arguments[name].requires_grad_() for name in ("A_log", "dt_bias")]
    loss = chunked(**arguments)[0].float().square().sum()
    found = torch.autograd.grad(loss, parameters, create_graph=True)
    assert all(map(torch.equal, found, torch.autograd.grad(loss, parameters)))
    for each in found:
        with pytest.raises(NotImplementedError, match="chunk_kda's gradient has no backward"):
            each.sum().backward()


def test_arguments_by_position_and_hints():
    q, k, v, g, beta, state = problem("cpu", (1, 5)).values()
    expected = reference.rule(q, k, v, g, beta, 0.3, state, True)
    for results in (
        chunked(q, k, v, g, beta, 0.3, state, True, True, False, False, False, True, -5.0, True, chunk_size=32),
        recurrent(q, k, v, g, beta, None, None, 0.3, state, True, True),
    ):
        assert all(relative_error(*pair) <= 2e-3 for pair in zip(results, expected, strict=True))


RAW = {"use_gate_in_kernel": True, "A_log": torch.ones(2)}


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": torch.ones(1, 70, 2)}, r"g has shape \[1, 70, 2\], but must have \[1, 70, 2, 64\]"),
        ({"g": None}, "g is a NoneType"),
        ({"use_gate_in_kernel": True}, "A_log is a NoneType"),
        (RAW | {"A_log": torch.ones(128)}, r"A_log has shape \[128\], but must have \[2\]"),
        (RAW | {"dt_bias": torch.ones(2)}, r"dt_bias has shape \[2\], but must have \[128\]"),
        (RAW | {"dt_bias": torch.ones(64, 2)}, "dt_bias has shape"),
        (RAW | {"lower_bound": 5}, "lower_bound is 5, but must be finite and at most 0"),
        (RAW | {"lower_bound": -torch.inf}, "lower_bound is -inf"),
    ],
)
def test_bad_arguments(operator, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        operator(**problem("cpu", heads=(1, 2)) | change)
