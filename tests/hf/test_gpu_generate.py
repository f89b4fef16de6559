"""Plain `generate` on a GPU gives what transformers' loop does. Without one, the same step is interpreted."""

import contextlib
import copy
import gc
import logging
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import nibtile
from nibtile import hf
from nibtile.audit.comparing import relative_error
from nibtile.nn import FP4Linear
from nibtile.runtime.building import BuildError
from tests.support import generation
from tests.support.generation import FAMILIES, OPTIONS, cache_of, doubled, recorded, stock_generate
from tests.support.helpers import skip_without_the_hub
from tests.support.models import WITH_KDA, add_tokenizer, multimodal, transformers
from tests.support.models import tokens as tokens_on

pytest.importorskip("triton")
from nibtile.hf.generation import caches, eligible, entry
from nibtile.hf.generation.gpu import capturing, graphs, loop, lowering, own_forward
from nibtile.hf.generation.gpu.fingerprints import fingerprint
from nibtile.hf.generation.gpu.fusing import with_fused_parts
from nibtile.hf.generation.gpu.own_forward import ForwardStep

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
NEW = 6 if HAS_GPU else 3
pytestmark = [] if HAS_GPU else [pytest.mark.slow]


def only_on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Gains an entry for each step. Where they are interpreted, all else takes the quicker torch tier."""
    taken, launcher = [], graphs.Session.launcher

    def counted(self, step):
        launch = launcher(self, step)
        if isinstance(step, ForwardStep) and not HAS_GPU:
            return partial(lambda replay: taken.append(replay()), recorded(step))
        return lambda: taken.append(launch()) if HAS_GPU else taken.append(interpreted(launch))

    def interpreted(launch):
        with nibtile.use_tier("triton"):
            launch()

    monkeypatch.setattr(graphs.Session, "launcher", counted)
    monkeypatch.setattr(lowering, "MOST_GEMV_RESULTS", 40)  # in proportion to the models
    if HAS_GPU:
        yield taken
        return
    monkeypatch.setattr("nibtile.hf.generation.entry._GPU_TIERS", ["torch"])
    with nibtile.use_tier("torch"):
        yield taken


@pytest.fixture
def captures(monkeypatch):
    built, build = [], graphs.Session._build
    monkeypatch.setattr(graphs.Session, "_build", lambda self, step: built.append(None) or build(self, step))
    return built


def tokens(*shape):
    return tokens_on(*shape, device=DEVICE)


def made(*args, **options):
    return generation.made(*args, device=DEVICE, **options)


def small(**changes):
    """For what does not depend on the layers."""
    return made(format=None, num_hidden_layers=1, **changes)


def check(model, prompt=None, **options):
    return generation.check(model, tokens(2, 5) if prompt is None else prompt, **{"max_new_tokens": NEW} | options)


def padding(holes=True):
    mask = torch.ones(3, 7, dtype=torch.long, device=DEVICE)
    mask[1, :4], mask[2, 2] = 0, not holes
    return mask


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("format", [only_on_a_gpu("nvfp4"), None])
def test_a_family_with_padding(steps, kind, format):
    check(made(kind, format=format), tokens(3, 7), attention_mask=padding())
    assert len(steps) == NEW - 1


_ALONE = "granitemoe", "qwen3_5_moe_text", "deepseek_v3"


@pytest.mark.parametrize("kind", [each if each in _ALONE else only_on_a_gpu(each) for each in FAMILIES])
def test_a_family_alone(steps, kind):
    check(made(kind, format=None), tokens(1, 7), max_new_tokens=NEW - 1)
    assert len(steps) == NEW - 2


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 3}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 32}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "q_lora_rank": None}),
        ("gpt_oss", {}),
    ],
)
def test_a_familys_other_settings(steps, kind, changes):
    check(made(kind, format="mxfp4", dense=("o_proj",), **changes), tokens(3, 7), attention_mask=padding(holes=False))
    assert len(steps) == NEW - 1


@pytest.mark.parametrize("kind", [only_on_a_gpu("granitemoe"), only_on_a_gpu("qwen3_5_moe_text"), "deepseek_v3"])
def test_widths_that_fill_no_vector_in_a_larger_batch(steps, kind):
    sizes = {"hidden_size": 36, "intermediate_size": 20, "moe_intermediate_size": 12, "kv_lora_rank": 10}
    check(made(kind, format=None, **sizes), tokens(17, 3))
    assert len(steps) == NEW - 1


@pytest.mark.parametrize("kind", ["gpt_oss", only_on_a_gpu("qwen2_moe"), only_on_a_gpu("granitemoe"), "deepseek_v2"])
def test_a_long_prompt_takes_the_models_own_dense_experts(monkeypatch, kind):
    monkeypatch.setattr("nibtile.hf.generation.gpu.prompt.MOST_EXPERT_FLOPS", 1)
    monkeypatch.setattr("nibtile.hf.generation.gpu.prompt.grouped_experts", None)
    check(made(kind, format=None), tokens(3, 7), attention_mask=padding(), max_new_tokens=1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3"])
@pytest.mark.parametrize("format", ["nvfp4", None])
def test_later_prompts_of_one_length_replay_plans(kind, format):
    model = made(kind, format=format)
    for shift in range(4):
        check(model, tokens(2, 40).roll(shift), max_new_tokens=2)


_NAMES = {"gemma3": "gemma3_text", "glm5_next": "glm5_next_text"}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_CAPTURED = [_NAMES.get(each, each) for each in eligible.CAPTURED[len(eligible.FAMILIES) :]]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *(
            (
                each,
                _WINDOWS
                if each in ("gemma3_text", "olmo3", "cohere2", "exaone4", "ministral")
                else WITH_KDA.get(each, {}),
            )
            for each in _CAPTURED
        ),
        *((each, {"hidden_act": "gelu"}) for each in ("llama", "qwen2_moe", "deepseek_v3", "qwen3_5_text")),
    ],
)
def test_other_families_own_forwards_are_captured(monkeypatch, caplog, steps, kind, changes):
    """The steps pass the end of a span. Without a GPU, a record of torch's ops stands in for the graph."""
    monkeypatch.setattr(own_forward, "_LEAST_SPAN", 8)
    model = made(kind, format=None if kind == "gpt2" else "nvfp4", **changes)
    with caplog.at_level(logging.DEBUG, "nibtile"):
        check(model, tokens(3, 7), attention_mask=padding(), max_new_tokens=7)
    assert len(steps) == 6
    assert "no fused step" in caplog.text
    assert "no CUDA graph" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((each, "norm") for each in ("gemma2", "phi3", "olmo2", "cohere", "cohere2")),
        ("phi", "layers.0.mlp.activation_fn"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_captured_forwards_fused_parts_keep_their_results_and_leave_the_model_alone(kind, name, dtype):
    model, x = made(kind, dtype, None), torch.randn(3, 2, 64, device=DEVICE).bfloat16().transpose(0, 1) + 1
    before = list(model.modules())
    fused, stock = (each.model.get_submodule(name) for each in (with_fused_parts(model), model))
    assert type(fused) is not type(stock)
    assert list(model.modules()) == before
    assert fused(x).dtype == stock(x).dtype
    exact = copy.deepcopy(stock).double()(x.double())
    assert relative_error(fused(x), exact) <= 1.01 * relative_error(stock(x), exact)


def test_a_captured_forwards_fingerprint_follows_every_setting_and_weight():
    model = made("cohere", use_qk_norm=True)
    check(model)
    layer, seen = model.model.layers[1], [fingerprint(with_fused_parts(model))]
    model.lm_head.weight.data.add_(1)
    assert fingerprint(with_fused_parts(model)) == seen[0]
    for change in (
        lambda: setattr(model.config, "_attn_implementation", "eager"),
        lambda: setattr(layer.self_attn, "config", type(model.config)()),
        lambda: setattr(layer.input_layernorm, "variance_epsilon", 0.1),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
        lambda: setattr(layer.mlp, "up_proj", copy.deepcopy(layer.mlp.up_proj)),
        lambda: setattr(layer.input_layernorm.weight, "data", layer.input_layernorm.weight.data.clone()),
        lambda: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq.clone()),
        layer.train,
    ):
        change()
        seen.append(fingerprint(with_fused_parts(model)))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("kind", ["gemma2", only_on_a_gpu("olmoe"), only_on_a_gpu("minicpm3")])
