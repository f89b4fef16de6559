"""`nibtile.parallel` against one process, or against the definition."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from nibtile import mla, nn, parallel
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs import caches, rule
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.audit.trials.gdn import CHUNKED, GRADIENTS, rule_definition
from nibtile.gdn import reference as gdn_reference
from nibtile.mla import reference as mla_reference
from tests.support.helpers import gradients, run_samples
from tests.support.ranks import DEVICE, FOLDER, MESH, RANK, RANKS, added, several_ranks, traffic, whole

LIMIT = 1e-5


def linear(outputs, inputs, format="nvfp4", scale=0.37):
    layer = nn.FP4Linear.from_weight(
        random_weight(outputs, inputs, format, DEVICE, scale), torch.randn(outputs).to(DEVICE)
    )
    return layer.requires_grad_()


def mlp(format="nvfp4"):
    return torch.nn.Sequential(
        linear(128, 64, format, torch.rand(128).to(DEVICE) / 50), torch.nn.SiLU(), linear(64, 128, format)
    )


def split_mlp(model, **layouts):
    first = parallel.ColwiseParallel(input_layouts=layouts.get("tokens"))
    plan = {"0": first, "2": parallel.RowwiseParallel(output_layouts=layouts.get("tokens"))}
    return parallelize_module(copy.deepcopy(model), MESH, plan)


def own(tensor, axis=0):
    return tensor.chunk(RANKS, axis)[RANK]


def assert_close(found, expected, limit=LIMIT):
    assert relative_error(found, expected.double()) <= limit


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("tokens", [Replicate(), Shard(0)], ids=["all_tokens", "own_tokens"])
def test_an_mlp_by_columns_and_then_by_rows(format, tokens):
    one, x = mlp(format), torch.randn(8, 3, 64).to(DEVICE).requires_grad_()
    split, part = split_mlp(one, tokens=tokens), own if tokens.is_shard() else lambda each: each
    assert split[0].weight.shape == (128 // RANKS, 64)
    assert split[2].weight.shape == (64, 128 // RANKS)
    expected, found = one(x), split(own_x := part(x).detach().requires_grad_())
    assert_close(found, part(expected))
    expected.backward(seed := torch.randn(expected.shape).to(DEVICE))
    found.backward(part(seed))
    assert_close(own_x.grad, part(x.grad))
    assert_close(split[0].bias.grad, own(one[0].bias.grad))
    assert_close(split[2].bias.grad, one[2].bias.grad)


def test_dtensors_in_and_out_and_dense_layers_beside_fp4_ones():
    one, x = torch.nn.Sequential(linear(64, 32), torch.nn.Linear(64, 8).to(DEVICE)), torch.randn(5, 32).to(DEVICE)
    plan = {"0": parallel.ColwiseParallel(use_local_output=False), "1": parallel.RowwiseParallel()}
    split = parallelize_module(copy.deepcopy(one), MESH, plan)
    assert split[0](x=x).placements == (Shard(1),)
    assert_close(split(DTensor.from_local(x, MESH)), one(x))


def test_the_weights_are_the_first_ranks():
    expected, x = linear(32, 64), torch.randn(3, 64).to(DEVICE)
    torch.manual_seed(RANK)
    split = parallelize_module(linear(32, 64), MESH, parallel.ColwiseParallel(output_layouts=Replicate()))
    assert_close(split(x), expected(x))


@pytest.mark.unpoisoned
def test_a_split_mlp_compiles_to_one_graph():
    split, x = split_mlp(mlp()), torch.randn(8, 64).to(DEVICE)
    assert_close(torch.compile(split, fullgraph=True, backend="aot_eager")(x), split(x))


def experts(count=4):
    biases = {"gate_up_bias": torch.randn(count, 64).to(DEVICE), "down_bias": torch.randn(count, 96).to(DEVICE)}
    return nn.FP4Experts.from_weights(*random_experts(count, 96, 32, "nvfp4", DEVICE), **biases).requires_grad_()


@pytest.mark.parametrize("tokens", [Replicate(), Shard(0)], ids=["all_tokens", "own_tokens"])
@pytest.mark.parametrize("highest", [5, 1], ids=["any_expert", "first_expert"])
def test_experts(tokens, highest):
    one, part = experts(), own if tokens.is_shard() else lambda each: each
    split = parallelize_module(
        copy.deepcopy(one), MESH, parallel.ExpertParallel(input_layouts=tokens, output_layouts=tokens)
    )
    assert split.down.shape[0] == 4 // RANKS
    inputs = {
        "x": torch.randn(8, 96),
        "expert_ids": torch.randint(-1, highest, (8, 2)),
        "expert_weights": torch.rand(8, 2),
    }
    inputs = {name: each.to(DEVICE) for name, each in inputs.items()}
    own_inputs = {name: part(each) for name, each in inputs.items()}
    assert_close(split(**own_inputs), part(one(**inputs)))
    expected, seeds = gradients(one, inputs)
    for name, found in gradients(split, own_inputs, [part(seeds[0])])[0].items():
        assert_close(found, part(expected[name]))


def test_a_split_layer_stores_the_whole_ones_bytes():
    def model():
        return torch.nn.ModuleDict({"up": linear(128, 64), "down": linear(64, 128, "mxfp4"), "experts": experts()})

    def split(whole_model):
        plan = {
            "up": parallel.ColwiseParallel(),
            "down": parallel.RowwiseParallel(),
            "experts": parallel.ExpertParallel(),
        }
        return parallelize_module(whole_model, MESH, plan)

    def assert_same(found, expected):
        assert found.keys() == expected.keys()
        for name, each in found.items():
            assert same_bits(whole(each.view(torch.uint8) if each.dtype.itemsize == 1 else each), expected[name]), name

    one = model()
    checkpoint.save(split(copy.deepcopy(one)).state_dict(), checkpoint_id=FOLDER / "layers")
    for other in model(), split(model()):
        checkpoint.load(state := other.state_dict(), checkpoint_id=FOLDER / "layers")
        other.load_state_dict(state)
        assert_same(other.state_dict(), one.state_dict())


@several_ranks
def test_a_size_that_does_not_divide_raises_on_every_rank():
    for layer, style, message in (
        (linear(33, 64), parallel.ColwiseParallel(), "33 output features"),
        (linear(32, 96, "mxfp4"), parallel.RowwiseParallel(), "3 blocks of 32 input features"),
        (experts(5), parallel.ExpertParallel(), "5 experts"),
    ):
        before = copy.deepcopy(layer.state_dict())
        with pytest.raises(ValueError, match=f"{message} cannot be split evenly among {RANKS} ranks"):
            parallelize_module(layer, MESH, style)
        assert all(same_bits(each, before[name]) for name, each in layer.state_dict().items())
    with pytest.raises(ValueError, match="mesh has 2 axes"):
        parallel.merge(torch.zeros(2, 3), torch.zeros(2), mesh=init_device_mesh(DEVICE, (1, RANKS)))


def segment(tokens):
    """This rank's, of uneven lengths. On four ranks, one is empty and one has a single token."""
    edges = {1: [0, tokens], 2: [0, 67, tokens], 4: [0, 67, 67, 68, tokens]}[RANKS]
    return slice(edges[RANK], edges[RANK + 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("queries", [1, 3])
def test_an_mla_cache(dtype, queries):
    """The last rank holds the newest keys, so only it needs a causal mask. The first has none of one request."""
    arguments = caches.problem(DEVICE, [150, 100, 0], queries, page_size=None, dtype=dtype, capacity=150)
    arguments["first_key"] = torch.tensor([0, 70, 0], device=DEVICE)
    expected, keys = mla_reference.attention(**arguments), segment(150)
    local = {name: arguments[name][:, keys] for name in ("latent_cache", "rope_cache")}
    local |= {name: (arguments[name] - keys.start).clamp(min=0) for name in ("lengths", "first_key")}
    out, lse = mla.attention(**arguments | local, causal=RANK == RANKS - 1, return_lse=True)
    with traffic() as calls:
        found = parallel.merge(out, lse, mesh=MESH)
    assert_close(found[0], expected[0], caches.LIMITS[dtype])
    torch.testing.assert_close(found[1].double(), expected[1], atol=1e-3, rtol=0)
    assert calls == [("all_gather_into_tensor", 3 * queries * 4 * (128 * dtype.itemsize + 4))] * (RANKS > 1)


def check_segments(operator, definition, arguments, by_token, limits):
    """The last rank's loss takes the final state. What all ranks share has the sum of their gradients."""
    own_part = segment(arguments[by_token[0]].shape[1])
    local = arguments | {name: arguments[name][:, own_part] for name in by_token}
    operator, results = partial(operator, mesh=MESH, output_final_state=True), definition(**arguments)
    out, state = operator(**local)
    assert_close(out, results[0][:, own_part], limits[0])
    assert_close(state, results[1], limits[0])
    expected, seeds = gradients(definition, arguments, wide=True)
    found, _ = gradients(operator, local, [seeds[0][:, own_part], seeds[1] if RANK == RANKS - 1 else None])
    for name, each in found.items():
        if name in by_token:
            each = torch.nn.functional.pad(each.movedim(1, -1), (own_part.start, 150 - own_part.stop)).movedim(-1, 1)
        assert_close(added(each.float()), expected[name], limits[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rate", [1e-4, 3])
def test_a_gated_delta_sequence(dtype, rate):
    arguments = rule.in_kernel(rule.problem(DEVICE, (2, 150), (2, 6), (64, 80), dtype), rate)
    if rate > 1:
        arguments |= {"initial_state": arguments["initial_state"].mT, "state_v_first": True}
    limits = CHUNKED[dtype], GRADIENTS[dtype]
    check_segments(parallel.gated_delta_rule, rule_definition, arguments, ["q", "k", "v", "g", "beta"], limits)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, None), (torch.float32, -5.0)])
def test_a_kda_sequence(dtype, bound):
    arguments = rule.in_kernel(rule.problem(DEVICE, (2, 150), (2, 2), (64, 80), dtype, by_channel=True), 1, bound)
    limits = CHUNKED[dtype], GRADIENTS[dtype]
    check_segments(parallel.gated_delta_rule, rule_definition, arguments, ["q", "k", "v", "g", "beta"], limits)


@pytest.mark.parametrize("kept", [None, 3, 6])
def test_its_convolution(kept):
    arguments = {"x": torch.randn(2, 150, 5), "weight": torch.randn(5, 4), "bias": torch.randn(5)}
    arguments |= {} if kept is None else {"initial_state": torch.randn(2, 5, kept)}
    arguments = {name: each.to(DEVICE) for name, each in arguments.items()} | {"activation": "silu"}
    check_segments(parallel.causal_conv1d, gdn_reference.conv, arguments, ["x"], (LIMIT, LIMIT))


@several_ranks
def test_the_bytes_that_the_docs_state():
    split, x = split_mlp(mlp()), torch.randn(7, 64).to(DEVICE)
    arguments = rule.problem(DEVICE, (1, 9), (1, 2), (16, 24), state=False)
    with traffic() as calls:
        split(x).sum()
        assert parallel.gated_delta_rule(**arguments, mesh=MESH)[1] is None
        parallel.causal_conv1d(x[None], x.T[:, :4], mesh=MESH)
    gather = "all_gather_into_tensor"
    assert calls == [("all_reduce", 7 * 64 * 4), (gather, 2 * 16 * (16 + 24) * 4), (gather, (64 + 1) * 4 * 4)]
    with pytest.raises(NotImplementedError, match="cu_seqlens"):
        parallel.gated_delta_rule(**arguments, mesh=MESH, cu_seqlens=torch.tensor([0, 9]))


@pytest.mark.skipif(RANKS != 2, reason="it is written for two ranks")
def test_the_code_in_the_docs_runs():
    run_samples("docs/parallel.md")
