"""The nine promises of docs/runtime.md, for every row of the audit's table, on every tier."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor
from inspect import isfunction, signature

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import nibtile
from nibtile import fp4, gdn, mla
from nibtile.audit import large, promises
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.table import CALIBRATION, FP8, SMALL
from nibtile.audit.trial import seeded, tensors_of
from nibtile.runtime import tiers
from nibtile.runtime.checks import INDICES
from tests.support.helpers import FLOATS, gluon_tier, run_python

pytestmark = pytest.mark.gluon_too
CPU = torch.device("cpu")
FORWARDS = [name for name in SMALL if "backward" not in name]
TRAINED = {name.partition(",")[0] for name in SMALL if "backward" in name}
# These have others' backwards.
TRAINED |= {"gdn.fused_recurrent_gated_delta_rule", "gdn.fused_recurrent_kda", "nn.FP4Linear", "nn.FP4Experts"}
WITH_BACKWARD = [name for name in FORWARDS if name.partition(",")[0] in TRAINED and "pool" not in name]
# Their arguments or their results are bytes or indices, so no gradient can pass.
ON_BYTES = ("fp4.quantize", "fp4.FP4Tensor.dequantize", "fp4.matmul", "compat.nvfp4_gemm", "mla.index_topk")
WITHOUT_BACKWARD = [name for name in FORWARDS if name not in WITH_BACKWARD and not name.startswith(ON_BYTES)]

every_row = pytest.mark.parametrize("name", SMALL)
every_forward = pytest.mark.parametrize("name", FORWARDS)
on_a_gpu = pytest.mark.parametrize("tier", [*filter(None, [gluon_tier()]), "triton", "torch"])
traced = pytest.mark.unpoisoned


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nibtile":
            # As they were before. On its own results, an op would seem to write nothing.
            self.calls.append((op, [copy.deepcopy(each.detach()) if torch.is_tensor(each) else each for each in args]))
        return op(*args, **(kwargs or {}))


def call_of(trial, wanting_gradients=False):
    """A function of the trial's plain tensors, and copies of those."""
    arguments = trial.prepare(trial.arguments)
    tensors = {name: each.clone() for name, each in arguments.items() if torch.is_tensor(each)}
    for name, each in tensors.items():
        each.requires_grad_(wanting_gradients and each.dtype in FLOATS and name not in trial.written)
    return lambda given: tensors_of(trial.operator(**arguments | given)), tensors


def skip_if_left_to_torch(trial):
    if tiers.forced_tier() == "cpu" and nibtile.tier_of(trial.runner()) == "torch":
        pytest.skip("the cpu tier leaves it to the torch tier, which has its own case")


def all_same(results, others):
    return all(same_bits(left.detach(), right.detach()) for left, right in zip(results, others, strict=True))


def test_the_table_has_every_operator():
    families = "mla", "fp4", "gdn", "nn", "compat"
    public = {f"{family}.{name}" for family in families for name in getattr(nibtile, family).__all__}
    without_kernels = {f"fp4.{name}" for name in ("FP4Tensor", "PackedFP4Tensor", "layouts", "pack", "unpack")}
    assert {name.partition(",")[0] for name in SMALL} == public - without_kernels | {"fp4.FP4Tensor.dequantize"}
    assert all(seeded(SMALL[name], CPU).batched for name in SMALL if "," not in name)
    with RecordOps() as recorded:
        for make in (SMALL | FP8 | CALIBRATION).values():
            seeded(make, CPU).runner()()
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("nibtile::")}
    assert registered - {op.name() for op, _ in recorded.calls} == {"nibtile::refuse_backward"}


# 1. A library op


@traced
@every_row
def test_opcheck(device, name):
    if device.type == "cpu" and tiers.forced_tier() == "triton":
        pytest.skip("the interpreter would take minutes, and a GPU runs this")
    skip_if_left_to_torch(trial := seeded(SMALL[name], device))
    run = trial.runner()
    with RecordOps() as recorded:
        run()
    assert recorded.calls
    for op, args in recorded.calls:
        # It cannot compare FP8 tensors, so it gets their bytes.
        is_fp8 = [getattr(each, "dtype", None) == torch.float8_e4m3fn for each in args]
        args = tuple(each.view(torch.uint8) if fp8 else each for each, fp8 in zip(args, is_fp8, strict=True))
        torch.library.opcheck(op, args)


@traced
@every_forward
def test_fake_tensors(name):
    call, tensors = call_of(seeded(SMALL[name], CPU))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = call({name: mode.from_tensor(each) for name, each in tensors.items()})
    for each, real in zip(fake, call(tensors), strict=True):
        assert (each.shape, each.squeeze().stride(), each.dtype) == (real.shape, real.squeeze().stride(), real.dtype)


