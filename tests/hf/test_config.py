"""`FP4Config` in transformers' own loaders, and the globs that choose layers."""

import contextlib
import copy
import pickle

import pytest
import torch

from nibtile import hf
from nibtile.audit.comparing import relative_error
from nibtile.cli import main
from nibtile.nn import FP4Experts, FP4Linear
from tests.hf.test_loading import CHECKPOINTS, DEVICES, assert_same_state
from tests.support.every_model import lossless
from tests.support.helpers import skip_without_the_hub
from tests.support.models import add_tokenizer, fp4_layers, logits_of, multimodal, saved, tiny, tokens, transformers

pytestmark = pytest.mark.filterwarnings("error:some layers are not FP4")
Causal = transformers.AutoModelForCausalLM


@pytest.fixture
def stock():
    return lossless(tiny("llama", tie_word_embeddings=True))


@pytest.fixture
def folder(stock, tmp_path):
    return saved(stock, tmp_path / "dense")


@pytest.mark.parametrize("where", DEVICES)
def test_it_gives_what_from_pretrained_does(where, tmp_path):
    folder, options = saved(tiny("qwen3_5_moe_text"), tmp_path), {"rule": "Search", "activations": "mxfp4"}
    config = hf.FP4Config.from_dict(hf.FP4Config("NVFP4", **options).to_dict())
    model = Causal.from_pretrained(folder, quantization_config=config, device_map=where)
    ours = hf.from_pretrained(folder, fp4="nvfp4", device_map=where, **options)
    assert model.fp4_report == ours.fp4_report
    assert relative_error(logits_of(model), logits_of(ours)) < 1e-5
    assert model.generate.func is ours.generate.func
    assert_same_state(pickle.loads(pickle.dumps(model)), ours)


@pytest.mark.parametrize("where", DEVICES)
def test_fp8_activations_reach_linear_layers_experts_and_generate(where, tmp_path):
    folder, ids = saved(tiny("qwen3_moe"), tmp_path), tokens(1, 5).to(where)
    plain, model = (
        Causal.from_pretrained(folder, quantization_config=hf.FP4Config("mxfp4", activations=each), device_map=where)
        for each in (None, "FP8")
    )
    kinds = {
        (isinstance(each, FP4Experts), each.activations)
        for each in model.modules()
        if isinstance(each, (FP4Linear, FP4Experts))
    }
    assert kinds == {(False, "fp8"), (True, "fp8")}
    assert 0 < relative_error(logits_of(model), logits_of(plain)) < 0.2

    # With only its experts in FP8, a fused step must not take them for plain ones.
    for each in (each for each in model.modules() if isinstance(each, FP4Linear)):
        each.activations = None
    out = model.generate(ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        own, other = (each(out.sequences[:, :-1]).logits[0, -1] for each in (model, plain))
    assert relative_error(out.logits[-1][0], own) < 0.3 * relative_error(other, own)


def test_a_classifier_gets_a_new_head_and_keeps_it(folder, tmp_path):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    dense, model = load(folder, num_labels=3), load(folder, num_labels=3, quantization_config=hf.FP4Config("nvfp4"))
    assert len(fp4_layers(model)) == 14
    assert model.score.weight.requires_grad
    dense.score.load_state_dict(model.score.state_dict())
    assert relative_error(logits_of(model), logits_of(dense)) < 1e-5
    assert_same_state(hf.from_pretrained(saved(model, tmp_path / "fp4")), model)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True, "quantization_config": hf.FP4Config("nvfp4")}
    is_oldest = transformers.__version__.startswith("5.17.")  # with a quantizer, it would keep the old head
    with pytest.raises(hf.CheckpointError, match=r"needs \[5, 64\]") if is_oldest else contextlib.nullcontext():
        assert logits_of(load(saved(dense, tmp_path / "three"), **options)).shape == (2, 5)


def test_a_base_model_and_a_multimodal_one(tmp_path):
    stock, config = lossless(multimodal()), hf.FP4Config("nvfp4", include="*.visual.blocks")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        saved(stock, tmp_path / "dense"), quantization_config=config
    )
    assert isinstance(model.model.visual.blocks[0].attn.qkv, FP4Linear)
    ids, vision = tokens(1, 9) % 90, stock.config.vision_config
    ids[0, 1:7] = torch.tensor([93, 95, 95, 95, 95, 94])
    pixels = torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2)
    image = {
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == 95).int(),
    }
    assert relative_error(*(logits_of(each, input_ids=ids, **image) for each in (model, stock))) < 1e-4

    base = transformers.AutoModel.from_pretrained(tmp_path / "dense", quantization_config=hf.FP4Config("nvfp4"))
    assert relative_error(base(ids).last_hidden_state, stock.model(ids).last_hidden_state) < 1e-4
    assert_same_state(hf.from_pretrained(saved(base, tmp_path / "fp4")), base)


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 18), (torch.float16, 16)])
def test_an_encoder_and_its_decoder(dtype, count, tmp_path):
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    stock = lossless(
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, feed_forward_proj="gated-gelu"))
    )
    options = {"quantization_config": hf.FP4Config("nvfp4"), "dtype": dtype}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(saved(stock, tmp_path), **options)
    assert len(fp4_layers(model)) == count  # in fp16, `wo` would overflow
    found, expected = (logits_of(each, decoder_input_ids=tokens(2, 3)) for each in (model, stock))
    assert relative_error(found, expected) < (1e-5 if dtype == torch.float32 else 1e-2)


