import codecs
import json
import math
import os
import re
import signal
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file as read_shard

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.checkpoint.shards import Entry, ShardWriter
from nibtile.cli import main
from nibtile.hf.fp4.quality import read_tokens
from tests.hf.test_loading import CHECKPOINTS, assert_same_state, published_gpt_oss
from tests.support.models import add_tokenizer, edit_tensors, logits_of, saved, tensors_in, tiny, transformers

hf = nibtile.hf


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


@pytest.mark.parametrize(
    ("kind", "format", "rule"),
    [
        ("llama", "NVFP4", "search"),
        ("mixtral", "mxfp4", "rceil"),
        ("gpt_oss", "nvfp4", "nearest"),
        ("deepseek_v3", "nvfp4", "nearest"),
        ("olmo_hybrid", "mxfp4", "even"),
        ("mistral4", "nvfp4", "nearest"),
    ],
)
@pytest.mark.filterwarnings("ignore:some layers are not FP4")
def test_it_writes_what_loading_would_make(kind, format, rule, tmp_path):
    dense, out = saved(tiny(kind), tmp_path / "dense"), tmp_path / "deep" / "out"
    assert quantize(dense, out, "--fp4", format, "--rule", rule) == 0
    loaded = hf.from_pretrained(dense, fp4=format, rule=rule)
    assert_same_state(hf.from_pretrained(out), loaded)
    assert tensors_in(out).keys() == tensors_in(saved(loaded, tmp_path / "saved")).keys()


def test_fp4_layers_are_copied_as_they_are(tmp_path, capsys):
    for source in published_gpt_oss(tmp_path / "gpt"), CHECKPOINTS / "quark_mxfp4_experts":
        assert quantize(source, tmp_path / "out", "--overwrite") == 0
        assert "mlp.experts       mxfp4   kept as it was" in capsys.readouterr().out
        assert_same_state(hf.from_pretrained(tmp_path / "out"), hf.from_pretrained(source, fp4="nvfp4"))


