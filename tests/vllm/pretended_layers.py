"""The plugin in vLLM's own classes, against float64. `test_on_a_cpu.py` runs this where vLLM is installed."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.vllm.pretending import IS_MEASURED, as_rank, batch_of, config_for, load  # isort: skip, since it prepares the import of vLLM

import vllm
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.forward_context import set_forward_context
from vllm.model_executor import model_loader
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import nibtile.vllm
from nibtile.gdn import reference as gdn_reference
from nibtile.vllm import delta_layers, gdn, internals, kda, loading, settings
from tests.support.models import edit_tensors
from tests.vllm import checkpoints


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    known = {}

    def write(name, seed=0):
        if (name, seed) not in known:
            folder = tmp_path_factory.mktemp(name)
            known[name, seed] = folder, checkpoints.write(name, folder, seed).double().requires_grad_(False)
        return known[name, seed]

    return write


@pytest.fixture
def lines(monkeypatch):
    said = []
    monkeypatch.setattr(nibtile.vllm.logger, "info", lambda message, *values: said.append(message % values))
    return said


def assert_close(found, expected, bound=6e-3):
    """Row by row, since one wrong request would be lost in a mean."""
    errors = (found.double() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < bound


def ranks_of(folder, ranks, **options):
    for rank in range(ranks):
        config = config_for(folder, tensor_parallel_size=ranks, distributed_executor_backend="mp", **options)
        with as_rank(config, rank):
            yield load(config)


def result_of(layer, x):
    return layer.quant_method.apply(layer, x, layer.bias)


MERGED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def check_linear_layers(models, values):
    names = [name for name, each in models[0].named_modules() if isinstance(each, LinearBase) and "proj" in name]
    assert len(names) >= 8
    for name in names:
        layers, (parent, _, leaf) = [each.get_submodule(name) for each in models], name.rpartition(".")
        method = type(getattr(layers[0], "scheme", layers[0].quant_method)).__name__
        assert method.startswith("Nibtile") or (leaf, layers[0].weight.dtype) == ("kv_b_proj", torch.bfloat16)
        parts = [values.get_submodule(f"{parent}.{each}") for each in MERGED.get(leaf, [leaf])]
        x = torch.randn(5, parts[0].in_features).bfloat16()
        if leaf in ("o_proj", "down_proj"):
            shares = zip(layers, x.chunk(len(layers), 1), strict=True)
            found = sum(layer.quant_method.apply(layer, share).double() for layer, share in shares)
            assert_close(found, x.double() @ parts[0].weight.T)
            continue
        for rank, layer in enumerate(layers):
            is_whole = layer.output_size_per_partition == layer.output_size
            shares = [part(x.double()) if is_whole else part(x.double()).chunk(len(layers), 1)[rank] for part in parts]
            found = result_of(layer, x)
            if leaf == "gate_up_proj":  # with the SwiGLU, and the MLP's own then does nothing
                activation = models[rank].get_submodule(parent).act_fn
                assert torch.equal(getattr(activation, "act", activation)(found), found)
                assert_close(found, torch.nn.functional.silu(shares[0]) * shares[1], 1.2e-2)
            else:
                assert_close(found, torch.cat(shares, 1))


def check_experts(models, values):
    x, weights = torch.randn(9, 256).bfloat16(), torch.rand(9, 2)
    ids = torch.rand(9, 8).topk(2).indices
    layers = [each.model.layers[1].mlp.experts.routed_experts for each in models]
    assert {each.quant_method.experts_cls.__name__ for each in layers} == {"NibtileExperts"}
    found = sum(each.forward_modular(x, weights, ids.int()).double() for each in layers)
    assert_close(found, values.model.layers[1].mlp.experts(x.double(), ids, weights.double()), 1e-2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["llama", "deepseek", "modelopt"])
def test_each_ranks_linear_layers_have_the_checkpoints_values(written, name, ranks):
    folder, values = written(name)
    check_linear_layers(list(ranks_of(folder, ranks)), values)


@pytest.mark.parametrize(("ranks", "by_expert"), [(1, False), (2, False), (4, False), (2, True)])
@pytest.mark.parametrize("name", ["deepseek", "modelopt", "gpt-oss"])
def test_the_ranks_experts_add_up_to_the_checkpoints(written, name, ranks, by_expert):
    folder, values = written(name)
    check_experts(list(ranks_of(folder, ranks, enable_expert_parallel=by_expert)), values)


def test_experts_without_the_up_projections_tensor_scale_take_the_gates(written, tmp_path):
    def keep_the_gates(tensors):
        for name in [each for each in tensors if ".experts." in each and each.endswith("up_proj.weight_scale_2")]:
            tensors[name] = tensors[name.replace("up_proj", "gate_proj")].clone()
            dropped.append(name)

    dropped, folder = [], shutil.copytree(written("modelopt")[0], tmp_path / "model")
    edit_tensors(folder, keep_the_gates)
    values = checkpoints.values_of(folder).double()
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in dropped])
    assert len(dropped) == 8
    check_experts(list(ranks_of(folder, 1)), values)


def test_a_rotated_result_keeps_its_own_swiglu(written, tmp_path):
    rotation = {"type": "hadamard", "head_dim": 64}
    rotation["apply"] = [{"targets": ["re:.*(gate|up)_proj$"], "location": "output"}]
    folder = shutil.copytree(written("deepseek")[0], tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"]["transform_config"] = {"config_groups": {"u": rotation}}
    config = config_for(folder, hf_overrides={"quantization_config": settings["quantization_config"]})
    with as_rank(config):
        model = model_loader.get_model_loader(config.load_config).create_model(config, config.model_config)
        internals.take_layers(model, ["linear"])
    mlp = model.model.layers[0].mlp
    assert (mlp.gate_up_proj.scheme.kernel.gated, type(mlp.act_fn).__name__) == (False, "SiluAndMul")


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("name", ["deepseek", "modelopt", "gpt-oss"])
def test_reloaded_weights_land_where_the_old_ones_were(written, name, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    config, (folder, values) = config_for(written(name)[0]), written(name, seed=1)
    with as_rank(config):
        model = load(config)
        addresses = {label: each.data_ptr() for label, each in model.named_parameters()}
        model_loader.get_model_loader(config.load_config).reload_model(config, config_for(folder).model_config, model)
        check_experts([model], values)
        if name != "gpt-oss":
            check_linear_layers([model], values)
    assert {label: each.data_ptr() for label, each in model.named_parameters()} == addresses


def test_a_weight_is_in_memory_once(written):
    for name in "deepseek", "gpt-oss":
        (model,) = ranks_of(written(name)[0], 1)
        experts = model.model.layers[1].mlp.experts.routed_experts
        holders = experts, experts.quant_method, experts.quant_method.experts
        tensors = [*experts.parameters(), *(each for holder in holders for each in vars(holder).values())]
        sizes = {each.data_ptr(): each.untyped_storage().nbytes() for each in tensors if torch.is_tensor(each)}
        values = 8 * 3 * 256 * experts.intermediate_size_per_partition
        assert values / 2 < sum(sizes.values()) < 0.65 * values


def test_one_compiled_graph_serves_any_number_of_rows(written):
    (model,) = ranks_of(written("llama")[0], 1)
    layer, graphs = model.model.layers[0].self_attn.qkv_proj, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs)

    compiled = torch.compile(lambda x: result_of(layer, x), backend=backend, fullgraph=True, dynamic=True)
    for rows in 7, 300:
        x = torch.randn(rows, 256).bfloat16()
        assert torch.equal(compiled(x), result_of(layer, x))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "queries", "lengths", "padding"),
    [
        ("deepseek", [1, 1, 1], [1, 16, 700], 2),
        ("deepseek", [4, 4], [4, 333], 0),  # drafts
        ("deepseek", [1, 3, 128, 129, 300], [50, 600, 128, 129, 700], 0),  # The last has a cached prefix.
        ("modelopt", [200, 1], [1000, 30], 0),  # in a hybrid model's order, and with kv_b_proj in FP4
    ],
)
def test_mla_attends_over_vllms_cache(written, name, queries, lengths, padding):
    folder, values = written(name)
    config = config_for(folder)
    with as_rank(config):
        layer = load(config).model.layers[0].self_attn.mla_attn.mla_attn
        assert layer.get_attn_backend().get_name() == "NIBTILE_MLA"
        spec = MLAAttentionSpec(block_size=16, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
        builder = layer.get_attn_backend().get_builder_cls()(spec, [layer.layer_name], config, torch.device("cpu"))
        table = 1 + torch.randperm(64 * len(lengths), dtype=torch.int32).view(-1, 64)
        cache = torch.full((1 + table.numel(), 16, 576), torch.nan).bfloat16()
        q, expected = 2 * torch.randn(sum(queries) + padding, 16, 192).bfloat16(), []
        for pages, own, length in zip(table, q[: sum(queries)].double().split(queries), lengths, strict=True):
            keys, places = torch.randn(length, 576).bfloat16(), torch.arange(length)
            cache[pages[places // 16], places % 16] = keys
            nope, v = values.model.layers[0].self_attn.kv_b_proj(keys[:, :512].double()).view(-1, 16, 256).chunk(2, 2)
            k = torch.cat([nope, keys[:, None, 512:].expand(-1, 16, -1)], 2)
            scores = torch.einsum("qhd,khd->hqk", own, k) * layer.scale
            scores = scores.masked_fill(places > places[-len(own) :, None], -torch.inf)
            expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), v).flatten(1))
        metadata = builder.build(0, batch_of(queries, lengths, table, padding))
        out, unread = q.new_full((len(q), 16 * 128), torch.nan), q.new_full((len(q), 576), torch.nan)
        layer.forward_impl(q, unread[:, :512], unread[:, None, 512:], cache, metadata, out)
    assert_close(out[: sum(queries)], torch.cat(expected), 1.5e-2)
    assert not out[sum(queries) :].any()


class Requests:
    """Three sequences through a gated delta layer, each with its own slot. Slot 0 is vLLM's null block."""

    def __init__(self, config):
        self.config, self.layer = config, self.layer_of(load(config).model.layers[0])
        shapes = zip(self.layer.get_state_shape(), self.layer.get_state_dtype(), strict=True)
        self.layer.kv_cache = tuple(torch.full((6, *shape), torch.nan, dtype=dtype) for shape, dtype in shapes)
        spec = self.layer.get_kv_cache_spec(config)
        self.builder = GDNAttentionMetadataBuilder(spec, [self.layer.prefix], config, torch.device("cpu"))
        self.inputs, self.expected = self.problem()

    def layer_of(self, block):
        assert type(block.linear_attn) is delta_layers.NibtileGatedDeltaNet
        return block.linear_attn

    def run(self, *tensors):
        self.layer._forward_core(*tensors)

    def problem(self):
        inputs = [torch.randn(3, 80, width).bfloat16() for width in (1024, 4, 4)]
        mixed, b, a = (each.double() for each in inputs)
        mixed = gdn_reference.conv(mixed, self.layer.conv1d.weight[:, 0].double(), activation="silu")[0]
        q, k, v = mixed.unflatten(2, (-1, 128)).split([2, 2, 4], 2)
        g = -self.layer.A_log.exp() * torch.nn.functional.softplus(a + self.layer.dt_bias)
        return inputs, gdn_reference.rule(q, k, v, g, b.sigmoid(), use_qk_l2norm_in_kernel=True)[0]

    def check(self, *spans, padding=0, checkpoints=None):
        """A span is a sequence, its slot, and its first and last token."""
        table = torch.tensor([[slot] * 64 for _, slot, *_ in spans], dtype=torch.int32)
        batch = batch_of([end - start for *_, start, end in spans], [end for *_, end in spans], table, padding)
        batch.mamba_prefill_checkpoints = checkpoints
        *inputs, expected = (
            torch.cat([*(each[row, start:end] for row, _, start, end in spans), each[0, :padding]])
            for each in (*self.inputs, self.expected)
        )
        out = torch.full(expected.shape, torch.nan).bfloat16()
        with set_forward_context({self.layer.prefix: self.builder.build(0, batch)}, self.config):
            self.run(*inputs, out)
        assert_close(out[: len(out) - padding], expected[: len(out) - padding], 2e-2)
        assert all(pool[0].isnan().all() for pool in self.layer.kv_cache)


