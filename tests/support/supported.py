"""The table of docs/supported.md. `python -m tests.support.supported` writes it, and the tests hold each row."""

import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch

from nibtile import hf
from tests.support import every_model, published
from tests.support.helpers import ROOT
from tests.support.models import saved

PAGE, VERSION = ROOT / "docs" / "supported.md", "5.27"
_USUAL = "output layer|chooses experts|delta rule's gates|MLA multiplies|outside the language model"
_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end -->)", re.DOTALL)


def verdict(stock, model):
    """By the share of its layers' matrices that is packed."""
    ends = {id(each.weight) for each in stock.modules() if isinstance(each, torch.nn.Embedding)}
    ends.add(id(getattr(stock.get_output_embeddings(), "weight", None)))
    stack = stock.base_model if isinstance(stock.get_decoder(), torch.nn.Linear) else stock.get_decoder()
    inside = {id(each) for each in stack.parameters() if each.ndim > 1} - ends
    sizes = {name: each.numel() for name, each in stock.named_parameters() if id(each) in inside}
    packed = {name for name in sizes for layer in model.fp4_report.changed if name.startswith(f"{layer}.")}
    share = sum(sizes[name] for name in packed) / sum(sizes.values())
    reasons = defaultdict(set)
    for name, reason in model.fp4_report.left.items():
        if not re.search(_USUAL, reason):
            reasons[reason].add(re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2])
    notes = [f"{', '.join(f'`{each}`' for each in sorted(names))}: {why}" for why, names in sorted(reasons.items())]
    if not notes and share < 2 / 3:
        notes = ["matrices that are in no linear layer"]
    has_dense_experts = any(name.endswith(".experts") for name in model.fp4_report.left)  # most of a real model
    return "yes" if share >= 2 / 3 and not has_dense_experts else "partly" if share >= 0.2 else "hardly", "; ".join(
        notes
    )


def formats_of(model):
    return "stays " + " and ".join(sorted({each.upper() for each in model.fp4_report.changed.values()})), ""


def recorded(name):
    """Its row's other cells."""
    rows = [line[2:-2].split(" | ") for line in _TABLE.search(PAGE.read_text(encoding="utf-8"))[0].splitlines()]
    return next((tuple(map(str.strip, row[1:])) for row in rows if f"`{name}`" in row[0]), None)


def _write():
    rows = defaultdict(list)
    for name in published.CHECKPOINTS:
        with tempfile.TemporaryDirectory() as room:
            rows[formats_of(hf.from_pretrained(published.write(name, Path(room))[1]))].append(name)
    for kind in every_model.KINDS:
        if kind in every_model.NOT_BUILT:
            rows["not tried", every_model.NOT_BUILT[kind]].append(kind)
            continue
        with tempfile.TemporaryDirectory() as room:
            stock = every_model.tiny_model(kind)
            rows[verdict(stock, hf.from_pretrained(saved(stock, room), fp4="nvfp4"))].append(kind)
    order = ["sta", "yes", "par", "har", "not"]
    lines = [("checkpoint or `model_type`", "shrinks", "what stays dense, and why"), ("---",) * 3]
    for cells in sorted(rows, key=lambda cells: (order.index(cells[0][:3]), -len(rows[cells]), rows[cells])):
        lines.append((", ".join(f"`{each}`" for each in rows[cells]), *cells))
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _write()
