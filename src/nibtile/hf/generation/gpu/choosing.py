"""From logits to tokens, and when each row ends. What the kernels do not know runs as transformers would run it."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinPLogitsWarper,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from nibtile.hf.generation.gpu.arena import Arena
from nibtile.layers.triton import sampling
from nibtile.layers.triton.sampling import INVALID, UNFINISHED, Cut


def split_warpers(processors: list[Any]) -> tuple[list[Any], float, Cut | None]:
    """Those before the last few that the kernels can apply, and those few's temperature and cut."""
    rest, settings = list(processors), {}
    for kind, name in (MinPLogitsWarper, "min_p"), (TopPLogitsWarper, "top_p"), (TopKLogitsWarper, "top_k"):
        if rest and type(rest[-1]) is kind and rest[-1].filter_value == -math.inf and rest[-1].min_tokens_to_keep == 1:
            settings[name] = getattr(rest.pop(), name)
    if settings and settings.get("top_k", math.inf) > sampling.MOST_TOP_K:
        return list(processors), 1.0, None
    temperature = rest.pop().temperature if rest and type(rest[-1]) is TemperatureLogitsWarper else 1.0
    return rest, temperature, Cut(**settings) if settings else None


class Chooser:
    """Nothing here waits for the GPU but `outcome`, and any processor or criterion that does so itself.

    Attributes:
        tokens: the last ones chosen, where the step reads them.
        sequences, scores, logits: as `generate` returns them.
    """

    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, arena: Arena) -> None:
        self.sequences, self._draws, batch = input_ids, config.do_sample, len(input_ids)
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        self._processors, self._temperature, self._cut = processors, 1.0, None
        if self._draws and self.scores is None and type(processors) is LogitsProcessorList:
            rest, self._temperature, self._cut = split_warpers(processors)
            self._processors = LogitsProcessorList(rest)

        self._longest = min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=math.inf)
        self._criteria = StoppingCriteriaList(each for each in criteria if not _is_known(each))
        ends = [each.eos_token_id.flatten().to(arena.device) for each in criteria if type(each) is EosTokenCriteria]
        pads = any(hasattr(each, "eos_token_id") for each in criteria)  # the rows that have finished
        self._ends = torch.cat([torch.full((int(pads),), -1, device=arena.device), *ends]).long()
        self._pad = int(config._pad_token_tensor) if pads else 0

        self._state = arena.view("tokens and flags", (2, batch), torch.int64).fill_(UNFINISHED)
        self._counters, self.tokens = arena.view("arrivals", (batch,), torch.int32).zero_(), self._state[0]
        is_cuda = arena.device.type == "cuda"
        self._on_host = torch.empty(2, batch, dtype=torch.int64, device="cpu", pin_memory=is_cuda)
        self._copied = torch.cuda.Event() if is_cuda else None

    @property
    def is_full(self) -> bool:
        return self.sequences.shape[1] >= self._longest

    def choose(self, logits: Tensor) -> None:
        """`logits` are float32 `[B, vocabulary]`, and the next step may overwrite them."""
        device, where = logits.device, self.sequences.device
        if self._processors or self.scores is not None or self.logits is not None:
            raw = logits.to(where, copy=True)
            logits = self._processors(self.sequences, raw)
            self.scores = None if self.scores is None else (*self.scores, logits)
            self.logits = None if self.logits is None else (*self.logits, raw)
        scores, noise, cuts = logits.to(device, torch.float32).contiguous(), None, None
        if self._draws:
            noise = torch.empty_like(scores, device=where).exponential_().to(device)
        if self._cut is not None:
            cuts = sampling.least_scores(scores, self._counters, self._temperature, *self._cut)
        sampling.choose(scores, noise, cuts, self._temperature, self._ends, self._pad, self._counters, self._state)
        self.sequences = torch.cat([self.sequences, self.tokens[:, None].to(where)], 1)
        if self._criteria:
            flags = self._state[1]
            flags.masked_fill_(self._criteria(self.sequences, self.scores).to(device) & (flags == UNFINISHED), 0)
        self._on_host.copy_(self._state, non_blocking=True)
        if self._copied is not None:
            self._copied.record()

    def outcome(self) -> tuple[Tensor, bool]:
        """The last tokens on the CPU, and whether every row has ended."""
        if self._copied is not None:
            self._copied.synchronize()
        flags = self._on_host[1].tolist()
        if INVALID in flags:
            raise RuntimeError("no token can be drawn: a row's scores hold NaN or inf, or are all -inf")
        return self._on_host[0].clone(), self.is_full or UNFINISHED not in flags


def _is_known(criterion: Any) -> bool:
    """A length past the model's context is left to its criterion, which warns there."""
    if type(criterion) is MaxLengthCriteria:
        return criterion.max_length <= (criterion.max_position_embeddings or math.inf)
    return type(criterion) is EosTokenCriteria
