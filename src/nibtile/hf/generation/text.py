"""From a prompt to tokens, and from tokens to text as they come."""

from typing import Any

import jinja2
import torch
from torch import Tensor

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
        ids = _chat_turn(tokenizer, prompt)
    if not ids:
        raise ValueError("the prompt gives no tokens")
    return torch.tensor(ids)


def _chat_turn(tokenizer: Any, prompt: str) -> list[int]:
    def rendered(content: str) -> str:
        turn = [{"role": "user", "content": content}]
        try:
            return tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template fails, so try --raw: {error}") from error

    def tokens(text: str, is_plain: bool = False) -> list[int]:
        return tokenizer(text, add_special_tokens=False, split_special_tokens=is_plain, verbose=False).input_ids

    if tokens(prompt) == tokens(prompt, is_plain=True):
        return tokens(rendered(prompt))
    # The prompt spells a control token, and must stay text.
    before, _, after = rendered("\ue000").partition("\ue000")
    return tokens(before) + tokens(prompt, is_plain=True) + tokens(after)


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
