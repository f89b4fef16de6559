"""The Hopper kernels of the chunked rule: on an sm_90 GPU, or with no GPU in a model of Gluon."""

import contextlib
import dataclasses
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

import nibtile
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs import rule as inputs
from nibtile.audit.inputs.views import scattered
from nibtile.gdn import chunk_kda, reference
from nibtile.gdn.tiers.hopper.heuristics import Overlap
from nibtile.runtime import tiers
from nibtile.runtime.device import gpu_of
from tests.support import rule
from tests.support.helpers import gluon_tier
from tests.support.rule import chunked

pytest.importorskip("triton")
HAS_HOPPER = gluon_tier() == "hopper"
DEVICE = "cuda" if HAS_HOPPER else "cpu"
pytestmark = [] if HAS_HOPPER else pytest.mark.slow


@pytest.fixture(autouse=True)
def dispatch(monkeypatch):
    if not HAS_HOPPER:
        if torch.cuda.is_available():
            pytest.skip("needs an sm_90 GPU, or none")
        importlib.import_module("tests.support.gluon_model").import_modelled("nibtile.gdn.tiers.hopper.ops")
        monkeypatch.setattr(tiers, "_obstacles", lambda device, forced: {})
    with nibtile.use_tier("hopper"):
        yield importlib.import_module("nibtile.gdn.tiers.hopper.ops")


@pytest.fixture
def force(monkeypatch, dispatch):
    """Changes fields of every later plan."""

    def change(tile=None, **fields):
        def schedule(*args, before=dispatch.rule_schedule):
            made = before(*args)
            return dataclasses.replace(made, **{"scan": dataclasses.replace(made.scan, **tile or {})} | fields)

        monkeypatch.setattr(dispatch, "rule_schedule", schedule)

    return change


@pytest.fixture(params=[(64, 4, 4), (128, 8, 3)], ids=["narrow", "wide"])
def _each_tile(request, force):
    force(dict(zip(("block_v", "warps", "stages"), request.param, strict=True)))


def problem(lengths=(1, 70), heads=(1, 1), widths=(64, 80), **options):
    return inputs.problem(DEVICE, lengths, heads, widths, **options)


def check(arguments, expected=None, limit=None, **options):
    results = []
    assert (
        nibtile.tier_of(lambda: results.extend(rule.check(chunked, arguments, expected, limit, **options))) == "hopper"
    )
    return results


