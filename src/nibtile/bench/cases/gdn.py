"""The gated delta rule, in bf16 with K = V = 128. A case is (B, T, H) for the solve, and else (B, T, H, HV)."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibtile import gdn
from nibtile.bench import timing
from nibtile.bench.peers import gdn as peers
from nibtile.bench.timing import Call, Case
from nibtile.gdn import reference


def fused(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    return lambda: gdn.chunk_gated_delta_rule_fwd_kkt_solve(k, g, beta)


def error(name: str, result: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> float:
    sample = slice(-1, None), slice(-256, None)
    expected = reference.kkt_solve(k[sample], None if name == "flashqla_ungated" else g[sample], beta[sample])
    return timing.relative_error(result[sample], expected)


def solve_case(
    group: str, batch: int, tokens: int, heads: int, key_norm: float, rivals: dict[str, timing.Prepare]
) -> Case:
    def make_inputs() -> tuple[Tensor, Tensor, Tensor]:
        directions = 3 * timing.normal(heads, 128) + timing.normal(batch, tokens, heads, 128)  # of cosine 0.9
        g = -0.01 * torch.rand(batch, tokens // 64, 64, heads, device="cuda").cumsum(2).flatten(1, 2)
        return key_norm * torch.nn.functional.normalize(directions, dim=-1), g, torch.rand_like(g)

    read_bytes = batch * tokens * heads * (128 * 2 + 8)
    return Case(group, (batch, tokens, heads), read_bytes, make_inputs, error, fused, rivals, peers.forget_tuning)


def by_rule(operator: Any, inputs: dict[str, Any]) -> Call:
    return lambda: operator(**inputs, output_final_state=True)[0]


def rule_inputs(group: str, batch: int, tokens: int, key_heads: int, heads: int) -> dict[str, Any]:
    """Heads decay at rates spread from 0.001 to 1 a token. Packed sequences have lengths from 1 to `tokens`."""
    made: dict[str, Any] = {"use_qk_l2norm_in_kernel": group != "unit_keys"}
    if group == "packed":
        lengths = torch.randint(1, tokens + 1, (batch,), generator=torch.Generator().manual_seed(0)).tolist()
        made["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], device="cuda")
        batch, tokens = 1, sum(lengths)
    q, k, v = (timing.normal(batch, tokens, count, 128) for count in (key_heads, key_heads, heads))
    gate, beta = torch.rand(2, batch, tokens, heads, device="cuda")
    rates = {"weak_gates": 1e-5, "correlated": 1e-3}.get(group) or torch.logspace(-3, 0, heads, device="cuda")
    if group == "correlated":  # of cosine 0.9
        common = 3 * timing.normal(key_heads, 128)
        q, k, beta = q + common, k + common, 0.825 + 0.02 * beta
    if group == "unit_keys":
        q, k = (torch.nn.functional.normalize(each, dim=-1) for each in (q, k))
    if group == "decode":
        made["initial_state"] = torch.randn(batch, heads, 128, 128, device="cuda")
    return made | {"q": q, "k": k, "v": v, "g": -2 * rates * gate, "beta": beta}


def rule_error(name: str, result: Tensor, inputs: dict[str, Any]) -> float:
    """Of the last sequence's first and last heads, which decay least and most."""
    if name == "copy":
        return timing.relative_error(result, inputs["initial_state"].double())
    first = int(inputs["cu_seqlens"][-2]) if "cu_seqlens" in inputs else 0
    sample = slice(-1, None), slice(first, None), [0, -1]
    if not hasattr(inputs["v"], "expected"):  # a token at a time takes seconds
        q, k, v, g, beta = (inputs[each][sample].cpu() for each in _LEAVES)
        state = inputs["initial_state"][-1:, [0, -1]].cpu() if "initial_state" in inputs else None
        inputs["v"].expected = reference.rule(q, k, v, g, beta, None, state, inputs["use_qk_l2norm_in_kernel"])[0]
    return timing.relative_error(result[sample].cpu(), inputs["v"].expected)


def rule_case(group: str, shape: tuple[int, int, int, int]) -> Case:
    batch, tokens, key_heads, heads = shape
    read_bytes = batch * tokens * (2 * key_heads + heads) * 256 // (2 if group == "packed" else 1)
    operator: Callable[..., Any]
    if group == "decode":
        operator, read_bytes = gdn.fused_recurrent_gated_delta_rule, read_bytes + batch * heads * 128 * 128 * 4
        rivals = {"fla": peers.fla_decode, "copy": lambda inputs: inputs["initial_state"].clone}
    else:
        operator = gdn.chunk_gated_delta_rule
        rivals = {
            "fla": peers.fla,
            "flashqla": peers.flashqla,
            "nibtile_triton": timing.on_tier("triton", partial(by_rule, operator)),
        }
    make_inputs, ours = lambda: (rule_inputs(group, *shape),), partial(by_rule, operator)
    # On correlated keys the errors are the result, so no peer is left out for having a large one.
    worst = 1.0 if group == "correlated" else timing.WORST_ERROR
    return Case(group, shape, read_bytes, make_inputs, rule_error, ours, rivals, peers.forget_tuning, worst)


