"""Quantising on load, saving, and reading what others wrote."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.checkpoint import compressed
from nibtile.checkpoint.shards import Entry
from nibtile.nn import FP4Experts, FP4Linear
from tests.support.helpers import best_on_the_cpu
from tests.support.models import (
    add_tokenizer,
    edit_json,
    edit_tensors,
    fp4_layers,
    logits_of,
    multimodal,
    saved,
    tensors_in,
    tiny,
    tokens,
    transformers,
    with_rounded_weights,
)

hf = nibtile.hf
CHECKPOINTS = Path(__file__).parent / "checkpoints"
KINDS = ["llama", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "olmo_hybrid", "kimi_linear", "mistral4"]
KINDS += ["longcat_flash", "qwen4_exp_text"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_same_state(left, right):
    left, right = left.state_dict(), right.state_dict()
    assert left.keys() == right.keys()
    assert [name for name in left if not same_bits(left[name], right[name])] == []


@pytest.mark.filterwarnings("ignore:some layers are not FP4")
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("kind", KINDS)
def test_quantise_save_and_reload(kind, format, where, tmp_path):
    stock = tiny(kind)
    model = hf.from_pretrained(saved(stock, tmp_path / "dense"), fp4=format.upper(), device_map=where)
    assert fp4_layers(model).keys() == model.fp4_report.changed.keys()
    assert set(model.fp4_report.changed.values()) == {format}
    dense = [name for name, each in model.named_parameters() if name.endswith(("_proj", "o_proj.weight")) and len(each)]
    # The first one's experts were of a kind of their own in transformers 5.17, and the second keeps OpenAI's layout.
    assert not dense or kind == "longcat_flash" or (kind, format) == ("gpt_oss", "mxfp4")
    assert relative_error(logits_of(model), logits_of(with_rounded_weights(stock, model))) < 1e-4

    again = hf.from_pretrained(saved(model, tmp_path / "fp4"), device_map=where)
    assert_same_state(model, again)
    assert torch.equal(logits_of(again), logits_of(model))
    assert_same_state(model, hf.from_pretrained(tmp_path / "dense", fp4=format))


def test_experts_stored_whole_or_one_by_one_load_alike(tmp_path):
    stock = tiny("qwen3_5_moe_text")
    apart, whole = saved(stock, tmp_path / "apart"), saved(stock, tmp_path / "whole", save_original_format=False)
    assert any(".experts.3.up_proj" in name for name in tensors_in(apart))
    assert any(name.endswith(".experts.gate_up_proj") for name in tensors_in(whole))
    assert_same_state(*(hf.from_pretrained(each, fp4="nvfp4") for each in (apart, whole)))


def test_no_more_than_one_matrix_is_read_at_a_time(tmp_path, monkeypatch):
    import weakref

    folder, alive, most = saved(tiny("gpt_oss"), tmp_path), weakref.WeakValueDictionary(), []

    def read(entry, index=None, read=Entry.read):
        values = read(entry, index)
        if "_proj" in entry.name and values.ndim > 1:
            alive[id(values)] = values
            most.append(sum(each.numel() for each in alive.values()))
        return values

    monkeypatch.setattr(Entry, "read", read)
    hf.from_pretrained(folder, fp4="nvfp4")
    assert max(most) == 64 * 128  # one expert's gate and up


def test_fused_layers_share_a_tensor_scale(tmp_path):
    stock = tiny("llama")
    stock.model.layers[0].self_attn.v_proj.weight.detach()[0, 0] = -3.0
    layer = hf.from_pretrained(saved(stock, tmp_path), fp4="nvfp4", rule="Search").model.layers[0]
    scales = {name[-6:]: fp4.unpack(each.weight).global_scale.item() for name, each in fp4_layers(layer).items()}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] == pytest.approx(3 / (6 * 256)) != scales["o_proj"]
    assert scales["e_proj"] == scales["p_proj"] != scales["n_proj"]


@given(st.integers(0, 2**31))
def test_a_storable_scale_survives_its_reciprocal(seed):
    scales = torch.exp2(torch.rand(4096, generator=torch.Generator().manual_seed(seed)) * 200 - 100)
    assert not torch.equal(1 / (1 / scales), scales)
    kept = compressed.storable(scales)
    assert torch.equal(1 / (1 / kept), kept)
    assert torch.allclose(kept, scales, rtol=2e-7, atol=0)


def test_a_width_that_is_no_multiple_of_the_block_stays_dense(tmp_path):
    stock = tiny("llama", intermediate_size=48)
    with pytest.warns(UserWarning, match=r"down_proj \(2\): its width, 48, is no multiple of mxfp4's block of 32"):
        model = hf.from_pretrained(saved(stock, tmp_path / "dense"), fp4="mxfp4")
    assert torch.equal(model.model.layers[1].mlp.down_proj.weight, stock.model.layers[1].mlp.down_proj.weight)
    assert isinstance(model.model.layers[1].mlp.up_proj, FP4Linear)
    assert set(model.fp4_report.left) == {"lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"}
    assert_same_state(model, hf.from_pretrained(saved(model, tmp_path / "fp4")))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mixtral", {"hidden_act": "mish"}, "fp4.moe lacks its experts' activation"),
        ("mixtral", {"intermediate_size": 24}, "its width, 24"),
    ],
)
def test_experts_that_cannot_be_fp4_stay_dense(kind, changes, reason, tmp_path):
    stock = tiny(kind, **changes)
    with pytest.warns(UserWarning, match=reason):
        model = hf.from_pretrained(saved(stock, tmp_path / "dense"), fp4="nvfp4")
    assert relative_error(logits_of(model), logits_of(with_rounded_weights(stock, model))) < 1e-4
    assert_same_state(model, hf.from_pretrained(saved(model, tmp_path / "fp4")))


def test_a_dense_model_loads_as_transformers_loads_it(tmp_path):
    stock = tiny("qwen3_5_text", tie_word_embeddings=True)
    stock.generation_config.eos_token_id = [2, 7]
    options = {"dtype": "bfloat16", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model, facts = hf.from_pretrained(saved(stock, tmp_path), accelerate=False, output_loading_info=True, **options)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert_same_state(model, theirs)
    assert torch.equal(logits_of(model), logits_of(theirs))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.generation_config.eos_token_id, model.name_or_path) == ([2, 7], str(tmp_path))
    assert not facts["missing_keys"]
    assert nibtile.tier_of(logits_of, hf.from_pretrained(tmp_path)) == best_on_the_cpu()


def test_a_vision_tower_stays_dense_and_is_saved(tmp_path):
    stock = multimodal()
    model = hf.from_pretrained(saved(stock, tmp_path / "dense"), fp4="nvfp4")
    assert model.fp4_report.left["model.visual.blocks.0.attn.qkv"] == "it is outside the language model"
    assert relative_error(logits_of(model), logits_of(with_rounded_weights(stock, model))) < 1e-4
    assert_same_state(model, hf.from_pretrained(saved(model, tmp_path / "fp4")))


def test_a_loaded_model_can_be_copied_cast_and_asked_for_fp4_inputs(tmp_path):
    model = hf.from_pretrained(saved(tiny("mixtral"), tmp_path / "dense"), fp4="nvfp4")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_state(model, hf.from_pretrained(saved(twin, tmp_path / "fp4")))
    rounded = hf.from_pretrained(tmp_path / "fp4", activations="NVFP4")
    assert 0.01 < relative_error(logits_of(rounded), logits_of(model)) < 0.7
    assert model.to(torch.bfloat16).generate(tokens(1, 3), max_new_tokens=2, eos_token_id=None).shape == (1, 5)


def test_saving_over_a_model_keeps_its_tokenizer_and_drops_its_shards(tmp_path):
    model = hf.from_pretrained(add_tokenizer(saved(tiny("llama"), tmp_path)), fp4="nvfp4")
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not hf.from_pretrained(tmp_path).fp4_report.changed
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert_same_state(model, hf.from_pretrained(tmp_path))


def value_of(model, name):
    """A checkpoint's matrix as the model holds it."""
    parts = name.split(".")
    if "experts" not in parts:
        layer = model.get_submodule(name.removesuffix(".weight"))
        return layer.dequantize() if hasattr(layer, "dequantize") else layer.weight.detach()
    layer, expert = model.get_submodule(".".join(parts[:-3])), int(parts[-3])
    gate, up = fp4.unpack(layer.gate_up).dequantize()[expert].chunk(2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": fp4.unpack(layer.down).dequantize()[expert]}[parts[-2]]


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("modelopt", ["nvfp4"] * 7),
        ("modelopt_mixed_experts", ["nvfp4"]),
        ("compressed_nvfp4", ["nvfp4"] * 7),
        ("compressed_mixed", ["mxfp4"] * 3),
        ("quark_mxfp4_experts", ["mxfp4"] * 5),
        ("quark_mixed", ["nvfp4"] * 3),
    ],
)
def test_the_producers_own_files(name, formats, tmp_path):
    """Some producers decode in bf16, and no two FP4 values are nearer than a quarter."""
    model = hf.from_pretrained(CHECKPOINTS / name, dtype=torch.float32)
    assert [each for each in model.fp4_report.changed.values() if each != "fp8"] == formats
    assert ("fp8" in model.fp4_report.changed.values()) == ("mixed" in name)
    assert len(fp4_layers(model)) == len(formats)
    expected = load_file(CHECKPOINTS / name / "expected.safetensors")
    assert len(expected) >= 7
    for key, rows in expected.items():
        torch.testing.assert_close(value_of(model, key)[: len(rows)].cpu(), rows, rtol=2**-7, atol=0)
    assert (
        relative_error(
            logits_of(hf.from_pretrained(saved(model, tmp_path)), input_ids=tokens(2, 5) % 32),
            logits_of(model, input_ids=tokens(2, 5) % 32),
        )
        < 1e-5
    )


