"""Plain `generate` on a CPU gives what transformers' own forward does, whether it takes the fused step or not."""

import copy
import gc
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nibtile
from nibtile import hf
from nibtile.audit.comparing import relative_error
from nibtile.hf.generation import entry
from nibtile.nn import FP4Linear
from tests.support.generation import FAMILIES, OPTIONS, cache_of, check, doubled, made
from tests.support.helpers import needs_the_cpu_tier
from tests.support.models import logits_of, multimodal, tiny, tokens

OTHERS = "gpt_oss", "qwen3_next"  # whose fused step is a GPU's alone


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Gains an entry for each fused step."""
    needs_the_cpu_tier()
    from nibtile.hf.generation.cpu.step import Step

    monkeypatch.setattr("nibtile.runtime.cpu.threads.count", lambda: 3)  # so that a missing barrier can show
    taken, step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, *args: taken.append(weakref.ref(self)) or step(self, *args))
    return taken


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("format", ["nvfp4", None])
def test_a_family_with_padding(steps, kind, format):
    mask = torch.ones(3, 7, dtype=torch.long)
    mask[1, :4] = mask[2, 2] = 0
    check(made(kind, format=format), tokens(3, 7), attention_mask=mask)
    assert len(steps) == (0 if kind in OTHERS else 5)


@pytest.mark.parametrize("length", [9, 257])
def test_a_short_mla_prompt_keeps_transformers_form(monkeypatch, length):
    calls, prefill = [], nibtile.mla.prefill
    monkeypatch.setattr(nibtile.mla, "prefill", lambda *args, **options: calls.append(1) or prefill(*args, **options))
    expected = logits_of(model := tiny("deepseek_v2"), input_ids=tokens(2, length))
    hf.accelerate(model)
    assert relative_error(logits_of(model, input_ids=tokens(2, length)), expected) <= 2e-5
    assert bool(calls) == (length > 256)


def test_every_family_is_tested():
    from nibtile.hf.generation import eligible

    assert {each.removesuffix("_text") for each in FAMILIES} == set(eligible.FAMILIES)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 32}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "q_lora_rank": None}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}, "head_dim": 2 * 5}),
    ],
)
def test_a_familys_other_settings(steps, kind, changes):
    check(made(kind, format="mxfp4", dense=("o_proj",), **changes))
    assert len(steps) == 5


@pytest.mark.parametrize("has_image", [False, True])
def test_a_multimodal_model(steps, has_image):
    hf.accelerate(model := multimodal())
    prompt, image = tokens(1, 9) % 90, {}
    if has_image:
        prompt[0, 1:7] = torch.tensor([93, 95, 95, 95, 95, 94])
        image = {"pixel_values": torch.randn(16, 1536), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        image["mm_token_type_ids"] = (prompt == 95).int()
    check(model, prompt, **image)
    assert len(steps) == 5


def test_adapters_are_followed_as_they_are_switched(steps):
    peft = pytest.importorskip("peft")
    configs = [
        peft.LoraConfig(r=rank, lora_alpha=3, target_modules=names, init_lora_weights=False, lora_dropout=0.5)
        for rank, names in [(4, ["q_proj", "v_proj", "down_proj"]), (7, ["q_proj", "o_proj", "lm_head"])]
    ]
    adapted = peft.get_peft_model(model := made(), configs[0])
    adapted.add_adapter("other", configs[1])
    results = [check(model.eval())]
    assert torch.equal(adapted.generate(tokens(1, 5), **OPTIONS).logits[-1], results[0].logits[-1])
    adapted.base_model.set_adapter(["default", "other"])
    results.append(check(model))
    with adapted.disable_adapter():
        results.append(check(model))
    assert len(steps) == 20
    assert len({each.logits[1].sum().item() for each in results}) == 3


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_16_bit_models_are_as_near_to_float32_as_their_own_forward(steps, dtype, limit):
    model = made("qwen3", dtype, dense=())
    found = model.generate(tokens(2, 5), **OPTIONS | {"max_new_tokens": 20})
    with torch.no_grad():
        own, exact = (each(found.sequences[:, :-1]).logits[:, 5:] for each in (model, copy.deepcopy(model).float()))
    assert relative_error(torch.stack(found.logits[1:], 1), exact) <= min(limit, relative_error(own, exact))
    assert len(steps) == 19


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"num_beams": 3},
        {"guidance_scale": 1.5},
        {"prompt_lookup_num_tokens": 2, "max_new_tokens": 30},
    ],
    ids=["sampling", "beams", "guidance", "drafts"],
)
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_other_ways_to_decode(steps, kind, options):
    if kind == "qwen3_5_text" and "prompt_lookup_num_tokens" in options:
        pytest.skip("a cache that records its past takes no fused step")
    check(made(kind), **options)
    assert steps


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_the_cache_grows_and_serves_the_next_turn(monkeypatch, steps, kind):
    monkeypatch.setattr("nibtile.hf.generation.caches._SPARE_TOKENS", 1)
    model = made(kind)
    first = check(model, tokens(1, 48), max_new_tokens=20, suppress_tokens=[0])
    assert len({id(each) for each in steps}) == 2
    found = model.generate(torch.cat([first.sequences, tokens(1, 3)], 1), **OPTIONS, **cache_of(first))
    with torch.no_grad():
        assert relative_error(torch.stack(found.logits, 1), model(found.sequences[:, :-1]).logits[:, -6:]) <= 2e-5


def test_a_cropped_cache_overwrites_no_tensor_that_was_handed_out():
    model = made()
    first = check(model, suppress_tokens=[0])
    (cache,) = cache_of(first).values()
    before = (held := cache.layers[1].keys).clone()
    cache.crop(-3)
    check(model, first.sequences[:, :-3], **cache_of(first))
    model.generate(first.sequences[:, :-3], **OPTIONS, **cache_of(first), do_sample=True, temperature=9.0)
    assert torch.equal(held, before)


def test_no_step_is_stale_or_kept(steps):
    model = made()
    check(model)
    with torch.no_grad():
        model.model.norm.weight.data = -model.model.norm.weight
    model.model.layers[0].mlp.up_proj = FP4Linear.from_linear(torch.nn.Linear(64, 96), "mxfp4")
    gc.disable()
    try:
        check(model)
        assert [each() for each in steps] == [None] * 10
    finally:
        gc.enable()


def _with_dora(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True), model
    )


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_5_moe_text", "deepseek_v3"])
def test_widths_that_fill_no_vector(steps, kind):
    sizes = {"hidden_size": 36, "intermediate_size": 20, "moe_intermediate_size": 12, "kv_lora_rank": 10}
    check(made(kind, format=None, **sizes), tokens(2, 5))
    assert len(steps) == 5


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forward", "method", "layer"])
def test_a_compiled_model_is_left_as_it_is(steps, how):
    model, graphs = made(format=None, num_hidden_layers=1), []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph}
    torch.compiler.reset()
    if how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "method":
        model.model.layers[0].compile(**options)
    else:
        model.model.layers[0].mlp = torch.compile(model.model.layers[0].mlp, **options)
    with entry.decoding(model) as runner:
        assert runner is model
    model.generate(tokens(1, 5), max_new_tokens=2)
    assert graphs
    assert not steps


def test_a_pruned_layer(steps):
    model = made()
    mlp = model.model.layers[1].mlp
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = torch.nn.Linear(64, 8), torch.nn.Linear(64, 8), torch.nn.Linear(8, 64)
    check(model)
    assert steps


CHANGES = {
    "a hook": lambda model: model.model.layers[1].mlp.register_forward_hook(doubled),
    "another forward": lambda model: vars(model.model.norm).update(forward=torch.tanh),
    "no MLP": lambda model: model.set_submodule("model.layers.0.mlp", torch.nn.Identity()),
    "no norm": lambda model: model.set_submodule("model.norm", torch.nn.Identity()),
    "another activation": lambda model: model.set_submodule("model.layers.0.mlp.act_fn", torch.nn.Identity()),
    "FP4 activations": lambda model: vars(model.model.layers[0].mlp.up_proj).update(activations="mxfp4"),
    "fewer layers": lambda model: vars(model.config).update(num_hidden_layers=1),
    "DoRA": _with_dora,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_takes_its_own_forward(steps, caplog, change):
    CHANGES[change](model := made())
    with caplog.at_level(logging.DEBUG, "nibtile"):
        check(model)
    assert not steps
    assert "takes no fused step" in caplog.text


@pytest.mark.parametrize("name", ["LlamaMLP.forward", "apply_rotary_pos_emb"])
def test_patched_transformers_takes_its_own_forward(monkeypatch, steps, name):
    model = made()
    monkeypatch.setattr(f"{type(model).__module__}.{name}", lambda a, b, *others: (a, b) if others else b)
    check(model)
    assert not steps


@pytest.mark.parametrize(
    ("kind", "changes", "rows", "options"),
    [
        ("mistral", {"sliding_window": 4}, 1, {}),
        ("llama", {"hidden_act": "gelu"}, 1, {}),
        ("gemma2", {}, 1, {}),
        ("llama", {}, 9, {}),
        ("llama", {}, 1, {"use_cache": False}),
        ("llama", {}, 1, {"cache_implementation": "static"}),
        ("llama", {}, 1, {"output_hidden_states": True}),
    ],
)
def test_what_the_step_cannot_serve(steps, kind, changes, rows, options):
    check(made(kind, **changes), tokens(rows, 5), **options)
    assert not steps


def test_the_torch_tier_and_restore_take_no_step(steps):
    model = made()
    with nibtile.use_tier("torch"):
        check(model)
    hf.restore(model)
    check(model)
    assert not steps


def test_copies_and_threads(steps):
    model = made()
    expected = check(model).sequences
    models = [model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda each: each.generate(tokens(1, 5), **OPTIONS), models):
            assert torch.equal(found.sequences, expected)
    assert len(steps) == 25


@pytest.mark.parametrize("kind", ["qwen3_next", "minicpm3"])
def test_other_models_16_bit_layers_take_the_dense_gemv_only_while_generating(monkeypatch, kind):
    from nibtile.hf.generation.cpu import linears

    model, errors, gemv = made(kind, torch.bfloat16, None), [], linears.dense.gemv

    def checked(x, weight, bias, out):
        gemv(x, weight, bias, out)
        errors.append(relative_error(out, x.double() @ weight.double().T))

    monkeypatch.setattr(linears, "_LEAST_ELEMENTS", 2048)
    monkeypatch.setattr(linears.dense, "gemv", checked)
    found = model.generate(tokens(2, 5), **OPTIONS)
    count = len(errors)
    with torch.no_grad():
        own = model(found.sequences[:, :-1]).logits[:, 4:]
    assert relative_error(torch.stack(found.logits, 1), own) <= 5e-2
    assert len(errors) == count > 20
    assert max(errors) <= 2**-8
    assert not any("forward" in vars(each) for each in model.modules() if type(each) is torch.nn.Linear)
