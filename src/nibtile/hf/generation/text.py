"""From a prompt to tokens, and from tokens to text as they come."""

import contextlib
import re
from typing import Any

import jinja2
import torch
from torch import Tensor

_MARK = "\ue000"  # a character for private use
_LOOK_BACK = 8  # tokens before the new ones, on which their spaces may depend


def encode(tokenizer: Any, prompt: str, raw: bool) -> Tensor:
    """A prompt is the user's turn of a chat, if the tokenizer has a template."""
    if not prompt:
        raise ValueError("the prompt is empty")
    if any("\ud800" <= each <= "\udfff" for each in prompt):
        raise ValueError("the prompt is not valid text in this system's encoding")
    if raw or not tokenizer.chat_template:
        ids = tokenizer(prompt, verbose=False).input_ids
    else:
        ids = chat_tokens(tokenizer, [{"role": "user", "content": prompt}], is_open=True)
    if not ids:
        raise ValueError("the prompt gives no tokens")
    return torch.tensor(ids)


def plain_tokens(tokenizer: Any, text: Any) -> list[int]:
    """The spelling of a control token stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


def _marked_up_tokens(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False).input_ids


def leading_tokens(tokenizer: Any) -> list[int]:
    """What the model expects before any text."""
    return [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]


def _rendered(tokenizer: Any, messages: Any, is_open: bool) -> str:
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=is_open, tokenize=False)
    except jinja2.TemplateError as error:
        raise ValueError(f"the model's chat template fails{', so try --raw' if is_open else ''}: {error}") from error


def chat_tokens(tokenizer: Any, messages: Any, is_open: bool = False) -> list[int]:
    """Control tokens come only from the template. An open chat ends where the model's answer starts."""
    aside: list[str] = []  # the strings that spell one, each of which leaves a mark

    def guarded(value: Any) -> Any:
        if isinstance(value, (dict, list)):
            return {key: guarded(value[key]) for key in value} if isinstance(value, dict) else [*map(guarded, value)]
        if not isinstance(value, str):
            return value
        if _MARK not in value and plain_tokens(tokenizer, value) == _marked_up_tokens(tokenizer, value):
            return value
        aside.append(value)
        return f"{_MARK}{len(aside) - 1}{_MARK}"

    parts, ids = re.split(rf"{_MARK}(\d+){_MARK}", _rendered(tokenizer, guarded(messages), is_open)), []
    for at, part in enumerate(parts):
        ids += plain_tokens(tokenizer, aside[int(part)]) if at % 2 else _marked_up_tokens(tokenizer, part)
    return ids


def chat_opening(tokenizer: Any) -> list[int]:
    """All that comes before a user's first word. It is empty if there is no template that works."""
    with contextlib.suppress(TypeError, ValueError):
        chat = _rendered(tokenizer, [{"role": "user", "content": _MARK}], False)
        return _marked_up_tokens(tokenizer, chat.partition(_MARK)[0])
    return []


def room_after(model: Any, prompt: Tensor, wanted: int) -> int:
    """How many of the wanted tokens fit in the model's context."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"the model is a {type(model).__name__}, but must be a causal language model")
    if prompt.max() >= (known := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"the tokenizer gives the token {int(prompt.max())}, but the model knows only {known}")
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest is not None and len(prompt) >= longest:
        raise ValueError(f"the prompt has {len(prompt):,} tokens, but the model's context holds only {longest:,}")
    return wanted if longest is None else min(wanted, longest - len(prompt))


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}


class Pieces:
    """One string for each token. A character that spans tokens comes with its last one."""

    def __init__(self, tokenizer: Any, prompt: Tensor, ends: set[int]) -> None:
        self._tokenizer, self._ends = tokenizer, ends
        self._context: list[int] = prompt[-_LOOK_BACK:].tolist()
        self._waiting: list[int] = []

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int) -> str:
        context, is_end = self._context, token in self._ends
        self._waiting = waiting = self._waiting + ([] if is_end else [token])
        piece = self._decoded(context + waiting)[len(self._decoded(context)) :]
        if piece.endswith("\ufffd") and not is_end and len(waiting) < _LOOK_BACK:
            return ""
        self._context, self._waiting = (context + waiting if len(context) < _LOOK_BACK or not piece else waiting), []
        return piece
