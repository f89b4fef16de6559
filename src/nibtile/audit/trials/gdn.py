"""The gated delta rule, its solve and the rest of its layer."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibtile import gdn
from nibtile.audit.inputs.rule import in_kernel, problem
from nibtile.audit.trial import Arguments, Trial, random_parts
from nibtile.gdn import reference

ROUNDED_ONCE = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 1e-5}
CHUNKED = {torch.bfloat16: 1e-2, torch.float16: 3e-3, torch.float32: 1e-5}  # its products' operands are rounded too
GRADIENTS = {torch.bfloat16: 2e-2, torch.float16: 1e-3, torch.float32: 2e-5}
_BY_TOKEN = ("q", "k", "v", "g", "beta", "x")


def _batched(arguments: Arguments) -> dict[str, int]:
    return {} if "cu_seqlens" in arguments else dict.fromkeys((*_BY_TOKEN, "A", "gate", "initial_state"), 0)


def _inputs(device: torch.device, batch: int, tokens: int, packed: bool, **options: Any) -> Arguments:
    arguments = problem(device, random_parts(batch * tokens, batch) if packed else (batch, tokens), **options)
    return arguments | {"cu_seqlens": arguments["cu_seqlens"].int()} if packed else arguments


def rule_definition(
    g: Tensor | None = None,
    beta: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    output_final_state: bool = True,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """`reference.rule` with all the operators' options."""
    ones = others["v"].new_ones(others["v"].shape[:3])
    g, beta = ones - 1 if g is None else g, ones if beta is None else beta
    if use_gate_in_kernel:
        raw = g if dt_bias is None else g + dt_bias.view(g.shape[2:])
        rate = 1 if A_log is None else A_log.exp().view(-1, *[1] * (g.ndim - 3))
        g = -rate * torch.nn.functional.softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    if state_v_first and "initial_state" in others:
        others["initial_state"] = others["initial_state"].mT
    out, state = reference.rule(g=g, beta=beta, **others)
    return out, state.mT if state_v_first else state


def _on_a_pool(trial: Trial, owners: str) -> Trial:
    """`owners` is "sequences" or "tokens": each of them leaves its state in a slot of its own."""
    state, like = trial.arguments["initial_state"], trial.tensors()[0]
    batch, tokens = like.shape[:2]
    drafts = tokens if owners == "tokens" else 1

    def definition(initial_state: Tensor, state_indices: Tensor, **others: Any) -> Any:
        slots, pool = state_indices.view(batch, drafts), initial_state.to(torch.float64, copy=True)
        accepted = others.pop("num_accepted_tokens", torch.ones_like(slots[:, 0]))
        first = initial_state[slots.gather(1, accepted.long()[:, None] - 1)[:, 0]]
        for column, end in enumerate(range(tokens - drafts + 1, tokens + 1)):
            so_far = {name: each[:, :end] for name, each in others.items() if name in _BY_TOKEN}
            out, pool[slots[:, column]] = trial.definition(initial_state=first, **others | so_far)
        return out, pool

    size = batch * drafts + 2
    pool = {"initial_state": state.new_empty((size, *state.shape[1:])).normal_()}
    pool["state_indices"] = torch.randperm(size)[:-2].int().to(like.device)
    if owners == "tokens":
        pool["state_indices"] = pool["state_indices"].view(batch, drafts)
        pool["num_accepted_tokens"] = torch.randint(1, drafts + 1, (batch,)).int().to(like.device)
    arguments = trial.arguments | pool
    return replace(trial, definition=definition, arguments=arguments, batched={}, written=("initial_state",))


def chunked(
    device: torch.device,
    batch: int = 3,
    tokens: int = 20,
    heads: tuple[int, int] = (1, 1),
    widths: tuple[int, int] = (32, 80),
    dtype: torch.dtype = torch.bfloat16,
    packed: bool = False,
    raw: bool = False,
    v_first: bool = False,
    backward: bool = False,
    kda: bool = False,
    bound: float | None = None,
) -> Trial:
    """`raw` moves a layer's arithmetic into the kernel."""
    arguments = _inputs(device, batch, tokens, packed, heads=heads, widths=widths, dtype=dtype, by_channel=kda)
    arguments = (in_kernel(arguments, 3 if kda else 0.05, bound) if raw else arguments) | {"output_final_state": True}
    if v_first:
        arguments |= {"state_v_first": True, "initial_state": arguments["initial_state"].mT.contiguous()}
    operator: Callable[..., Any] = gdn.chunk_kda if kda else gdn.chunk_gated_delta_rule
    trial = Trial(operator, rule_definition, arguments, CHUNKED[dtype], _batched(arguments))
    if not backward:
        return trial
    seeds = {"d_out": torch.randn_like(arguments["v"]), "d_state": torch.randn_like(arguments["initial_state"])}
    return trial.backward((*_BY_TOKEN, "initial_state"), GRADIENTS[dtype], **seeds)


