"""vLLM's Marlin kernels, prepared and called as its layers do."""

from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibtile.bench.timing import Call
from nibtile.fp4 import FP4Tensor
from nibtile.runtime.integers import round_up


@lru_cache(1)
def _locks() -> Tensor:
    """An engine keeps these. Without them, each call would zero new ones."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import (
        MARLIN_MAX_BLOCKS_PER_SM,
        marlin_make_workspace_new,
    )

    return marlin_make_workspace_new(torch.device("cuda", 0), MARLIN_MAX_BLOCKS_PER_SM)


def linear(x: Tensor, weight: FP4Tensor) -> Call:
    """For NVFP4."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as marlin

    layer, (n, k) = torch.nn.Module(), weight.shape
    assert weight.global_scale is not None
    tensors = weight.codes, weight.scales.view(torch.float8_e4m3fn), weight.global_scale
    names = "weight", "weight_scale", "weight_global_scale"
    for name, tensor in zip(names, tensors, strict=True):
        layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))  # it repacks in place
    vars(layer).update(output_size_per_partition=n, input_size_per_partition=k, params_dtype=x.dtype)
    marlin.prepare_fp4_layer_for_marlin(layer)
    return partial(marlin.apply_fp4_marlin_linear, x, *(getattr(layer, each) for each in names), _locks(), n, k)


@lru_cache(1)
def _experts(gate_up: FP4Tensor, down: FP4Tensor) -> tuple[Any, ...]:
    """Padded with zeros to the sizes that vLLM gives Marlin."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin

    _, hidden, width = down.shape
    more_hidden, more_width = round_up(hidden, 256) - hidden, round_up(width, 128) - width
    tensors = []
    for field, size, filling in ("codes", 2, 0), ("scales", 32, 127):
        halves = getattr(gate_up, field).unflatten(1, (2, width))
        tensors.append(pad(halves, (0, more_hidden // size, 0, more_width), value=filling).flatten(1, 2))
        tensors.append(pad(getattr(down, field), (0, more_width // size, 0, more_hidden), value=filling))
    return prepare_moe_mxfp4_layer_for_marlin(SimpleNamespace(params_dtype=torch.bfloat16), *tensors, None, None)


def moe(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor) -> Call:
    """For MXFP4. Padding x is not timed."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    (first, second, *scales, _, _), hidden = _experts(gate_up, down), x.shape[1]
    arguments = pad(x, (0, -hidden % 256)), first, second, None, None, *scales, weights.float(), ids.int()
    return lambda: fused_marlin_moe(*arguments, scalar_types.float4_e2m1f.id, workspace=_locks())[:, :hidden]
