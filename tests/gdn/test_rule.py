"""What the chunked and the recurrent form have in common."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.rule import problem
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import reference
from nibtile.gdn.tiers.torch import rule as torch_tier
from tests.support.helpers import FLOATS
from tests.support.rule import LIMITS, check, chunked, recurrent

pytestmark = pytest.mark.gluon_too
both = pytest.mark.parametrize("operator", [chunked, recurrent], ids=["chunked", "recurrent"])


def sized(operator, device, **options):
    """Two chunks of the largest size, or a few tokens."""
    sizes = {"lengths": (1, 70), "widths": (32, 80)} if operator is chunked else {"lengths": (2, 3), "widths": (32, 24)}
    return problem(device, **sizes | options)


def test_the_definition_on_a_worked_example():
    q, k = torch.tensor([[1.0, 0], [0, 2]]).view(1, 2, 1, 2), torch.tensor([[1.0, 0], [1, 1]]).view(1, 2, 1, 2)
    v, g, beta = torch.tensor([4.0, 3]).view(1, 2, 1, 1), torch.full((1, 2, 1), 0.5).log(), torch.full((1, 2, 1), 0.5)
    # The state goes (2, 4) -> (1, 2) -> (2.5, 2) -> (1.25, 1) -> (1.625, 1.375).
    out, state = reference.rule(q, k, v, g, beta, 2.0, torch.tensor([2.0, 4]).view(1, 1, 2, 1))
    assert out.flatten().tolist() == pytest.approx([5, 5.5])
    assert state.flatten().tolist() == pytest.approx([1.625, 1.375])


@both
@pytest.mark.parametrize("dtype", FLOATS)
def test_correlated_keys(device, operator, dtype):
    check(operator, problem(device, (2, 150 if operator is chunked else 4), (2, 4), (128, 128), dtype))


@both
@pytest.mark.parametrize("widths", [(16, 16), (16, 20), (24, 40), (64, 64), (96, 192), (192, 96), (256, 256)])
def test_head_sizes(device, operator, widths):
    check(operator, sized(operator, device, heads=(1, 1), widths=widths))


@both
@pytest.mark.parametrize("heads", [(3, 3), (1, 3), (1, 5), (2, 16)])
def test_grouped_heads(device, operator, heads):
    check(operator, problem(device, (1, 20 if operator is chunked else 2), heads, (16, 20)))


@both
@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("name", ["state_v_first", "transpose_state_layout"])
def test_states_with_values_first(device, operator, tokens, name):
    arguments = problem(device, (2, tokens))
    out, state = reference.rule(**arguments)
    arguments["initial_state"] = arguments["initial_state"].mT.contiguous()
    check(operator, arguments, (out, state.mT), **{name: True})


@both
def test_the_initial_state_is_optional_of_any_type_and_unchanged(device, operator):
    arguments = sized(operator, device, state=False)
    out, _ = check(operator, arguments)
    alone, nothing = operator(**arguments)
    assert nothing is None
    assert same_bits(alone, out)
    for dtype in torch.bfloat16, torch.float32:
        initial = sized(operator, device)["initial_state"].to(dtype)
        check(operator, arguments | {"initial_state": (given := initial.clone())})
        assert same_bits(given, initial)


@both
@pytest.mark.parametrize("tokens", [1, 19])
def test_without_gate_or_beta(device, operator, tokens):
    arguments = problem(device, (1, tokens), dtype=torch.float32)
    expected = reference.rule(**arguments | {"g": 0 * arguments["g"], "beta": 1 + 0 * arguments["g"]})
    check(operator, arguments, expected, g=None, beta=None)


@both
@pytest.mark.parametrize("dtype", FLOATS)
def test_keys_of_norm_10_are_normalised(device, operator, dtype):
    arguments = sized(operator, device, dtype=dtype) | {"use_qk_l2norm_in_kernel": True, "scale": 0.7}
    arguments["q"] *= 300
    arguments["k"] *= 10
    check(operator, arguments)


@both
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("l2norm", [False, True])
def test_vectors_of_all_lengths_with_large_values(device, operator, dtype, l2norm):
    """Zero and short keys, as padding makes them, must not take an fp16 operand out of range."""
    arguments = sized(operator, device, dtype=dtype) | {"use_qk_l2norm_in_kernel": l2norm}
    lengths = torch.tensor([0, 1, 0.002, 0.5], device=device).repeat(20)[: arguments["k"].shape[1], None, None]
    arguments["k"] *= lengths
    arguments["q"] *= 4 * lengths.flip(0)
    arguments["v"] *= 1000
    check(operator, arguments)


@both
@pytest.mark.parametrize(("biased", "doubled"), [(True, False), (False, True)])
@pytest.mark.parametrize("tokens", [1, 21])
def test_the_gate_and_beta_from_their_raw_inputs(device, operator, biased, doubled, tokens):
    arguments = problem(device, (1, tokens), (1, 4), (32, 24), torch.float32)
    raw_g = (torch.randn_like(arguments["g"]) + torch.tensor([-12, -3.5, 0, 90], device=device)).bfloat16()
    raw_beta, A_log, bias = torch.randn_like(raw_g) - 1, *torch.randn(2, 4, device=device)
    g = -A_log.double().exp() * softplus(raw_g.double() + biased * bias)
    expected = reference.rule(**arguments | {"g": g, "beta": (1 + doubled) * raw_beta.double().sigmoid()})
    options = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": bias if biased else None}
    options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": doubled}
    check(operator, arguments, expected, g=raw_g, beta=raw_beta, **options)


@both
def test_a_weak_raw_gate_keeps_its_digits(device, operator):
    arguments = sized(operator, device, dtype=torch.float32)
    raw, A_log = torch.full_like(arguments["g"], -20), torch.full((2,), 17.0, device=device)
    expected = reference.rule(**arguments | {"g": -A_log.double().exp() * softplus(raw.double())})
    check(operator, arguments, expected, g=raw, use_gate_in_kernel=True, A_log=A_log)


@both
def test_the_gates_parameters_count_only_with_their_flag(device, operator):
    check(operator, sized(operator, device), A_log=torch.ones(2, device=device), dt_bias=torch.ones(2, device=device))


@both
@pytest.mark.parametrize("dtype", FLOATS)
def test_one_key_repeated(device, operator, dtype):
    arguments = problem(device, (1, 130 if operator is chunked else 20), (1, 1), (32, 80), dtype, rate=1e-6)
    arguments["k"][:] = arguments["q"][:] = arguments["k"][:, :1].clone()
    check(operator, arguments | {"beta": torch.full_like(arguments["g"], 0.999)})


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gate_of_minus_30_over_65_tokens(device, operator, dtype):
    arguments = problem(device, (1, 65), (1, 1), (32, 80 if operator is chunked else 16), dtype)
    check(operator, arguments | {"g": torch.full_like(arguments["g"], -30)})


@both
@pytest.mark.parametrize("dtype", FLOATS)
def test_strong_gates_before_weak_ones(device, operator, dtype):
    arguments = sized(operator, device, dtype=dtype, rate=0.1)
    arguments["g"][:, : arguments["g"].shape[1] // 2] -= 77.7
    arguments["g"][:, 0, 0], arguments["g"][:, 1, 1] = -torch.inf, -1e30
    check(operator, arguments)


@both
def test_one_token_of_one_feature(device, operator):
    check(operator, problem(device, (1, 1), (1, 1), (1, 1), torch.float32))
    check(operator, problem(device, (1, 1), (1, 1), (1, 40), torch.float32))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3), (torch.float32, 2e-5)])
def test_beta_near_2_on_correlated_keys(device, dtype, limit):
    """Each token nearly reflects the state, so no error fades. The kernel redoes these chunks in float32."""
    arguments = sized(chunked, device, dtype=dtype)
    check(chunked, arguments | {"beta": arguments["beta"] + 1.15}, limit=limit)


def test_a_state_beyond_the_range_of_fp16(device):
    arguments = sized(chunked, device)
    check(chunked, arguments | {name: arguments[name] * 1e20 for name in ("v", "initial_state")})


@both
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_an_empty_sequence_hands_its_state_on(device, operator, index_type):
    arguments = problem(device, [0, 65, 0, 65], (1, 1), (16, 80 if operator is chunked else 16))
    _, state = check(operator, arguments | {"cu_seqlens": arguments["cu_seqlens"].to(index_type)})
    assert same_bits(state[::2], arguments["initial_state"][::2])


@both
@pytest.mark.parametrize("edges", [[0, 100], [30, 33, 50], [128, 128], [7]])
def test_rows_in_no_sequence_are_zeros_and_go_unread(device, operator, edges):
    arguments = problem(device, (1, 128), (1, 1 + (operator is chunked)), (16, 24), state=False)
    outside = (torch.arange(128) < edges[0]) | (torch.arange(128) >= edges[-1])
    for each in arguments.values():
        each[:, outside] = torch.nan
    out, _ = check(operator, arguments | {"cu_seqlens": torch.tensor(edges, device=device)})
    assert not out[:, outside].any()


@both
def test_nan_stays_in_its_sequence(device, operator):
    arguments = problem(device, [5, 3, 0, 4])
    out, state = reference.rule(**arguments)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, :5] = torch.nan
    result, final = operator(**arguments, output_final_state=True)
    assert result[:, :5].isnan().all()
    assert relative_error(result[:, 5:], out[:, 5:]) <= LIMITS[operator][result.dtype]
    assert relative_error(final[1:], state[1:]) <= LIMITS[operator][result.dtype]


@both
@pytest.mark.parametrize("edges", [[-5, 9, 2**40], [9, 3, 20], [20, 0, 7]])
def test_bad_boundaries_stay_inside_the_tensors(device, operator, edges):
    arguments = {name: scattered(each) for name, each in problem(device, [10, 10], (1, 1), (16, 24)).items()}
    _, state = operator(**arguments | {"cu_seqlens": torch.tensor(edges, device=device)}, output_final_state=True)
    assert state.isfinite().all()


@both
def test_strided_views(device, operator):
    for arguments in sized(operator, device), sized(operator, device, lengths=[3, 2]):
        check(operator, {name: scattered(each) for name, each in arguments.items()})


@both
def test_slices_of_one_projection(device, operator):
    arguments = sized(operator, device, heads=(2, 2), widths=(64, 64))
    joined = torch.cat([arguments[name].flatten(2) for name in "qkv"], 2)
    views = dict(zip("qkv", joined.unflatten(2, (3, 2, 64)).unbind(2), strict=True))
    check(operator, arguments | views)


@both
@pytest.mark.parametrize(
    "sizes", [{"lengths": (0, 5)}, {"lengths": (2, 0)}, {"lengths": [0, 0]}, {"heads": (0, 0)}, {"widths": (8, 0)}]
)
def test_empty_batches(device, operator, sizes):
    check(operator, problem(device, **sizes))


@pytest.mark.parametrize("cut", [1, 64, 67])
def test_prefill_and_then_decode_equal_one_prefill(device, cut):
    arguments = problem(device, (2, cut + 3), (1, 2), (32, 80), torch.float32)
    whole, last = check(chunked, arguments)
    state, outs = arguments.pop("initial_state"), []
    for operator, tokens in (chunked, slice(cut)), (recurrent, slice(cut, cut + 1)), (recurrent, slice(cut + 1, None)):
        part = {name: each[:, tokens] for name, each in arguments.items()}
        out, state = operator(**part, initial_state=state, output_final_state=True)
        outs.append(out)
    assert relative_error(torch.cat(outs, 1), whole.double()) <= 1e-5
    assert relative_error(state, last.double()) <= 1e-5


@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=4),
    widths=st.tuples(st.integers(1, 40), st.integers(20, 50)),
    rate=st.sampled_from([0, 0.1, 40]),
    seed=st.integers(0, 999),
)
def test_any_packed_batch(device, lengths, widths, rate, seed):
    torch.manual_seed(seed)
    widths = widths if device.type == "cpu" else (24, 40)  # each would be compiled
    check(chunked, problem(device, lengths, (1, 1), widths, torch.float32, rate) | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.parametrize("lengths", [[0, 70, 1, 0, 130], [1] * 9, [0]])
@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tiers_walk_for_a_gpu(monkeypatch, lengths):
    monkeypatch.setattr(torch_tier, "_walk_side_by_side", torch_tier._walk_in_single_file)
    check(chunked, problem("cpu", lengths, dtype=torch.float32))


@pytest.mark.parametrize("lengths", [(5, 1), (3, 200), [0, 70, 1, 3, 130, 64]])
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tier_in_many_passes(monkeypatch, lengths, chunks):
    monkeypatch.setattr(torch_tier, "chunks_a_pass", lambda *args: chunks)
    check(chunked, problem("cpu", lengths, dtype=torch.float32))


def test_2050_short_sequences_with_32_heads(device, request):
    if "triton" in request.node.name and device.type == "cpu":
        pytest.skip("65,600 programs are too many to interpret")
    arguments = problem(device, torch.randint(1, 4, (2050,)).tolist(), (16, 32), (16, 24))
    expected = reference.rule(**arguments)
    for operator in chunked, recurrent:
        check(operator, arguments, expected)


@pytest.mark.gpu(gib=30)
@both
def test_more_than_2_to_the_25_tokens_and_heads(device, operator):
    """The result passes 2^31 elements. All sequences but the last are alike, so two serve for the definition."""
    if device.type == "cpu":
        pytest.skip("too large for a CPU")
    two = problem(device, (2, 256), (1, 32), (16, 80), state=False)
    entries = (torch.arange(4100, device=device) == 4099).long()
    out, _ = operator(**{name: each[entries] for name, each in two.items()})
    assert relative_error(out[-2:], reference.rule(**two)[0]) <= LIMITS[operator][out.dtype]


def test_hints_change_nothing():
    arguments = problem("cpu", [5, 9])
    hints = {"cu_seqlens_cpu": arguments["cu_seqlens"], "chunk_indices": torch.zeros(2, 2), "chunk_size": 16}
    hints |= {"disable_recompute": True, "use_graph": True, "max_num_seqs": 2}
    assert same_bits(chunked(**arguments, **hints)[0], chunked(**arguments)[0])


def test_arguments_by_position():
    q, k, v, g, beta, state = problem("cpu", (1, 5)).values()
    expected = reference.rule(q, k, v, g, beta, 0.3, state, True)
    for results in (
        chunked(q, k, v, g, beta, 0.3, state, True, True),
        recurrent(q, k, v, g, None, None, beta, 0.3, state, True, True),
    ):
        assert all(relative_error(*pair) <= 2e-3 for pair in zip(results, expected, strict=True))


@pytest.mark.parametrize(
    ("operator", "name"),
    [(chunked, "cp_context"), (chunked, "return_intermediate_states"), (recurrent, "gk"), (recurrent, "gv")],
)
def test_options_that_are_refused(operator, name):
    with pytest.raises(NotImplementedError, match=f"^{name}"):
        operator(**problem("cpu"), **{name: True})


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(1, 70, 2, 32).bfloat16()}, r"k has shape \[1, 70, 2, 32\], but must have \[1, 70, 1, 32\]"),
        ({"v": torch.ones(1, 70, 2, 40).double()}, "v has dtype torch.float64"),
        (problem("cpu", heads=(2, 3)), "v has 3 heads, but must have a multiple of k's 2"),
        (problem("cpu", widths=(257, 8)), "K, the last axis of q and k, is 257, but must be at most 256"),
        (problem("cpu", widths=(8, 1025)), "V, the last axis of v, is 1025"),
        (problem("cpu", widths=(0, 8)), "q and k have no features"),
        ({"g": torch.ones(1, 70, 1)}, "g has shape"),
        ({"beta": torch.ones(1, 70, 2, device="meta")}, "beta is on meta"),
        ({"initial_state": torch.ones(1, 2, 40, 32)}, r"initial_state has shape .* must have \[1, 2, 32, 40\]"),
        ({"cu_seqlens": torch.tensor([0, 9, 70])}, r"initial_state has shape .* must have \[2, "),
        (problem("cpu", (2, 5)) | {"cu_seqlens": torch.tensor([0, 2, 5])}, "v has a batch of 2"),
        ({"use_gate_in_kernel": True}, "A_log is a NoneType"),
        ({"use_gate_in_kernel": True, "g": None}, "g is a NoneType"),
        ({"use_gate_in_kernel": True, "A_log": torch.ones(2), "dt_bias": torch.ones(3)}, "dt_bias has shape"),
        ({"allow_neg_eigval": True}, "allow_neg_eigval is set, but needs use_beta_sigmoid_in_kernel"),
        ({"head_first": True}, "unexpected keyword argument 'head_first'"),
    ],
)
def test_bad_arguments(operator, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        operator(**problem("cpu") | change)


def test_a_chunk_size_that_flash_linear_attention_refuses():
    with pytest.raises(ValueError, match="chunk_size is 128, but must be 16, 32 or 64"):
        chunked(**problem("cpu"), chunk_size=128)


@pytest.mark.parametrize("widths", [(32, 40), (32, 128)])
@pytest.mark.parametrize("source", ["initial state", "values"])
def test_an_fp16_call_whose_state_outgrows_fp16(device, source, widths):
    """Small queries keep the result in range. Some values' states stay small beside the others'."""
    arguments = problem(device, [200], widths=widths, dtype=torch.float16)
    gains = torch.logspace(0, 4, arguments["v"].shape[3], device=device)
    arguments["scale"] = 2.0**-12
    if source == "values":
        arguments["v"] = (arguments["v"].sign() * 6 * gains).half()
    else:
        arguments["initial_state"] = arguments["initial_state"].float() * 100 * gains
    assert reference.rule(**arguments)[1].abs().max() > 65504
    _, state = check(chunked, arguments)
    assert relative_error(state[..., 0], reference.rule(**arguments)[1][..., 0]) <= LIMITS[chunked][torch.float16]