@pytest.mark.usefixtures("_each_tile")
@pytest.mark.parametrize("widths", [(128, 128), (96, 192), (16, 80)])
def test_more_chunks_than_stages(widths):
    check(problem((1, 320), widths=widths) | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.parametrize("heads", [(2, 4), (1, 3), (1, 8), (1, 5)])
def test_heads_that_share_keys(heads):
    check(problem((2 if heads == (2, 4) else 1, 40), heads, rate=0.2))


@pytest.mark.parametrize("l2norm", [False, True])
def test_vectors_of_all_lengths(l2norm):
    arguments = problem((1, 80), (1, 2)) | {"use_qk_l2norm_in_kernel": l2norm, "scale": 0.7}
    lengths = torch.tensor([0, 1, 0.002, 0.5], device=DEVICE).repeat(20)[:, None, None]
    arguments["k"] *= lengths * (10 if l2norm else 1)
    arguments["q"] *= 1e6 * lengths.flip(0)
    check(arguments)


def test_raw_gates_and_states_with_values_first():
    arguments = problem(heads=(1, 2))
    raw_g, raw_beta = (torch.randn(2, 1, 70, 2, device=DEVICE) - 2).bfloat16()
    A_log, bias = torch.randn(2, 2, device=DEVICE)
    gates = {"g": -A_log.exp() * softplus(raw_g + bias), "beta": 2 * raw_beta.float().sigmoid()}
    out, state = reference.rule(**arguments | gates)
    options = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": bias, "state_v_first": True}
    options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    check(arguments, (out, state.mT), g=raw_g, beta=raw_beta, initial_state=arguments["initial_state"].mT, **options)


def test_without_gate_beta_or_states():
    arguments = problem(state=False)
    expected = reference.rule(**arguments | {"g": 0 * arguments["g"], "beta": 1 + 0 * arguments["g"]})
    out, _ = check(arguments, expected, g=None, beta=None)
    assert same_bits(chunked(**arguments | {"g": None, "beta": None})[0], out)


@pytest.mark.parametrize("gate", [-30, -torch.inf, 0.3])
def test_strong_and_rising_gates(gate):
    """The last takes decays past fp16's range."""
    arguments = problem((1, 65))
    arguments["g"][:, :50] = gate
    check(arguments, limit=3e-2 if gate > 0 else None)


@pytest.mark.parametrize("norm", [1, 2])
def test_one_head_whose_inverse_cannot_be_trusted(norm):
    arguments = problem(heads=(1, 2))
    arguments["beta"][..., 1] += 1.15
    check(arguments | {"k": arguments["k"] * norm, "beta": arguments["beta"] / norm**2}, limit=3e-2)


def test_one_key_repeated():
    arguments = problem((1, 130), rate=1e-6)
    arguments["k"][:] = arguments["q"][:] = arguments["k"][:, :1].clone()
    check(arguments | {"beta": torch.full_like(arguments["g"], 0.999)})


@pytest.mark.usefixtures("_each_tile")
def test_rows_in_no_sequence_are_zeros_and_go_unread():
    arguments = problem((1, 128), (1, 2), state=False)
    for each in arguments.values():
        each[:, :3] = each[:, 100:] = torch.nan
    out, _ = check(arguments | {"cu_seqlens": torch.tensor([3, 3, 68, 100], device=DEVICE)})
    assert not out[:, 100:].any()


@pytest.mark.usefixtures("_each_tile")
@pytest.mark.parametrize("lengths", [(1, 330), [70, 0, 260]])
def test_the_split_keeps_what_no_key_reaches(monkeypatch, force, lengths):
    force(may_split=True, overlap=None)
    monkeypatch.setattr("nibtile.gdn.common.launch.segment_length", lambda *args: 64)
    arguments = problem(lengths, rate=0)
    arguments["k"][..., 32:] = 0
    _, state = check(arguments)
    assert torch.allclose(state[:, :, 32:], arguments["initial_state"][:, :, 32:], rtol=1e-5, atol=0)


@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3).filter(any), rate=st.sampled_from([0, 0.1, 40]))
def test_any_packed_batch(lengths, rate):
    check(problem(lengths, rate=rate))


@pytest.mark.parametrize(
    "sizes", [{"dtype": torch.float16}, {"widths": (256, 80)}, {"widths": (64, 64)}, {"widths": (40, 80)}]
)
def test_other_calls_take_the_triton_tier(sizes):
    assert nibtile.tier_of(chunked, **problem((1, 3), **sizes)) == "triton"


@pytest.mark.usefixtures("_each_tile")
@pytest.mark.parametrize(("batch", "overlap"), [(1, Overlap(1, 1)), (3, Overlap(3, 2))])
def test_the_scan_beside_the_factors(force, batch, overlap):
    """The second has a last group of one entry. One head's inverse cannot be trusted."""
    force(overlap=overlap)
    arguments = problem((batch, 70), (1, 2))
    arguments["beta"][-1, :, 1] += 1.15
    check(arguments, limit=3e-2)


@pytest.mark.parametrize("edges", [[70, 135], [9, 9]])
def test_one_packed_sequence_beside_the_factors(force, edges):
    force(overlap=Overlap(1, 1))
    arguments = problem((1, 140))
    for name in "q", "k", "v", "g", "beta":
        arguments[name][:, : edges[0]] = arguments[name][:, edges[1] :] = torch.nan
    check(arguments | {"cu_seqlens": scattered(torch.tensor(edges, device=DEVICE))})


@pytest.mark.parametrize("edges", [[150, 20], [-5, 2**30]])
def test_bad_boundaries_beside_the_factors_stay_inside_the_tensors(force, edges):
    force(overlap=Overlap(1, 1))
    out, _ = chunked(**problem((1, 140)), cu_seqlens=torch.tensor(edges, device=DEVICE))
    assert out.isfinite().all()