def test_a_captured_forward_in_bf16(caplog, steps, kind):
    with caplog.at_level(logging.DEBUG, "nibtile"):
        found, own = error_in_16_bits(made(kind, torch.bfloat16, None, initializer_range=0.05), 2)
    assert found <= 1.2 * own
    assert len(steps) == 39
    assert "no CUDA graph" not in caplog.text


@pytest.mark.gpu
def test_a_captured_forward_follows_torchs_float32_precision(captures):
    model = made("gemma2", format=None)
    torch.set_float32_matmul_precision("high")
    try:
        model.generate(tokens(16, 5), max_new_tokens=2, eos_token_id=None)
    finally:
        torch.set_float32_matmul_precision("highest")
    check(model, tokens(16, 5))
    assert len(captures) == 2


@pytest.mark.gpu
def test_a_forward_that_waits_for_the_gpu_is_not_captured(caplog):
    model = made("olmoe", format=None)
    for implementation in "eager", "grouped_mm":  # the second waits in float32
        model.set_experts_implementation(implementation)
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "nibtile"):
            check(model, do_sample=True)
        assert "no CUDA graph" in caplog.text
    check(made("gemma2"))


@pytest.mark.parametrize("error", [BuildError, torch.AcceleratorError])
def test_a_forward_that_cannot_be_captured_gives_the_reason(monkeypatch, error):
    def fail(self, step):
        raise error("it waits")

    monkeypatch.setattr(graphs.Session, "_build", fail)
    for allocator, reason in ("native", "it waits"), ("pluggable", "pluggable allocator"), (None, "does not link"):
        with (
            mock.patch.object(capturing, "_runtime", allocator and mock.Mock()),
            mock.patch("torch.cuda.get_allocator_backend", return_value=allocator),
        ):
            step = ForwardStep(None, [], None, 0, False)
            assert reason in graphs.Session(torch.device(DEVICE), None)._graph_for(step)


