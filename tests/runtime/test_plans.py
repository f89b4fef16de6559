"""From the third call of a kind on, a plan is replayed. All that the checks would have noticed must still count."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import nibtile
from nibtile import fp4, gdn, mla
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_weight
from nibtile.audit.table import SMALL, TABLE
from nibtile.audit.trial import seeded
from nibtile.fp4 import reference as fp4_reference
from nibtile.gdn import reference as gdn_reference
from nibtile.runtime import dispatch, plans, torch_internals
from tests.support.helpers import gluon_tier, run_python

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def in_full(monkeypatch):
    """Gains an entry for each op that asks its tiers."""
    calls, ask = [], dispatch.tiers.ruled_out
    monkeypatch.setattr(dispatch.tiers, "ruled_out", lambda *args: calls.append(args) or ask(*args))
    with nibtile.use_tier(gluon_tier() or "triton"):
        yield calls


def shifted(tensor):
    """The same values and strides, one element further on."""
    room = tensor.new_empty(tensor.untyped_storage().size() // tensor.itemsize + 1)
    return room.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def norm_inputs(rows=3):
    return *torch.randn(2, rows, 32, device=DEVICE).bfloat16(), torch.randn(32, device=DEVICE)


def check_norm(*inputs, **options):
    for _ in range(3):
        assert relative_error(gdn.gated_rms_norm(*inputs, **options), gdn_reference.norm(*inputs, **options)) <= 2**-8


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLE if DEVICE.type == "cuda" else SMALL)
def test_new_tensors_replay_a_plan(name, in_full):
    first, second = (seeded(TABLE[name], DEVICE, seed) for seed in (1, 2))
    run, other = first.runner(), second.runner()
    tier = nibtile.tier_of(run)
    recorded = run()
    in_full.clear()
    assert all(map(same_bits, run(), recorded))
    assert in_full == []
    second.hold(other(), second.expected())
    assert nibtile.tier_of(run) == tier


@pytest.mark.slow
def test_a_replay_hands_the_c_launcher_what_a_full_call_would():
    """On an H100 that is not there, for both of its tiers."""
    replayed = json.loads(run_python("-m", "tests.support.dry_runs", "replays").splitlines()[-1])
    assert len(replayed) == 3 * len(TABLE)
    assert min(replayed.values()) >= 1


def test_calls_that_differ_do_not_share_a_plan():
    x, gate, weight = norm_inputs()
    check_norm(x, gate, weight)
    for other in scattered(x), shifted(x), x.half(), torch._neg_view(x), gate:
        check_norm(other, gate, weight)
    for other in None, scattered(weight), shifted(weight), weight.half(), torch.nn.Parameter(weight, False):
        check_norm(x, gate, other)
    for options in {"eps": 1}, {"eps": 1.0}, {"eps": 9.0}, {"activation": "sigmoid"}:
        check_norm(x, gate, weight, **options)


def test_a_tensor_that_came_twice_need_not_again():
    x, gate, _ = norm_inputs()
    check_norm(x, x)
    check_norm(x, gate)


def test_all_of_a_weight_counts():
    x, bias = torch.randn(3, 256, device=DEVICE).bfloat16(), torch.randn(64, device=DEVICE)
    for format, scale in ("nvfp4", 0.37), ("nvfp4", 0.5), ("nvfp4", None), ("nvfp4", bias.abs()), ("mxfp4", None):
        for n in 64, 63:
            weight = random_weight(n, 256, format, DEVICE, scale[:n] if torch.is_tensor(scale) else scale)
            expected = fp4_reference.linear(x, weight, bias[:n])
            for each in [weight] * 3 + [fp4.pack(weight)] * 3:
                assert relative_error(fp4.linear(x, each, bias[:n]), expected) <= 2**-8


def test_bad_arguments_are_still_refused():
    x, gate, weight = norm_inputs()
    check_norm(x, gate, weight)
    for other in weight[1:], weight.to("meta"), weight.double(), 1.0:
        for _ in range(3):
            with pytest.raises((TypeError, ValueError), match="weight"):
                gdn.gated_rms_norm(x, gate, other)
    assert _get_current_dispatch_mode() is None


def test_the_result_is_an_ordinary_tensor():
    inputs = norm_inputs()
    for is_inference in True, False:
        with torch.inference_mode(is_inference):
            results = [gdn.gated_rms_norm(*inputs) for _ in range(4)]
        assert len({each.data_ptr() for each in results}) == 4
        for each in results:
            assert (each.is_inference(), each.stride(), each.device) == (is_inference, (32, 1), inputs[0].device)
            assert each.untyped_storage().nbytes() == each.nbytes


def test_autograd_learns_of_every_write(in_full):
    arguments = seeded(SMALL["mla.attention, packed into out"], DEVICE).arguments
    for _ in range(4):
        out = torch.empty_like(arguments["out"])
        assert mla.attention(**arguments | {"out": out})[0] is out
        assert out._version > 0
    assert len(in_full) == 2


def test_parameters_take_a_plan_only_without_gradients(in_full):
    x, gate, weight = norm_inputs()
    weight = torch.nn.Parameter(weight)
    with torch.no_grad():
        check_norm(x, gate, weight)
    assert len(in_full) == 2
    for _ in range(3):
        assert torch.autograd.grad(gdn.gated_rms_norm(x, gate, weight).sum(), weight)[0].any()


def test_torch_still_has_its_say(in_full):
    x, weight = torch.randn(3, 256, device=DEVICE), fp4.pack(random_weight(64, 256, "nvfp4", DEVICE))
    for dtype in torch.float16, torch.bfloat16, None:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            assert {fp4.linear(x, weight).dtype for _ in range(3)} == {dtype or torch.float32}
    with nibtile.use_tier("torch"):
        assert nibtile.tier_of(fp4.linear, x, weight) == "torch"

    in_full.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(5):
            fp4.linear(x, weight)
    assert [event.name for event in profile.events()].count("nibtile::fp4_linear") == 5
    assert len(in_full) <= 2  # the op has a plan too


def test_a_plans_own_products_ignore_autocast():
    trial = seeded(SMALL["mla.prefill, absorbed"], DEVICE)
    run = trial.runner()
    expected = run()
    with torch.autocast(DEVICE.type, torch.float16):
        assert all(all(map(same_bits, run(), expected)) for _ in range(3))


@pytest.mark.parametrize("reads", [False, True])
def test_what_cannot_be_replayed_runs_in_full(reads):
    """A read on the host, or a tensor that is no argument."""
    outside = [torch.zeros(3, 32, device=DEVICE)]

    @plans.planned
    def function(x):
        return gdn.gated_rms_norm(x, torch.full_like(x, x[0, 0].item()) if reads else outside[0])

    for _ in range(4):
        x, outside[0] = torch.randn(2, 3, 32, device=DEVICE)
        expected = gdn_reference.norm(x, x[0, 0].expand_as(x) if reads else outside[0])
        assert relative_error(function(x), expected) <= 1e-5


def test_threads_record_at_once():
    def work(rows):
        with nibtile.use_tier(tier):
            check_norm(*norm_inputs(rows))

    tier = nibtile.tier_of(gdn.gated_rms_norm, *norm_inputs())
    with ThreadPoolExecutor(4 if DEVICE.type == "cuda" else 1) as pool:  # the interpreter has one thread
        list(pool.map(work, [1, 2, 3, 4] * 2))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.parametrize("name", ["mla.attention, 128 heads" if DEVICE.type == "cuda" else "mla.attention", "fp4.moe"])
def test_no_tensor_is_kept(name):
    trial = seeded(TABLE[name], DEVICE)
    run = trial.runner()
    results = [each for _ in range(3) for each in run()]
    kept = [weakref.ref(each.untyped_storage()) for each in (*trial.tensors(), *results)]
    del trial, run, results
    gc.collect()
    assert plans.cache
    assert [each() for each in kept] == [None] * len(kept)


def test_a_replay_frees_each_temporary_after_its_last_use():
    made, alive = [], []

    def note(tensor):
        made.append(weakref.ref(tensor))
        alive.append(sum(each() is not None for each in made))

    @plans.planned
    def function(x):
        for _ in range(5):
            x = x + 1
            if recorder := plans.recording.current():
                recorder.script.add(f"{recorder.script.constant(note)}({recorder.tensors_in(x)})")
        return x

    assert [function(torch.zeros(1, device=DEVICE)).item() for _ in range(3)] == [5] * 3
    assert alive == [1] * 5


def test_it_forgets_rather_than_grows(monkeypatch):
    monkeypatch.setattr(plans, "MAX_KEYS", 4)
    monkeypatch.setattr(plans, "MAX_VARIANTS", 2)
    for rows in range(1, 9):
        x, gate, _ = norm_inputs(rows)
        for other in x, x.half(), x.float():
            check_norm(other, gate)
        assert 1 <= len(plans.cache) <= 4
        assert max(map(len, plans.cache.values())) == 2


def test_a_torch_with_other_guards_has_no_plans(monkeypatch):
    monkeypatch.setattr(plans, "_has_guards", plans._has_guards.__wrapped__)
    monkeypatch.setattr(plans, "likeness_test", lambda: None)
    with pytest.warns(RuntimeWarning, match="cannot launch directly.*TypeError"):
        check_norm(*norm_inputs())
    assert not plans.cache


@pytest.mark.gpu
def test_a_triton_with_another_launcher_is_called_in_its_own_way(monkeypatch, in_full):
    from nibtile.runtime.kernels import launch, triton_internals

    monkeypatch.setattr(launch, "_c_launchers", {})
    monkeypatch.setattr(triton_internals, "c_launcher", lambda: None)
    trial = seeded(TABLE["mla.attention, 128 heads"], DEVICE)
    run = trial.runner()
    with pytest.warns(RuntimeWarning, match="cannot launch directly.*TypeError"):
        run(), run()
    trial.hold(run(), trial.expected())
    assert len(in_full) == 2


@pytest.mark.gpu
def test_tritons_launch_hooks_hear_every_launch():
    from triton import knobs

    inputs, heard = norm_inputs(), []
    check_norm(*inputs)
    knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        check_norm(*inputs)
    finally:
        knobs.runtime.launch_enter_hook.remove(heard.append)
    assert len(heard) == 3


def test_the_test_of_likeness():
    first = torch.ones(4, 4)
    is_alike = torch_internals.likeness_test([first])
    assert is_alike(torch.zeros(4, 4))
    unlike = first.T, first[:3], first.half(), first.to("meta"), first._neg_view(), first.clone().requires_grad_(), 1
    assert not any(map(is_alike, unlike))
