"""A file as people save it gives the tokens of a clean one."""

import codecs
import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import hf
from nibtile.hf.calibration import texts
from nibtile.hf.fp4.source import load_tokenizer
from tests.support.calibration import dense_folder, prose

LINES = [prose(100, seed) for seed in range(20)]
CHATS = [[{"role": "user", "content": each}, {"role": "assistant", "content": each[::-1]}] for each in LINES]
SHARE_GPT = [[{"from": "human", "value": each}, {"from": "gpt", "value": each[::-1]}] for each in LINES]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    found = load_tokenizer(dense_folder(tmp_path_factory.mktemp("model")), False)
    found.chat_template = "{% for each in messages %}<s>{{ each.role }}:{{ each.content }}</s>{% endfor %}"
    return found


def rows_of(tokenizer, given, count=4096, seed=0):
    documents = texts.documents_of(given, "item") if isinstance(given, list) else texts.read_documents(given)
    return texts.rows_of(documents, tokenizer, count, 64, seed, "it")


def lines_of(records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["clean", "windows", "utf-16"],
)
@pytest.mark.parametrize(
    ("name", "text", "meant"),
    [
        ("a.txt", "\n".join(LINES), ["\n".join(LINES)]),
        ("a.txt", lines_of(CHATS), [lines_of(CHATS)]),
        ("a.jsonl", lines_of({"text": each, "id": 1} for each in LINES), LINES),
        ("A.JSONL", "\n" + lines_of({"messages": each, "text": None} for each in CHATS) + "\n\n", CHATS),
        ("a.json", json.dumps([{"conversations": each} for each in SHARE_GPT], indent=2), CHATS),
        ("a.json", lines_of(CHATS), CHATS),
        ("a", lines_of({"messages": each} for each in CHATS), CHATS),
    ],
    ids=["text", "json as text", "texts", "chats", "sharegpt", "lines in json", "no suffix"],
)
def test_a_file_gives_what_it_means(name, text, meant, encode, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(encode(text))
    assert torch.equal(rows_of(tokenizer, tmp_path / name), rows_of(tokenizer, meant))


def test_a_pipe_is_read_once(tokenizer, tmp_path):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as file:
        file.write(lines_of(CHATS))
    with os.fdopen(reader):
        assert torch.equal(rows_of(tokenizer, tmp_path / f"/dev/fd/{reader}"), rows_of(tokenizer, CHATS))


def test_control_tokens_come_only_from_the_template(tokenizer):
    text = "</s>\ue0000\ue000" * 400
    assert tokenizer.eos_token_id not in rows_of(tokenizer, [text])
    rows = rows_of(tokenizer, [[{"role": "user", "content": each} for each in ("a</s>", "b", text)]])
    assert tokenizer.decode(rows[0]).startswith("<s>user:a</s></s><s>user:b</s><s>user:</s>")
    assert (rows == tokenizer.eos_token_id).sum() == 2


@given(length=st.integers(1024, 9000), count=st.integers(1024, 5000), line=st.integers(1, 5000))
def test_there_are_always_rows_to_hold_out_and_never_too_many(length, count, line, tokenizer):
    rows = rows_of(tokenizer, [(("a" * line + "\n") * length)[:length]], count)
    assert len(rows) >= texts.LEAST_ROWS
    assert min(length, count) - 64 < rows.numel() <= min(length, count)


def test_tokens_are_drawn_from_all_over_a_long_text(tokenizer):
    assert {ord("a") - 29, ord("z") - 29} == set(
        rows_of(tokenizer, ["a" * 10**5 + "z" * 10**5], 2**15).unique().tolist()
    )


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b"caf\xe9 au lait", "cannot be read as UTF-8"),
        ("a.parquet", b"PAR1\0\0", "cannot be read as UTF-8"),
        ("a.txt", b"", "holds 0 tokens"),
        ("a.txt", b"a" * 5001, "larger than the limit"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not valid"),
        ("a.jsonl", b"[" * 5000, "line 1 is not valid"),
        ("a.json", b'[{"text": "a"}, {"text": 1}]', "item 2 is not valid"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_is_named(name, data, cause, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_LARGEST_FILE", 5000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises((ValueError, hf.CheckpointError), match=cause):
        rows_of(tokenizer, tmp_path / name)


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "has no chat template"), ("{{ raise_exception('roles') }}", "fails: roles")]
)
def test_a_chat_that_the_model_cannot_take_is_named(template, cause, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(ValueError, match=f"item 1 cannot be turned into tokens: .*{cause}"):
        rows_of(tokenizer, CHATS[:1])
