"""Which layers become FP4, which stay FP8, and why the others are dense."""

from typing import NamedTuple

import torch

from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.folder import CONFIG
from nibtile.checkpoint.pieces import Matrix, Piece
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.hf.fp4.eligible import is_layer, objection, obstacle
from nibtile.hf.fp4.fused import fused_groups
from nibtile.hf.fp4.matching import Matches
from nibtile.hf.fp4.recipe import Recipe, matched_by
from nibtile.hf.fp4.source import Source
from nibtile.hf.report import Report

_REARRANGED = "the checkpoint stores it in another arrangement"


class _Reason(NamedTuple):
    """Why a layer is not packed."""

    words: str  # none, where nobody asked for it
    is_surprise: bool = False  # a user would expect it packed


class Choice:
    def __init__(self, source: Source, matches: Matches, recipe: Recipe) -> None:
        self._source, self._model, self._matches, self._recipe = source, source.skeleton, matches, recipe
        self._stored: dict[str, str] = {}  # each quantised module's format
        for name, key in matches.keys.items():
            layer, format = key.rpartition(".")[0], source.weights[name].format
            if format is not None and not self._is_fp4(layer):
                self._stored[layer] = format
        layers = [name for name, each in self._model.named_modules() if name in self._stored or is_layer(each)]
        self._skipped = {name for glob in recipe.skip for name in matched_by("skip", glob, layers)}
        included = {glob: matched_by("include", glob, layers) for glob in recipe.include}
        self._included = {name for each in included.values() for name in each}

        stored_names = {name: matches.renamed.get(f"{name}.weight", name).removesuffix(".weight") for name in layers}
        self.fused = fused_groups(stored_names)
        self.report = Report()  # `changed` has each packed layer's format
        self.matrices: dict[str, list[Matrix]] = {}  # of those layers
        self.surprises: list[str] = []
        reasons = {name: reason for group in self.fused for name, reason in self._against_group(group).items()}
        for name in layers:
            self._settle(name, reasons.get(name))
        self._check_wishes(included)

    def _is_fp4(self, name: str) -> bool:
        return self._stored.get(name) in BLOCK_SIZES

    def _against_group(self, group: list[str]) -> dict[str, _Reason]:
        """Including one includes all, and where one is not quantised, none is."""
        is_included = not self._included.isdisjoint(group)
        reasons = {name: reason for name in group if (reason := self._against_fp4(name, is_included))}
        if odd := next((name for name in group if name in reasons or self._is_fp4(name)), None):
            words = f"engines fuse it with {odd.rpartition('.')[2]}, which is not quantised here"
            dragged = _Reason(words, odd in self._skipped or (odd in reasons and reasons[odd].is_surprise))
            return {name: dragged for name in group if not self._is_fp4(name)} | reasons
        return reasons

    def _against_fp4(self, name: str, is_included: bool) -> _Reason | None:
        if not self._is_fp4(name):
            if self._recipe.format is None or name in self._skipped:
                return _Reason("it is skipped" if self._recipe.format else "")
            if not is_included and (words := objection(self._model, name, self._source.dtype) or self._custom(name)):
                return _Reason(words)
        matrices = self._matrices_of(name)
        if not matrices and not any(key.startswith(f"{name}.") for key in self._matches.filled):
            return _Reason("the checkpoint has no weight for it")
        words = obstacle(self._model, name) or _misfit(matrices, self._recipe.format)
        return None if words is None else _Reason(words, is_surprise=True)

    def _custom(self, name: str) -> str | None:
        is_as_published = self._source.config.model_type == "gpt_oss" and self._recipe.format == "mxfp4"
        if is_as_published and not self._stored and name not in self._matches.experts:
            return "other readers know gpt-oss only with dense attention"
        return None

    def _matrices_of(self, name: str) -> list[Matrix]:
        """A tied layer gets a copy of the weight that it shares, which must be stored under the other's name."""
        origin = self._model.all_tied_weights_keys.get(f"{name}.weight")
        if origin is None:
            return self._matches.layers.get(name, [])
        if (stored := self._matches.renamed.get(origin)) is None:
            return []
        return self._matches.layers.get(name) or [Matrix(name, Piece(self._source.weights[stored]))]

    def _settle(self, name: str, reason: _Reason | None) -> None:
        stored = self._stored.get(name)
        format = stored if self._is_fp4(name) else self._recipe.format
        if reason is not None and stored == "fp8":
            words = obstacle(self._model, name) or _fp8_misfit(self._matrices_of(name))
            format, reason = stored, None if words is None else _Reason(words)
        if reason is None:
            self.report.changed[name], self.matrices[name] = str(format), self._matrices_of(name)
            return
        if stored is not None:
            reason = _Reason(f"decoded from {'FP8' if stored == 'fp8' else 'FP4'}, as {reason.words}", True)
        if reason.words:
            self.report.left[name] = reason.words
            self.surprises += [name] * reason.is_surprise

    def _check_wishes(self, included: dict[str, list[str]]) -> None:
        left, format = self.report.left, self._recipe.format
        for glob, names in included.items():
            if all(name in left for name in names):
                raise ValueError(f"include has {glob!r}, but {names[0]} stays dense, as {left[names[0]]}")
        if format and BLOCK_SIZES.keys().isdisjoint(self.report.changed.values()):
            name = next(iter(self.surprises or left), None)
            example = f": {name} stays dense, as {left[name]}" if name else ""
            raise fault(self._source.folder / CONFIG, f"the model has no layer that can be {format}{example}")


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
