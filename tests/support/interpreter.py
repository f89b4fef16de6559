"""Repairs to Triton's interpreter: it would compute on bf16 and fp8 as raw integers."""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from nibtile.fp4 import FP4Tensor, reference


def _widen(value):
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((np.asarray(value.data).astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value):
    rounded = torch.from_numpy(np.array(value.data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot_scaled(left, left_scales, left_format, right, right_scales, right_format, sums):
    """By the definition, for `left [M, K / 2]` and `right [K / 2, N]`. Not every Triton's interpreter has one."""
    assert left_format == right_format == "e2m1"
    format = "nvfp4" if left_scales.dtype == tl.float8e4nv else "mxfp4"
    a, b = (
        FP4Tensor(torch.tensor(codes), torch.tensor(scales.handle.data), format)
        for codes, scales in ((left.handle.data, left_scales), (right.handle.data.T, right_scales))
    )
    return tl.tensor(TensorHandle(sums.handle.data + reference.matmul(a, b).float().numpy(), tl.float32), sums.type)


def repair():
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def cast_through_float32(self, value, target):
        return _narrow(_widen(value)) if target.scalar == tl.bfloat16 else cast(self, _widen(value), target)

    def binary_in_float32(self, left, right, *args, **kwargs):
        result = binary(self, _widen(left), _widen(right), *args, **kwargs)
        if result.data.dtype == bool:  # a comparison keeps its operands' type, and would broadcast as that
            return TensorHandle(result.data, tl.int1)
        return _narrow(result) if left.dtype.scalar == tl.bfloat16 else result

    InterpreterBuilder.cast_impl = cast_through_float32
    InterpreterBuilder.binary_op = binary_in_float32
    InterpreterBuilder.create_dot = lambda self, left, right, *args: dot(self, _widen(left), _widen(right), *args)
    InterpreterBuilder.get_bf16 = lambda self, number: _narrow(TensorHandle(np.float32([number]), tl.float32))

    if triton.__version__.startswith("3.6"):  # with numpy 2.4, its loops reject bounds that are known only at run time
        patch_tensor = interpreter._patch_lang_tensor

        def patch_with_index(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch_with_index
    tl.dot_scaled = _dot_scaled
