"""Tiny models and texts to calibrate with."""

import random

import torch

from tests.support.models import add_tokenizer, saved, tiny


def prose(characters, seed=0):
    """Of a few short words, so that a layer's inputs have a pattern. A character is a token."""
    words, draws = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "ate"], random.Random(seed)
    return " ".join(draws.choices(words, k=characters))[:characters]


def tokens_of_prose(rows, seed, device="cpu"):
    return torch.tensor([ord(each) - 29 for each in prose(rows * 32, seed)], device=device).view(rows, 32)


def dense_folder(folder, kind="llama", dtype=torch.float32, edit=lambda model: None, **changes):
    with torch.no_grad():
        edit(stock := tiny(kind, dtype, **changes))
    return add_tokenizer(saved(stock, folder))
