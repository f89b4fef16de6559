"""The solve takes keys, a cumulative natural-log gate and beta. The whole rule takes nibtile's arguments by name."""

import gc
import math
import os
from typing import Any

from torch import Tensor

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