_LEAVES = "q", "k", "v", "g", "beta"


def trained(prepare: timing.Prepare) -> timing.Prepare:
    """The forward of `prepare`, and the gradients of all its inputs."""

    def forward_and_backward(inputs: dict[str, Any], d_out: Tensor) -> tuple[Tensor, ...]:
        leaves = {name: inputs[name].detach().requires_grad_() for name in _LEAVES}
        return torch.autograd.grad(prepare(inputs | leaves)(), [*leaves.values()], d_out)

    return lambda *arguments: partial(forward_and_backward, *arguments)


def training_error(name: str, results: tuple[Tensor, ...], inputs: dict[str, Any], d_out: Tensor) -> float:
    """The worst of the five gradients, on the last 256 tokens of the first and last key heads."""

    def sample(tensor: Tensor) -> Tensor:
        return tensor[-1:].unflatten(2, (inputs["k"].shape[2], -1))[:, :, [0, -1]].flatten(2, 3).cpu().double()

    def rule(tensors: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = tensors
        return reference.rule(q, k, v, g, beta, None, state, True)

    if "expected" not in vars(d_out):
        tensors = [sample(inputs[each]) for each in _LEAVES]
        state = rule([each[:, :-256] for each in tensors], None)[1]
        leaves = [each[:, -256:].requires_grad_() for each in tensors]
        out = rule(leaves, state)[0]
        vars(d_out)["expected"] = torch.autograd.grad(out, leaves, sample(d_out)[:, -256:])
    pairs = zip(results, vars(d_out)["expected"], strict=True)
    return torch.tensor([timing.relative_error(sample(each[:, -256:]), right) for each, right in pairs]).max().item()


def training_case(group: str, shape: tuple[int, int, int, int]) -> Case:
    return with_backward(rule_case(group.removeprefix("training_"), shape), group)


def with_backward(forward: Case, group: str) -> Case:
    def make_inputs() -> tuple[dict[str, Any], Tensor]:
        (inputs,) = forward.make_inputs()
        return inputs, torch.randn_like(inputs["v"])

    rivals = {name: trained(prepare) for name, prepare in forward.peers.items()}
    ours = trained(forward.ours)
    return dataclasses.replace(
        forward, group=group, make_inputs=make_inputs, error=training_error, ours=ours, peers=rivals
    )


def layer_cases(batch: int, tokens: int) -> Iterator[Case]:
    """At Qwen3-Next's widths."""

    def conv_inputs() -> tuple[Tensor, ...]:
        return timing.normal(batch, tokens, 8192), timing.normal(8192, 4), timing.normal(batch, 8192, 4)

    def conv(x: Tensor, weight: Tensor, state: Tensor) -> Call:
        return lambda: gdn.causal_conv1d(x, weight, activation="silu", initial_state=state, output_final_state=True)[0]

    def conv_error(name: str, result: Tensor, x: Tensor, weight: Tensor, state: Tensor) -> float:
        if name == "copy":
            return timing.relative_error(result[:, :tokens], x.double())
        expected = reference.conv(x[-1:, :99], weight, None, "silu", state[-1:])[0]
        return timing.relative_error(result[-1:, :99], expected)

    def norm_inputs() -> tuple[Tensor, ...]:
        return *timing.normal(2, batch, tokens, 32, 128), timing.normal(128)

    def norm_error(name: str, result: Tensor, x: Tensor, gate: Tensor, weight: Tensor) -> float:
        expected = x.double() if name == "copy" else reference.norm(x, gate, weight)
        return timing.relative_error(result[..., :128], expected)

    def norm(*inputs: Tensor) -> Call:
        return partial(gdn.gated_rms_norm, *inputs)

    # Each copy moves as many bytes as the operator.
    shape, copy = (batch, tokens, 16, 32), {"copy": lambda x, _, state: torch.cat([x, state.mT], 1).clone}
    yield Case("conv", shape, batch * (tokens + 4) * 16384, conv_inputs, conv_error, conv, copy)
    copy = {"copy": lambda x, gate, _: torch.cat([x, gate[..., :64]], 3).clone}
    yield Case("norm", shape, batch * tokens * 16384, norm_inputs, norm_error, norm, copy)