def test_modelopts_settings_in_their_own_file_alone(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "modelopt", tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    assert_same_state(hf.from_pretrained(folder), hf.from_pretrained(CHECKPOINTS / "modelopt"))


def published_gpt_oss(folder):
    def quantise(tensors):
        for name in [each for each in tensors if each.endswith("_proj")]:
            weight = fp4.quantize(tensors.pop(name).mT, "mxfp4")
            tensors |= {f"{name}_blocks": weight.codes.unflatten(2, (-1, 16)), f"{name}_scales": weight.scales}

    edit_tensors(saved(tiny("gpt_oss"), folder), quantise)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    return folder


def test_gpt_oss_against_transformers_reader(tmp_path):
    folder = published_gpt_oss(tmp_path / "published")
    model = hf.from_pretrained(folder)
    assert [type(each) for each in fp4_layers(model).values()] == [FP4Experts] * 2
    decoding = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoding).float()
    assert relative_error(logits_of(model), logits_of(theirs)) < 1e-5

    mixed = hf.from_pretrained(folder, fp4="nvfp4")
    assert_same_state(mixed.model.layers[0].mlp, model.model.layers[0].mlp)
    assert mixed.model.layers[0].self_attn.q_proj.weight.format == "nvfp4"
    assert_same_state(mixed, hf.from_pretrained(saved(mixed, tmp_path / "mixed")))
    assert mixed.config.quantization_config.to_dict()["format"] == "mixed-precision"