@pytest.mark.gpu
def test_a_pluggable_allocator_gets_the_fused_step_with_no_graph(monkeypatch, captures, steps):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    check(made("deepseek_v3"))
    assert steps
    assert not captures


def test_the_command_is_told_of_a_step_with_no_graph(monkeypatch):
    def refuse(self, step):
        self.is_refused = True
        return step.launch

    model = made("gemma2", format=None)
    with monkeypatch.context() as patch:
        patch.setattr(graphs.Session, "launcher", refuse)
        assert entry.generate_and_tell(model, tokens(1, 5), max_new_tokens=2, eos_token_id=None)[1] == "eager"
    assert entry.generate_and_tell(model, tokens(1, 5), max_new_tokens=2, eos_token_id=None)[1] == "in a CUDA graph"


def error_in_16_bits(model, rows):
    """Of the steps' logits from the float32 model's, and that of the model's own forward."""
    found = model.generate(tokens(rows, 70), **OPTIONS | {"max_new_tokens": 40})
    with torch.no_grad(), nibtile.use_tier("torch"):
        own, exact = (each(found.sequences[:, :-1]).logits[:, 69:] for each in (model, copy.deepcopy(model).float()))
    # By the median, since a near tie between two experts changes a token's logits entirely.
    return (((each - exact).norm(dim=2) / exact.norm(dim=2)).median() for each in (torch.stack(found.logits, 1), own))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 19])
