"""Text that the model writes itself, in FP4 without calibration, which takes a quarter of the memory."""

import gc
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig

from nibtile.hf.fp4.building import load
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.quantizer import Request
from nibtile.hf.generation.cpu.forward import MOST_ROWS
from nibtile.hf.generation.text import chat_opening, leading_tokens
from nibtile.hf.layers import switching

_GPU_BATCH = 64
_CHATS = 4  # one row in so many is a chat, of which the model writes both sides


def write_rows(plan: Plan, tokenizer: Any, rows: int, window: int, seed: int, device: torch.device) -> Tensor:
    """`[rows, window]`, in a random order."""
    try:
        return _write_on(device, plan, tokenizer, rows, window, seed)
    except torch.OutOfMemoryError:
        if device.type == "cpu":
            raise
    finally:
        gc.collect()  # an accelerated model refers to itself
    warnings.warn(
        f"the model does not fit {device} in FP4, so the CPU writes its text. A file is quicker.", stacklevel=2
    )
    gc.collect()
    return write_rows(plan, tokenizer, rows, window, seed, torch.device("cpu"))


def _write_on(device: torch.device, plan: Plan, tokenizer: Any, rows: int, window: int, seed: int) -> Tensor:
    plan, draws = replace(plan, recipe=plan.recipe._replace(activations=None)), torch.Generator().manual_seed(seed)
    model = load(plan, plan.dense_weights(), Request(plan), {"device_map": device})
    switching.accelerate(model)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)  # and no token ends a row
    prompts = _prompts(tokenizer, model.get_input_embeddings().num_embeddings, rows, window, draws)
    written, size = [], MOST_ROWS if device.type == "cpu" else _GPU_BATCH
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        tqdm(total=rows * window, desc="writing text", unit="token", unit_scale=True, leave=False) as progress,
    ):
        _seed(device, seed)
        for ids in (batch.to(device) for each in prompts for batch in each.split(size)):
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": window - ids.shape[1]}
            written.append(model.generate(ids, **options).cpu())
            progress.update(written[-1].numel())
    return torch.cat(written)[torch.randperm(rows, generator=draws, device="cpu")]


def _prompts(tokenizer: Any, known: int, rows: int, window: int, draws: torch.Generator) -> list[Tensor]:
    """Any one token of the vocabulary, which leads to all kinds of text; and the opening of a user's turn."""
    opening, special = chat_opening(tokenizer), {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    chats = rows // _CHATS if 0 < len(opening) <= window // 2 and max(opening) < known else 0
    ordinary = [each for each in range(min(known, len(tokenizer))) if each not in special]
    firsts = torch.randint(len(ordinary), (rows - chats,), generator=draws, device="cpu").tolist()
    lead = leading_tokens(tokenizer)
    return [torch.tensor(each) for each in ([[*lead, ordinary[at]] for at in firsts], [opening] * chats) if each]


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would seed every other device too."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)