@pytest.mark.skipif(HAS_HOPPER, reason="needs kernels that run one at a time")
@pytest.mark.parametrize(("slot", "is_needed"), [(1, False), (2, True), (3, True), (4, False)])
def test_the_scan_waits_for_its_own_chunks(monkeypatch, dispatch, force, slot, is_needed):
    def with_a_slot_unready(*args, counters, scan=dispatch.scan_in_segments, **options):
        counters[slot - 5] = 0
        scan(*args, counters=counters, **options)

    force(overlap=Overlap(1, 1))
    monkeypatch.setattr(dispatch, "scan_in_segments", with_a_slot_unready)
    monkeypatch.setattr("tests.support.gluon_model.PATIENCE", 3)
    with pytest.raises(Exception, match="the kernel hangs") if is_needed else contextlib.nullcontext():
        check(problem((1, 140)) | {"cu_seqlens": torch.tensor([70, 135])})


def long_problem(batch, tokens, heads, kda):
    q, k, v = (torch.randn(batch, tokens, each, 128, device=DEVICE).bfloat16() for each in (heads[0], *heads))
    g, beta = torch.rand(v.shape if kda else v.shape[:3], device=DEVICE), torch.rand(v.shape[:3], device=DEVICE)
    return {"q": q, "k": k, "v": v, "g": -0.01 * g, "beta": beta, "use_qk_l2norm_in_kernel": True}


@pytest.mark.gpu(tier="hopper", gib=8)
@pytest.mark.unpoisoned  # a fill between two calls would hold the second back
@pytest.mark.parametrize(
    ("sizes", "kda"),
    [(sizes, False) for sizes in [(1, 8500, (16, 32)), (5, 1000, (16, 32)), (4, 2049, (16, 16)), (70, 130, (16, 32))]]
    + [(sizes, True) for sizes in [(1, 8500, (16, 16)), (3, 2049, (8, 8))]],
)
def test_overlapped_chains_on_two_streams_give_the_serial_bits(dispatch, force, sizes, kda):
    """Each call takes the last one's result and state, and other keys, so that no stale workspace can pass."""

    def chain(arguments):
        out, state = arguments["v"], None
        for q, k in ["qk", "kq"] * 2:
            changes = {"q": arguments[q], "k": arguments[k], "v": out, "initial_state": state}
            out, state = (chunk_kda if kda else chunked)(**arguments | changes, output_final_state=True)
        return out, state

    gpu = gpu_of(torch.device("cuda", 0))
    assert dispatch.rule_schedule(gpu, sizes[0], *sizes[:2], *sizes[2], 128, 128, kda).overlap
    problems, graphs, results = [long_problem(*sizes, kda) for _ in range(2)], [], []
    chain(problems[0])
    for each in problems:
        graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph):
            results.append(chain(each))
    force(overlap=None)
    for streams in [torch.cuda.Stream()] * 2, [torch.cuda.Stream(), torch.cuda.Stream()]:
        for each in problems:
            each["k"].normal_()
        expected = [chain(each) for each in problems]
        torch.cuda.synchronize()
        for graph, stream in [*zip(graphs, streams, strict=True)] * 5:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(same_bits(*pair) for both in zip(results, expected, strict=True) for pair in zip(*both, strict=True))


@pytest.mark.parametrize(("block_v", "warps"), [(64, 4), (128, 8)])
@pytest.mark.parametrize(("heads", "widths"), [((2, 4), (128, 128)), ((1, 1), (48, 208))])
def test_the_backward_in_each_plan(monkeypatch, dispatch, block_v, warps, heads, widths):
    def schedule(*args, before=dispatch.backward_schedule):
        made = before(*args)
        return dataclasses.replace(made, scan=dataclasses.replace(made.scan, block_v=block_v, warps=warps))

    monkeypatch.setattr(dispatch, "backward_schedule", schedule)
    monkeypatch.setattr(importlib.import_module("nibtile.gdn.tiers.triton.ops"), "rule_backward", None)
    rule.check_backward(inputs.in_kernel(problem([270, 0, 1], heads, widths), 0.01))