def test_shards_side_files_and_unused_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    dense, out = (
        add_tokenizer(saved(tiny("llama", torch.bfloat16, vocab_size=9000), tmp_path / "dense")),
        tmp_path / "out",
    )
    extra = torch.randn(32, 32)
    edit_tensors(dense, lambda tensors: tensors.update({"mtp.fc.weight": extra}))
    (dense / "notes.txt").write_text("not part of the model")
    assert quantize(dense, out, "--shard-mb", 1) == 0
    copied = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"}
    assert {path.name for path in out.iterdir() if not path.name.startswith("model")} == copied | {"config.json"}
    assert all((out / name).read_bytes() == (dense / name).read_bytes() for name in copied)
    shards = list(out.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert all(len(read_shard(each)) == 1 for each in shards if each.stat().st_size > 10**6)
    assert same_bits(tensors_in(out)["mtp.fc.weight"], extra)
    assert "mtp.fc" in json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert relative_error(logits_of(theirs), logits_of(hf.from_pretrained(out))) < 0.05


def test_the_report(tmp_path, capsys):
    stock, text = (
        tiny("llama", intermediate_size=40, max_position_embeddings=64),
        "It was a dark and stormy night.\n" * 5,
    )
    dense = add_tokenizer(saved(stock, tmp_path / "dense"))
    (tmp_path / "text").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert quantize(dense, tmp_path / "out", "--text", tmp_path / "text", "--max-tokens", 100, "--device", "CPU") == 0
    printed, progress = capsys.readouterr()
    assert "quantising:" in progress
    assert "left model.layers.*.mlp.down_proj (2): its width, 40, is no multiple" in printed

    model, name = hf.from_pretrained(tmp_path / "out"), "model.layers.1.self_attn.k_proj"
    error = relative_error(fp4.unpack(model.get_submodule(name).weight).dequantize(), stock.get_submodule(name).weight)
    assert f"{name}  nvfp4   {error:.2%}" in printed
    sizes = [sum(each.nbytes for each in tensors_in(folder).values()) / 1e3 for folder in (dense, tmp_path / "out")]
    assert [*map(float, re.search(r"out: (\S+) kB -> (\S+) kB", printed).groups())] == pytest.approx(sizes, rel=0.03)

    windows = torch.tensor(transformers.AutoTokenizer.from_pretrained(dense)(text).input_ids[:100]).split(64)
    targets = torch.cat([each[1:] for each in windows])
    exact, rounded = (
        torch.cat([logits_of(each, input_ids=ids[None])[0, :-1] for ids in windows]).log_softmax(1)
        for each in (stock, model)
    )
    expected = [98, (exact.exp() * (exact - rounded)).sum(1).mean().item()]
    expected += [math.exp(torch.nn.functional.nll_loss(each, targets)) for each in (exact, rounded)]
    found = re.search(r"On (\d+) tokens .* divergence (\S+) nats .* perplexity (\S+) -> (\S+),", printed).groups()
    assert [*map(float, found)] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("lead", range(7))
def test_text_from_a_pipe_is_read_from_its_start(encoding, lead, tmp_path):
    tokenizer, text = (
        transformers.AutoTokenizer.from_pretrained(add_tokenizer(tmp_path)),
        "a" * lead + "€𝄞" * 2500,  # the read ends at each place inside a character
    )
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(text.encode(encoding))
        assert read_tokens(Path(f"/dev/fd/{reader}"), tokenizer, 60).tolist() == tokenizer(text).input_ids[:60]


def test_at_most_the_largest_tensor_is_held(tmp_path, monkeypatch):
    dense, alive, held = (
        saved(tiny("mixtral", intermediate_size=96), tmp_path / "dense"),
        weakref.WeakValueDictionary(),
        [],
    )

    def read(entry, index=None, read=Entry.read):
        values = read(entry, index)
        alive[id(values)] = values
        held.append(sum(each.nbytes for each in alive.values()))
        return values

    monkeypatch.setattr(Entry, "read", read)
    assert quantize(dense, tmp_path / "out") == 0
    assert max(held) == max(each.nbytes for each in tensors_in(dense).values())


def test_it_overwrites_only_when_asked_and_only_the_model(tmp_path, capsys):
    dense, out = saved(tiny("llama"), tmp_path / "dense"), add_tokenizer(saved(tiny("mixtral"), tmp_path / "out"))
    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for arguments, cause in ([out], "is not empty"), ([dense, "--overwrite"], "being read"), ([__file__], "is a file"):
        assert quantize(dense, *arguments) == 1
        assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before
    assert quantize(dense, out, "--overwrite") == 0
    assert {path.name for path in out.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    }


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(stop, tmp_path, monkeypatch, capsys):
    dense, write, seen = saved(tiny("llama"), tmp_path / "dense"), ShardWriter.write, []

    def interrupted(writer, name, tensor):
        write(writer, name, tensor)
        if "layers.1" in name:  # were the process killed here, what stays could not be taken for a model
            seen.extend(path.name for path in tmp_path.rglob("*") if "dense" not in path.relative_to(tmp_path).parts)
            signal.raise_signal(stop)

    monkeypatch.setattr(ShardWriter, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        assert quantize(dense, tmp_path / "out") == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert capsys.readouterr().err.endswith("nibtile: interrupted\n")
    assert "model.safetensors" in seen
    assert "config.json" not in seen
    assert list(tmp_path.iterdir()) == [dense]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (b"", "holds 0 tokens"), (b"caf\xe9 au lait", "cannot be read as UTF-8")],
)
def test_a_bad_text_stops_it_at_the_start(data, cause, tmp_path, capsys):
    dense, text = add_tokenizer(saved(tiny("llama"), tmp_path / "dense")), tmp_path / "text"
    if data is not None:
        text.write_bytes(data)
    assert quantize(dense, tmp_path / "out", "--text", text) == 1
    assert re.search(f"nibtile: {text}: .*{cause}", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_a_model_with_nothing_to_quantise(tmp_path, capsys):
    config = transformers.GPT2Config(n_embd=10, n_layer=1, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0)
    assert quantize(saved(transformers.GPT2LMHeadModel(config), tmp_path / "dense"), tmp_path / "out") == 1
    assert (
        "no layer that can be nvfp4: transformer.h.0.attn.c_attn stays dense, as its width, 10"
        in capsys.readouterr().err
    )
