"""KDA, in bf16 with K = V = 128. A case is (B, T, H). Each head's channels decay by 0.001 to 1 a token."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibtile import gdn
from nibtile.bench import timing
from nibtile.bench.cases.gdn import by_rule, rule_error, with_backward
from nibtile.bench.peers import gdn as peers
from nibtile.bench.timing import Case

_BOUND = -5.0


def kda_inputs(group: str, batch: int, tokens: int, heads: int) -> dict[str, Any]:
    """`kda_bounded` and `kda_softplus` pass a raw gate and beta in bf16, and the others finished ones in float32."""
    made: dict[str, Any] = {name: timing.normal(batch, tokens, heads, 128) for name in ("q", "k", "v", "g")}
    made |= {"beta": timing.normal(batch, tokens, heads), "use_qk_l2norm_in_kernel": True}
    rates = torch.logspace(-3, 0, 128, device="cuda").repeat(heads)
    raw = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "A_log": torch.zeros(heads, device="cuda")}
    if group.endswith("softplus"):
        return made | raw | {"dt_bias": rates.expm1().log()}
    made |= raw | {"dt_bias": (rates / -_BOUND).logit(), "lower_bound": _BOUND, "safe_gate": True}
    if group == "kda_bounded":
        return made
    state = {"initial_state": torch.randn(batch, heads, 128, 128, device="cuda")} if group == "kda_decode" else {}
    return _finished(made) | state


def _finished(inputs: dict[str, Any]) -> dict[str, Any]:
    if "dt_bias" not in inputs:
        return inputs
    raw = inputs["g"] + inputs["dt_bias"].view(-1, 128)
    g = _BOUND * raw.sigmoid() if "lower_bound" in inputs else -torch.nn.functional.softplus(raw)
    return {name: inputs[name] for name in ("q", "k", "v", "use_qk_l2norm_in_kernel")} | {
        "g": g,
        "beta": inputs["beta"].float().sigmoid(),
    }


def kda_error(name: str, result: Tensor, inputs: dict[str, Any]) -> float:
    return rule_error(name, result, _finished(inputs))


def kda_case(group: str, shape: tuple[int, int, int]) -> Case:
    batch, tokens, heads = shape
    read_bytes = batch * heads * max(tokens * 1024, 128 * 128 * 4)
    ours = partial(by_rule, gdn.fused_recurrent_kda if group == "kda_decode" else gdn.chunk_kda)
    rivals: dict[str, timing.Prepare] = {"fla": peers.fla_kda, "nibtile_triton": timing.on_tier("triton", ours)}
    if group == "kda_decode":
        rivals = {"fla": peers.fla_kda_decode, "copy": lambda inputs: inputs["initial_state"].clone}
    if group == "kda_bounded":
        rivals = {"flashkda": peers.flashkda, "cudnn": peers.cudnn_kda}
    case = Case(
        group, shape, read_bytes, lambda: (kda_inputs(group, *shape),), kda_error, ours, rivals, peers.forget_tuning
    )
    return with_backward(case, group) if "training" in group else case