@pytest.mark.slow
@traced
@every_forward
def test_compiles_to_one_graph(device, name):
    skip_if_left_to_torch(trial := seeded(SMALL[name], device))
    call, tensors = call_of(trial)
    assert all_same(torch.compile(call, fullgraph=True)(tensors), call(call_of(trial)[1]))


# 2. Graphs


@pytest.mark.gpu
@traced
@every_row
@on_a_gpu
def test_a_graph_replays_on_new_inputs_and_lengths(name, tier):
    with nibtile.use_tier(tier):
        promises.graphs([SMALL[name]], torch.device("cuda", 0), rounds=1)


# 3 and 5. Few compilations, and any size


@pytest.mark.slow
def test_batch_sizes_need_few_kernels_and_no_capped_grid_axis():
    pytest.importorskip("triton")
    found = json.loads(run_python("-m", "tests.support.dry_runs", "batches").splitlines()[-1])
    assert len(found) >= len(SMALL)
    assert {name: each for name, each in found.items() if not 0 < each["variants"] <= 12} == {}
    assert {name: each for name, each in found.items() if each["outer_grid"] > 1024 or each["autotuned"]} == {}


@every_row
def test_arguments_past_32_bits(device, name):
    if device.type == "cuda":
        pytest.skip("`nibtile audit` has the memory for this")
    trial = seeded(SMALL[name], device)  # only the pages that hold values take memory
    far = next(large.far_trials(trial, device))
    assert max(each.stride(0) * (len(each) - 1) for each in far.tensors() if each.ndim) > 2**31
    trial.hold(far.runner()(), trial.expected())


# 4. The same bits


@every_row
def test_the_same_bits_again_and_under_autocast(device, name):
    trial = seeded(SMALL[name], device)
    first = trial.runner()()
    trial.hold(first, trial.expected())
    with torch.inference_mode(not trial.is_backward), torch.autocast(device.type, torch.bfloat16):
        assert all_same(trial.runner()(), first)


@pytest.mark.gpu
@traced
@every_row
@on_a_gpu
def test_two_streams_share_nothing(name, tier):
    with nibtile.use_tier(tier):
        promises.repeats(SMALL[name], torch.device("cuda", 0), count=40)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_row
def test_a_call_runs_on_its_tensors_device(name):
    for index in 0, 1, 1, 0:
        trial = seeded(SMALL[name], torch.device("cuda", index))
        trial.hold(trial.runner()(), trial.expected())


# 6. Any view


@every_row
def test_scattered_views(device, name):
    trial = seeded(SMALL[name], device)
    trial.hold(trial.mapped(scattered).runner()(), trial.expected())


@every_row
def test_an_empty_batch(device, name):
    trial = seeded(SMALL[name], device)
    if not trial.batched:
        pytest.skip("it has no batch axis, and another row has")
    shapes = [each.shape for each in trial.with_batch(0).runner()()]
    assert shapes == [
        (0, *each.shape[1:]) if each.shape[:1] == (1,) else each.shape for each in trial.with_batch(1).expected()
    ]


# 7. Bad arguments


SPOILERS = {
    "dtype": lambda tensor: tensor.to(torch.int16),
    "shape": lambda tensor: tensor[..., None, None].expand(*tensor.shape, 7, 7),
    "device": lambda tensor: tensor.to("meta"),
}


@every_forward
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_argument_raises_before_any_launch(name, fault):
    trial = seeded(SMALL[name], CPU)
    call, tensors = call_of(trial)
    # Where two arguments disagree, either may be blamed.
    for argument in tensors if fault != "device" or len(trial.tensors()) > 1 else ():
        with RecordOps() as recorded, pytest.raises((TypeError, ValueError)) as raised:
            call({argument: SPOILERS[fault](tensors[argument])})
        assert recorded.calls == []
        assert set(re.findall(r"\w+", str(raised.value))) & ({argument} if fault == "dtype" else set(trial.arguments))
        assert "must" in str(raised.value)


WITH_INDICES = [name for name in SMALL if any(each.dtype in INDICES for each in seeded(SMALL[name], CPU).tensors())]


def test_each_operator_that_takes_indices_has_a_row_with_them():
    takes = {"cu_seqlens", "lengths", "slots", "expert_ids"}
    operators = {
        f"{family.__name__[8:]}.{name}": getattr(family, name) for family in (mla, fp4, gdn) for name in family.__all__
    }
    wanted = {name for name, each in operators.items() if isfunction(each) and takes & set(signature(each).parameters)}
    assert {"mla.append", "fp4.moe", "gdn.causal_conv1d"} <= wanted <= {each.partition(",")[0] for each in WITH_INDICES}


