"""Which of a checkpoint's weights belong to which module, under transformers' renamings and in any experts' layout."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.weights import Weight
from nibtile.fp4 import FP4Tensor
from nibtile.hf.fp4.eligible import activation_of, is_experts
from nibtile.hf.fp4.source import Source

PARTS = "gate_proj", "up_proj", "down_proj"
_MIXTRAL_PARTS = "w1", "w3", "w2"
_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate_proj|up_proj|down_proj|gate_up_proj|w[123])\.(?:weight|bias)")
_ALL_EXPERTS = re.compile(r"(.*)\.(gate_up_proj|down_proj)(?:_bias)?")
_USUAL_SURPLUS = r"(^|[._])(mtp|nextn)[._]|\.(inv_freq|position_ids|masked_bias)$"


@dataclass(frozen=True)
class Piece:
    """A weight, or some rows of one expert's share of it."""

    weight: Weight
    expert: int | None = None
    rows: tuple[int | None, ...] = (None,)  # a slice's arguments
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *others = self.weight.shape[self.expert is not None :][:: -1 if self.transposed else 1]
        return len(range(rows)[slice(*self.rows)]), *others

    def dense(self, dtype: torch.dtype) -> Tensor:
        values = self.weight.dense(dtype, self.expert)
        return (values.T if self.transposed else values)[slice(*self.rows)].contiguous()

    def fp4(self) -> FP4Tensor:
        whole, rows = self.weight.fp4(self.expert), slice(*self.rows)
        return FP4Tensor(whole.codes[rows], whole.scales[rows], whole.format, whole.global_scale)


@dataclass(frozen=True)
class Matrix:
    """What compressed-tensors stores as one layer. Only an expert's bias is listed: a Linear's needs no moving."""

    name: str  # in the checkpoint, without ".weight"
    values: Piece
    bias: Piece | None = None


@dataclass
class Matches:
    layers: dict[str, list[Matrix]] = field(default_factory=dict)  # by module; an expert's gate, up and down in turn
    keys: dict[str, str] = field(default_factory=dict)  # for each weight that the model uses, its key there


def expert_of(name: str) -> int | None:
    """The number in the name of a weight that belongs to one expert."""
    return int(found[2]) if (found := _ONE_EXPERT.fullmatch(name)) else None


