"""What becomes of each weight of a checkpoint, and the values of those that are packed."""

import math
import warnings
from dataclasses import dataclass, field, replace

import torch
from rich.filesize import decimal
from torch import Tensor

from nibtile import fp4
from nibtile.checkpoint.compressed import input_scale_for, storable
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.checkpoint.pieces import Matrix
from nibtile.checkpoint.weights import Weight
from nibtile.fp4.tiers.torch.quantizer import global_scale_for
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.fp4.choosing import Choice
from nibtile.hf.fp4.eligible import is_tied
from nibtile.hf.fp4.fused import fused_groups
from nibtile.hf.fp4.matching import Matches, match, warn_of_surplus
from nibtile.hf.fp4.recipe import Recipe
from nibtile.hf.fp4.source import Source
from nibtile.hf.report import Report


@dataclass
class Plan:
    source: Source
    matches: Matches
    recipe: Recipe
    layers: dict[str, list[Matrix]]  # the modules that become FP4 or FP8 ones
    formats: dict[str, str]  # by matrix
    fused: list[list[str]]  # groups of those modules
    report: Report
    surprises: list[str]  # the modules left dense that a user would expect packed
    largest: dict[str, float] = field(default_factory=dict)  # by matrix, where a rank reads only a share of it
    calibrated: dict[str, fp4.FP4Tensor] = field(default_factory=dict)  # by matrix, until a model takes them
    largest_inputs: dict[str, float] = field(default_factory=dict)  # by matrix, as calibration saw them
    _partners: dict[str, list[Matrix]] = field(default_factory=dict)  # all that share each one's tensor scale
    _scales: dict[str, Tensor] = field(default_factory=dict)

    @property
    def unties(self) -> bool:
        """Whether the output layer stops sharing the embeddings."""
        return any(is_tied(self.source.skeleton, name) for name in self.layers)

    def dense_weights(self) -> dict[str, Weight]:
        """The weights that the model uses, and that are no part of a packed layer."""
        keys, experts = self.matches.keys, self.matches.experts
        taken = {f"{name}.{'down_proj' if name in experts else 'weight'}" for name in self.layers}
        return {name: self.source.weights[name] for name, key in keys.items() if key not in taken}

    def leftovers(self) -> Leftovers:
        unused = {name: each for name, each in self.source.weights.items() if name not in self.matches.keys}
        scales = {name: input_scale_for(most) for name, most in self.largest_inputs.items() if 0 < most < math.inf}
        scales = {name: each for name, each in scales.items() if self.formats[name] == "nvfp4"}
        return replace(self.source.calibration, weights=unused).with_input_scales(scales)

    def rounds(self, matrix: Matrix) -> bool:
        """Whether it is quantised here, and not kept as it is stored."""
        return self.formats[matrix.name] != matrix.values.weight.format

    def matrices_by_name(self) -> dict[str, Matrix]:
        """By the model's names, with each expert's as layers of their own."""
        named: dict[str, Matrix] = {}
        for name, layer in self.layers.items():
            own = [name] if len(layer) == 1 else [".".join([name, *each.name.split(".")[-2:]]) for each in layer]
            named |= dict(zip(own, layer, strict=True))
        return named

    def values_of(self, matrix: Matrix, device: torch.device) -> tuple[fp4.FP4Tensor | FP8Tensor, Tensor | None]:
        """A packed matrix, and the dense one that it was made from, if it was."""
        format, rule = self.formats[matrix.name], self.recipe.rule
        if matrix.name in self.calibrated:
            return self.calibrated.pop(matrix.name).to(device), None
        if not self.rounds(matrix):
            return (matrix.values.fp8() if format == "fp8" else matrix.values.fp4()).to(device), None
        partners, largest = self._partners[matrix.name], []
        lacks_scale = format == "nvfp4" and partners[0].name not in self._scales
        if lacks_scale:  # one at a time, so each partner is read twice
            largest = [self.largest_of(each, device) for each in partners if each.name != matrix.name]
        dense, own = self.read(matrix, device)
        if lacks_scale:
            most = torch.tensor(max([*largest, self.largest.get(matrix.name, own)]), dtype=torch.float32, device="cpu")
            self._scales[partners[0].name] = storable(global_scale_for(most, rule))
        scale = self._scales[partners[0].name].to(device) if format == "nvfp4" else None
        return fp4.quantize(dense, format, rule=rule, global_scale=scale), dense

    def largest_of(self, matrix: Matrix, device: torch.device) -> float:
        return self.largest[matrix.name] if matrix.name in self.largest else self.read(matrix, device)[1]

    def read(self, matrix: Matrix, device: torch.device) -> tuple[Tensor, float]:
        """The values, and their largest magnitude."""
        dense = matrix.values.dense(torch.float32)
        dense = dense.to(device, torch.float32 if dense.dtype == torch.float64 else dense.dtype)
        largest = torch.stack(dense.aminmax()).abs().max().float().cpu()
        if not largest.isfinite():
            raise matrix.values.weight.fault("holds NaN or infinite values")
        return dense, largest.item()

    def growth(self) -> str | None:
        """In words, if stored weights are decoded."""
        decoded = [each for each in self.dense_weights().values() if each.format]
        before = sum(entry.nbytes for each in decoded for entry in each.parts.values())
        after = sum(math.prod(each.shape) for each in decoded) * self.source.dtype.itemsize
        return f"Decoding grows those weights from {decimal(before)} to {decimal(after)}." if decoded else None

    def warn_of_surprises(self) -> None:
        if self.surprises:
            reasons = Report(left={name: why for name, why in self.report.left.items() if name in self.surprises})
            warnings.warn(f"some layers are not FP4:\n{reasons}\n{self.growth() or ''}".strip(), stacklevel=3)


def make_plan(source: Source, recipe: Recipe, matches: Matches | None = None) -> Plan:
    """FP4 weights stay as they are. With a format the others are quantised to it, and with none FP8 ones stay too."""
    if matches is None:
        warn_of_surplus(source, matches := match(source))
    choice = Choice(source, matches, recipe)
    layers, changed = choice.matrices, choice.report.changed
    formats = {matrix.name: changed[name] for name, matrices in layers.items() for matrix in matrices}
    fused = [group for each in choice.fused if len(group := [name for name in each if name in layers]) > 1]
    plan = Plan(source, matches, recipe, layers, formats, fused, choice.report, choice.surprises)
    rounded = {each.name: each for layer in layers.values() for each in layer if not each.values.weight.is_fp4}
    for group in fused_groups({name: name for name in rounded}):
        plan._partners |= {name: [rounded[each] for each in group] for name in group}
    return plan