@pytest.mark.parametrize(("lengths", "widths"), [((1, 330), (128, 128)), ([70, 0, 260], (48, 80))])
def test_the_backwards_split(monkeypatch, lengths, widths):
    monkeypatch.setattr("nibtile.gdn.tiers.hopper.heuristics.backward_segment_length", lambda *args: 64)
    monkeypatch.setattr("nibtile.gdn.tiers.hopper.heuristics.NARROW_WHOLE_SEGMENTS", 0)
    monkeypatch.setattr(importlib.import_module("nibtile.gdn.tiers.triton.ops"), "rule_backward", None)
    arguments = problem(lengths, widths=widths, rate=0)
    arguments["k"][..., 32:] = 0
    rule.check_backward(arguments)


@pytest.mark.parametrize("change", [{"g": 20}, {"beta": 1e-9}, {"k": 2}, {"k": 0.1}])
def test_the_backward_at_its_edges(change):
    """Keys of norm 2 take the float32 inverse."""
    arguments = problem((2, 70), (1, 2), rate=1)
    ((name, value),) = change.items()
    arguments["beta"] /= 2 if value == 2 else 1
    rule.check_backward(arguments | {name: arguments[name] * value})


def check_kda(arguments, limit=None):
    assert nibtile.tier_of(rule.check, chunk_kda, arguments, limit=limit) == "hopper"


@pytest.mark.parametrize("tile", [(64, 4, 3), (128, 8, 2)], ids=["narrow", "wide"])
@pytest.mark.parametrize(("widths", "bound"), [((128, 128), None), ((48, 80), -5.0)])
def test_kda_with_more_chunks_than_stages(force, tile, widths, bound):
    force(dict(zip(("block_v", "warps", "stages"), tile, strict=True)))
    check_kda(inputs.in_kernel(problem((1, 250), widths=widths, by_channel=True), 16, bound))


@pytest.mark.parametrize(("name", "change", "limit"), [("g", -torch.inf, None), ("g", 0.3, None), ("beta", 1.15, 3e-2)])
def test_kda_beside_the_scan_with_chunks_that_go_by_columns(force, name, change, limit):
    force(overlap=Overlap(1, 1))
    arguments = problem((2, 70), (1, 2), by_channel=True)
    arguments[name][1, 5:45, 1] += change
    check_kda(arguments, limit or (3e-2 if change > 0 else None))


def test_kdas_split_in_both_directions(monkeypatch, force):
    force(may_split=True, overlap=None)
    monkeypatch.setattr("nibtile.gdn.common.launch.segment_length", lambda *args: 64)
    monkeypatch.setattr("nibtile.gdn.tiers.hopper.heuristics.backward_segment_length", lambda *args: 64)
    monkeypatch.setattr("nibtile.gdn.tiers.hopper.heuristics.NARROW_WHOLE_SEGMENTS", 0)
    monkeypatch.setattr(importlib.import_module("nibtile.gdn.tiers.triton.ops"), "rule_backward", None)
    arguments = problem([30, 0, 260], rate=1e-5, by_channel=True)
    arguments["k"][..., 32:] = 0
    check_kda(arguments)
    rule.check_backward(arguments, chunk_kda)


@pytest.mark.parametrize(
    ("heads", "widths", "bound"), [((2, 2), (128, 128), None), ((1, 1), (48, 80), -5.0), ((1, 2), (64, 144), None)]
)
def test_kdas_gradients_of_raw_gates(monkeypatch, heads, widths, bound):
    """The last takes the `triton` tier's kernel, on the states as the Hopper scans leave them."""
    monkeypatch.setattr(importlib.import_module("nibtile.gdn.tiers.triton.ops"), "rule_backward", None)
    arguments = problem([100, 0, 1], heads, widths, by_channel=True)
    rule.check_backward(inputs.in_kernel(arguments, 16, bound), chunk_kda)