def transforms_of(model: Any) -> tuple[list[Any], list[Any]]:
    """How transformers renames a checkpoint's weights for the model, and how it joins or splits them."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    return renamings, [each for each in transforms if isinstance(each, WeightConverter)]


def match(source: Source) -> Matches:
    """Raises if a weight of the model is missing, or has the wrong shape or type."""
    model, matches = source.skeleton, Matches()
    wanted, modules = model.state_dict(), dict(model.named_modules())
    renamings, converters = transforms_of(model)

    def key_of(name: str, converters: list[Any]) -> tuple[str, str | None]:
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
        return (key, pattern) if key in wanted else rename_source_key(name, [], [], model.base_model_prefix, wanted)

    filled, taken = set(), set()
    prefixes: dict[str, str | None] = {}  # in the checkpoint, and the experts that each stands for
    for name, weight in source.weights.items():
        if found := _ONE_EXPERT.fullmatch(name) or _ALL_EXPERTS.fullmatch(name):
            if (prefix := found[1]) not in prefixes:
                owner = key_of(f"{prefix}.down_proj", [])[0].removesuffix(".down_proj")
                fits = owner in modules and is_experts(modules[owner]) and activation_of(modules[owner])
                prefixes[prefix] = owner if fits else None
                if fits:
                    matches.layers[owner] = _experts(source, prefix, modules[owner])
                    pieces = (piece for each in matches.layers[owner] for piece in (each.values, each.bias))
                    taken |= {piece.weight.name for piece in pieces if piece is not None}
                    filled |= {f"{owner}.{each}" for each in modules[owner]._parameters}
            if prefixes[prefix] is not None:
                if name not in taken:  # such as an expert that the config does not count
                    continue
                matches.keys[name] = f"{prefixes[prefix]}.down_proj"
                continue

        key, pattern = key_of(name, converters)
        if key not in wanted:
            continue
        if weight.format is None and wanted[key].is_floating_point() and weight.data.dtype.itemsize == 1:
            raise weight.fault(f"is {weight.data.dtype}, in no scheme that the config names and nibtile reads")
        matches.keys[name] = key
        filled.add(key)
        if pattern is not None:  # transformers joins or splits it
            made = next(each.target_patterns for each in converters if pattern in each.source_patterns)
            filled |= {key.replace(made[0], each) for each in made}
        elif weight.shape != wanted[key].shape:
            raise weight.fault(f"stands for shape {list(weight.shape)}, but the model needs {list(wanted[key].shape)}")
        elif key.endswith(".weight") and isinstance(modules.get(key[:-7]), torch.nn.Linear):
            matches.layers[key[:-7]] = [Matrix(name.removesuffix(".weight"), Piece(weight))]
    _check_filled(source, wanted.keys() - filled, filled)
    return matches


def warn_of_surplus(source: Source, matches: Matches) -> None:
    """Of stored weights that the model has no place for. Those for drafting, and those that it knows of, are usual."""
    config, unused = source.config.get_text_config(), [name for name in source.weights if name not in matches.keys]
    first, drafts = (getattr(config, each, None) or 0 for each in ("num_hidden_layers", "num_nextn_predict_layers"))
    drafts = drafts or getattr(config, "num_mtp_layers", None) or 0
    usual = [_USUAL_SURPLUS, *(rf"layers\.{first + each}\." for each in range(drafts))]
    usual += source.skeleton._keys_to_ignore_on_load_unexpected or ()
    if surplus := [name for name in unused if not any(re.search(each, name) for each in usual)]:
        more = f" and {len(surplus) - 1} more weights" if len(surplus) > 1 else ""
        cause = f"no layer of the model that the config describes takes {surplus[0]}{more}"
        warnings.warn(f"{source.folder}: {cause}. It runs without them, and a save keeps them.", stacklevel=2)


def _check_filled(source: Source, missing: set[str], filled: set[str]) -> None:
    tied, optional = source.skeleton.all_tied_weights_keys, source.skeleton._keys_to_ignore_on_load_missing or ()
    origins = {tied.get(key, key) for key in filled}
    lacking = [
        key
        for key in sorted(missing)
        if tied.get(key, key) not in origins and not any(re.search(each, key) for each in optional)
    ]
    if lacking:
        more = f", nor {len(lacking) - 1} more of the model's weights" if len(lacking) > 1 else ""
        raise fault(source.folder, f"no shard holds {lacking[0]}{more}")


def _experts(source: Source, prefix: str, module: Any) -> list[Matrix]:
    count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    halves = ((width,), (width, None)) if module.is_concatenated else ((0, None, 2), (1, None, 2))
    names = _MIXTRAL_PARTS if f"{prefix}.0.w1.weight" in source.weights else PARTS

    def piece(expert: int, part: int, kind: str) -> Piece:
        joint, rows = ("down_proj", (None,)) if part == 2 else ("gate_up_proj", halves[part])
        own = f"{prefix}.{expert}.{names[part]}.{kind}"
        shape = ((hidden, width) if part == 2 else (width, hidden))[: 2 if kind == "weight" else 1]
        whole = shape if part == 2 else (2 * width, *shape[1:])
        if weight := source.weights.get(own):
            found, needed = Piece(weight), shape
        elif weight := source.weights.get(f"{prefix}.{expert}.{joint}.{kind}"):
            found, needed = Piece(weight, None, rows), whole
        elif weight := source.weights.get(f"{prefix}.{joint}{'_bias' if kind == 'bias' else ''}"):
            # FP4 is always stored by rows. Dense ones are as the module has them, or else the other way round.
            turned = kind == "weight" and not weight.is_fp4 and module.is_transposed
            if kind == "weight" and not weight.is_fp4 and whole[0] != whole[1]:
                turned = weight.shape[1:] == whole[::-1]
            found, needed = Piece(weight, expert, rows, turned), (count, *whole[:: -1 if turned else 1])
        else:
            raise fault(source.folder, f"no shard holds {own}")
        if weight.format is None and weight.data.dtype.itemsize == 1:
            raise weight.fault(f"is {weight.data.dtype}, in no scheme that the config names and nibtile reads")
        if weight.shape != needed:
            raise weight.fault(f"stands for shape {list(weight.shape)}, but the model needs {list(needed)}")
        return found

    return [
        Matrix(
            f"{prefix}.{expert}.{name}",
            piece(expert, part, "weight"),
            piece(expert, part, "bias") if module.has_bias else None,
        )
        for expert in range(count)
        for part, name in enumerate(names)
    ]
