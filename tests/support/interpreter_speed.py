"""Shortcuts through Triton's interpreter, which spends most of its time on types and little on values."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

IN_NUMPY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "mod": np.fmod},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
}
REFLECTED = "add", "sub", "mul"


def _reduce_at_once(self, inputs, slowly=interpreter.ReduceOps.generic_reduce):
    """The interpreter calls a kernel's own combining function for each value, which takes longer than all else."""
    whole = {"larger_or_nan": np.max, "_add_pairs": np.sum, "_add_triples": np.sum}.get(self.combine_fn.fn.__name__)
    if whole is None:
        return slowly(self, inputs)
    return [self.to_tensor(whole(each.handle.data, self.axis, keepdims=self.keep_dims), each.dtype) for each in inputs]


def _skip_needless_work():
    """It is about half of an interpreted kernel's time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):  # the interpreter does it again at every call of a helper
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # It redoes each integer operation in 64 bits, for an assertion that it makes only with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    to_numpy = interpreter._get_np_dtype
    of_number = functools.cache(to_numpy)
    interpreter._get_np_dtype = lambda kind: to_numpy(kind) if kind.scalar.is_ptr() else of_number(kind.scalar)


def _remember_types():
    """A third of the remaining time goes into working out the same few shapes, for each value and for its type."""
    new_type, new_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def type_again(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            new_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor_again(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type)

    tl.block_type.__init__, tl.tensor.__init__ = type_again, tensor_again


def _in_numpy(name, left, right):
    """The operator on the values alone, or None for types that numpy lacks or promotes in another way."""
    types = [each.dtype for each in (left, right) if isinstance(each, tl.tensor)]
    if name == "add" and isinstance(left, tl.tensor) and left.dtype.is_ptr():
        size = np.uint64(max(1, left.dtype.element_ty.primitive_bitwidth // 8))
        return lambda pointers, offsets: pointers + size * np.asarray(offsets).astype(np.uint64)
    if tl.int1 in types and name not in ("and", "or", "xor"):  # numpy's booleans do not wrap around
        return None
    signed = all(each.is_int_signed() for each in types)
    return IN_NUMPY[name] if signed or (types[0] == types[-1] and (types[0].is_int() or types[0].is_fp32())) else None


def _check_operands_once(name, reflected):
    """Triton takes the first operands of each type and shape. If numpy gives the same bits, it takes the rest."""
    method = f"__{'r' * reflected}{name}__"
    checked, known = getattr(tl.tensor, method), {}

    @functools.wraps(checked)
    def operator(self, other, **context):
        if type(other) is tl.constexpr:
            other = other.value
        if type(other) is tl.tensor:
            key, value = (self.type.name, other.type.name), other.handle.data
        else:
            key, value = (self.type.name, type(other), other), other
        values = (value, self.handle.data) if reflected else (self.handle.data, value)
        if shortcut := known.get(key):
            function, kind = shortcut
            return tl.tensor(TensorHandle(function(*values), kind.scalar), kind)
        result = checked(self, other, **context)
        if key not in known:
            function, data = _in_numpy(name, *((other, self) if reflected else (self, other))), result.handle.data
            found = function and function(*values)
            same = function and (found.dtype, found.shape, found.tobytes()) == (data.dtype, data.shape, data.tobytes())
            known[key] = same and (function, result.type)
        return result

    setattr(tl.tensor, method, operator)


def take_shortcuts():
    _skip_needless_work()
    _remember_types()
    interpreter.ReduceOps.generic_reduce = _reduce_at_once
    for name in IN_NUMPY:
        _check_operands_once(name, False)
    for name in REFLECTED:
        _check_operands_once(name, True)
