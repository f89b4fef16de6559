"""The solve takes keys, a cumulative natural-log gate and beta. The whole rule takes nibtile's arguments by name."""

import gc
import math
import os
from typing import Any

import torch
from torch import Tensor

from nibtile.bench.peers.mla import vllm_ops
from nibtile.bench.timing import Call

os.environ.setdefault("FLA_FLASH_QLA", "0")  # or flash-linear-attention hands its work to FlashQLA
os.environ.setdefault("FLA_CACHE_RESULTS", "0")


def forget_tuning() -> None:
    """flash-linear-attention's autotuners ignore T, and a choice made for another T can be three times slower."""
    from nibtile.runtime.kernels.triton_internals import Autotuner

    for tuner in [each for each in gc.get_objects() if issubclass(type(each), Autotuner)]:
        tuner.cache.clear()


def fla_unfused(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    from fla.ops.common.chunk_scaled_dot_kkt import chunk_scaled_dot_kkt_fwd
    from fla.ops.utils import solve_tril

    log2_gate = g / math.log(2)
    return lambda: solve_tril(A=chunk_scaled_dot_kkt_fwd(k=k, g=log2_gate, beta=beta), output_dtype=k.dtype)


def fla_fused(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    """Its kernel has no launcher of its own, and needs zeros above the diagonal blocks."""
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd_kkt_solve_kernel as kernel

    batch, tokens, heads, width = k.shape
    arguments = {"k": k, "g": g / math.log(2), "beta": beta, "cu_seqlens": None, "chunk_indices": None}

    def call() -> Tensor:
        out = k.new_zeros(batch, tokens, heads, 64)
        kernel[tokens // 64, batch * heads](**arguments, A=out, T=tokens, H=heads, HV=heads, K=width, BT=64, BC=16)
        return out

    return call


def flashqla_ungated(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    """FlashQLA applies the gate in a later kernel, so this does less than the others."""
    from flash_qla.ops.gated_delta_rule.chunk import kkt_solve

    return lambda: kkt_solve(k=k, b=beta)


def fla(inputs: dict[str, Any]) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return lambda: chunk_gated_delta_rule(**inputs, output_final_state=True)[0]


def fla_decode(inputs: dict[str, Any]) -> Call:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return lambda: fused_recurrent_gated_delta_rule(**inputs, output_final_state=True)[0]


def flashqla(inputs: dict[str, Any]) -> Call:
    """Its own l2norm comes from `torch.compile`, and in some processes takes three times as long as this one."""
    from fla.modules.norm.l2norm import l2norm
    from flash_qla import chunk_gated_delta_rule

    def call() -> Tensor:
        units = {name: l2norm(inputs[name]) for name in "qk" if inputs["use_qk_l2norm_in_kernel"]}
        return chunk_gated_delta_rule(**inputs | units | {"use_qk_l2norm_in_kernel": False}, output_final_state=True)[0]

    return call


def fla_kda(inputs: dict[str, Any]) -> Call:
    from fla.ops.kda import chunk_kda

    return lambda: chunk_kda(**inputs, output_final_state=True)[0]


def fla_kda_decode(inputs: dict[str, Any]) -> Call:
    from fla.ops.kda import fused_recurrent_kda

    return lambda: fused_recurrent_kda(**inputs, output_final_state=True)[0]


def _as_packed(inputs: dict[str, Any]) -> tuple[list[Tensor], Tensor, Tensor]:
    """q, k, v, g and beta as `[B * T, ...]`, the boundaries, and states of zeros."""
    batch, tokens, heads, width = inputs["v"].shape
    edges = tokens * torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    states = torch.zeros(batch, heads, width, width, device="cuda")
    return [inputs[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta")], edges, states


def flashkda(inputs: dict[str, Any]) -> Call:
    """vLLM's build, whose states are float32."""
    (rows, edges, initial), ops, out = _as_packed(inputs), vllm_ops("_flashkda_C"), torch.empty_like(inputs["v"])
    (batch, tokens, heads, width), final = out.shape, torch.empty_like(initial)
    workspace = out.new_empty(ops.get_workspace_size(batch * tokens, heads, batch), dtype=torch.uint8)
    arguments = *(each[None] for each in rows), width**-0.5, out.flatten(0, 1)[None], workspace
    gate = inputs["A_log"], inputs["dt_bias"].view(heads, width), inputs["lower_bound"]

    def call() -> Tensor:
        ops.fwd(*arguments, *gate, edges, initial, final)
        return out

    return call


def cudnn_kda(inputs: dict[str, Any]) -> Call:
    """It takes its raw gate and beta in float32."""
    from cudnn.linear_attention import kimi_delta_attention

    (q, k, v, g, beta), edges, initial = _as_packed(inputs)
    options = {name: inputs[name] for name in ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate")}
    options |= {"a_log": inputs["A_log"], "dt_bias": inputs["dt_bias"].view(q.shape[1:])}
    options |= {"gate_lower_bound": inputs["lower_bound"], "initial_state": initial, "output_final_state": True}
    arguments = q, k, v, g.float(), beta.float(), edges
    return lambda: kimi_delta_attention(*arguments, plan_name="kda_hopper_cuda", **options)[0].view_as(inputs["v"])