@pytest.mark.parametrize(
    ("kind", "format", "dtype"),
    [
        *((each, "nvfp4", torch.bfloat16) for each in ("llama", "granitemoe", "qwen3_5_moe_text", "deepseek_v3")),
        ("gpt_oss", "mxfp4", torch.bfloat16),
        ("deepseek_v2", None, torch.bfloat16),
        ("qwen3", "nvfp4", torch.float16),
    ],
)
def test_16_bit_models_are_as_near_to_float32_as_their_own_forward(steps, kind, format, dtype, rows):
    sizes = {"intermediate_size": 128, "head_dim": 32} if kind in ("llama", "qwen3") else {}
    found, own = error_in_16_bits(made(kind, dtype, format, dense=(), initializer_range=0.05, **sizes), rows)
    assert found <= 1.2 * own
    assert len(steps) == 39


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("how", ["adapters", "triton tier"])
def test_a_bf16_model_with_fp4_layers(steps, how, rows):
    model = generation.made("qwen2_moe", torch.bfloat16, dense=(), initializer_range=0.05, head_dim=32)
    with nibtile.use_tier("triton") if how == "triton tier" else contextlib.nullcontext():
        model.cuda()  # which packs its weights for that tier
        if how == "adapters":
            peft = pytest.importorskip("peft")
            names = ["q_proj", "v_proj", "o_proj", "lm_head"]
            peft.get_peft_model(model, peft.LoraConfig(target_modules=names, init_lora_weights=False)).eval()
        found, own = error_in_16_bits(model, rows)
    assert found <= 1.2 * own
    assert len(steps) == 39


@pytest.mark.parametrize("has_image", [only_on_a_gpu(False), True])
def test_a_multimodal_model(steps, has_image):
    hf.accelerate(model := multimodal().to(DEVICE))
    prompt, image = tokens(1, 9) % 90, {}
    if has_image:
        prompt[0, 1:7] = torch.tensor([93, 95, 95, 95, 95, 94])
        image = {"pixel_values": torch.randn(16, 1536), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        image = {name: each.to(DEVICE) for name, each in image.items()} | {"mm_token_type_ids": (prompt == 95).int()}
    with torch.backends.cudnn.flags(enabled=False):  # its convolution would round to tf32
        check(model, prompt, **image, max_new_tokens=2)
    assert steps


def test_a_multimodal_models_own_forward(steps):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = made("gemma3_text", format=None, **_WINDOWS).config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    hf.accelerate(model := transformers.Gemma3ForConditionalGeneration(config).eval().to(DEVICE))
    prompt = tokens(1, 9) % 90
    prompt[0, 2:6] = 95
    check(model, prompt, pixel_values=torch.randn(1, 3, 8, 8, device=DEVICE), token_type_ids=(prompt == 95).long())
    assert len(steps) == NEW - 1


def check_real(model, prompts, mask, count):
    """Its logits are as near to float32's as transformers' own, and it parts from their tokens only at a near tie."""
    options = OPTIONS | {"attention_mask": mask, "max_new_tokens": count, "do_sample": False}
    found, expected = (each(prompts, **options) for each in (model.generate, stock_generate(model)))
    ours, theirs = torch.stack(found.logits, 1), torch.stack(expected.logits, 1)
    shown = torch.nn.functional.pad(mask, (0, count - 1), value=1)
    inputs = {"attention_mask": shown, "position_ids": (shown.cumsum(1) - 1).clamp(min=0), "logits_to_keep": count}
    with torch.no_grad(), nibtile.use_tier("torch"):
        wide = torch.nn.Module.float(copy.deepcopy(model))  # transformers' own refuses a quantised model
        own, exact = (each(found.sequences[:, :-1], **inputs).logits for each in (model, wide))
    assert relative_error(ours, exact) <= 1.2 * relative_error(own, exact)
    for row, step in enumerate((found.sequences == expected.sequences)[:, -count:].cumprod(1).sum(1).tolist()):
        if step < count:
            assert theirs[row, step].max() - theirs[row, step, ours[row, step].argmax()] <= 0.5
    return found.sequences, expected.sequences


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", None])
def test_the_real_smollm2(steps, format):
    skip_without_the_hub()
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.from_pretrained(name, fp4=format, device_map="cuda", dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    for texts in ["The capital of France is"], ["Once upon a time", "Three rivers in Europe are the"]:
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to("cuda")
        check_real(model, inputs.input_ids, inputs.attention_mask, 48)
    assert len(steps) == 94


class Recorder:
    """A streamer, a processor and a criterion, which note their calls in one list."""

    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append(("put", ids.tolist(), ids.device.type))

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist(), scores.dtype))
        return scores.mul_(-1)

    def stop(self, ids, scores):
        self.calls.append(("stop", ids.tolist(), len(scores)))
        return ids.shape[1] >= torch.tensor([7, 8], device=ids.device)


