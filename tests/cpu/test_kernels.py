"""What is particular to the cpu tier's kernels. The families' own tests cover it as they do every tier."""

import ctypes
import itertools
import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile import fp4, gdn, mla
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.audit.table import SMALL
from nibtile.audit.trial import seeded
from nibtile.fp4 import reference
from nibtile.gdn import reference as gdn_reference
from nibtile.mla import reference as mla_reference
from nibtile.runtime import dispatch, dry_run
from nibtile.runtime.cpu import functions
from nibtile.runtime.cpu.language import Variable, loop, where
from nibtile.runtime.cpu.launch import Graph, launch

CPU = torch.device("cpu")


def _apply(task, x, out, *, name):
    out.store(task * 8, getattr(functions, name)(x.load(task * 8, 8)))


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("exp", torch.linspace(-86, 88.7, 4000)),
        ("sigmoid", torch.linspace(-80, 100, 4000)),
        ("softplus", torch.linspace(-80, 100, 4000)),
        ("log", torch.logspace(0, 30, 4000)),
    ],
)
def test_a_function_is_within_a_few_roundings(name, x):
    definition = {"softplus": lambda x: x.exp().log1p()}.get(name) or getattr(torch, name)
    x[:3] = torch.tensor([math.nan, *([1, 2] if name == "log" else [math.inf, -math.inf])])
    launch(_apply, len(x) // 8, x, out := torch.empty_like(x), name=name)
    torch.testing.assert_close(out.double(), definition(x.double()), rtol=4e-7, atol=0, equal_nan=True)


@given(exponent=st.integers(-100, 120), spread=st.integers(0, 20), seed=st.integers(0, 99))
def test_two_bytes_are_within_their_bound(exponent, spread, seed):
    torch.manual_seed(seed)
    x = (torch.randn(4, 64) * 2.0**exponent / 2 ** torch.randint(spread + 1, (4, 64))).bfloat16()
    found, bound = fp4.linear(x, fp4.quantize(torch.eye(64), "mxfp4")), x.double().view(4, 4, 16).abs().amax(2) / 2**14
    assert ((found.double() - x.double()).abs().view(4, 4, 16) <= bound[..., None]).all()


def at_the_end_of_a_page(tensor):
    """A read past it ends the process."""
    room = mmap.mmap(-1, (size := -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE) + mmap.PAGESIZE)
    whole = torch.frombuffer(room, dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return whole[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("name", [name for name in SMALL if "backward" not in name and "compat" not in name])
def test_nothing_is_read_past_a_tensor(name):
    trial = seeded(SMALL[name], CPU)
    trial.hold(trial.mapped(at_the_end_of_a_page).runner()(), trial.expected())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 5, 17])
def test_nothing_is_read_past_a_weight(format, rows):
    x, weight = at_the_end_of_a_page(torch.randn(rows, 288).bfloat16()), random_weight(7, 288, format, CPU)
    guarded = fp4.FP4Tensor(*map(at_the_end_of_a_page, (weight.codes, weight.scales)), format, weight.global_scale)
    assert relative_error(fp4.linear(x, guarded), reference.linear(x, weight)) <= 2**-8


@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 16384), (13, 40, 16384), (530, 100, 544), (20, 3100, 272)])
def test_float32_over_long_rows_and_many_tiles(monkeypatch, m, n, k):
    monkeypatch.setattr("nibtile.fp4.tiers.cpu.gemm._PASS_ELEMENTS", 512 * k)
    monkeypatch.setattr("nibtile.fp4.tiers.cpu.ops._ROUNDED_ELEMENTS", 1)
    x, weight, bias = torch.randn(m, k), random_weight(n, k, "nvfp4", CPU, torch.rand(n)), torch.randn(n)
    for options in {}, {"activations": "nvfp4", "input_scale": 0.01 + torch.rand(m)}:
        assert (
            relative_error(fp4.linear(x, weight, bias, **options), reference.linear(x, weight, bias, **options)) <= 5e-6
        )


