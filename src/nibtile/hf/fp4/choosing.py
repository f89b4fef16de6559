"""Which layers become FP4, which stay FP8, and why the others are dense."""

from dataclasses import dataclass, field
from typing import Any

import torch

from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.folder import CONFIG
from nibtile.checkpoint.pieces import Matrix, Piece
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.hf.fp4.eligible import is_layer, is_tied, objection, obstacle
from nibtile.hf.fp4.fused import fused_groups
from nibtile.hf.fp4.matching import Matches
from nibtile.hf.fp4.recipe import Recipe, matched_by
from nibtile.hf.fp4.source import Source
from nibtile.hf.report import Report

_REARRANGED = "the checkpoint stores it in another arrangement"
_AS_PUBLISHED = "other readers know gpt-oss only with dense attention"


@dataclass
class Choice:
    report: Report = field(default_factory=Report)  # `changed` has each packed layer's format
    matrices: dict[str, list[Matrix]] = field(default_factory=dict)  # of those layers
    fused: list[list[str]] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)  # the modules left dense that a user would expect packed


def choose(source: Source, matches: Matches, recipe: Recipe) -> Choice:
    model, stored, names = source.skeleton, dict[str, str](), dict[str, str]()
    for name, key in matches.keys.items():
        layer, format = key.rpartition(".")[0], source.weights[name].format
        names |= {layer: name.removesuffix(".weight")} if key.endswith(".weight") else {}
        if format is not None and stored.get(layer) not in BLOCK_SIZES:
            stored[layer] = format
    layers = [name for name, each in model.named_modules() if name in stored or is_layer(each)]
    choice = Choice(fused=fused_groups({name: names.get(name, name) for name in layers}))
    skipped = {name for glob in recipe.skip for name in matched_by("skip", glob, layers)}
    included = {glob: matched_by("include", glob, layers) for glob in recipe.include}
    asked = {name for each in included.values() for name in each}

    as_published = source.config.model_type == "gpt_oss" and recipe.format == "mxfp4" and not stored
    for group in choice.fused:
        matrices = {name: _matrices_of(source, matches, name) for name in group}
        reasons: dict[str, str] = {}  # why each is not FP4
        for name in group:
            is_fp4, reason = stored.get(name) in BLOCK_SIZES, None
            if not is_fp4 and (recipe.format is None or name in skipped):
                reason = "it is skipped" if recipe.format else ""
            elif not is_fp4 and asked.isdisjoint(group):
                reason = objection(model, name, source.dtype) or (
                    _AS_PUBLISHED if as_published and name not in matches.experts else None
                )
            if reason is None and (reason := obstacle(model, name) or _misfit(matrices[name], recipe.format)):
                choice.surprises += [name] if is_fp4 or matrices[name] or _is_stored(matches, name) else []
            reasons |= {} if reason is None else {name: reason}
        if odd := next((name for name in group if name in reasons or stored.get(name) in BLOCK_SIZES), None):
            for name in (name for name in group if name not in reasons and stored.get(name) not in BLOCK_SIZES):
                reasons[name] = f"engines fuse it with {odd.rpartition('.')[2]}, which is not quantised here"
                choice.surprises += [name] if odd in skipped or odd in choice.surprises else []
        for name in group:
            _settle(choice, model, name, matrices[name], stored.get(name), reasons.get(name), recipe.format)

    order = {name: place for place, name in enumerate(layers)}
    changed, left = (
        dict(sorted(each.items(), key=lambda item: order[item[0]])) for each in vars(choice.report).values()
    )
    choice.report, choice.matrices = Report(changed, left), {name: choice.matrices[name] for name in changed}
    _check_wishes(source, choice, recipe, included, skipped)
    return choice


def _settle(
    choice: Choice,
    model: Any,
    name: str,
    matrices: list[Matrix],
    stored: str | None,
    reason: str | None,
    to: str | None,
) -> None:
    """`reason` is why it is not FP4."""
    if reason is None:
        to = stored if stored in BLOCK_SIZES else to
    elif stored == "fp8":
        to, reason = stored, obstacle(model, name) or _fp8_misfit(matrices)
    if reason is None:
        choice.report.changed[name], choice.matrices[name] = str(to), matrices
        choice.surprises = [each for each in choice.surprises if each != name]
    elif stored is not None:
        choice.report.left[name] = f"decoded from {'FP8' if stored == 'fp8' else 'FP4'}, as {reason}"
        choice.surprises += [] if name in choice.surprises else [name]
    elif reason:
        is_new = not matrices and name not in choice.surprises and reason == _REARRANGED
        choice.report.left[name] = "the checkpoint has no weight for it" if is_new else reason


def _is_stored(matches: Matches, name: str) -> bool:
    """In any arrangement. Of a tensor that transformers splits, only the first part has a key."""
    parent = name.rpartition(".")[0]
    plain = {f"{each}.weight" for each in matches.layers}
    keys = (key for key in matches.keys.values() if key not in plain and not key.endswith(".bias"))
    return any(key.startswith(f"{name}.") or key.rsplit(".", 2)[0] == parent != "" for key in keys)


def _matrices_of(source: Source, matches: Matches, name: str) -> list[Matrix]:
    """An output layer that is tied gets a copy of the embeddings."""
    if name in matches.layers or not is_tied(source.skeleton, name):
        is_shared = f"{name}.weight" in (tied := source.skeleton.all_tied_weights_keys)
        lacks_origin = is_shared and tied[f"{name}.weight"] not in matches.keys.values()
        return [] if lacks_origin else matches.layers.get(name, [])
    origin = source.skeleton.all_tied_weights_keys.get(f"{name}.weight")
    return [Matrix(name, Piece(source.weights[each])) for each, key in matches.keys.items() if key == origin][:1]


def _misfit(matrices: list[Matrix], format: str | None) -> str | None:
    if not matrices:
        return _REARRANGED
    found, *others = {each.values.weight.format if each.values.weight.is_fp4 else format for each in matrices}
    if others or found is None:
        return "its experts are in different formats"
    block = BLOCK_SIZES[found]
    for matrix in matrices:
        if (width := matrix.values.shape[1]) % block or 0 in matrix.values.shape:
            return f"its width, {width}, is no multiple of {found}'s block of {block}"
    return None


def _fp8_misfit(matrices: list[Matrix]) -> str | None:
    if not matrices:
        return _REARRANGED
    if any(each.values.weight.data.dtype != torch.float8_e4m3fn for each in matrices):
        return "not all of it is E4M3"
    if any(each.bias is not None for each in matrices):
        return "its experts have biases"
    groups = {(each.values.shape[1], each.values.group) for each in matrices}
    if len(groups) > len(dict(groups)) or any(each < k and (each < 16 or each & each - 1) for k, each in groups):
        return "its blocks' widths differ, or are no power of two from 16 on"
    return None


def _check_wishes(
    source: Source, choice: Choice, recipe: Recipe, included: dict[str, list[str]], skipped: set[str]
) -> None:
    left = choice.report.left
    for glob, names in included.items():
        if all(name in left for name in names):
            raise ValueError(f"include has {glob!r}, but {names[0]} stays dense, as {left[names[0]]}")
    if recipe.format and not set(choice.report.changed.values()) & BLOCK_SIZES.keys():
        name = next(iter(choice.surprises or [each for each in left if each in skipped] or left), None)
        example = f": {name} stays dense, as {left[name]}" if name else ""
        raise fault(source.folder / CONFIG, f"the model has no layer that can be {recipe.format}{example}")