@pytest.mark.parametrize("where", [DEVICE, only_on_a_gpu("cpu")])
def test_callbacks_get_the_same_calls_in_the_same_order(steps, where):
    model, results = small(), []
    for generate in model.generate, stock_generate(model):
        own = Recorder()
        options = {"streamer": own, "logits_processor": [own.process], "stopping_criteria": [own.stop]}
        options |= {"max_new_tokens": 9, "eos_token_id": 95, "output_scores": True}
        results.append((own.calls, generate(tokens(2, 5).to(where), **OPTIONS | options)))
    (calls, found), (expected_calls, expected) = results
    assert calls == expected_calls
    assert list(found) == list(expected)
    assert found.sequences[0, -1] == 0  # padding
    assert relative_error(torch.stack(found.scores), torch.stack(expected.scores)) <= 2e-5
    assert steps


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"top_k": 5, "min_p": 0.3, "temperature": 3.0, "min_new_tokens": 2, "eos_token_id": [4, 5]},
        {"top_k": 0, "top_p": 0.5},
        {"top_k": 0, "temperature": 2.0},
        {"typical_p": 0.5, "output_scores": True},
        {"do_sample": False, "guidance_scale": 1.5, "no_repeat_ngram_size": 1},
    ],
    ids=lambda options: ",".join(options),
)
def test_a_seed_gives_transformers_draws(steps, options):
    check(small(), tokens(1 if "guidance_scale" in options else 3, 5), **{"do_sample": True} | options)
    assert steps