def test_a_pipeline(folder):
    options = {"quantization_config": hf.FP4Config("mxfp4")}
    dense, ours = (
        transformers.pipeline("text-generation", str(add_tokenizer(folder)), model_kwargs=each)
        for each in ({}, options)
    )
    assert len(fp4_layers(ours.model)) == 14
    assert ours("abc", max_new_tokens=4, do_sample=False) == dense("abc", max_new_tokens=4, do_sample=False)


def test_pickled_weights_and_other_names(stock, folder, tmp_path):
    stock.config.save_pretrained(tmp_path)
    torch.save(
        {name.replace("model.", "net."): each for name, each in stock.state_dict().items()},
        tmp_path / "pytorch_model.bin",
    )
    model = Causal.from_pretrained(tmp_path, quantization_config=hf.FP4Config("nvfp4"), key_mapping={"^net": "model"})
    assert_same_state(model, hf.from_pretrained(folder, fp4="nvfp4"))


@pytest.mark.parametrize("name", ["modelopt", "modelopt_mixed_experts"])
def test_a_quantised_checkpoint_is_sent_to_from_pretrained(name):
    with pytest.raises(hf.CheckpointError, match=r"load a quantised one with nibtile\.hf\.from_pretrained"):
        Causal.from_pretrained(CHECKPOINTS / name, quantization_config=hf.FP4Config("nvfp4"))


def by_config(folder, tmp_path, **globs):
    return Causal.from_pretrained(folder, quantization_config=hf.FP4Config("nvfp4", **globs))


def by_function(folder, tmp_path, **globs):
    return hf.from_pretrained(folder, fp4="nvfp4", **globs)


def by_command(folder, tmp_path, **globs):
    options = [word for name, each in globs.items() for glob in each for word in (f"--{name}", glob)]
    assert main(["quantize", str(folder), str(tmp_path / "out"), *options]) == 0
    return hf.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("load", [by_config, by_function, by_command])
def test_skip_and_include(load, stock, folder, tmp_path):
    model = load(folder, tmp_path, skip=["*.down_proj", "model.layers.0"], include=["lm_head", "*.layers.*"])
    assert [name.rpartition(".")[2][0] for name in fp4_layers(model)] == list("qkvogul")
    model.tie_weights()
    assert relative_error(logits_of(model), logits_of(stock)) < 1e-5
    assert_same_state(hf.from_pretrained(saved(model, tmp_path / "fp4")), model)
    assert (
        relative_error(
            logits_of(Causal.from_pretrained(saved(model.dequantize(), tmp_path / "back"))), logits_of(stock)
        )
        < 1e-5
    )


def test_layers_that_an_engine_fuses_go_together(folder, tmp_path):
    with pytest.warns(UserWarning, match=r"k_proj \(2\): engines fuse it with q_proj"):
        model = hf.from_pretrained(folder, fp4="nvfp4", skip="*.q_proj")
    assert [name for name in fp4_layers(model.model.layers[0].self_attn)] == ["o_proj"]
    model = hf.from_pretrained(saved(tiny("qwen3_5_text"), tmp_path), fp4="nvfp4", include="*.in_proj_a")
    assert isinstance(model.model.layers[0].linear_attn.in_proj_b, FP4Linear)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"skip": ["*.up_proj", "nothing"]}, "skip has 'nothing', which matches none"),
        ({"include": "down_proj"}, r"did you mean '\*\.down_proj'"),
        ({"include": "*.embed_tokens"}, "matches none"),
        ({"skip": "*"}, "no layer that can be nvfp4"),
        ({"skip": "lm_head", "include": "lm_head"}, "lm_head stays dense, as it is skipped"),
        ({"skip": [3]}, "must be globs"),
    ],
)
@pytest.mark.parametrize("load", [by_config, by_function])
def test_globs_that_cannot_be_meant(load, options, cause, folder):
    with pytest.raises((TypeError, ValueError), match=cause):
        load(folder, None, **options)


def test_a_glob_that_matches_nothing_writes_nothing(folder, tmp_path, capsys):
    assert main(["quantize", str(folder), str(tmp_path / "out"), "--skip", "nothing"]) == 1
    assert "skip has 'nothing'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


class Scaled(torch.nn.Linear):
    """Adds to the plain layer's result."""

    def __init__(self, *sizes):
        super().__init__(*sizes, bias=False)
        self.gain, self.shift = torch.nn.Parameter(torch.randn(sizes[1])), 0.5

    def forward(self, x):
        return super().forward(x) * self.gain + self.shift


class Clamped(torch.nn.Linear):
    """Reads its weight, and is a plain layer for small inputs."""

    def forward(self, x):
        return x.clamp(max=2) @ self.weight.T + self.bias


class Unusual(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.down_proj, self.model.layers[1].mlp.down_proj = Scaled(96, 64), Clamped(96, 64)


def test_a_models_own_linear_classes(tmp_path):
    stock = lossless(Unusual(tiny("llama").config))
    model = Unusual.from_pretrained(saved(stock, tmp_path), quantization_config=hf.FP4Config("nvfp4"))
    assert len(fp4_layers(model)) == 14
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).dequantize():
        assert relative_error(logits_of(each), logits_of(stock)) < 1e-5
    assert "model.layers.0.mlp.down_proj.gain" in model.hf_quantizer.get_state_dict_and_metadata(model)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt", "word"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "What is the capital of France?", "Paris"),
        ("openai-community/gpt2", "Monday, Tuesday, Wednesday,", "Thursday"),
        ("google/flan-t5-small", "Translate English to German: The house is wonderful.", "Haus"),
    ],
)
def test_real_models(name, prompt, word):
    skip_without_the_hub()
    model, tokenizer = hf.from_pretrained(name, fp4="nvfp4"), transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        assert model.get_memory_footprint() < 0.4 * 2 * 1_334_628_352
    assert word in tokenizer.decode(
        model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)[0]
    )
