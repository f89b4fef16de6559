"""Which modules of a model can be split across ranks, and where.

A *block* takes the whole input, and its ranks' results add up to the whole result: attention or a gated delta layer by
heads, an MLP by its inner features, and a layer of experts by experts.
"""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Linear, Module

from nibtile.hf.fp4.experts import describe, is_experts
from nibtile.hf.layers import delta, latent
from nibtile.parallel.collectives import check_divides


@dataclass(frozen=True)
class Cut:
    """Along an axis of a tensor. Where it has `sections`, such as q, k and v, a rank has a share of each."""

    axis: int
    sections: tuple[int, ...] = ()

    def runs(self, size: int, rank: int, ranks: int) -> list[range]:
        sections = self.sections or (size,)
        starts = [sum(sections[:place]) + rank * each // ranks for place, each in enumerate(sections)]
        return [range(start, start + each // ranks) for start, each in zip(starts, sections, strict=True)]


ROWS, COLUMNS = Cut(0), Cut(1)


@dataclass
class Block:
    kind: str
    counts: dict[str, int]  # what must divide
    cuts: dict[str, Cut]  # by child or parameter
    whole: tuple[str, ...] = ()  # the children that every rank has all of
    sizes: tuple[str, ...] = ()  # attributes that shrink with the share
    repeats: dict[str, int] = field(default_factory=dict)  # whole children with fewer heads than ranks, and how many


def block_of(model: Any, name: str, ranks: int) -> Block | str | None:
    """Or why a module that looks like a block is none. Raises if a size does not divide."""
    module = model.get_submodule(name)
    children = {child for child, each in module.named_children() if next(each.parameters(), None) is not None}
    if is_experts(module):
        block = _experts(module)
    elif delta.matches(module):
        block = _delta(module, children)
    elif latent.matches(module):
        block = _latent(module)
    elif "Attention" in (kind := type(module).__name__) and "DecoderLayer" not in kind and children:
        block = _attention(module, ranks) if _counts_its_heads(model, name) else None
    elif "MLP" in kind and children and "experts" not in children:
        block = _mlp(module)
    else:
        return None
    parts = children | set(module._parameters)
    if block is None or parts - {*block.cuts, *block.whole}:
        return "it has parts that nibtile cannot split"
    block.cuts = {part: cut for part, cut in block.cuts.items() if part in parts}
    if any(isinstance(each, Linear) and type(each) is not Linear for each in module.children()):
        return "its linear layers are not plain ones"
    for what, count in block.counts.items():
        check_divides(what, count, ranks, f" of {name}")
    return block


def _experts(module: Any) -> Block | None:
    if not hasattr(module, "_apply_gate") or isinstance(describe(module), str):
        return None
    return Block(
        "experts", {"experts": len(module.down_proj)}, dict.fromkeys(module._parameters, ROWS), (), ("num_experts",)
    )


def _delta(layer: Any, children: set[str]) -> Block | None:
    if set(layer._modules) not in delta.LAYOUTS:
        return None
    qkv, norms = Cut(0, (layer.key_dim, layer.key_dim, layer.value_dim)), ("norm", "o_norm")
    cuts = dict.fromkeys([*sorted(children - {*norms}), "A_log", "dt_bias"], ROWS)
    cuts |= {"conv1d": qkv, "in_proj_qkv": qkv, "out_proj": COLUMNS, "o_proj": COLUMNS}
    sizes = "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"
    return Block("heads", {"key heads": layer.num_k_heads}, cuts, norms, sizes)


def _latent(layer: Any) -> Block:
    """The cache has no heads, so every rank holds all of it."""
    cuts = {"q_proj": ROWS, "q_b_proj": ROWS, "kv_b_proj": ROWS, "o_proj": COLUMNS}
    whole = "q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"
    return Block(
        "heads", {"heads": layer.config.num_attention_heads}, cuts, whole, ("num_heads", "num_key_value_heads")
    )


def _counts_its_heads(model: Any, name: str) -> bool:
    """From what its projections give. An attention that transformers' own plan splits does, and so does gpt-oss's."""
    if model.config.model_type == "gpt_oss":
        return True
    suffix = re.sub(r"\.\d+\.", ".*.", f"{name}.q_proj")
    plan = model.config.get_text_config().base_model_tp_plan or {}
    return any(suffix.endswith(pattern) and style == "colwise" for pattern, style in plan.items())


def _attention(layer: Any, ranks: int) -> Block | None:
    norms = [each for name, each in layer.named_children() if name in ("q_norm", "k_norm")]
    if any(each.shape != (layer.head_dim,) for norm in norms for each in norm.parameters()):
        return None
    if not all(isinstance(getattr(layer, f"{each}_proj", None), Linear) for each in "qkvo"):
        return None
    heads, key_heads = layer.o_proj.in_features // layer.head_dim, layer.k_proj.out_features // layer.head_dim
    cuts, whole = {"q_proj": ROWS, "sinks": ROWS, "o_proj": COLUMNS}, ("q_norm", "k_norm")
    if ranks > key_heads and ranks % key_heads == 0:
        repeats = dict.fromkeys(["k_proj", "v_proj"], key_heads)
        return Block("heads", {"heads": heads}, cuts, (*whole, *repeats), (), repeats)
    return Block("heads", {"key heads": key_heads}, cuts | {"k_proj": ROWS, "v_proj": ROWS}, whole)


def _mlp(module: Module) -> Block | None:
    """One with methods of its own may work across its inner features."""
    methods = {name for name, each in vars(type(module)).items() if inspect.isfunction(each)}
    if not isinstance(down := getattr(module, "down_proj", None), Linear) or methods - {"__init__", "forward"}:
        return None
    return Block(
        "features", {"inner features": down.in_features}, {"gate_proj": ROWS, "up_proj": ROWS, "down_proj": COLUMNS}
    )