def test_scores_that_allow_no_draw_raise():
    with pytest.raises(RuntimeError, match="no token can be drawn"):
        small().generate(
            tokens(2, 5), max_new_tokens=2, do_sample=True, logits_processor=[lambda ids, scores: scores * torch.nan]
        )


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text", "deepseek_v3", "gemma2", "olmo_hybrid"])
def test_rows_end_and_the_cache_serves_the_next_turn(steps, kind):
    model, prompt = made(kind, format=None), tokens(2, 5)
    ends = stock_generate(model)(prompt, max_new_tokens=3, eos_token_id=None)[[0, 1], [5, 6]].tolist()
    options = {"max_new_tokens": 2**30, "eos_token_id": ends, "attention_mask": torch.ones_like(prompt)}
    found, expected = (each(prompt, **OPTIONS | options) for each in (model.generate, stock_generate(model)))
    assert torch.equal(found.sequences, expected.sequences)
    assert found.sequences.shape[1] <= 7
    model.generate(tokens(2, 4) // 2, max_new_tokens=2)  # on the same arena
    (cache,), (stock,) = cache_of(found).values(), cache_of(expected).values()
    for ours, theirs in zip(cache.layers, stock.layers, strict=True):
        for pair in zip(caches.tensors_of(ours), caches.tensors_of(theirs), strict=True):
            assert pair[0].shape == pair[1].shape
            assert relative_error(*pair) <= 2e-5
    longer = torch.cat([found.sequences, tokens(2, 3)], 1)
    options = {"attention_mask": torch.ones_like(longer), "max_new_tokens": 2, "eos_token_id": None}
    results = (
        model.generate(longer, **options, **cache_of(found)),
        stock_generate(model)(longer, **options, **cache_of(expected)),
    )
    assert torch.equal(*results)
    assert cache.get_seq_length(1) == stock.get_seq_length(1) == longer.shape[1] + 1


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2", only_on_a_gpu("qwen3_5_text"), only_on_a_gpu("deepseek_v3")])
def test_the_cache_grows_with_the_tokens(monkeypatch, kind):
    monkeypatch.setattr(caches, "_SPARE_TOKENS", 1)
    mask = torch.ones(2, 51, dtype=torch.long, device=DEVICE)
    mask[1, :9] = 0
    check(model := made(kind, format=None), tokens(2, 51), attention_mask=mask, max_new_tokens=16, suppress_tokens=[0])
    assert graphs._idle[model][0].arena.slots == 2 * 128


def test_a_window_over_a_cache_that_keeps_every_key(steps):
    found = check(made("mistral", format=None, sliding_window=3), **{loop._CACHE_FIELD: transformers.DynamicCache()})
    assert [each.layers[0].keys.shape[2] for each in cache_of(found).values()] == [4 + NEW]
    assert steps


def test_a_large_arena_goes_with_its_cache(monkeypatch):
    monkeypatch.setattr(graphs.Session, "is_small", False)
    (cache,) = cache_of(check(model := small())).values()
    before = cache.layers[0].keys.clone()
    check(model, tokens(2, 4) // 2)
    assert torch.equal(cache.layers[0].keys, before)
    assert graphs._idle[model][0].arena.nbytes == 0


def test_embeddings_for_a_prompt_and_a_chunked_one(steps):
    model = small()
    embeddings = model.get_input_embeddings()(tokens(2, 5)).detach()
    options = {"inputs_embeds": embeddings, "max_new_tokens": 3}
    assert torch.equal(model.generate(**options), stock_generate(model)(**options))
    check(model, prefill_chunk_size=2)
    assert len(steps) == 1 + NEW


def test_a_pipeline(steps, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(add_tokenizer(tmp_path), padding_side="left")
    run = transformers.pipeline("text-generation", model := small(), tokenizer=tokenizer, device=DEVICE, batch_size=2)
    found = run(["Hi", "Hello there"], max_new_tokens=NEW, do_sample=False)
    hf.restore(model)
    assert found == run(["Hi", "Hello there"], max_new_tokens=NEW, do_sample=False)
    assert len(steps) == NEW - 1


@pytest.mark.parametrize("rows", [only_on_a_gpu(1), 2])
@pytest.mark.parametrize("kind", [only_on_a_gpu("granite"), "youtu"])
def test_adapters_are_followed_as_they_are_switched(steps, kind, rows):
    peft = pytest.importorskip("peft")
    configs = [
        peft.LoraConfig(r=rank, lora_alpha=3, target_modules=names, init_lora_weights=False, lora_dropout=0.5)
        for rank, names in [(4, "all-linear"), (7, ["up_proj", "o_proj", "lm_head"])]
    ]
    adapted = peft.get_peft_model(model := made(kind, num_hidden_layers=1, tie_word_embeddings=False), configs[0])
    adapted.add_adapter("other", configs[1])
    options = {"prompt": tokens(rows, 5), "max_new_tokens": 2}
    results = [check(model.eval(), **options)]
    assert torch.equal(
        adapted.generate(tokens(rows, 5), **OPTIONS | {"max_new_tokens": 2}).logits[1], results[0].logits[1]
    )
    adapted.base_model.set_adapter(["default", "other"])
    results.append(check(model, **options))
    with adapted.disable_adapter():
        results.append(check(model, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.mul_(-2)
    results.append(check(model, **options))
    assert len(steps) == 5
    assert len({each.logits[1].sum().item() for each in results}) == 4


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "activation"), [(1, "silu"), (2, "silu"), (2, "gelu")])
def test_graphs_are_kept_and_never_stale(captures, rows, activation):
    sizes = {"intermediate_size": 128, "head_dim": 32, "hidden_act": activation}
    model, other = (made(dense=(), initializer_range=each, **sizes) for each in (0.15, 0.1))
    prompt, layer = tokens(rows, 5), model.model.layers[0]
    check(model, prompt)
    check(model, tokens(rows, 60), max_new_tokens=50, suppress_tokens=[0])
    with torch.inference_mode():
        check(model, prompt, do_sample=True)
    layer.mlp.up_proj.bias.data.add_(1)
    check(model, prompt)
    model.load_state_dict(other.state_dict())
    check(model, prompt)
    assert len(captures) == 1
    for change in (
        lambda: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data),
        lambda: setattr(layer.mlp, "up_proj", FP4Linear.from_linear(torch.nn.Linear(64, 128).cuda(), "mxfp4")),
        lambda: setattr(layer.self_attn, "scaling", 1.0),
        lambda: setattr(layer.input_layernorm, "variance_epsilon", 0.1),
        lambda: model.cpu().cuda(),
    ):
        change()
        check(model, prompt)
    assert len(captures) == 6


@pytest.mark.gpu(tier="any")
def test_layers_that_share_an_input_are_one_gemm_and_stay_the_models_own(monkeypatch):
    sizes = {"dtype": torch.bfloat16, "dense": ("lm_head",), "intermediate_size": 128, "head_dim": 32}
    model, widths, linear = made(**sizes), [], nibtile.fp4.linear
    for (name, ours), theirs in zip(
        model.state_dict().items(), generation.made(**sizes).state_dict().values(), strict=True
    ):
        assert torch.equal(ours.cpu().flatten().view(torch.uint8), theirs.flatten().view(torch.uint8)), name
    monkeypatch.setattr(
        nibtile.fp4,
        "linear",
        lambda x, w, *args, **options: widths.append(w.shape[0]) or linear(x, w, *args, **options),
    )
    model.generate(tokens(2, 5), max_new_tokens=2)
    assert widths[-4:] == [256, 64, 256, 64]


def test_a_call_after_an_interruption(steps):
    def interrupt(ids, scores):
        if ids.shape[1] == 6:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        (model := small()).generate(tokens(2, 5), max_new_tokens=5, logits_processor=[interrupt])
    check(model)
    assert len(steps) == NEW


@pytest.mark.gpu
def test_threads_and_copies(steps):
    model = made("deepseek_v3")
    models = [model, model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    jobs = [(models[index % 5], tokens(1 + index % 3, 3 + index)) for index in range(20)]
    options = {"max_new_tokens": 30, "eos_token_id": None, "suppress_tokens": [0]}
    expected = [stock_generate(model)(prompt, **options) for _, prompt in jobs]
    options |= {"do_sample": True, "top_k": 1}
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: job[0].generate(job[1], **options), jobs))
    assert all(map(torch.equal, found, expected))
    assert len(steps) == 20 * 29


@pytest.mark.gpu
@pytest.mark.parametrize("synchronises", [False, True])
def test_another_threads_work_during_a_capture(monkeypatch, synchronises):
    """torch forbids a draw during its own captures. CUDA forbids a wait for the whole device during any."""
    others = []

    def capture(step):
        if not others:
            with ThreadPoolExecutor(1) as pool:
                others.append(
                    pool.submit(
                        torch.cuda.synchronize if synchronises else lambda: torch.rand(8, device=DEVICE).sum().item()
                    )
                )
        step.launch()

    monkeypatch.setattr(graphs.Step, "capture", capture)
    check(model := small())
    check(model, tokens(1, 5))
    assert (others[0].exception() is not None) == synchronises
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_memory_is_bounded_and_goes_with_the_model(captures):
    sizes, marks = random.Random(0), []
    gc.collect()
    model = small()
    model.generate(tokens(1, 2), max_new_tokens=2)
    for call in range(1000):
        model.generate(tokens(sizes.randint(1, 8), sizes.randint(1, 400)), max_new_tokens=sizes.randint(1, 5))
        if call % 250 == 249:
            marks.append((graphs._idle[model][0].arena.nbytes, torch.cuda.memory_allocated()))
    assert marks[-1][0] <= 1.25 * marks[0][0]
    assert marks[-1][1] <= marks[0][1] + marks[0][0]
    assert len(captures) < 100
    session = weakref.ref(graphs._idle[model][0])
    model.cpu()
    assert session() is None
    model.cuda().generate(tokens(1, 2), max_new_tokens=2)
    session = weakref.ref(graphs._idle[model][0])
    del model
    gc.collect()
    assert session() is None


def _hooked(model):
    model.model.layers[0].mlp.register_forward_hook(doubled)


def _checkpointed(model):
    model.train().gradient_checkpointing_enable()


def _offloaded(model):
    accelerate = pytest.importorskip("accelerate")
    accelerate.cpu_offload(model.model.layers[0], torch.device(DEVICE))


@pytest.mark.parametrize(
    ("changes", "change", "options", "reason"),
    [
        ({}, None, {"num_beams": 2}, "neither greedy search nor sampling"),
        ({}, None, {"prompt_lookup_num_tokens": 2}, "neither greedy search nor sampling"),
        ({}, _hooked, {}, "LlamaMLP has hooks"),
        ({}, _offloaded, {}, "is offloaded"),
        ({"kind": "opt"}, None, {}, "no step for a OPTForCausalLM"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, None, {}, "rotary"),
        ({}, None, {"use_cache": False}, "no cache"),
        ({}, None, {"cache_implementation": "static", "disable_compile": True}, "a static cache"),
        ({}, _checkpointed, {}, "trains with checkpoints"),
        ({}, None, {"output_hidden_states": True}, "hidden states"),
        ({}, None, {"logits_to_keep": torch.tensor([-1])}, "a tensor chooses its logits"),
    ],
)
def test_what_a_graph_cannot_serve_takes_transformers_loop(steps, caplog, changes, change, options, reason):
    model = small(**changes)
    if change:
        change(model)
    with caplog.at_level(logging.DEBUG, "nibtile"):
        check(model, tokens(1, 5), **options)
    assert not steps
    assert reason in caplog.text


def test_a_model_that_has_returned_hidden_states_before(steps):
    (model := small())(tokens(1, 5), output_hidden_states=True)
    check(model)
    assert steps


@pytest.mark.gpu
def test_compiling_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("nibtile.hf.generation.gpu.progress._QUIET_SECONDS", 0)
    transformers.utils.logging.enable_progress_bar()
    model = small(hidden_size=48)
    for is_first in True, False:
        model.generate(tokens(1, 5), max_new_tokens=2)
        assert ("compiling kernels" in capsys.readouterr().err) == is_first


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "deepseek_v4"])
def test_a_sparse_models_cache_grows_and_serves_the_next_turn(monkeypatch, steps, kind):
    monkeypatch.setattr(caches, "_SPARE_TOKENS", 1)
    model, mask = made(kind), (torch.arange(60) >= torch.tensor([[0], [7]])).to(DEVICE)
    first = check(model, tokens(2, 45), attention_mask=mask[:, :45], max_new_tokens=23)
    assert len(steps) == 22
    ids = torch.cat([first.sequences, tokens(2, 3)], 1)
    options = {"attention_mask": torch.nn.functional.pad(mask, (0, 11), value=True), "max_new_tokens": 4}
    found, expected = check(model, ids, **options, **cache_of(first)), check(model, ids, **options)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) <= 2e-5


def test_deepseek_v4s_window_passes_over_the_padding_of_a_later_turn(steps):
    model, turn = made("deepseek_v4"), torch.tensor([[1] * 9, [0] * 8 + [1]], device=DEVICE)
    first = check(model, tokens(2, 12), max_new_tokens=3)
    ids, mask = torch.cat([first.sequences, tokens(2, 9)], 1), torch.nn.functional.pad(turn, (15, 0), value=1)
    mask[1, 14], options = 0, {"max_new_tokens": 5}
    expected = torch.stack(check(model, ids[1:, mask[1] == 1], **options).logits)[:, 0]
    for cache in cache_of(first), {}:
        steps.clear()
        found = check(model, ids, attention_mask=mask, **options, **cache)
        assert len(steps) == 4
        assert relative_error(torch.stack(found.logits)[:, 1], expected) <= 2e-5