class KdaRequests(Requests):
    def layer_of(self, block):
        assert type(block.self_attn) is delta_layers.NibtileKda
        return block.self_attn

    def run(self, mixed, g, gate, beta, out):
        self.layer._forward(mixed_qkv=mixed, g1=g[None], g2=gate, beta=beta[None], core_attn_out=out[None])

    def problem(self):
        inputs, layer = (
            [torch.randn(3, 80, *shape).bfloat16() for shape in ((1536,), (4, 128), (4, 128), (4,))],
            self.layer,
        )
        mixed, g, gate, beta = (each.double() for each in inputs)
        mixed = gdn_reference.conv(mixed, layer.conv1d.weight[:, 0].double(), activation="silu")[0]
        g = -layer.A_log.exp()[:, None] * torch.nn.functional.softplus(g + layer.dt_bias.view(4, 128))
        out, _ = gdn_reference.rule(*mixed.unflatten(2, (3, 4, 128)).unbind(2), g, beta.sigmoid(), None, None, True)
        return inputs, gdn_reference.norm(out, gate, layer.o_norm.weight, layer.o_norm.eps, "sigmoid")


def test_kda_goes_on_from_vllms_pools_and_takes_turns_with_its_step(written, monkeypatch):
    config = config_for(written("kimi")[0], enable_prefix_caching=True, block_size=64)
    with as_rank(config):
        requests = KdaRequests(config)
        requests.check((0, 2, 0, 9), (1, 1, 0, 20))
        requests.check((0, 2, 9, 10), (1, 1, 20, 21), padding=2)
        requests.check((0, 2, 10, 11), (1, 1, 21, 30), (2, 3, 0, 70), checkpoints={2: (64, 5)})
        requests.check((2, 3, 70, 71), (2, 5, 64, 69))  # the second is another request, from the cached prefix
        monkeypatch.setattr(kda, "MOST_STATES", 0)
        requests.check((1, 1, 30, 31), (0, 2, 11, 12))
        requests.check((0, 2, 12, 15))


