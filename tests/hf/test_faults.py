"""Damaged, hostile and merely unusual folders."""

import codecs
import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import nibtile
from nibtile.audit.comparing import same_bits
from nibtile.checkpoint.shards import ShardWriter, read_entries
from nibtile.cli import main
from tests.support.models import add_tokenizer, edit_json, edit_tensors, files_in, logits_of, saved, tiny

hf = nibtile.hf
CHECKPOINTS = Path(__file__).parent / "checkpoints"
SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
LAYER = "model.layers.0.mlp.up_proj"


def tensor(name, change):
    """`change` gives the new tensor from the old, or None to drop it."""

    def edit(tensors):
        if (new := change(tensors.pop(name, None))) is not None:
            tensors[name] = new.contiguous()

    return lambda folder: edit_tensors(folder, edit)


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(changes))


def scheme(**changes):
    return lambda folder: edit_json(
        folder / "config.json", lambda config: config["quantization_config"].update(changes)
    )


def shard_named(name):
    def damage(folder):
        shutil.copy(folder / SHARD, folder.parent / "outside.safetensors")
        path = name.format(outside=folder.parent / "outside.safetensors")
        edit_json(folder / INDEX, lambda index: index["weight_map"].update({"lm_head.weight": path}))

    return damage


def linked_out(name):
    def damage(folder):
        (folder / name).rename(folder.parent / "outside")
        (folder / name).symlink_to("../outside")

    return damage


def content(name, data):
    return lambda folder: (folder / name).write_bytes(data((folder / name).read_bytes()) if callable(data) else data)


def only_pickles(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"never opened")


# The checkpoint, its damage, the file to name, and the cause to give.
FAULTS = [
    ("modelopt", lambda folder: (folder / SHARD).unlink(), SHARD, "the file is missing"),
    ("modelopt", content(SHARD, lambda data: data[:-1]), SHARD, "is truncated"),
    ("modelopt", content(SHARD, lambda data: data[:50]), SHARD, "is truncated"),
    ("modelopt", content(SHARD, b""), SHARD, "is truncated"),
    ("modelopt", content(SHARD, lambda data: data + b"\0"), SHARD, "is too long"),
    ("modelopt", content(SHARD, b"<html>not found</html>"), SHARD, "is not a valid safetensors file"),
    ("modelopt", content(SHARD, lambda data: data[:9] + b"\xff" + data[10:]), SHARD, "is not a valid safetensors file"),
    ("modelopt", content(SHARD, b"version https://git-lfs.github.com/spec/v1\n"), SHARD, "Git LFS pointer"),
    ("modelopt", content(INDEX, b"{}"), INDEX, "has no weight_map"),
    ("modelopt", content(INDEX, lambda data: data.replace(b"lm_head", b"other")), "safetensors", "lacks other.weight"),
    ("modelopt", shard_named("../outside.safetensors"), INDEX, "outside the model's folder"),
    ("modelopt", shard_named("{outside}"), INDEX, "outside the model's folder"),
    ("modelopt", shard_named("..\\outside.safetensors"), INDEX, "outside the model's folder"),
    ("modelopt", shard_named("weights.bin"), INDEX, "only safetensors"),
    ("modelopt", linked_out(SHARD), SHARD, "outside the model's folder"),
    ("modelopt", linked_out("generation_config.json"), "generation_config.json", "outside the model's folder"),
    ("modelopt", only_pickles, "model", "pickled .bin weights are not read"),
    ("modelopt", lambda folder: (folder / "config.json").unlink(), "config.json", "the file is missing"),
    ("modelopt", content("config.json", lambda data: data[:-9]), "config.json", "is not valid JSON"),
    ("modelopt", content("config.json", b"[]"), "config.json", "must hold a JSON object"),
    ("modelopt", content("generation_config.json", b"{"), "generation_config.json", "is not valid JSON"),
    ("modelopt", setting(model_type="unheard_of"), "config.json", "the model_type 'unheard_of'"),
    ("modelopt", setting(hidden_size="wide"), "config.json", "describes no model"),
    ("modelopt", setting(intermediate_size=64), "safetensors", "but the model needs"),
    ("modelopt", setting(num_hidden_layers=2), "model", "no shard holds model.layers.1."),
    ("modelopt", setting(num_hidden_layers=10**9), "config.json", "1,000,000,000, but the limit is 4,096"),
    ("modelopt", setting(num_hidden_layers=4000), "config.json", "far more layers than the"),
    ("modelopt", setting(vision_config={"depths": [2, 10**30]}), "config.json", "has depths = 1,000,"),
    ("modelopt", setting(num_labels=10**9), "config.json", "but the limit is 1,048,576"),
    ("modelopt", setting(transformers_weights="other.safetensors"), "config.json", "puts the weights in 'other"),
    ("modelopt", scheme(quant_method="awq"), "config.json", "unknown quant_method 'awq'"),
    ("modelopt", scheme(quant_algo="NVFP4_AWQ"), "config.json", "unknown scheme, ModelOpt's 'NVFP4_AWQ'"),
    ("modelopt", scheme(quantized_layers={"a": {"quant_algo": "INT8"}}), "config.json", "ModelOpt's 'INT8'"),
    ("modelopt", scheme(quantized_layers=[1]), "config.json", "malformed"),
    ("modelopt", tensor(f"{LAYER}.weight_scale", lambda old: old.T), "model.safetensors", "has shape [4, 32], but"),
    ("modelopt", tensor(f"{LAYER}.weight_scale", lambda old: old.float()), "model.safetensors", "is torch.float32"),
    ("modelopt", tensor(f"{LAYER}.weight_scale_2", lambda old: None), "model.safetensors", "lacks its scale"),
    ("modelopt", tensor(f"{LAYER}.weight_scale_2", lambda old: old.repeat(2)), "model.safetensors", "one number"),
    ("modelopt", tensor(f"{LAYER}.weight_scale_2", lambda old: old * torch.nan), "model.safetensors", "is nan"),
    ("modelopt", tensor(f"{LAYER}.pre_quant_scale", lambda _: torch.ones(64)), "model.safetensors", "unknown scheme"),
    ("compressed_nvfp4", scheme(format="pack-quantized"), "config.json", "compressed-tensors' 'pack-quantized'"),
    ("compressed_nvfp4", scheme(transform_config={"config_groups": {}}), "config.json", "with transforms"),
    ("compressed_nvfp4", tensor(f"{LAYER}.weight_global_scale", torch.zeros_like), "model.safetensors", "is 0.0"),
    ("compressed_mixed", tensor(f"{LAYER}.weight_scale", lambda old: old.repeat(1, 2)), "safetensors", "need [32, 2]"),
    (
        "compressed_mixed",
        tensor("model.layers.0.self_attn.q_proj.weight_scale", lambda old: old[:5]),
        "model.safetensors",
        "fits no blocks",
    ),
    ("quark_mxfp4_experts", scheme(global_quant_config={"weight": {"dtype": "int4"}}), "config.json", "Quark's int4"),
    ("quark_mxfp4_experts", setting(quantization_config=None), "model.safetensors", "in no scheme that the config"),
    (
        "quark_mxfp4_experts",
        tensor("model.layers.0.mlp.experts.2.up_proj.weight", lambda old: None),
        "model",
        "holds model.layers.0.mlp.experts.2",
    ),
]


