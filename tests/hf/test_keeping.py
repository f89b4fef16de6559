"""A save loses no stored tensor, and no file that is not the replaced model's."""

import copy
import json
import pickle
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

import nibtile
from nibtile.audit.comparing import same_bits
from nibtile.checkpoint import leftovers
from nibtile.cli import main
from tests.hf.test_loading import CHECKPOINTS, assert_same_state
from tests.support.models import add_tokenizer, edit_json, edit_tensors, files_in, saved, tensors_in, tiny

hf = nibtile.hf
OWN_FILES = [
    *("churn.model", "runs.model/notes.txt", "vocab.csv", "vocab.txt", "merges.txt", "api_tokens_2026.json"),
    *("tokenizer_notes.json", "my_processor_config.json", "train.py", "additional_chat_templates/notes.md"),
    *("model-00001-of-00099.safetensors", "model-1st-of-2nd.safetensors", "special_tokens_map.json/notes.txt"),
]


def quantize(*arguments):
    return main(["quantize", *map(str, arguments), "--overwrite"])


def write(path, text="{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def dense(tmp_path):
    return add_tokenizer(saved(tiny("llama"), tmp_path / "dense"))


@pytest.mark.parametrize("holds_a_model", [False, True])
def test_only_the_models_files_go(holds_a_model, dense, tmp_path):
    out = add_tokenizer(saved(tiny("mixtral"), tmp_path / "out")) if holds_a_model else tmp_path / "out"
    own = [write(out / name, name) for name in OWN_FILES]
    assert quantize(dense, out) == 0
    hf.from_pretrained(out).save_pretrained(out)
    assert [path.read_text() for path in own] == OWN_FILES
    assert quantize(dense, tmp_path / "fresh") == 0
    left = {str(name) for name, data in files_in(out).items() if data is not False}
    assert left - set(OWN_FILES) == set(map(str, files_in(tmp_path / "fresh")))


def test_the_old_tokenizer_and_the_shards_that_the_index_names_go(dense, tmp_path):
    out = saved(tiny("mixtral"), tmp_path / "out")
    index, shard = out / "model.safetensors.index.json", min(out.glob("model-*"))
    index.write_text(index.read_text().replace(shard.name, "first.safetensors"))
    old = [shard.rename(out / "first.safetensors"), *(write(out / name) for name in ("vocab.json", "merges.txt"))]
    old.append(write(out / "additional_chat_templates" / "tools.jinja"))
    write(out / "tokenizer_config.json", json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    assert quantize(dense, out) == 0
    assert [path for path in old if path.exists()] == []


@pytest.mark.parametrize("name", ["config.json", "LICENSE", "own.py", "vocab.txt", "tokenizer.json/notes.txt"])
def test_a_users_file_of_a_name_that_the_model_needs_is_not_replaced(name, dense, tmp_path, capsys):
    for each in "LICENSE", "own.py", "vocab.txt":
        write(dense / each, "the model's")
    write(tmp_path / "out" / name, '{"mine": 1}')
    before = files_in(tmp_path)
    assert quantize(dense, tmp_path / "out") == 1
    said = capsys.readouterr().err
    assert f"nibtile: {tmp_path / 'out' / name.partition('/')[0]}: " in said
    assert "quantising" not in said
    assert files_in(tmp_path) == before
    assert [quantize(dense, tmp_path / "fresh") for _ in range(2)] == [0, 0]


def test_a_source_inside_the_output_stays(dense, tmp_path, capsys):
    source = shutil.copytree(dense, tmp_path / "out" / "llama.model")
    assert quantize(source, tmp_path / "out") == 0
    assert files_in(source) == files_in(dense)

    index = dense / "model.safetensors.index.json"
    (inner := dense / "weights").mkdir()
    shutil.copy(index, inner)
    index.write_text(index.read_text().replace('"model-', '"weights/model-'))
    for shard in dense.glob("model-*"):
        shard.rename(inner / shard.name)
    before = files_in(dense)
    assert quantize(dense, inner) == 1
    assert "is part of the model being read" in capsys.readouterr().err
    assert files_in(dense) == before


def test_a_users_files_are_not_copied_with_the_model(dense, tmp_path):
    secret = write(dense / "api_tokens_2026.json")
    assert quantize(dense, tmp_path / "out") == 0
    assert not (tmp_path / "out" / secret.name).exists()


def written_by(way, folder, **options):
    if way == "in place":
        hf.from_pretrained(folder, **options).save_pretrained(folder)
        return folder
    out = folder.with_name(f"{folder.name}+")
    assert quantize(folder, out) == 0
    return out


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("way", ["in place", "quantize"])
@pytest.mark.parametrize("name", ["modelopt", "modelopt_mixed_experts", "compressed_nvfp4", "quark_mixed"])
def test_calibrated_scales_are_kept(name, way, tmp_path):
    """An NVFP4 layer's input scale stays where engines read it. FP8 layers' and the cache's go beside the shards."""
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.k_proj.k_scale": torch.rand(())}))
    before = {key: data.clone() for key, data in tensors_in(folder).items()}
    scales = {key: data for key, data in before.items() if "input" in key.rpartition(".")[2] or "k_scale" in key}
    assert len(scales) > 3
    for _ in range(2):
        folder = written_by(way, folder)
        shards, aside = tensors_in(folder), load_file(folder / "unused_scales.safetensors")
        assert "unused_scales" not in (folder / "model.safetensors.index.json").read_text()
        groups = scheme_of(folder)["config_groups"].values()
        for key, scale in scales.items():
            layer, _, leaf = key.rpartition(".")
            if leaf == "k_scale" or not any(f"{layer}.weight_{each}" in before for each in ("scale_2", "global_scale")):
                assert same_bits(aside[key], scale)
                assert key not in shards
                continue
            found = shards[f"{layer}.input_global_scale"]
            assert (found if "global" in leaf else 1 / found).item() == pytest.approx(scale.item(), rel=2e-7)
            (group,) = [each for each in groups if {"Linear", layer} & set(each["targets"])]
            assert group["input_activations"]["dynamic"] == "local"
        calibrated = {key.rpartition(".")[0] for key in shards if key.endswith("input_global_scale")}
        for layer in {key.rpartition(".")[0] for key in shards if key.endswith("weight_packed")} - calibrated:
            assert [each["input_activations"] for each in groups if {"Linear", layer} & set(each["targets"])] == [None]


def test_a_scale_for_fp8_inputs_is_not_taken_for_nvfp4s(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "modelopt", tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(quant_algo="W4A8_NVFP4_FP8"))
    written_by("in place", folder)
    assert len(load_file(folder / "unused_scales.safetensors")) == 7
    assert scheme_of(folder)["config_groups"]["group_0"]["input_activations"] is None


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("most_read", [0, 2**26], ids=["mapped", "read"])
def test_layers_for_drafting_outlive_their_files(format, most_read, tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "_MOST_READ", most_read)
    folder = saved(tiny("deepseek_v3", num_nextn_predict_layers=1), tmp_path / "model")
    drafts = {"model.layers.2.eh_proj.weight": torch.randn(8, 16), "mtp.norm.weight": torch.randn(3).bfloat16()}
    edit_tensors(folder, lambda tensors: tensors.update(drafts))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no layer of the model")
        model = hf.from_pretrained(folder, fp4=format)
    for twin in model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.save_pretrained(folder)
        assert all(same_bits(tensors_in(folder)[name], data) for name, data in drafts.items())
        assert_same_state(hf.from_pretrained(folder), model)
        shutil.rmtree(folder)


@pytest.mark.parametrize("way", ["in place", "quantize"])
@pytest.mark.parametrize(
    ("kind", "key", "first"),
    [("llama", "num_hidden_layers", "model.layers.1."), ("mixtral", "num_local_experts", None)],
)
def test_stored_layers_that_the_config_lacks_are_named_and_kept(kind, key, first, way, tmp_path, capsys):
    folder = tmp_path / "model"
    whole = hf.from_pretrained(saved(tiny(kind), tmp_path / "dense"), fp4="nvfp4")
    whole.save_pretrained(folder)
    count = getattr(whole.config, key)
    if first is None:  # an expert more than the router knows
        extra = {name.replace(".3.", ".4."): data.clone() for name, data in tensors_in(folder).items() if ".3." in name}
        edit_tensors(folder, lambda tensors: tensors.update(extra))
    else:
        edit_json(folder / "config.json", lambda config: config.update({key: count - 1}))
    before = {name: data.clone() for name, data in tensors_in(folder).items()}
    with pytest.warns(UserWarning, match=f"no layer of the model .* takes {first or '.*experts.4.'}"):
        hf.from_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        after = tensors_in(written_by(way, folder))
    assert after.keys() == before.keys()
    assert all(same_bits(after[name], before[name]) for name in before)


def test_a_variant_never_replaces_the_main_weights(dense):
    edit_tensors(dense, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))
    before = (dense / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="variant is given"):
        hf.from_pretrained(dense, fp4="nvfp4").save_pretrained(dense, variant="small")
    hf.from_pretrained(dense).save_pretrained(dense, variant="copy")
    assert (dense / "model.copy.safetensors").exists()
    assert (dense / "model.safetensors").read_bytes() == before


def test_what_is_pushed_is_the_finished_folder(tmp_path, monkeypatch):
    model, pushed = hf.from_pretrained(saved(tiny("mixtral"), tmp_path / "dense"), fp4="nvfp4"), []

    def push_to_hub(self, repo_id, *, private=None):
        self.save_pretrained(tmp_path / "hub")
        pushed.append((repo_id, private))

    monkeypatch.setattr(type(model), "push_to_hub", push_to_hub)
    model.save_pretrained(tmp_path / "small", push_to_hub=True, private=True)
    assert pushed == [("small", True)]
    assert files_in(tmp_path / "hub") == files_in(tmp_path / "small")