@pytest.mark.filterwarnings("ignore:some layers are not FP4")
@pytest.mark.parametrize(("block", "suffix"), [((40, 24), "_scale_inv"), ((40, 64), "_scale_inv"), ((1, 32), "_scale")])
def test_fp8_in_blocks(block, suffix, tmp_path):
    """DeepSeek's blocks, which need not divide a matrix, and MXFP8's."""
    stock, exact = tiny("deepseek_v3"), {}

    def quantise(tensors):
        for name in [each for each in tensors if each.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            powers = torch.randint(118, 123, (-(-rows // block[0]), -(-columns // block[1])), dtype=torch.uint8)
            scales = torch.exp2(powers - 127.0)
            spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
            tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name + suffix], exact[name] = scales if "inv" in suffix else powers, tensors[name].float() * spread

    edit_tensors(saved(stock, tmp_path / "fp8"), quantise)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(tmp_path / "fp8" / "config.json", lambda config: config.update(quantization_config=settings))
    edit_tensors(saved(stock, tmp_path / "dense"), lambda tensors: tensors.update(exact))
    for format in None, "nvfp4":
        ours, dense = (hf.from_pretrained(tmp_path / each, fp4=format) for each in ("fp8", "dense"))
        assert_same_state(*(each.dequantize() if each.fp4_report.changed else each for each in (ours, dense)))


def test_a_save_has_the_configs_old_keys_unless_they_undo_a_change(tmp_path):
    old = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 500.0}
    edit_json(
        saved(tiny("llama"), tmp_path) / "config.json",
        lambda config: [config.pop("rope_parameters"), config.update(old)],
    )
    model = hf.from_pretrained(tmp_path, fp4="nvfp4")
    assert old.items() <= json.loads((saved(model, tmp_path / "same") / "config.json").read_text()).items()
    model.config.rope_parameters = {"rope_type": "default", "rope_theta": 9.0}
    assert hf.from_pretrained(saved(model, tmp_path / "changed")).config.rope_parameters == model.config.rope_parameters


def test_an_fp4_output_layer_stays_fp4(tmp_path):
    model = hf.from_pretrained(saved(tiny("llama"), tmp_path / "dense"), fp4="nvfp4")
    model.lm_head = FP4Linear.from_linear(model.lm_head, "mxfp4")
    assert_same_state(model, hf.from_pretrained(saved(model, tmp_path / "fp4")))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_transformers_and_compressed_tensors_read_a_saved_model(format, tmp_path):
    pytest.importorskip("compressed_tensors")
    stock = tiny("llama", torch.bfloat16, tie_word_embeddings=True)
    model = hf.from_pretrained(saved(stock, tmp_path / "dense"), fp4=format)
    theirs, facts = transformers.AutoModelForCausalLM.from_pretrained(
        saved(model, tmp_path / "fp4"), output_loading_info=True
    )
    assert not any(facts.values())
    assert relative_error(logits_of(theirs), logits_of(model)) < 0.05
    for name, layer in fp4_layers(model).items():
        found = theirs.get_submodule(name).weight.float()
        torch.testing.assert_close(found, fp4.unpack(layer.weight).dequantize(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_compressed_tensors_reads_saved_experts(format, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    model = hf.from_pretrained(saved(tiny("deepseek_v3"), tmp_path / "dense"), fp4=format)
    tensors = tensors_in(saved(model, tmp_path / "fp4"))
    settings = json.loads((tmp_path / "fp4" / "config.json").read_text())["quantization_config"]
    (scheme,) = library.QuantizationConfig.model_validate(settings).config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(settings["format"])
    layers = [name.removesuffix("weight_packed") for name in tensors if ".experts." in name and name.endswith("packed")]
    assert len(layers) == 12
    assert {"model.layers.1.mlp.gate", "model.layers.0.self_attn.kv_b_proj"} < set(settings["ignore"])
    for layer in layers:
        parts = {name.removeprefix(layer): data for name, data in tensors.items() if name.startswith(layer)}
        found = compressor.decompress(parts, scheme)["weight"].float()
        torch.testing.assert_close(found, value_of(model, f"{layer}weight"), rtol=2**-7, atol=0)
