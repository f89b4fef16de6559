"""Which of a checkpoint's weights belong to which module, under transformers' renamings and in any experts' layout."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Size
from torch.nn import Linear
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.pieces import Matrix, Piece
from nibtile.checkpoint.weights import Weight
from nibtile.hf.fp4.experts import ALL, Experts, Slot, describe, halves, is_experts
from nibtile.hf.fp4.source import Source

_SHORT_PARTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate_proj|up_proj|down_proj|gate_up_proj|w[123])\.(?:weight|bias)")
_USUAL_SURPLUS = r"(^|[._])(mtp|nextn)[._]|\.(inv_freq|position_ids|masked_bias)$"


@dataclass
class Matches:
    layers: dict[str, list[Matrix]] = field(default_factory=dict)  # by module; an expert's matrices follow each other
    experts: dict[str, Experts] = field(default_factory=dict)  # what those among them compute
    keys: dict[str, str] = field(default_factory=dict)  # for each weight that the model uses, its key there
    renamed: dict[str, str] = field(default_factory=dict)  # the reverse, for those that nothing joins or splits
    filled: set[str] = field(default_factory=set)  # the keys that get values
    transforms: list[Any] = field(default_factory=list)  # those of transformers' that the names needed


def expert_of(name: str) -> int | None:
    """The number in the name of a weight that belongs to one expert."""
    return int(found[2]) if (found := _ONE_EXPERT.fullmatch(name)) else None


def by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    """How transformers renames a checkpoint's weights, and how it joins or splits them."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    return renamings, [each for each in transforms if isinstance(each, WeightConverter)]


@dataclass(frozen=True)
class _Stack:
    """A stored tensor with a part of all experts, and the converter that transformers would give it to."""

    weight: Weight
    converter: Any
    place: int  # among that one's sources


