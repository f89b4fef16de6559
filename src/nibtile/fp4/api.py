"""The public FP4 operators: check, allocate, call the op."""

import math

import torch
from torch import Tensor

from nibtile.fp4.autograd import linear_with_tangent, tracked_experts, tracked_linear
from nibtile.fp4.experts import MAX_CHOICES, Limit, check_activation, check_expert_shapes, weighed_inputs
from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.packed import PackedFP4Tensor, operand_of
from nibtile.fp4.params import FP4Operand, Layer, MatmulParams, QuantizeParams, matmul_op, quantize_op
from nibtile.fp4.tensor import (
    FP4Tensor,
    as_matrix,
    as_rows,
    check_activations,
    check_blocks,
    check_format,
    check_global_scale,
    flat,
)
from nibtile.runtime.autograd import follow_autocast, without_backward
from nibtile.runtime.checks import FLOATS, INDICES, check_choice, check_count, check_output, check_tensor
from nibtile.runtime.plans import planned
from nibtile.runtime.torch_internals import in_forward_mode


def quantize(
    x: Tensor, format: str, *, rule: str | None = None, global_scale: Tensor | float | None = None
) -> FP4Tensor:
    """Quantise `x [..., K]` in blocks along its last axis. Every device and tier gives the same bytes.

    Args:
        x: bf16, fp16 or float32, with K a multiple of the format's block size.
        format: "nvfp4" (blocks of 16) or "mxfp4" (blocks of 32).
        rule: how a block's scale is chosen. "nearest" (default) or "search" for NVFP4; "even" (default), "floor",
            "rceil" or "ceil" for MXFP4.
        global_scale: NVFP4's tensor scale, of shape `()` or `x.shape[:-1]`. By default it follows from x's largest
            magnitude. Values beyond a given scale's range saturate.

    A block that holds NaN or Inf gets a NaN scale. No gradient flows through the result.
    """
    format = check_format("format", format)
    if rule is None:
        rule = RULES[format][0]
    rule = rule.lower() if isinstance(rule, str) else rule
    check_choice(f"rule, for {format},", rule, RULES[format])
    check_tensor("x", x, None, FLOATS)
    check_blocks("x", x.shape, format)
    given_scale = check_global_scale("global_scale", global_scale, format, x)
    check_count("K", x.shape[-1])

    codes = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8)
    scales = codes.new_empty((*x.shape[:-1], x.shape[-1] // BLOCK_SIZES[format]))
    found_scale = x.new_empty((), dtype=torch.float32) if format == "nvfp4" and given_scale is None else None
    quantize_op(
        QuantizeParams(as_rows(x), format, rule, flat(given_scale), as_rows(codes), as_rows(scales), found_scale)
    )
    return FP4Tensor(codes, scales, format, found_scale if given_scale is None else given_scale)


@planned
def linear(
    x: Tensor,
    weight: FP4Tensor | PackedFP4Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    input_scale: Tensor | float | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and returned in x's dtype, or autocast's.

    Args:
        x: `[..., K]` in bf16, fp16 or float32.
        weight: `[N, K]`, plain or from `pack`.
        bias: `[N]`.
        activations: an FP4 format to quantise x to first, by its default rule. With "fp8", both x and the weight are
            rounded to E4M3, under one scale a row. None keeps x as it is.
        input_scale: the tensor scale of NVFP4 activations, of shape `()` or `x.shape[:-1]`. By default each row gets
            its own, so that no token affects another.

    Gradients reach x and the bias. They pass straight through the quantising of x.
    """
    check_tensor("x", x, None, FLOATS)

    shape, device = x.shape, x.device
    operand, (n, _) = _check_weight("weight", weight, "N, K", "x", shape, device)
    if bias is not None:
        check_tensor("bias", bias, (n,), FLOATS, device)
    activations = check_activations(activations)
    if activations in BLOCK_SIZES:
        check_blocks("x", shape, activations)
    if input_scale is not None:
        input_scale = flat(check_global_scale("input_scale", input_scale, activations, x))
    x = follow_autocast(x)

    check_count("the number of rows of x", math.prod(shape[:-1]))
    run = linear_with_tangent if in_forward_mode() else tracked_linear
    out = run(x, bias, input_scale, operand, activations, n)
    return without_backward("fp4.linear", out, input_scale, operand.global_scale)


@planned
def matmul(
    a: FP4Tensor, b: FP4Tensor | PackedFP4Tensor, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """`a @ b.T` for `a [M, K]` and `b [N, K]`, both FP4, in the same or different formats, summed in float32.

    The result has `out_dtype`, or else the dtype of `out`, or else bf16. `a` may have more leading axes than one.
    """
    if not isinstance(a, FP4Tensor):
        raise TypeError(f"a is a {type(a).__name__}, but must be an FP4Tensor")
    weight, (n, _) = _check_weight("b", b, "N, K", "a", a.shape, a.device)
    if out_dtype is not None:
        check_choice("out_dtype", out_dtype, FLOATS)
    shape = (*a.shape[:-1], n)
    if out is None:
        out = a.codes.new_empty(shape, dtype=out_dtype or torch.bfloat16)
    else:
        check_output("out", out, shape, FLOATS if out_dtype is None else (out_dtype,), a.codes)
    matrix = as_matrix(a)
    check_count("the number of rows of a", matrix.codes.shape[0])

    # Leading axes with gaps between them cannot be viewed as rows.
    target = out if out.ndim == 2 or out.is_contiguous() else out.new_empty(shape)
    matmul_op(MatmulParams(matrix.at(None), weight.at(None), as_rows(target)[None]))
    if target is not out:
        out.copy_(target)
    return without_backward("fp4.matmul", out, a.global_scale, weight.global_scale)


@planned
def moe(
    x: Tensor,
    gate_up: FP4Tensor | PackedFP4Tensor,
    down: FP4Tensor | PackedFP4Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gated: bool = True,
    limit: Limit = None,
    weigh_inputs: bool = False,
    activations: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """A layer of experts: each token's sum of `weight * down(activation(gate_up(x)))` over its experts.

    Args:
        x: `[..., H]` in bf16, fp16 or float32. The result has its shape, and its dtype or autocast's.
        gate_up: `[E, 2 * I, H]`, plain or from `pack`, with the gate's rows first. With no gate, `[E, I, H]`.
        down: `[E, H, I]`.
        expert_ids: int32 or int64 `[..., top_k]`. An id outside 0 to E - 1, such as -1, adds nothing.
        expert_weights: `[..., top_k]`, used as given.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu2" for `f(gate) * up`, or gpt-oss's "clamped_swiglu".
        gated: False for experts that have no gate, and compute `f(up)`.
        limit: the gate is first clamped from above to this, and up from both sides. Two numbers give each its own.
        weigh_inputs: whether a weight multiplies its expert's input, as in Llama 4, and not the result.
        activations: "fp8" runs both GEMMs as `linear` does with it. None keeps their inputs as they are.
        gate_up_bias: shaped like gate_up's first two axes.
        down_bias: `[E, H]`.

    Gradients reach x, `expert_weights` and the biases.
    """
    check_tensor("x", x, None, FLOATS)
    device = x.device
    first, (experts, both, hidden) = _check_weight("gate_up", gate_up, "E, 2 * I, H", "x", x.shape, device)
    second, down_shape = _check_weight("down", down, "E, H, I", "x", None, device)
    function = check_activation(activation, gated, limit)
    activations = check_activations(activations, of_experts=True)
    check_expert_shapes(gate_up.shape, down_shape, function.parts)
    check_tensor("expert_ids", expert_ids, (*x.shape[:-1], "top_k"), INDICES, device)
    check_tensor("expert_weights", expert_weights, expert_ids.shape, FLOATS, device)
    check_count("top_k", expert_ids.shape[-1], MAX_CHOICES)
    for name, bias, n in (("gate_up_bias", gate_up_bias, both), ("down_bias", down_bias, hidden)):
        if bias is not None:
            check_tensor(name, bias, (experts, n), FLOATS, device)
    x = follow_autocast(x)

    if weigh_inputs:
        x, expert_ids, expert_weights = weighed_inputs(x, expert_ids, expert_weights, experts)
    layer = Layer(x, expert_ids, expert_weights, function, down_shape[2], first, gate_up_bias, second)
    out = without_backward(
        "fp4.moe", tracked_experts(layer, down_bias, activations), first.global_scale, second.global_scale
    )
    return out.sum(-2, dtype=out.dtype) if weigh_inputs else out


def _check_weight(
    name: str,
    weight: FP4Tensor | PackedFP4Tensor,
    axes: str,
    left_name: str,
    left_shape: torch.Size | None,
    device: torch.device,
) -> tuple[FP4Operand, torch.Size]:
    if not isinstance(weight, (PackedFP4Tensor, FP4Tensor)):
        raise TypeError(f"{name} is a {type(weight).__name__}, but must come from fp4.quantize or fp4.pack")
    data, shape = operand_of(weight), weight.shape
    if len(shape) != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {list(shape)}, but must have [{axes}]")
    if left_shape is not None and (not left_shape or left_shape[-1] != shape[-1]):
        raise ValueError(f"{left_name} has shape {list(left_shape)}, but must have [..., {shape[-1]}] to match {name}")
    if data.codes.device != device:
        raise ValueError(f"{name} is on {data.codes.device}, but must be on {device} with {left_name}")
    check_count("N", shape[-2])
    check_count("K", shape[-1])
    return data, shape
