"""A rank's share of a checkpoint: which of its weights, and which of their rows or columns."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from nibtile.checkpoint.pieces import Matrix, Piece
from nibtile.checkpoint.weights import Weight
from nibtile.hf.fp4.matching import expert_of
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.parallel.blocks import Block, Cut, block_of
from nibtile.parallel.collectives import check_divides
from nibtile.parallel.styles import check_blocks_divide


@dataclass
class Split:
    mesh: DeviceMesh
    blocks: dict[str, Block] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # the modules that stay whole, and why
    cuts: dict[str, Cut] = field(default_factory=dict)  # by the model's key

    def shape_of(self, key: str, whole: torch.Size) -> torch.Size:
        axis = self.cuts[key].axis if key in self.cuts else None
        return torch.Size(size // self.mesh.size() if at == axis else size for at, size in enumerate(whole))

    def share_of(self, weight: Weight, cut: Cut) -> Weight:
        """A weight that is one of the sections by itself is cut as a whole."""
        size = weight.shape[cut.axis]
        cut = cut if sum(cut.sections) == size else Cut(cut.axis)
        return weight.share(cut.axis, cut.runs(size, self.mesh.get_local_rank(), self.mesh.size()))

    def own_experts(self, count: int) -> range:
        return Cut(0).runs(count, self.mesh.get_local_rank(), self.mesh.size())[0]


def make_split(plan: Plan, mesh: DeviceMesh) -> Split:
    """It reads no data, so every rank finds the same."""
    model, split, sources = plan.source.skeleton, Split(mesh), defaultdict(list)
    for name, key in plan.matches.keys.items():
        sources[key].append(plan.source.weights[name].shape)
    for name, module in model.named_modules():
        if (block := block_of(model, name, mesh.size())) is None:
            continue
        if isinstance(block, str):
            split.left[name] = block
            continue
        tensors = {
            f"{name}.{key}": (each, block.cuts.get(key.partition(".")[0])) for key, each in module.named_parameters()
        }
        cuts = {key: cut for key, (each, cut) in tensors.items() if cut is not None and each.ndim > cut.axis}
        fits = all(_is_stored_plainly(sources[key], tensors[key][0].shape, cut) for key, cut in cuts.items())
        if block.kind == "experts":  # a dense stack is cut as it is stored
            fits = name in plan.layers or (name in plan.matches.layers and _has_usual_names(plan, name))
        if not fits:
            split.left[name] = "the checkpoint stores it in another arrangement"
            continue
        for key, cut in cuts.items():
            if cut.axis == 1 and (layer := key.removesuffix(".weight")) in plan.layers:
                features, format = tensors[key][0].shape[1], plan.report.changed[layer]
                if format != "fp8":
                    check_blocks_divide(features, format, mesh.size(), f" of {layer}")
                elif plan.layers[layer][0].values.group < features:
                    check_divides("runs of 16 input features", features // 16, mesh.size(), f" of {layer}")
        split.blocks[name] = block
        split.cuts |= cuts
    if not split.blocks:
        raise ValueError(f"tp_plan is given, but nibtile can split no layer of a {type(model).__name__}")
    return split


def _has_usual_names(plan: Plan, layer: str) -> bool:
    names = (each.values.weight.name for each in plan.matches.layers[layer])
    return all(expert_of(name) is not None or len(plan.source.weights[name].shape) == 3 for name in names)


def _is_stored_plainly(stored: list[tuple[int, ...]], shape: torch.Size, cut: Cut) -> bool:
    return stored == [shape] or (
        len(stored) > 1 and sorted(stored) == sorted((each, *shape[1:]) for each in cut.sections)
    )


def own_weights(plan: Plan, split: Split, weights: dict[str, Weight]) -> dict[str, Weight]:
    """Of the weights that transformers loads."""
    own = {}
    for name, weight in weights.items():
        key = plan.matches.keys[name]
        if (expert := expert_of(name)) is not None and key.rpartition(".")[0] in split.blocks:
            if expert in split.own_experts(len(plan.source.skeleton.get_parameter(key))):
                own[name] = weight
        else:
            own[name] = split.share_of(weight, split.cuts[key]) if key in split.cuts else weight
    return own


def own_matrices(plan: Plan, split: Split) -> dict[str, list[Matrix]]:
    """Of the layers that become FP4 ones."""
    own = dict(plan.layers)
    for name, matrices in plan.layers.items():
        if name in split.blocks:
            experts, parts = (found := plan.matches.experts[name]).number, len(found.slots)
            own[name] = [each for at, each in enumerate(matrices) if at // parts in split.own_experts(experts)]
        elif cut := split.cuts.get(f"{name}.weight"):
            own[name] = [replace(matrices[0], values=Piece(split.share_of(matrices[0].values.weight, cut)))]
    return own