class _Matcher:
    def __init__(self, source: Source, transforms: list[Any]) -> None:
        self.source, self.model = source, source.skeleton
        self.wanted, self.modules = self.model.state_dict(), dict(self.model.named_modules())
        self.renamings, self.converters = by_kind(transforms)
        described = {name: describe(each) for name, each in self.modules.items() if is_experts(each)}
        self.experts = {name: each for name, each in described.items() if isinstance(each, Experts)}
        self.owners = {f"{name}.{key}": name for name in self.experts for key in self.modules[name].state_dict()}
        self.matches = Matches()
        self.prefixes: dict[str, str | None] = {}  # of experts that are stored one by one, and whose they are
        self.stacks: dict[str, list[_Stack]] = {}  # by key

    def key_of(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        prefix = self.model.base_model_prefix
        key, pattern = rename_source_key(name, self.renamings, converters, prefix, self.wanted)
        return (key, pattern) if key in self.wanted else rename_source_key(name, [], [], prefix, self.wanted)

    def owner_of(self, prefix: str) -> str | None:
        if prefix not in self.prefixes:
            keys = (self.key_of(f"{prefix}.{key}", [])[0] for key in ("down_proj", "mlp.w2"))
            self.prefixes[prefix] = next((self.owners[key] for key in keys if key in self.owners), None)
        return self.prefixes[prefix]

    def run(self, is_strict: bool) -> None:
        found = {name: self.key_of(name, self.converters) for name in self.source.weights}
        singly = {}
        for name, (key, pattern) in found.items():
            if (one := _ONE_EXPERT.fullmatch(name)) and (owner := self.owner_of(one[1])):
                singly[owner] = one[1]
            elif key in self.owners:
                self.stacks.setdefault(key, []).append(_Stack(self.source.weights[name], *self.converter_of(pattern)))
        for owner, experts in self.experts.items():
            self.match_experts(owner, experts, singly.get(owner))
        for name, (key, pattern) in found.items():
            is_surplus = self.owners.get(key) in self.matches.layers  # such as an expert that the config does not count
            if key in self.wanted and name not in self.matches.keys and not is_surplus:
                self.match_weight(self.source.weights[name], key, pattern, is_strict)
        self.matches.keys = {name: self.matches.keys[name] for name in found if name in self.matches.keys}

    def converter_of(self, pattern: str | None) -> tuple[Any, int]:
        converter = next((each for each in self.converters if pattern in each.source_patterns), None)
        return converter, 0 if converter is None else converter.source_patterns.index(pattern)

    def match_weight(self, weight: Weight, key: str, pattern: str | None, is_strict: bool) -> None:
        if self.wanted[key].is_floating_point():
            _check_known(weight)
        self.matches.keys[weight.name] = key
        self.matches.filled.add(key)
        if pattern is not None:  # transformers joins or splits it
            made = self.converter_of(pattern)[0].target_patterns
            self.matches.filled |= {key.replace(made[0], each) for each in made}
            return
        self.matches.renamed[key] = weight.name
        layer = self.modules.get(key.removesuffix(".weight"))
        is_conv = isinstance(layer, Conv1D)  # whose weight is [K, N], where a quantised one is stored by rows
        needed = self.wanted[key].shape[:: -1 if is_conv and weight.format else 1]
        if weight.shape == needed and isinstance(layer, (Linear, Conv1D)):
            piece = Piece(weight, transposed=is_conv and not weight.format)
            self.matches.layers[key.removesuffix(".weight")] = [Matrix(weight.name.removesuffix(".weight"), piece)]
        elif is_strict:
            _check_shape(weight, needed)

    def match_experts(self, owner: str, experts: Experts, prefix: str | None) -> None:
        """They are left to transformers if it rearranges them in a way that is not known here."""
        if prefix is None:
            stacks = [self.stacks.get(f"{owner}.{slot.key}", []) for slot in experts.slots]
            if not all(stacks) or any(_rearrangement(each) is None for found in stacks for each in found):
                return
        named = prefix or self.prefix_for(owner, stacks[-1][0].weight.name)
        is_short = any(f"{prefix}.0.{each}.weight" in self.source.weights for each in _SHORT_PARTS.values())

        def matrix(expert: int, place: int, slot: Slot) -> Matrix:
            name = f"{named}.{expert}.{_SHORT_PARTS[slot.part] if is_short else slot.part}"
            values, bias = (
                self.own_piece(name, slot, kind) or self.stacked_piece(owner, experts, expert, place, kind, name)
                if kind == "weight" or experts.has_bias
                else None
                for kind in ("weight", "bias")
            )
            assert values is not None
            return Matrix(name, values, bias)

        matrices = [matrix(each, *slot) for each in range(experts.number) for slot in enumerate(experts.slots)]
        self.matches.layers[owner], self.matches.experts[owner] = matrices, experts
        pieces = (piece for each in matrices for piece in (each.values, each.bias) if piece is not None)
        self.matches.keys |= {piece.weight.name: f"{owner}.down_proj" for piece in pieces}
        self.matches.filled |= {key for key, name in self.owners.items() if name == owner}

    def prefix_for(self, owner: str, stored: str) -> str:
        """What stacked experts are called one by one: as near to their stored name as still leads to them."""
        parents = [stored.rsplit(".", count)[0] for count in (1, 2)]
        candidates = [*parents, *(f"{each}.experts" for each in parents), owner]
        return next(each for each in candidates if self.owner_of(each) == owner)

    def own_piece(self, name: str, slot: Slot, kind: str) -> Piece | None:
        shape = slot.shape[: 2 if kind == "weight" else 1]
        if weight := self.source.weights.get(f"{name}.{kind}"):
            return Piece(_checked(weight, shape))
        if weight := self.source.weights.get(f"{name.rpartition('.')[0]}.{slot.key}.{kind}"):
            return Piece(_checked(weight, (2 * shape[0], *shape[1:])), None, slot.rows)
        return None

    def stacked_piece(self, owner: str, experts: Experts, expert: int, place: int, kind: str, name: str) -> Piece:
        slot, key = experts.slots[place], f"{owner}.{experts.slots[place].key}{'_bias' if kind == 'bias' else ''}"
        stacks = [each for each in self.stacks.get(key, []) if _rearrangement(each) != "joined" or each.place == place]
        if not stacks or (how := _rearrangement(stacks[0])) is None:
            raise fault(self.source.folder, f"no shard holds {name}.{kind}")
        weight, (n, k) = stacks[0].weight, slot.shape
        rows = ALL if how == "joined" else halves(n, True)[place] if how == "interleaved" else slot.rows
        whole = n if rows == ALL else 2 * n
        if kind == "bias":
            return Piece(_checked(weight, (experts.number, whole)), expert, rows)
        if weight.shape == self.wanted[key].shape and len(weight.shape) == 2 and weight.format is None:
            weight = weight.reshaped((experts.number, n * k // weight.shape[1], weight.shape[1]))
        # FP4 is always stored by rows. The others are as the module has them, or else the other way round.
        turned = weight.shape[1:] == (k, whole) if whole != k else slot.transposed != (how == "transposed")
        turned = turned and not weight.is_fp4
        return Piece(_checked(weight, (experts.number, *(whole, k)[:: -1 if turned else 1])), expert, rows, turned)


def _rearrangement(stack: _Stack) -> str | None:
    """What transformers does to it: "", "joined", "interleaved", "transposed", or None for anything else."""
    if stack.converter is None:
        return ""
    operation, *others = stack.converter.operations
    if others or len(stack.converter.target_patterns) > 1:
        return None
    kind, axis = type(operation).__name__, getattr(operation, "dim", None)
    if kind == "Transpose":
        return "" if operation.check_dims else "transposed"
    if kind == "Interleave" and axis == 1 and not operation.inverse:
        return "interleaved"
    return "joined" if kind == "Concatenate" and axis == 1 and len(stack.converter.source_patterns) == 2 else None


def _check_known(weight: Weight) -> None:
    if weight.format is None and weight.data.dtype.itemsize == 1:
        raise weight.fault(f"is {weight.data.dtype}, in no scheme that the config names and nibtile reads")


def _check_shape(weight: Weight, needed: tuple[int, ...]) -> None:
    if weight.shape != needed:
        raise weight.fault(f"stands for shape {list(weight.shape)}, but the model needs {list(needed)}")


def _checked(weight: Weight, needed: tuple[int, ...]) -> Weight:
    _check_known(weight)
    _check_shape(weight, needed)
    return weight


def match(source: Source, transforms: list[Any] | None = None) -> Matches:
    """Raises if a weight of the model is missing, or has the wrong shape or type.

    Where transformers reads the files itself, it gives its `transforms`, and judges what is missing or misshapen.
    """
    is_strict = transforms is None
    transforms = get_model_conversion_mapping(source.skeleton) if transforms is None else transforms
    (matcher := _Matcher(source, transforms)).run(is_strict)
    if is_strict:
        _check_filled(source, matcher.wanted.keys() - matcher.matches.filled, matcher.matches.filled)
    matcher.matches.transforms = [each for each in transforms if each.was_used()]
    return matcher.matches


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


def check_shapes(model: Any, source: Source, shape_of: Callable[[str, Size], Size] = lambda key, whole: whole) -> None:
    """After loading. With a quantizer transformers 5.17 checks none, and what it joins could not be checked before."""
    needed = {name: shape_of(name, each.shape) for name, each in source.skeleton.named_parameters()}
    for name, parameter in model.named_parameters():
        if name in needed and parameter.numel() and parameter.shape != needed[name]:
            sizes = f"shape {list(parameter.shape)}, but the model needs {list(needed[name])}"
            raise fault(source.folder, f"the shards' parts of {name} join to {sizes}")
