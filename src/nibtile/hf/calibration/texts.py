"""From a user's texts and chats to rows of tokens."""

import json
import os
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibtile.checkpoint.errors import fault, naming
from nibtile.checkpoint.folder import text_of
from nibtile.hf.generation.text import chat_tokens, leading_tokens, plain_tokens

LEAST_TOKENS = 1024
LEAST_ROWS = 16
_LARGEST_FILE = 2**28
_PIECE = re.compile(r".{1,2048}.{0,512}?(?:\n|\Z)|.{1,2048}", re.DOTALL)  # of a long text, to a line's end if it can
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's


class Document(NamedTuple):
    place: str  # for an error's message
    content: str | list[dict[str, Any]]  # a text, or a chat's messages


def read_documents(path: Path) -> list[Document]:
    with naming(path, "cannot be read"), path.open("rb") as file:  # once, since it may be a pipe
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise fault(path, f"is larger than the limit of {_LARGEST_FILE >> 20} MiB; give a part of it")
    if (text := text_of(data)) is None or "\0" in text:
        raise fault(path, "cannot be read as UTF-8 text")
    suffix, lines = path.suffix.lower(), text.split("\n")
    if suffix == ".json" and (whole := _json_of(text)) is not None:
        is_one = not isinstance(whole, list) or _is_chat(whole)
        return documents_of([whole] if is_one else whole, f"{path}: item")
    first = next((line for line in lines if line.strip()), "")
    if suffix not in (".json", ".jsonl", ".ndjson") and (suffix or not isinstance(_json_of(first), (dict, list))):
        return [Document(os.fspath(path), text)]
    numbered = ((f"{path}: line {number}", line) for number, line in enumerate(lines, 1) if line.strip())
    return [_document(place, _json_of(line)) for place, line in numbered]


def documents_of(records: Iterable[Any], place: str) -> list[Document]:
    return [_document(f"{place} {number}", each) for number, each in enumerate(records, 1)]


def _json_of(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_chat(record: Any) -> bool:
    return isinstance(record, list) and all(
        isinstance(each, dict) and ("role" in each or each.keys() >= {"from", "value"}) for each in record
    )


def _document(place: str, record: Any) -> Document:
    if isinstance(record, dict):
        record = next(
            (record[key] for key in ("messages", "conversations", "text") if record.get(key) is not None), None
        )
    if isinstance(record, str):
        return Document(place, record)
    if not _is_chat(record):
        raise ValueError(f'{place} is not valid: it must be JSON with "messages" or "text", such as {{"text": "Hi"}}')
    turns = [
        each if "role" in each else {"role": _ROLES.get(str(each["from"]), each["from"]), "content": each["value"]}
        for each in record
    ]
    return Document(place, turns)


def _pieces(documents: Iterable[Document]) -> Iterator[Document]:
    for each in documents:
        if isinstance(each.content, str):
            yield from (Document(each.place, piece) for piece in _PIECE.findall(each.content))
        elif each.content:
            yield each


def rows_of(documents: Iterable[Document], tokenizer: Any, count: int, window: int, seed: int, place: str) -> Tensor:
    """`[rows, at most window]`, with up to `count` tokens drawn from all over the documents."""
    pieces, tokenized, total = list(_pieces(documents)), list[tuple[list[int], bool]](), 0
    random.Random(seed).shuffle(pieces)
    for piece in pieces:
        is_chat = not isinstance(piece.content, str)
        try:
            ids = chat_tokens(tokenizer, piece.content) if is_chat else plain_tokens(tokenizer, piece.content)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{piece.place} cannot be turned into tokens: {error}") from error
        tokenized.append((ids, is_chat))
        if (total := total + len(ids)) >= count:
            break
    if total < LEAST_TOKENS:
        raise ValueError(f"{place} holds {total:,} tokens, but calibration needs at least {LEAST_TOKENS:,}")

    window, lead = min(window, min(total, count) // LEAST_ROWS), leading_tokens(tokenizer)
    rows: list[list[int]] = [[]]
    for ids, is_chat in tokenized:
        for place_in_piece, token in enumerate(ids):
            if len(rows[-1]) == window:
                rows.append([])
            if not rows[-1] and not (is_chat and place_in_piece == 0):  # a template leads its chat
                rows[-1] += lead
            rows[-1].append(token)
    return torch.tensor([row for row in rows if len(row) == window][: count // window], device="cpu")
