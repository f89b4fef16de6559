"""What every operator promises, whatever it computes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import nibtile
from nibtile.runtime import tiers
from tests.support.helpers import has_hopper, run_python, same_bits
from tests.support.operators import BACKWARDS, OPERATORS, WITH_BACKWARD, WITHOUT_BACKWARD, operator_input
from tests.support.weights import random_experts

pytestmark = pytest.mark.hopper_too
every_operator = pytest.mark.parametrize("make", OPERATORS)
both_ways = pytest.mark.parametrize("make", OPERATORS + BACKWARDS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def _poison_new_tensors():
    """Off here: it cannot be traced, and it would put a kernel of torch's between ours."""


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nibtile":
            self.calls.append((op, [each.detach() if torch.is_tensor(each) else each for each in args]))
        return op(*args, **(kwargs or {}))


@both_ways
def test_opcheck(device, make):
    call = make(device)
    with RecordOps() as recorded:
        call(operator_input(device))
    assert recorded.calls
    for op, args in recorded.calls:
        # It cannot compare FP8 tensors, so it gets their bytes.
        is_fp8 = [getattr(each, "dtype", None) == torch.float8_e4m3fn for each in args]
        torch.library.opcheck(
            op, tuple(each.view(torch.uint8) if fp8 else each for each, fp8 in zip(args, is_fp8, strict=True))
        )


@every_operator
def test_fake_tensors(make):
    call, x = make("cpu"), operator_input("cpu")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = call(mode.from_tensor(x))
    real = call(x)
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.slow
@every_operator
def test_compiles_to_one_graph(device, make):
    call, x = make(device), operator_input(device)
    assert same_bits(torch.compile(call, fullgraph=True)(x), call(x))


@pytest.mark.slow
def test_compiles_once_for_all_sizes():
    weight, up = nibtile.fp4.quantize(torch.randn(8, 32), "nvfp4"), torch.randn(4 * 64, 32) / 6

    def layer(x, cache, lengths):
        out = nibtile.mla.attention(x, x[..., :8], cache, cache[..., :8], lengths, scale=0.2)
        out = nibtile.mla.prefill(out, x[..., :8], cache, cache[..., :8], lengths, up, scale=0.2)
        out = nibtile.gdn.causal_conv1d(out.flatten(2), up.view(128, 64)[:, :4])[0].unflatten(2, (4, 32))
        out = nibtile.gdn.chunk_gated_delta_rule(x, x, out, None, None, use_qk_l2norm_in_kernel=True)[0]
        out = nibtile.gdn.gated_rms_norm(out, x)
        return nibtile.fp4.linear(out, weight), nibtile.gdn.chunk_gated_delta_rule_fwd_kkt_solve(out / 8)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (batch, queries, tokens) in enumerate([(6, 3, 50), (5, 7, 90)]):
        inputs = torch.randn(batch, queries, 4, 32), torch.randn(batch, tokens, 32), torch.full((batch,), tokens)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert all(map(same_bits, compiled(*inputs), layer(*inputs)))


@pytest.mark.parametrize("make", WITHOUT_BACKWARD)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_forward_runs_and_backward_raises(make, compiled):
    call, x = make("cpu"), operator_input("cpu")
    expected = call(x)
    result = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(x.requires_grad_())
    assert same_bits(result.detach(), expected)
    result += 1  # as a residual connection would
    with pytest.raises(NotImplementedError, match=r"nibtile\.(mla|fp4|gdn|compat)\.\w+ has no backward"):
        result.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("make", WITH_BACKWARD)
def test_a_compiled_graph_has_the_same_backward(make):
    call, x = make(device := "cuda" if torch.cuda.is_available() else "cpu"), operator_input(device).requires_grad_()
    result, compiled = call(x), torch.compile(call, fullgraph=True)(x)
    assert same_bits(compiled.detach(), result.detach())
    torch.testing.assert_close(*(torch.autograd.grad(each, x, result.detach()) for each in (compiled, result)))