@pytest.mark.parametrize("gate", [-3e-5, -1e-3, -0.3, 1e-4])
def test_a_long_sequence_under_one_gate(gate):
    """Nothing is written after the first tokens, so each token's rounding of the decay would add up."""
    (q, k, v), beta = torch.randn(3, 1, 3000, 1, 32), torch.rand(1, 3000, 1) * (torch.arange(3000) < 9)[:, None]
    arguments = q, k, v, torch.full_like(beta, gate), beta
    found = gdn.chunk_gated_delta_rule(*arguments, use_qk_l2norm_in_kernel=True)[0]
    assert relative_error(found, gdn_reference.rule(*arguments, use_qk_l2norm_in_kernel=True)[0]) <= 1e-5


def test_attention_over_many_splits_and_panels():
    q, cache, lengths = torch.randn(2, 1, 40, 576), torch.randn(2, 2000, 576), torch.tensor([1999, 97])
    cache[0, 1999:], cache[1, 97:] = math.nan, math.nan
    tensors = *q.split(512, -1), *cache.split(512, -1), lengths
    assert nibtile.tier_of(mla.attention, *tensors, scale=0.1) == "cpu"
    found, expected = mla.attention(*tensors, scale=0.1, return_lse=True), mla_reference.attention(*tensors, scale=0.1)
    assert max(map(relative_error, found, expected)) <= 1e-5


@pytest.mark.parametrize("name", SMALL)
def test_a_plan_gives_what_a_full_call_does_on_any_number_of_threads(monkeypatch, name):
    first, second = (seeded(SMALL[name], CPU, seed) for seed in (1, 2))
    run, asked, ask = first.runner(), [], dispatch.tiers.ruled_out
    monkeypatch.setattr(dispatch.tiers, "ruled_out", lambda *args: asked.append(args) or ask(*args))
    tier, recorded = nibtile.tier_of(run), run()
    asked.clear()
    for threads in (1, 3, 7) if tier == "cpu" else ():
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(torch), "get_num_threads", lambda threads=threads: threads)
            assert all(map(same_bits, run(), recorded))
    if tier == "torch":  # it decides by values, so it is never replayed
        run()
        assert asked
    has_a_torch_step = name.startswith(("fp4.moe", "nn.FP4Experts", "compat.flash_mla, V4"))
    assert asked == [] or tier == "torch" or has_a_torch_step
    second.hold(second.runner()(), second.expected())


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_repeated_call_follows_new_routing(tokens):
    weights = list(random_experts(6, 64, 32, "nvfp4", CPU))
    for _ in range(4):
        inputs = torch.randn(tokens, 64), *weights, torch.randint(-1, 7, (tokens, 2)), torch.rand(tokens, 2)
        assert relative_error(fp4.moe(*inputs), reference.moe(*inputs)) <= 1e-5


def _slow_copy(task, x, out, *, delay):
    value = x.load(task % x.shape[0])
    wasted = Variable(value)
    for _ in loop(0, delay):
        wasted.set(functions.sqrt(wasted + 1))
    out.store(task, value + where(wasted == 99, wasted, 0))


@pytest.mark.parametrize("sizes", list(itertools.product([1, 6], repeat=3)))
def test_a_graph_waits_wherever_a_launch_needs_an_earlier_one(monkeypatch, sizes):
    """Two independent launches read what a slow one wrote, and the last launch reads both, the slower one first."""
    monkeypatch.setattr("nibtile.runtime.cpu.threads.count", lambda: 3)
    x, first, second, third = torch.ones(1), *(torch.zeros(size) for size in sizes)
    results, graph = torch.zeros(2, 1), Graph()
    with graph.capture():
        launch(_slow_copy, len(first), x, first, delay=10**6)
        launch(_slow_copy, len(second), first, second, delay=0)
        launch(_slow_copy, len(third), first, third, delay=10**6, independent=True)
        launch(_slow_copy, 1, third[-1:], results[0], delay=0)
        launch(_slow_copy, 1, second[-1:], results[1], delay=0)
    assert not results.any()
    graph.replay()
    assert all(each.all() for each in (second, third, results))


def test_a_dry_run_with_results_updates_a_pool_once():
    trial = seeded(SMALL["gdn.fused_recurrent_gated_delta_rule, pool"], CPU)
    with dry_run.instead_of_launching(print, with_results=True):
        trial.hold(trial.runner()(), trial.expected())