@pytest.mark.parametrize("name", WITH_INDICES)
def test_bad_indices_stay_inside_their_tensors(device, name):
    assert promises.hostile_indices(SMALL[name], device, rounds=1) >= 2  # in int32 and in int64


# 8. Backwards


@traced
@pytest.mark.parametrize("name", WITHOUT_BACKWARD)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_forward_runs_and_backward_raises(name, compiled):
    trial = seeded(SMALL[name], CPU)
    call, tensors = call_of(trial, wanting_gradients=True)
    results = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(tensors)
    assert all_same(results, trial.runner()())
    result = next(each for each in results if each.dtype in FLOATS)
    result += 1  # as a residual connection would
    with pytest.raises(NotImplementedError, match=r"nibtile\.(mla|fp4|gdn|compat)\.\w+ has no backward"):
        result.sum().backward()


@pytest.mark.slow
@traced
@pytest.mark.parametrize("name", WITH_BACKWARD)
def test_a_compiled_graph_has_the_same_backward(name):
    call, tensors = call_of(seeded(SMALL[name], torch.device("cuda" if torch.cuda.is_available() else "cpu")), True)
    result, compiled, first = (
        call(tensors)[0],
        torch.compile(call, fullgraph=True)(tensors)[0],
        next(iter(tensors.values())),
    )
    assert all_same([compiled], [result])
    torch.testing.assert_close(*(torch.autograd.grad(each, first, result.detach()) for each in (compiled, result)))


@pytest.mark.parametrize("name", WITH_BACKWARD)
def test_a_gradient_of_a_gradient_raises(name):
    trial = seeded(SMALL[name], CPU)
    call, tensors = call_of(trial, wanting_gradients=True)
    results = call(tensors)
    assert all_same(results, trial.runner()())
    results[0] += 1  # as a residual connection would
    (gradient,) = torch.autograd.grad(results[0].square().sum(), next(iter(tensors.values())), create_graph=True)
    with pytest.raises(NotImplementedError, match=r"nibtile\.(fp4|gdn)\.\w+'s gradient has no backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", [name for name in WITH_BACKWARD if "," not in name])
def test_a_backward_on_another_thread_takes_the_forwards_tier(device, name):
    call, tensors = call_of(seeded(SMALL[name], device), wanting_gradients=True)
    result, forward, taken = call(tensors)[0], tiers.forced_tier(), []
    next(iter(tensors.values())).register_hook(lambda _: taken.append(tiers.state.taken))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(result.sum().backward).result()
    assert taken[0] in {"cpu": ["torch"], gluon_tier(): [forward, "triton"]}.get(forward, [forward])


@pytest.mark.parametrize("name", [name for name in FORWARDS if not name.startswith(ON_BYTES)])
@pytest.mark.parametrize("functional", [False, True])
def test_no_tangent_is_dropped(name, functional):
    """On a GPU the calls before leave a plan. The linear layer's tangents are tested with its gradients."""
    trial = seeded(SMALL[name], torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    call, tensors = call_of(trial)
    call(tensors), call(tensors)

    def tangent_by(argument):
        pair = tensors[argument].contiguous(), torch.ones_like(tensors[argument]).contiguous()
        if functional:
            return torch.func.jvp(lambda each: call(tensors | {argument: each})[0], pair[:1], pair[1:])[1]
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(call(tensors | {argument: forward_ad.make_dual(*pair)})[0]).tangent

    arguments = [each for each in tensors if tensors[each].dtype in FLOATS and each not in trial.written]
    assert arguments
    for argument in arguments:
        if name.partition(",")[0] in ("fp4.linear", "nn.FP4Linear"):
            assert tangent_by(argument).any()
        else:
            with pytest.raises(NotImplementedError, match=r"nibtile\.\w+\.\w+ has no forward-mode derivative"):
                tangent_by(argument)


def test_autograd_learns_that_out_was_overwritten(device):
    weight = nibtile.fp4.quantize(torch.randn(8, 32, device=device), "mxfp4")
    out = torch.ones(8, 8, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    nibtile.fp4.matmul(weight, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# 9. A light import


def test_the_operators_need_only_torch_and_patch_nothing():
    run_python(
        "-c",
        "import sys; sys.modules.update(triton=None, llvmlite=None, transformers=None)\n"
        "import torch\n"
        "owners = torch, torch.Tensor, torch.nn.Module, torch.nn.Linear, torch.nn.functional, torch.cuda\n"
        "before = [dict(vars(each)) for each in owners]\n"
        "import nibtile\n"
        "assert all(vars(each)[name] is old[name] for each, old in zip(owners, before) for name in old)\n"
        "from nibtile.audit.table import SMALL\n"
        "for make in SMALL.values(): make(torch.device('cpu')).runner()()\n"
        "assert not torch.cuda.is_initialized()",
    )