def test_the_gated_delta_rule_goes_on_from_vllms_pools(written, monkeypatch):
    monkeypatch.setattr(gdn, "suits_prompts", lambda prompts, *sizes: prompts == 1)
    config = config_for(written("qwen")[0], enable_prefix_caching=True, block_size=64)
    with as_rank(config):
        requests = Requests(config)
        requests.check((0, 2, 0, 9))
        requests.check((1, 1, 0, 20))
        requests.check((0, 2, 9, 10), (1, 1, 20, 21), padding=2)
        requests.check((1, 1, 21, 30))
        requests.check((0, 2, 10, 11), (2, 3, 0, 70), checkpoints={1: (64, 5)})
        requests.check((2, 3, 70, 71), (1, 1, 30, 31), (0, 2, 11, 12))
        requests.check((2, 5, 64, 69))  # another request, from the cached prefix


def test_vllms_step_and_the_plugins_take_turns_on_one_pool(written, monkeypatch):
    steps, step = [], gdn.step
    monkeypatch.setattr(gdn, "suits_prompts", lambda *sizes: True)
    monkeypatch.setattr(gdn, "step", lambda x, *others: (steps.append(len(x)), step(x, *others)))
    monkeypatch.setattr(gdn, "MOST_STATES", 4)
    config = config_for(written("qwen")[0])
    with as_rank(config):
        requests = Requests(config)
        requests.check((0, 2, 0, 9))
        requests.check((1, 1, 0, 20))
        requests.check((0, 2, 9, 10))
        requests.check((0, 2, 10, 11), (1, 1, 20, 21))
        requests.check((1, 1, 21, 22))
    assert steps == [1, 1]


