"""Which modules can hold FP4 weights, and which of them are worth quantising."""

import functools
import inspect
import re
from typing import Any

import torch
from torch.nn import Linear, Module

from nibtile.fp4.experts import MAX_EXPERTS, SWIGLU_LIMIT, SWIGLU_SLOPE

# These read the same input. Servers join them into one GEMM, which has one tensor scale.
MERGED_LINEARS = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
]
_ROUTER, _GATES = "it chooses experts", "it makes the delta rule's gates, and is tiny"
_SENSITIVE = {
    **dict.fromkeys(["gate", "router", "shared_expert_gate"], _ROUTER),
    **dict.fromkeys(["in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj"], _GATES),
    "kv_b_proj": "MLA multiplies by it a head at a time",
}


def is_experts(module: Module) -> bool:
    return "Experts" in type(module).__name__ and any(each.ndim == 3 for each in module.parameters(recurse=False))


def activation_of(experts: Any) -> str | None:
    """`fp4.moe`'s name for what a layer of experts computes, found by trying it, or None if it cannot."""
    weights = {"gate_up_proj", "down_proj"}
    if not hasattr(experts, "_apply_gate") or not experts.has_gate or len(experts.down_proj) > MAX_EXPERTS:
        return None
    if {name for name, _ in experts.named_parameters()} not in (
        weights,
        weights | {f"{each}_bias" for each in weights},
    ):
        return None
    if getattr(experts, "has_post_expert_norm", False):
        return None
    gate, up = torch.cartesian_prod(*[torch.tensor([-1e3, -9, -1.5, 0.3, 2, 9, 1e3], device="cpu")] * 2).T
    found = experts._apply_gate(torch.stack([gate, up], 0 if experts.is_concatenated else 1).view(1, -1))[0]
    clamped = gate.clamp(max=SWIGLU_LIMIT)
    known = {
        "silu": gate * gate.sigmoid() * up,
        "clamped_swiglu": clamped * (SWIGLU_SLOPE * clamped).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1),
    }
    return next((name for name, values in known.items() if torch.allclose(found, values, atol=1e-5)), None)


def obstacle(model: Any, name: str) -> str | None:
    """Why a linear layer or a layer of experts cannot be an FP4 one."""
    module, (parent, _, leaf) = model.get_submodule(name), name.rpartition(".")
    if is_experts(module):
        return None if activation_of(module) else "fp4.moe cannot compute these experts"
    if type(module).forward is not Linear.forward:
        return f"it is a {type(module).__name__}, not a plain Linear"
    if leaf in _weights_read_by(model.get_submodule(parent).__class__):
        return "the module around it reads its weight"
    return None


def objection(model: Any, name: str) -> str | None:
    """Why a dense layer that could be quantised is not."""
    module, decoder = model.get_submodule(name), model.get_decoder()
    if module is model.get_output_embeddings() or decoder is module:
        return "it is the output layer"
    if f"{name}.weight" in (tied := model.all_tied_weights_keys) or f"{name}.weight" in tied.values():
        return "its weight is tied to another"
    parts = name.split(".")
    if not any(model.get_submodule(".".join(parts[:count])) is decoder for count in range(len(parts))):
        return "it is outside the language model"
    if any(re.search(rf"\b{re.escape(each)}\b", name) for each in model._keep_in_fp32_modules_strict or ()):
        return "the model keeps it in float32"
    return _ROUTER if "router" in parts else _SENSITIVE.get(parts[-1])


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose `.weight` a module's methods name, other than where it is made."""
    try:
        methods = [each for name, each in vars(kind).items() if inspect.isfunction(each) and "init" not in name]
        return set(re.findall(r"self\.(\w+)\.weight\b", "".join(map(inspect.getsource, methods))))
    except OSError:
        return set()