@pytest.mark.parametrize("make", WITH_BACKWARD)
def test_a_gradient_of_a_gradient_raises(make):
    call, x = make("cpu"), operator_input("cpu").requires_grad_()
    result = call(x)
    assert same_bits(result.detach(), call(x.detach()))
    result += 1  # as a residual connection would
    (gradient,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"nibtile\.(fp4|gdn)\.\w+'s gradient has no backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("make", WITH_BACKWARD)
def test_a_backward_on_another_thread_takes_the_forwards_tier(device, make):
    x = operator_input(device).requires_grad_()
    result, forward = make(device)(x), tiers._state.last_taken
    taken = []
    x.register_hook(lambda _: taken.append(tiers._state.last_taken))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(result.sum().backward).result()
    assert taken[0] in ([forward, "triton"] if forward == "hopper" else [forward])


def test_autograd_learns_that_out_was_overwritten(device):
    weight = nibtile.fp4.quantize(torch.randn(8, 32, device=device), "mxfp4")
    out = torch.ones(8, 8, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    nibtile.fp4.matmul(weight, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_operator
def test_the_same_bits_again_and_in_inference_mode(device, make):
    call, x = make(device), operator_input(device)
    first = call(x)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert same_bits(call(x), first)


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("tier", ["hopper", "triton", "torch"] if has_hopper() else ["triton", "torch"])
def test_graph_replay_on_new_input(make, tier):
    call, x, graph = make("cuda"), operator_input("cuda"), torch.cuda.CUDAGraph()
    with nibtile.use_tier(tier):
        call(x)
        with torch.cuda.graph(graph):
            result = call(x)
        x.normal_()
        graph.replay()
        assert same_bits(result, call(x))


@pytest.mark.gpu
@both_ways
def test_two_streams_share_nothing(make):
    call, inputs = make("cuda"), [operator_input("cuda") for _ in range(2)]
    expected, streams, results = [call(x) for x in inputs], [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(call(inputs[turn % 2]))
    torch.cuda.synchronize()
    assert all(same_bits(result, expected[turn % 2]) for turn, result in enumerate(results))


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_each_kernel_waits_for_the_one_before_it():
    """A kernel may start before its predecessor ends. Here nothing stands between them, and each reads the last."""
    fp4, gdn = nibtile.fp4, nibtile.gdn
    weight = fp4.quantize(torch.randn(4096, 4096, device="cuda") / 64, "nvfp4")
    packed, experts = fp4.pack(weight), list(map(fp4.pack, random_experts(4, 4096, 256, "mxfp4", "cuda")))
    lengths, rows = torch.full((32,), 512, device="cuda"), torch.randn(128, 128, device="cuda").bfloat16() / 11
    table, logs = torch.arange(8, device="cuda").repeat(32, 1), torch.zeros(1, 16, device="cuda")

    def attend(x):
        q, cache = x.view(2, 1, 512, 64), x.view(2, 512, 64)
        return nibtile.mla.attention(q, q[..., :16], cache, cache[..., :16], lengths[:2], scale=0.3)

    def attend_by_pages(x, heads):
        q, cache = x.view(-1, 1, heads, 128), x.view(8, 64, 128)
        tensors = q, q[..., :32], cache, cache[..., :32], lengths[: len(q)]
        return nibtile.mla.attention(*tensors, scale=0.3, block_table=table[: len(q)])

    def prefill(x):
        q, cache = x.view(2, 512, 2, 32), x.view(2, 256, 128)
        return nibtile.mla.prefill(q, q, cache, cache[..., :32], lengths[:2], rows, scale=0.3, causal=False)

    def mix(x):
        q = gdn.causal_conv1d(x.view(1, 512, 128), rows[:, :4])[0].view(1, 512, 1, 128)
        out, state = gdn.chunk_gated_delta_rule(q, q, q, None, None, None, None, True, True)
        new = out.view(1, 1, 512, 128)[:, :, -1:]
        last, _ = gdn.fused_recurrent_gated_delta_rule(new, new, new, initial_state=state, use_qk_l2norm_in_kernel=True)
        return gdn.gated_rms_norm(out, last.expand_as(out), activation="sigmoid")

    steps = [
        lambda x: fp4.linear(x, weight),
        lambda x: fp4.linear(x, packed),
        lambda x: fp4.linear(x, packed, x[0]),
        lambda x: fp4.linear(rows, fp4.quantize(x.view(512, 128), "mxfp4")),
        lambda x: fp4.linear(rows, fp4.quantize(x.view(512, 128), "mxfp4"), activations="mxfp4"),
        lambda x: fp4.moe(x, *experts, x.view(torch.int32)[:, :2] & 3, x[:, :2].sigmoid(), activation="clamped_swiglu"),
        attend,
        lambda x: attend_by_pages(x, 16),
        lambda x: attend_by_pages(x, 128),
        lambda x: nibtile.mla.merge(x[None], logs)[0],
        prefill,
        mix,
        lambda x: fp4.linear(x, weight, activations="nvfp4"),
        lambda x: gdn.chunk_local_cumsum(x.view(1, 1024, 64), 16, scale=0.002, output_dtype=x.dtype),
        lambda x: gdn.chunk_gated_delta_rule_fwd_kkt_solve(x.view(1, 512, 2, 64)),
        lambda x: gdn.solve_tril(x.view(1, 512, 2, 64), output_dtype=x.dtype),
        lambda x: fp4.quantize(x, "nvfp4").dequantize(x.dtype),
        lambda x: fp4.matmul(fp4.quantize(x, "mxfp4"), weight),
    ]

    def chain(x, pause):
        results = [x]
        for step in steps * 3:
            results.append(step(results[-1].view(16, 4096)))
            pause()
        return results

    x, graph = torch.randn(16, 4096, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    chain(x, lambda: None)
    with torch.cuda.graph(graph):
        results = chain(x, lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert all(map(same_bits, results, chain(x, torch.cuda.synchronize)))
        assert results[-1].isfinite().all()


def test_importing_needs_only_torch():
    run_python(
        "-c",
        "import sys; sys.modules.update(triton=None, transformers=None)\n"
        "import torch, nibtile\n"
        "weight = nibtile.fp4.quantize(torch.ones(1, 32), 'mxfp4')\n"
        "assert nibtile.fp4.linear(torch.ones(32), weight).item() == 32\n"
        "assert not torch.cuda.is_initialized()",
    )