def taken_kinds(lines):
    return {kind for kind, name in settings.KINDS.items() if name in lines[-1].partition(". ")[0]}


def test_one_line_says_what_was_taken(written, lines):
    list(ranks_of(written("deepseek")[0], 1))
    counts = "10 FP4 linear layers, 1 FP4 expert layers, 2 MLA layers"
    assert lines == [f"nibtile {nibtile.__version__} runs {counts}. NIBTILE_VLLM=0 turns it off."]


def test_the_line_says_why_it_left_the_kinds_that_the_model_has(written, lines, monkeypatch):
    built(config_for(written("llama")[0], enable_lora=True, linear_backend="humming"), monkeypatch)
    assert lines[0].split(". ")[1:-1] == ["It leaves FP4 linear layers to vLLM: a backend is named"]


def built(config, monkeypatch):
    """But not loaded, since vLLM's own kernels would pack their weights on a GPU."""
    monkeypatch.setattr(model_loader.base_loader, "process_weights_after_loading", lambda *args: None)
    monkeypatch.setattr("nibtile.vllm.warming.compile_kernels", lambda *args: None)
    with as_rank(config):
        model = load(config)
    holders = [getattr(each, name, None) for each in model.modules() for name in ("scheme", "quant_method", "impl")]
    return {type(each).__module__.partition(".")[0] for each in (*holders, *model.modules())}


