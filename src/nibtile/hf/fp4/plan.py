"""What becomes of each weight of a checkpoint, and the FP4 values of those that get them."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.checkpoint.compressed import storable
from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.folder import CONFIG
from nibtile.checkpoint.leftovers import Leftovers
from nibtile.checkpoint.weights import Weight
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.tensor import check_format
from nibtile.fp4.tiers.torch.quantizer import global_scale_for
from nibtile.hf.fp4.eligible import MERGED_LINEARS, is_experts, objection, obstacle
from nibtile.hf.fp4.matching import Matches, Matrix, match, warn_of_surplus
from nibtile.hf.fp4.source import Source
from nibtile.hf.report import Report
from nibtile.runtime.checks import check_choice

_LEADERS = {name: group[0] for group in MERGED_LINEARS for name in group}


def check_recipe(format: str | None, rule: str | None) -> tuple[str | None, str]:
    """Both in lower case, with the format's default for no rule."""
    if format is None:
        if rule is not None:
            raise ValueError(f"rule is {rule!r}, but there is no format to quantise to")
        return None, ""
    format = check_format("fp4", format)
    rule = RULES[format][0] if rule is None else str(rule).lower()
    check_choice(f"rule, for {format},", rule, RULES[format])
    return format, rule


@dataclass
class Plan:
    source: Source
    matches: Matches
    rule: str
    layers: dict[str, list[Matrix]] = field(default_factory=dict)  # the modules that become FP4 ones
    formats: dict[str, str] = field(default_factory=dict)  # by matrix
    report: Report = field(default_factory=Report)
    surprises: list[str] = field(default_factory=list)  # the modules left dense that a user would expect in FP4
    _partners: dict[str, list[Matrix]] = field(default_factory=lambda: defaultdict(list))
    largest: dict[str, float] = field(default_factory=dict)  # by matrix, where a rank reads only a share of it
    _scales: dict[str, Tensor] = field(default_factory=dict)

    def dense_weights(self) -> dict[str, Weight]:
        """The weights that the model uses, and that are no part of an FP4 matrix."""
        matrices = [matrix for layer in self.layers.values() for matrix in layer]
        taken = {piece.weight.name for each in matrices for piece in (each.values, each.bias) if piece is not None}
        return {name: self.source.weights[name] for name in self.matches.keys if name not in taken}

    def leftovers(self) -> Leftovers:
        unused = {name: each for name, each in self.source.weights.items() if name not in self.matches.keys}
        return replace(self.source.calibration, weights=unused)

    def matrices_by_name(self) -> dict[str, Matrix]:
        """By the model's names, with each expert's as three layers."""
        named: dict[str, Matrix] = {}
        for name, layer in self.layers.items():
            own = [name] if len(layer) == 1 else [".".join([name, *each.name.split(".")[-2:]]) for each in layer]
            named |= dict(zip(own, layer, strict=True))
        return named

    def values_of(self, matrix: Matrix, device: torch.device) -> tuple[fp4.FP4Tensor, Tensor | None]:
        """A matrix in FP4, and the dense one that it was made from, if it was."""
        if matrix.values.weight.is_fp4:
            return matrix.values.fp4().to(device), None
        format, group = self.formats[matrix.name], _group_of(matrix)
        largest = []
        if format == "nvfp4" and group not in self._scales:  # one at a time, so each partner is read twice
            largest = [self.largest_of(each, device) for each in self._partners[group] if each.name != matrix.name]
        dense, own = self._read(matrix, device)
        if format == "nvfp4" and group not in self._scales:
            most = torch.tensor(max([*largest, self.largest.get(matrix.name, own)]), dtype=torch.float32, device="cpu")
            self._scales[group] = storable(global_scale_for(most, self.rule))
        scale = self._scales[group].to(device) if format == "nvfp4" else None
        return fp4.quantize(dense, format, rule=self.rule, global_scale=scale), dense

    def largest_of(self, matrix: Matrix, device: torch.device) -> float:
        return self.largest[matrix.name] if matrix.name in self.largest else self._read(matrix, device)[1]

    def _read(self, matrix: Matrix, device: torch.device) -> tuple[Tensor, float]:
        """The values, and their largest magnitude."""
        dense = matrix.values.dense(torch.float32)
        dense = dense.to(device, torch.float32 if dense.dtype == torch.float64 else dense.dtype)
        largest = torch.stack(dense.aminmax()).abs().max().float().cpu()
        if not largest.isfinite():
            raise matrix.values.weight.fault("holds NaN or infinite values")
        return dense, largest.item()


def _group_of(matrix: Matrix) -> str:
    parent, _, leaf = matrix.name.rpartition(".")
    return f"{parent}.{_LEADERS.get(leaf, leaf)}"


def make_plan(source: Source, format: str | None, rule: str) -> Plan:
    """FP4 weights stay as they are. With a format, the others are quantised to it."""
    plan, model = Plan(source, match(source), rule), source.skeleton
    warn_of_surplus(source, plan.matches)
    stored_in_fp4 = {key.rpartition(".")[0] for name, key in plan.matches.keys.items() if source.weights[name].is_fp4}
    for name, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear) or is_experts(module) or type(module).__name__ == "Conv1D"
        if name not in stored_in_fp4 and not (format and is_layer):
            continue
        matrices = plan.matches.layers.get(name, [])
        formats = [each.values.weight.format if each.values.weight.is_fp4 else format for each in matrices]
        if name not in stored_in_fp4 and (reason := objection(model, name)):
            plan.report.left[name] = reason
        elif reason := obstacle(model, name) or _misfit(matrices, formats):
            plan.report.left[name] = f"decoded from FP4, as {reason}" if name in stored_in_fp4 else reason
            plan.surprises.append(name)
        else:
            plan.layers[name], plan.report.changed[name] = matrices, str(formats[0])
            for matrix in matrices:
                plan.formats[matrix.name] = str(formats[0])
                if not matrix.values.weight.is_fp4:
                    plan._partners[_group_of(matrix)].append(matrix)
    if format and not plan.layers:
        name = next(iter(plan.surprises or plan.report.left), None)
        example = f": {name} stays dense, as {plan.report.left[name]}" if name else ""
        raise fault(source.folder / CONFIG, f"the model has no layer that can be {format}{example}")
    return plan


def _misfit(matrices: list[Matrix], formats: list[str | None]) -> str | None:
    if not matrices:
        return "the checkpoint stores it in another arrangement"
    if len(set(formats)) > 1 or formats[0] is None:
        return "its experts are in different formats"
    block = BLOCK_SIZES[formats[0]]
    for matrix in matrices:
        if (width := matrix.values.shape[1]) % block or 0 in matrix.values.shape:
            return f"its width, {width}, is no multiple of {formats[0]}'s block of {block}"
    return None
