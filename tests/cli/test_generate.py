import re
import shlex
import sys

import pytest
import torch

import nibtile
from nibtile.cli import main
from tests.support.helpers import ROOT, best_on_the_cpu, run_python, skip_without_the_hub
from tests.support.models import add_tokenizer, edit_json, saved, tiny, transformers

FIGURES = r"(\d+) prompt tokens in [\d.]+ s; (\d+) new tokens, [\d.]+ tokens/s \((.*)\); peak memory [\d.]+ [kMG]B"


@pytest.fixture
def folder(tmp_path):
    return add_tokenizer(saved(tiny("llama", max_position_embeddings=40), tmp_path))


def generate(capsys, folder, *arguments):
    assert main(["generate", str(folder), *arguments]) == 0
    text, figures = capsys.readouterr()
    return text.removesuffix("\n"), re.search(FIGURES, figures).groups()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("flags", "prompt"), [([], "<s>Hi there</s><s>A:"), (["--raw"], "Hi there")])
def test_the_text_is_what_transformers_generates(flags, prompt, where, folder, capsys):
    options = "--fp4", "MXFP4", "--max-new-tokens", "12", "--device", where
    text, (read, made, mode) = generate(capsys, folder, "Hi there", *options, *flags)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        nibtile.hf.from_pretrained(folder, fp4="mxfp4"),
    )
    ids = torch.tensor([tokenizer(prompt).input_ids])
    expected = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert (int(read), int(made)) == (ids.shape[1], len(expected))
    on_a_cpu = "cpu, fused step" if best_on_the_cpu() == "cpu" else "cpu, eager"
    assert mode == (on_a_cpu if where == "cpu" else "cuda:0, in a CUDA graph")


@pytest.mark.gpu
@pytest.mark.slow
def test_compile_serves_only_a_family_that_takes_no_graph(folder, tmp_path_factory, capsys):
    other = add_tokenizer(saved(tiny("arcee"), tmp_path_factory.mktemp("other")))
    for each, modes in (folder, 2 * ["in a CUDA graph"]), (other, ["eager", "compiled"]):
        runs = [generate(capsys, each, "Hi", "--max-new-tokens", "8", *flags) for flags in ([], ["--compile"])]
        assert runs[0][0] == runs[1][0]
        assert [figures[2] for _, figures in runs] == [f"cuda:0, {mode}" for mode in modes]


def test_it_stops_at_an_end_token_and_at_the_end_of_the_context(folder, capsys):
    text, (read, made, _) = generate(capsys, folder, "Hi there")
    assert int(read) + int(made) == 40
    end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(text[-1])
    edit_json(folder / "generation_config.json", lambda settings: settings.update(eos_token_id=[2, end]))
    assert generate(capsys, folder, "Hi there")[0] == text[: text.index(text[-1])]


def test_a_long_prompt_goes_through_eager_attention_in_pieces(monkeypatch, tmp_path, capsys):
    folder, options = add_tokenizer(saved(tiny("gpt_oss"), tmp_path)), ("a b c d " * 5, "--max-new-tokens", "6")
    whole, lengths, forward = generate(capsys, folder, *options)[0], [], torch.nn.Embedding.forward
    monkeypatch.setattr(sys.modules["nibtile.cli.generate"], "_MOST_SCORES", 1)
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: lengths.append(ids.shape[-1]) or forward(self, ids)
    )
    assert generate(capsys, folder, *options)[0] == whole
    assert max(lengths) == 16


def test_a_seed_repeats_the_draws(folder, capsys):
    first, again, other = (generate(capsys, folder, "Hi", "--temperature", "2", "--seed", each)[0] for each in "112")
    assert first == again != other


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_extreme_sampling(where, folder, capsys):
    def text(*options):
        return generate(capsys, folder, "Hi", "--seed", "1", "--device", where, *options)[0]

    assert {text("--temperature", each) for each in ("1e-300", "1e-46", "1e-39", "1e-29")} == {text()}
    assert text("--temperature", "1", "--top-p", "1e-300") == text()
    assert text("--temperature", "1e300") == text("--temperature", "1e20") != text()


@pytest.mark.parametrize("command", ["generate --max-new-tokens", "quantize --max-tokens", "quantize --shard-mb"])
def test_a_count_past_its_limit_is_refused_at_once(command, capsys):
    name, option = command.split()
    assert main([name, "absent", "unused", option, str(10**30)]) == 2
    assert re.search(f"'{option}': .*(<=|equal to )[0-9]{{8,10}}\\b", capsys.readouterr().err)


@pytest.mark.parametrize("prompt", ["- hello", "-- a b", "--what is this", "-5", "-- raw", "a -h"])
def test_a_prompt_may_start_with_a_dash(prompt, tmp_path, monkeypatch):
    def encode(tokenizer, text, raw):
        raise LookupError(text, raw)

    monkeypatch.setattr("nibtile.hf.generation.text.encode", encode)
    with pytest.raises(LookupError) as raised:
        main(
            ["generate", str(add_tokenizer(saved(tiny("llama"), tmp_path))), prompt, "--fp4", "MXFP4", "--rule", "CEIL"]
        )
    assert raised.value.args == (prompt, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        (["a" * 50], "the prompt has 55 tokens, but the model's context holds only 40"),
        (["a", "--temperature", "nan"], "--temperature is nan"),
        (["a", "--top-p", "0"], "--top-p is 0.0"),
        (["a", "--rule", "search"], "no format to quantise to"),
        (["a", "--device", "abacus"], "--device abacus cannot be used"),
        (["a", "--device", "meta"], "--device meta cannot be used"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, folder, capsys):
    capsys.readouterr()
    assert main(["generate", str(folder), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_folder_with_no_tokenizer(tmp_path, capsys):
    assert main(["generate", str(saved(tiny("llama"), tmp_path)), "a"]) == 1
    assert "tokenizer.json: the file is missing" in capsys.readouterr().err


@pytest.mark.slow
def test_without_transformers_the_error_says_what_to_install():
    code = "import sys; sys.modules['transformers'] = None; from nibtile.cli import main; sys.stderr = sys.stdout\n"
    printed = run_python("-c", code + "assert main(['generate', 'a', 'b']) == 1")
    assert printed == 'nibtile: nibtile.hf needs transformers: in a clone, pip install ".[hf]"\n'


@pytest.mark.slow
def test_the_readmes_command_gives_real_text(capsys):
    skip_without_the_hub()
    (command,) = re.findall(r"bin/nibtile (generate .*)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert "--fp4 nvfp4" in command
    assert main(shlex.split(command)) == 0
    text, figures = capsys.readouterr()
    assert "Paris" in text
    assert re.search(FIGURES, figures)