@pytest.mark.parametrize(
    ("name", "options", "variables", "kinds"),
    [
        ("deepseek", {"linear_backend": "humming"}, {}, {"experts", "mla"}),
        ("deepseek", {"moe_backend": "humming"}, {}, {"linear", "mla"}),
        ("deepseek", {"attention_backend": "FLASH_ATTN_MLA"}, {}, {"linear", "experts"}),
        ("deepseek", {"enable_lora": True}, {}, {"linear"}),
        ("deepseek", {}, {"VLLM_HUMMING_USE_F16_ACCUM": "1"}, {"mla"}),
        ("deepseek", {"dtype": "float16"}, {}, set()),
        ("deepseek", {"cpu_offload_gb": 1}, {}, set()),
        ("llama", {}, {"VLLM_BATCH_INVARIANT": "1"}, set()),
        ("qwen", {}, {}, {"linear", "gdn"}),
        ("qwen", {"gdn_prefill_backend": "flashinfer"}, {}, {"linear"}),
    ],
)
def test_what_the_user_chose_stays_vllms(written, lines, monkeypatch, name, options, variables, kinds):
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    packages = built(config_for(written(name)[0], **options), monkeypatch)
    assert (taken_kinds(lines), "nibtile" in packages, len(lines)) == (kinds, bool(kinds), 1)


@pytest.mark.parametrize(
    ("part", "source"), [("DeepseekV2MoE", "vllm.models.ergo.nvidia.moe"), ("DeepseekV2ForCausalLM", "other.plugin")]
)
def test_a_model_whose_code_may_reach_into_its_layers_stays_vllms(written, lines, monkeypatch, part, source):
    monkeypatch.setattr(getattr(deepseek_v2, part), "__module__", source)
    assert "nibtile" not in built(config_for(written("deepseek")[0]), monkeypatch)
    assert [each.partition(":")[0] for each in lines] == ["nibtile runs no layer"]


@pytest.mark.parametrize(("capability", "sms", "is_taken"), [(90, 132, True), (90, 78, False), (100, 132, False)])
def test_only_the_measured_gpus_are_taken(monkeypatch, capability, sms, is_taken):
    monkeypatch.setattr(settings, "gpu_of", lambda device: SimpleNamespace(capability=capability, num_sms=sms))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert (IS_MEASURED("cuda"), IS_MEASURED("cpu")) == (is_taken, False)


def test_a_model_that_is_built_for_another_process_is_left_alone(written):
    config = config_for(written("llama")[0])
    with as_rank(config):
        model = model_loader.get_model_loader(config.load_config).create_model(config, config.model_config)
    assert type(model.model.layers[0].mlp.down_proj.scheme).__module__.startswith("vllm.")


def test_no_compile_cache_is_shared_with_plain_vllm(written, tmp_path, monkeypatch):
    config = config_for(written("llama")[0], compilation_config={"cache_dir": str(tmp_path)})
    plain = compute_env_and_config_hashes(config)[:2]
    for _ in range(2):  # as for a draft model
        config.compilation_config.static_forward_context.clear()
        built(config, monkeypatch)
        assert os.path.dirname(config.compilation_config.cache_dir) == str(tmp_path)
    assert compute_env_and_config_hashes(config)[:2] != plain
    del config.additional_config["nibtile"]
    assert compute_env_and_config_hashes(config)[:2] == plain


@pytest.mark.parametrize(
    ("switch", "release", "registers", "said"),
    [("", "0.36.0", True, 0), ("1", "0.36.0+cu129", True, 0), ("0", "0.36.0", False, 0), ("", "0.36.1", False, 1)],
)
def test_the_switch_and_an_untested_release_turn_it_off(lines, monkeypatch, switch, release, registers, said):
    calls = []
    monkeypatch.setattr(loading, "register_loaders", lambda: calls.append(None))
    monkeypatch.setattr(vllm, "__version__", release)
    monkeypatch.setenv("NIBTILE_VLLM", switch)
    nibtile.vllm.register()
    assert (bool(calls), len(lines)) == (registers, said)