def recurrent(device: torch.device, tokens: int = 3, pool: str | None = None, **options: Any) -> Trial:
    trial = chunked(device, tokens=tokens, **options)
    limit = ROUNDED_ONCE[trial.arguments["v"].dtype]
    operator = gdn.fused_recurrent_kda if options.get("kda") else gdn.fused_recurrent_gated_delta_rule
    trial = replace(trial, operator=operator, limit=limit)
    return _on_a_pool(trial, pool) if pool else trial


def _solve(function: Callable[..., Tensor], definition: Callable[..., Tensor]) -> Callable[..., Trial]:
    def make(
        device: torch.device,
        batch: int = 3,
        tokens: int = 40,
        heads: tuple[int, int] = (1, 2),
        width: int = 32,
        dtype: torch.dtype = torch.bfloat16,
        packed: bool = False,
        chunk: int = 64,
        output_dtype: torch.dtype = torch.bfloat16,
    ) -> Trial:
        made = _inputs(device, batch, tokens, packed, heads=heads, widths=(width, 1), dtype=dtype)
        arguments: Arguments = {name: made[name] for name in ("k", "g", "beta", "cu_seqlens") if name in made}
        arguments |= {"chunk_size": chunk, "output_dtype": output_dtype}
        arguments["g"] = reference.cumsum(made["g"], chunk, False, made.get("cu_seqlens")).float()
        limit = ROUNDED_ONCE[output_dtype]
        return Trial(function, lambda output_dtype, **others: definition(**others), arguments, limit, _batched(made))

    return make


kkt_solve = _solve(gdn.chunk_gated_delta_rule_fwd_kkt_solve, reference.kkt_solve)
kkt = _solve(gdn.chunk_scaled_dot_kkt_fwd, reference.kkt)


def solve_tril(device: torch.device, **options: Any) -> Trial:
    lower = kkt(device, **options)
    arguments = {"A": lower.expected()[0].float(), "cu_seqlens": lower.arguments.get("cu_seqlens")}
    return Trial(gdn.solve_tril, reference.solve_tril, arguments, 1e-5, lower.batched)


def cumsum(
    device: torch.device,
    batch: int = 3,
    tokens: int = 40,
    heads: int = 5,
    packed: bool = False,
    chunk: int = 16,
    reverse: bool = False,
) -> Trial:
    made = _inputs(device, batch, tokens, packed, heads=(1, heads), widths=(1, 1))
    arguments = {"g": made["g"], "chunk_size": chunk, "reverse": reverse, "cu_seqlens": made.get("cu_seqlens")}
    return Trial(gdn.chunk_local_cumsum, reference.cumsum, arguments, 1e-6, _batched(made))


def conv(
    device: torch.device,
    batch: int = 3,
    tokens: int = 20,
    channels: int = 128,
    taps: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    packed: bool = False,
    pool: str | None = None,
    backward: bool = False,
) -> Trial:
    shapes = {"x": (1, batch * tokens, channels) if packed else (batch, tokens, channels), "weight": (channels, taps)}
    shapes |= {"bias": (channels,), "initial_state": (batch, channels, taps)}
    arguments: Arguments = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    arguments |= {"activation": "silu", "output_final_state": True}
    if packed:
        edges = [0, *itertools.accumulate(random_parts(batch * tokens, batch))]
        arguments["cu_seqlens"] = torch.tensor(edges, dtype=torch.int32, device=device)

    def definition(output_final_state: bool, **others: Any) -> tuple[Tensor, Tensor]:
        return reference.conv(**others)

    trial = Trial(gdn.causal_conv1d, definition, arguments, ROUNDED_ONCE[dtype], _batched(arguments))
    if backward:
        return trial.backward(list(shapes), trial.limit, d_out=torch.randn_like(arguments["x"]))
    return _on_a_pool(trial, pool) if pool else trial


def norm(
    device: torch.device, rows: int = 5, width: int = 128, dtype: torch.dtype = torch.bfloat16, backward: bool = False
) -> Trial:
    x, gate, d_out = (torch.randn(rows, 3, width).to(device, dtype) for _ in range(3))
    arguments = {"x": x, "gate": gate, "weight": torch.randn(width).to(device)}
    trial = Trial(gdn.gated_rms_norm, reference.norm, arguments, ROUNDED_ONCE[dtype], _batched(arguments))
    return trial.backward(list(arguments), trial.limit, d_out=d_out) if backward else trial
