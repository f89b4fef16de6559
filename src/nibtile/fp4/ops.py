"""The public FP4 operators: check, allocate, call the op."""

import torch
from torch import Tensor

from nibtile.fp4.formats import BLOCK_SIZES, RULES
from nibtile.fp4.packed import PackedFP4Tensor, unpack
from nibtile.fp4.tensor import FP4Tensor, as_rows, check_blocks, check_format, check_global_scale, flat
from nibtile.runtime.checks import FLOATS, check_choice, check_count, check_output, check_tensor
from nibtile.runtime.library import define_op, without_backward

# In all three ops a tensor scale has one value or one a row.
# For NVFP4, `quantize` either reads `given_scale` or derives one for the tensor and writes it to `found_scale`.
_quantize_op = define_op(
    "fp4",
    "quantize",
    "Tensor x, str format, str rule, Tensor? given_scale, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? found_scale",
)
# `x [M, K]` is dense. A layout is "plain", "blocked" (cuBLAS's scales) or "aiter" (its codes and its scales).
linear_op = define_op(
    "fp4",
    "linear",
    "Tensor x, str? activations, Tensor? input_scale, "
    "Tensor codes, Tensor scales, str format, str layout, Tensor? global_scale, Tensor? bias, Tensor(a!) out",
)
# Codes, scales and `out [L, M, N]` lead with a batch axis, which the tensor scales do not have.
matmul_op = define_op(
    "fp4",
    "matmul",
    "Tensor a_codes, Tensor a_scales, str a_format, str a_layout, Tensor? a_global_scale, "
    "Tensor b_codes, Tensor b_scales, str b_format, str b_layout, Tensor? b_global_scale, Tensor(a!) out",
)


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
    _quantize_op(as_rows(x), format, rule, flat(given_scale), as_rows(codes), as_rows(scales), found_scale)
    return FP4Tensor(codes, scales, format, found_scale if given_scale is None else given_scale)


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
        activations: a format to quantise x to first, by its default rule. None keeps x as it is.
        input_scale: the tensor scale of NVFP4 activations, of shape `()` or `x.shape[:-1]`. By default each row gets
            its own, so that no token affects another.
    """
    check_tensor("x", x, None, FLOATS)
    weight = _check_weight("weight", weight, "x", x.shape, x.device)
    features = weight.codes.shape[0]
    if bias is not None:
        check_tensor("bias", bias, (features,), FLOATS, x.device)
    if activations is not None:
        activations = check_format("activations", activations)
        check_blocks("x", x.shape, activations)
    input_scale = check_global_scale("input_scale", input_scale, activations, x)
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))

    rows = as_rows(x)
    check_count("the number of rows of x", rows.shape[0])
    out = x.new_empty((*x.shape[:-1], features))
    operand = weight.codes, weight.scales, weight.format, "plain", weight.global_scale
    linear_op(rows, activations, flat(input_scale), *operand, bias, as_rows(out))
    return without_backward("fp4.linear", out, x, bias, input_scale, weight.global_scale)


def matmul(
    a: FP4Tensor,
    b: FP4Tensor | PackedFP4Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T` for `a [M, K]` and `b [N, K]`, both FP4, in the same or different formats, summed in float32.

    The result has `out_dtype`, or else the dtype of `out`, or else bf16. `a` may have more leading axes than one.
    """
    if not isinstance(a, FP4Tensor):
        raise TypeError(f"a is a {type(a).__name__}, but must be an FP4Tensor")
    b = _check_weight("b", b, "a", a.shape, a.device)
    if out_dtype is not None:
        check_choice("out_dtype", out_dtype, FLOATS)
    shape = (*a.shape[:-1], b.codes.shape[0])
    if out is None:
        out = a.codes.new_empty(shape, dtype=out_dtype or torch.bfloat16)
    else:
        check_output("out", out, shape, FLOATS if out_dtype is None else (out_dtype,), a.codes)
    codes, scales = as_rows(a.codes), as_rows(a.scales)
    check_count("the number of rows of a", codes.shape[0])

    # Leading axes with gaps between them cannot be viewed as rows.
    target = out if out.ndim == 2 or out.is_contiguous() else out.new_empty(shape)
    left = codes[None], scales[None], a.format, "plain", flat(a.global_scale)
    matmul_op(*left, b.codes[None], b.scales[None], b.format, "plain", b.global_scale, as_rows(target)[None])
    if target is not out:
        out.copy_(target)
    return without_backward("fp4.matmul", out, a.global_scale, b.global_scale)


def _check_weight(
    name: str, weight: FP4Tensor | PackedFP4Tensor, left_name: str, left_shape: torch.Size, device: torch.device
) -> FP4Tensor:
    if isinstance(weight, PackedFP4Tensor):
        weight = unpack(weight)
    elif not isinstance(weight, FP4Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}, but must come from fp4.quantize or fp4.pack")
    if weight.codes.ndim != 2:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but must have [N, K]")
    depth = 2 * weight.codes.shape[1]
    if not left_shape or left_shape[-1] != depth:
        raise ValueError(f"{left_name} has shape {list(left_shape)}, but must have [..., {depth}] to match {name}")
    if weight.device != device:
        raise ValueError(f"{name} is on {weight.device}, but must be on {device} with {left_name}")
    check_count("N", weight.codes.shape[0])
    check_count("K", depth)
    return weight