@pytest.mark.parametrize(("name", "damage", "file", "cause"), FAULTS, ids=[each[3] for each in FAULTS])
def test_a_fault_is_one_line_with_the_file_and_the_cause(name, damage, file, cause, tmp_path, capsys):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / "model")
    damage(folder)
    with pytest.raises(hf.CheckpointError) as caught:
        hf.from_pretrained(folder)
    path, _, said = str(caught.value).partition(": ")
    assert path.startswith(str(folder))
    assert path.endswith(file)
    assert cause in said
    assert "\n" not in said

    before = set(tmp_path.iterdir())
    assert main(["quantize", str(folder), str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err.endswith(f"nibtile: {caught.value}\n")
    assert set(tmp_path.iterdir()) == before


def test_weights_that_are_not_finite_are_not_quantised(tmp_path):
    model = tiny("llama")
    model.model.layers[1].mlp.up_proj.weight.detach()[3, 3] = torch.inf
    with pytest.raises(hf.CheckpointError, match=r"safetensors: model.layers.1.mlp.up_proj.weight holds NaN or inf"):
        hf.from_pretrained(saved(model, tmp_path), fp4="mxfp4")


def test_a_dense_expert_that_is_missing_is_named(tmp_path):
    folder = saved(tiny("mixtral"), tmp_path)
    tensor("model.layers.1.block_sparse_moe.experts.2.w3.weight", lambda old: None)(folder)
    with pytest.raises(hf.CheckpointError, match=r"no shard holds model.layers.1.block_sparse_moe.experts.2.w3.weight"):
        hf.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp4": "int4"}, "fp4 is 'int4'"),
        ({"fp4": "mxfp4", "rule": "search"}, "rule, for mxfp4, is 'search'"),
        ({"rule": "search"}, "no format to quantise to"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"use_safetensors": False}, "only safetensors"),
        ({"num_hidden_layers": 10**9}, "the limit is 4,096"),
        ({"gguf_file": "a"}, "gguf_file is given"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "offloads some layers"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(CHECKPOINTS / "modelopt", **options)


def test_what_is_no_models_folder(tmp_path):
    for name, cause in (tmp_path / "absent", "no such folder"), (__file__, "is a file"), ("a/b/c", "no such folder"):
        with pytest.raises(hf.CheckpointError, match=cause):
            hf.from_pretrained(name)


def test_a_models_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = saved(tiny("llama"), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(mark)!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    setting(auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"})(folder)
    expected = logits_of(hf.from_pretrained(folder, fp4="nvfp4"))
    setting(model_type="own", architectures=["Own"])(folder)
    with pytest.raises(hf.CheckpointError, match="its own code runs only with trust_remote_code"):
        hf.from_pretrained(folder)
    assert not mark.exists()
    model = hf.from_pretrained(folder, fp4="nvfp4", trust_remote_code=True)
    assert (mark.exists(), type(model).__name__) == (True, "Own")
    assert torch.equal(logits_of(model), expected)


def test_the_links_of_the_hubs_cache_are_followed(tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "abc", shutil.copytree(CHECKPOINTS / "modelopt", tmp_path / "blobs")
    snapshot.mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    assert len(hf.from_pretrained(snapshot).fp4_report.changed) == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["modelopt", "compressed_mixed", "quark_mixed"])
def test_marks_line_ends_and_letter_case(name, encoding, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / "model")
    for path in folder.glob("*.json"):
        text = path.read_text()
        for word in "NVFP4", "modelopt", "compressed-tensors", "mxfp4-pack-quantized", "quark", "fp4", "float":
            text = text.replace(f'"{word}"', f'"{word.swapcase()}"')
        path.write_text(text, encoding, newline="\r\n")
    ids = torch.arange(8)[None]
    assert torch.equal(*(logits_of(hf.from_pretrained(each), input_ids=ids) for each in (folder, CHECKPOINTS / name)))


def test_a_tokenizer_saved_on_windows(tmp_path, capsys):
    folder = add_tokenizer(saved(tiny("llama"), tmp_path))
    arguments = ["generate", str(folder), "hello", "--max-new-tokens", "9"]
    assert main(arguments) == 0
    expected = capsys.readouterr().out
    for path in *folder.glob("*.json"), folder / "chat_template.jinja":
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert main(arguments) == 0
    assert capsys.readouterr().out == expected


@pytest.fixture
def small_disk():
    """The system refuses to let a file pass 20 kB, as it does on a disk that is full."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def within(action):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
        try:
            return action()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return within


def test_a_write_that_fails_loses_nothing(tmp_path, small_disk, capsys):
    dense, out = saved(tiny("llama"), tmp_path / "dense"), tmp_path / "out"
    model = hf.from_pretrained(dense, fp4="mxfp4")
    for target in out, saved(tiny("mixtral"), tmp_path / "old"):
        before = files_in(tmp_path)
        assert small_disk(lambda target=target: main(["quantize", str(dense), str(target), "--overwrite"])) == 1
        cause = os.strerror(errno.EFBIG)
        assert capsys.readouterr().err.endswith(f"nibtile: {target}/model.safetensors: cannot be written: {cause}\n")
        with pytest.raises(hf.CheckpointError, match=f"^{target}: the model cannot be written: .*{cause}"):
            small_disk(lambda target=target: model.save_pretrained(target))
        assert files_in(tmp_path) == before


def test_a_full_disk_is_found_before_any_work(tmp_path, monkeypatch, capsys):
    dense, usage = saved(tiny("llama"), tmp_path / "dense"), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    assert main(["quantize", str(dense), str(tmp_path / "out")]) == 1
    assert f"nibtile: {tmp_path / 'out'}: no space left on the disk" in capsys.readouterr().err


def test_a_failure_while_files_change_places_puts_them_back(tmp_path, monkeypatch):
    model = hf.from_pretrained(saved(tiny("llama"), tmp_path), fp4="nvfp4")
    before, rename = files_in(tmp_path), Path.rename

    def failing(path, target):
        if path.name == "config.json" and "new" in path.parts:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(tmp_path)
    assert files_in(tmp_path) == before


def test_old_files_that_cannot_be_put_back_are_not_deleted(tmp_path, monkeypatch):
    model = hf.from_pretrained(saved(tiny("llama"), tmp_path), fp4="nvfp4")
    before, rename = files_in(tmp_path), Path.rename

    def failing(path, target):
        if Path(target).parent == tmp_path:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(tmp_path)
    assert files_in(*tmp_path.glob(".nibtile-partial-*/old")) == before


_DTYPES = st.sampled_from([torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64])


@given(
    st.lists(st.tuples(_DTYPES, st.lists(st.integers(0, 5), max_size=3).map(tuple)), min_size=1), st.integers(1, 300)
)
def test_shards_agree_with_the_safetensors_library(tmp_path_factory, layouts, shard_bytes):
    folder, named = tmp_path_factory.mktemp("shards"), {f"é{number}": each for number, each in enumerate(layouts)}
    tensors = {name: torch.randint(100, shape).to(dtype) for name, (dtype, shape) in named.items()}
    writer = ShardWriter(folder, named, shard_bytes)
    for name in reversed(tensors):
        writer.write(name, tensors[name])
    writer.finish()
    theirs = {name: data for path in folder.glob("*.safetensors") for name, data in load_file(path).items()}
    for name, entry in read_entries(folder).items():
        assert (entry.dtype, entry.shape, entry.offset % entry.dtype.itemsize) == (*named[name], 0)
        assert same_bits(entry.read(), tensors[name])
        assert same_bits(theirs.pop(name), tensors[name])
        if entry.shape and entry.shape[0]:
            assert same_bits(entry.read(entry.shape[0] - 1), tensors[name][-1])
    assert not theirs
