"""How far a quantised model's predictions are from the original's, on a text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from nibtile.checkpoint.errors import fault, naming
from nibtile.checkpoint.folder import text_of
from nibtile.hf.generation.text import plain_tokens

WINDOW = 1024
_CHARACTERS_PER_TOKEN = 32  # far more than text has; it bounds how much of a large file is read


@dataclass(frozen=True)
class Quality:
    tokens: int  # that were predicted
    kl_divergence: float  # of the quantised model from the original, in nats a token
    perplexity: float
    original_perplexity: float
    same_top_token: float


def read_tokens(path: Path, tokenizer: Any, most: int) -> Tensor:
    """The file's first `most` tokens."""
    characters = most * _CHARACTERS_PER_TOKEN
    with naming(path, "cannot be read"), path.open("rb") as file:  # once, since it may be a pipe
        data = file.read(4 * characters + 4)
    # The read may have ended inside a character.
    texts = (text_of(data[: 4 * characters + end]) for end in range(4, 0, -1))
    if (text := next((each[:characters] for each in texts if each is not None), None)) is None:
        raise fault(path, "cannot be read as UTF-8 text")
    tokens = plain_tokens(tokenizer, text)[:most]
    if len(tokens) < 2:
        raise fault(path, f"holds {len(tokens)} tokens, but must hold at least 2")
    return torch.tensor(tokens)


def compare(original: Any, quantized: Any, tokens: Tensor, start: list[int]) -> Quality:
    """In separate windows, each led by `start`, the tokens that the model expects before any text."""
    longest = getattr(original.config.get_text_config(), "max_position_embeddings", None) or WINDOW
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for window in tqdm(tokens.split(min(WINDOW, longest) - len(start)), desc="comparing", unit="window", leave=False):
        ids = torch.cat([window.new_tensor(start), window])
        if len(ids) < 2:
            continue
        with torch.no_grad():
            logits = [each(ids[None].to(each.device), use_cache=False).logits[0, :-1] for each in (original, quantized)]
        for *parts, targets in zip(logits[0].split(128), logits[1].split(128), ids[1:, None].split(128), strict=True):
            exact, rounded = (part.to(parts[0].device).float().log_softmax(1) for part in parts)
            losses = (-each.gather(1, targets.to(each.device)).sum() for each in (rounded, exact))
            divergence = (exact.exp() * (exact - rounded)).nansum()
            sums += torch.stack([divergence, *losses, (exact.argmax(1) == rounded.argmax(1)).sum()]).cpu()
        count += len(ids) - 1
    means = sums / count
    perplexity, original_perplexity = means[1:3].exp().tolist()
    return Quality(count, means[0].item(), perplexity, original_perplexity, means[3].item())
