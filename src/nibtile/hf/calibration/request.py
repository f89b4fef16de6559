"""What a user asks of calibration: checked at once, and run when all else is ready."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from nibtile.hf.calibration import texts
from nibtile.hf.calibration.fitting import Errors
from nibtile.hf.calibration.rounding import Keep
from nibtile.hf.calibration.walking import Walk
from nibtile.hf.calibration.writing import write_rows
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.source import load_tokenizer
from nibtile.runtime.integers import tile_for

Text = bool | str | os.PathLike[str] | Iterable[Any] | None
MOST_TOKENS = 2**20
_WINDOW, _WRITTEN_WINDOW = 512, 256  # tokens a row. Writing takes a step for each.


class Calibration:
    """`text` is True for the model's own, a file's path, or texts and chats."""

    def __init__(self, plan: Plan, text: Text, tokens: int | None, seed: int, trusted: bool) -> None:
        model, config = plan.source.skeleton, plan.source.config.get_text_config()
        if not model.can_generate() or plan.source.config.is_encoder_decoder:
            raise ValueError(f"calibration needs a causal language model, and this is a {type(model).__name__}")
        if not any(plan.rounds(each) for layer in plan.layers.values() for each in layer):
            raise ValueError(
                "calibration is asked for, but there is no layer to quantise: those in FP4 stay as they are"
            )
        if tokens is None:  # a Hessian needs more of them the wider it is
            tokens = tile_for(32 * model.get_input_embeddings().embedding_dim, 2**15, 2**17)
        if not isinstance(tokens, int) or not texts.LEAST_TOKENS <= tokens <= MOST_TOKENS:
            limits = f"from {texts.LEAST_TOKENS:,} to {MOST_TOKENS:,}"
            raise ValueError(f"calibration_tokens is {tokens!r}, but must be an integer {limits}")
        if not isinstance(seed, int):
            raise TypeError(f"calibration_seed is {seed!r}, but must be an integer")
        self._plan, self._seed, self._tokenizer = plan, seed % 2**64, load_tokenizer(plan.source.folder, trusted)
        longest = (getattr(config, "max_position_embeddings", None) or 2 * _WINDOW) // 2  # some start past position 0
        self._window = min(_WRITTEN_WINDOW if text is True else _WINDOW, longest, tokens // texts.LEAST_ROWS)
        self._tokens, self.rows = tokens, None if text is True else self._read(text, tokens)

    def _read(self, text: Text, tokens: int) -> torch.Tensor:
        if isinstance(text, (str, os.PathLike)):
            documents, place = texts.read_documents(Path(text)), os.fspath(text)
        elif isinstance(text, Iterable) and not isinstance(text, (bytes, Mapping)):
            documents, place = texts.documents_of(text, "calibration: item"), "calibration"
        else:
            raise TypeError(f"calibration is a {type(text).__name__}, but must be True, a path, or texts and chats")
        rows = texts.rows_of(documents, self._tokenizer, tokens, self._window, self._seed, place)
        if rows.max() >= (known := self._plan.source.skeleton.get_input_embeddings().num_embeddings):
            raise ValueError(f"the tokenizer gives the token {int(rows.max())}, but the model knows only {known}")
        return rows

    def run(self, device: torch.device, keep: Keep) -> dict[str, Errors]:
        """`keep` gets each calibrated weight, and the plan their inputs' ranges. Returns the errors, by matrix."""
        # A default device is a torch function mode, which keeps every call off its fast path.
        on_the_host = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with torch.autocast(device.type, enabled=False), on_the_host:
            if self.rows is None:
                count = self._tokens // self._window
                self.rows = write_rows(self._plan, self._tokenizer, count, self._window, self._seed, device)
            walk = Walk(self._plan, device, keep)
            walk.run(self.rows)
        self._plan.largest_inputs |= walk.rounder.largest_inputs
        return walk.rounder.errors
