"""transformers reads a saved model rightly or raises, and peft tells an adapter's weights from others."""

import copy
import json
import pickle
import re
import warnings
from pathlib import Path

import pytest
import torch

import nibtile
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.cli import main
from tests.hf.test_loading import CHECKPOINTS, assert_same_state, published_gpt_oss
from tests.support.models import (
    in_transformers,
    logits_of,
    multimodal,
    saved,
    tensors_in,
    tiny,
    tokens,
    transformers,
    typical_error,
)

hf = nibtile.hf
pytestmark = pytest.mark.filterwarnings("ignore:some layers are not FP4")
pytest.importorskip("compressed_tensors")


def write(way, stock, format, tmp_path):
    model = hf.from_pretrained(saved(stock, tmp_path / "dense"), fp4=format)
    if way == "save":
        model.save_pretrained(tmp_path / "out")
    else:
        assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--fp4", format]) == 0
    return model, tmp_path / "out"


@pytest.mark.parametrize("way", ["save", "quantize"])
@pytest.mark.parametrize(
    ("kind", "format", "changes", "is_read"),
    [
        ("mixtral", "mxfp4", {}, True),
        ("deepseek_v3", "mxfp4", {}, True),
        ("granitemoe", "nvfp4", {"hidden_act": "mish"}, True),
        ("multimodal", "nvfp4", {}, True),
        ("mixtral", "nvfp4", {}, False),
        ("mixtral", "mxfp4", {"hidden_act": "mish"}, False),
        ("gpt_oss", "nvfp4", {}, False),
        ("llama4_text", "nvfp4", {}, False),
    ],
)
def test_transformers_is_right_or_raises(kind, format, changes, is_read, way, tmp_path):
    stock = multimodal().bfloat16() if kind == "multimodal" else tiny(kind, torch.bfloat16, **changes)
    model, out = write(way, stock, format, tmp_path)
    assert_same_state(hf.from_pretrained(out), model)
    if is_read:
        assert typical_error(logits_of(in_transformers(out)), logits_of(model)) < 0.05
    else:
        with pytest.raises(OSError, match=r"OPEN-IT-WITH-nibtile\.hf\.from_pretrained"):
            in_transformers(out)
        assert transformers.AutoConfig.from_pretrained(out).model_type == kind  # as vLLM reads it


def test_a_folder_of_the_first_release_gains_the_guard_by_a_save(tmp_path):
    hf.from_pretrained(Path(__file__).parents[1] / "released" / "0.1.0" / "nvfp4").save_pretrained(tmp_path)
    with pytest.raises(OSError, match="OPEN-IT-WITH"):
        in_transformers(tmp_path)


def test_published_gpt_oss_is_saved_as_it_was(tmp_path):
    folder = published_gpt_oss(tmp_path / "published")
    model = hf.from_pretrained(folder)
    before, after = tensors_in(folder), tensors_in(saved(model, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert all(same_bits(after[name], before[name]) for name in before)
    theirs = in_transformers(tmp_path / "out", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert relative_error(logits_of(theirs.float()), logits_of(model)) < 1e-5


def test_transformers_reads_saved_input_scales_as_it_reads_the_producers(tmp_path):
    source, ids = CHECKPOINTS / "compressed_nvfp4", {"input_ids": tokens(2, 5) % 32}
    again = in_transformers(saved(hf.from_pretrained(source), tmp_path))
    assert torch.equal(logits_of(again, **ids), logits_of(in_transformers(source), **ids))


@pytest.mark.parametrize("way", ["save", "quantize"])
@pytest.mark.parametrize(
    ("kind", "changes"), [("mixtral", {}), ("kimi_linear", {}), ("granitemoe", {"hidden_act": "mish"})]
)
def test_every_dense_matrix_is_ignored_under_its_stored_name(kind, changes, way, tmp_path):
    _, out = write(way, tiny(kind, **changes), "mxfp4", tmp_path)
    ignore = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]

    def is_ignored(layer):
        return any(re.match(each[3:], layer) if each.startswith("re:") else each == layer for each in ignore)

    for name, data in tensors_in(out).items():
        layer, _, leaf = name.rpartition(".")
        if leaf == "weight_packed" or (leaf == "weight" and data.ndim == 2):
            assert is_ignored(layer) == (leaf == "weight"), name
    if kind == "granitemoe":  # vLLM asks about the first expert's matrices
        assert is_ignored("model.layers.0.block_sparse_moe.experts.0.gate_proj")


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.mark.parametrize("way", ["peft", "transformers"])
def test_an_adapter_warns_on_other_weights_and_only_there(way, peft, tmp_path):
    dense, adapter = saved(tiny("llama"), tmp_path / "dense"), tmp_path / "adapter"
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(adapter.needs|exclude_modules)")
        model = hf.from_pretrained(dense, fp4="nvfp4")
        model = peft.get_peft_model(model, config) if way == "peft" else model.add_adapter(config) or model
        model.save_pretrained(adapter)
        again = peft.PeftModel.from_pretrained(hf.from_pretrained(dense, fp4="nvfp4"), adapter)
    assert torch.equal(logits_of(again), logits_of(model.eval()))
    for load in (
        lambda: peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        lambda: transformers.AutoModelForCausalLM.from_pretrained(adapter),
        lambda: peft.PeftModel.from_pretrained(tiny("llama"), adapter),
        lambda: peft.PeftModel.from_pretrained(hf.from_pretrained(dense, fp4="mxfp4"), adapter),
    ):
        with pytest.warns(UserWarning, match="adapter_needs_nvfp4_weights"):
            load()


@pytest.mark.parametrize("options", [{"exclude_modules": ["v_proj"]}, {"modules_to_save": ["lm_head"]}, None])
def test_adapters_that_peft_cannot_check_warn_on_every_load(options, peft, tmp_path):
    dense, adapter = saved(tiny("llama"), tmp_path / "dense"), tmp_path / "adapter"
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    if options is not None:
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    model = peft.get_peft_model(hf.from_pretrained(dense, fp4="mxfp4"), config).eval()
    model.save_pretrained(adapter)
    assert type(config)(**config.to_dict()).to_dict() == config.to_dict()
    with pytest.warns(UserWarning, match="adapter_needs_mxfp4_weights"):
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    with pytest.warns(UserWarning, match="adapter_needs_mxfp4_weights"):
        again = peft.PeftModel.from_pretrained(hf.from_pretrained(dense, fp4="mxfp4"), adapter)
    assert torch.equal(logits_of(again), logits_of(model))

    again.save_pretrained(tmp_path / "again", state_dict=again.state_dict())  # as a Trainer may
    with pytest.warns(UserWarning, match="adapter_needs_mxfp4_weights"):
        peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "again")

    for number, clone in enumerate([copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]):
        other = clone(again.peft_config["default"])
        other.revision = "its own"
        other.save_pretrained(folder := tmp_path / f"copy{number}")
        assert json.loads((folder / "adapter_config.json").read_text())["revision"] == "its own"
