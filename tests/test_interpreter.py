"""The interpreter's shortcuts give Triton's own results, also on values unlike those that they were tried on."""

import itertools

import numpy as np
import pytest
import torch

pytest.importorskip("triton")
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, TritonSemantic, _get_np_dtype, interpreter_builder

from tests.support.interpreter_speed import IN_NUMPY, REFLECTED

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels itself")
TYPES = [tl.int1, tl.int8, tl.int32, tl.int64, tl.uint8, tl.uint32, tl.bfloat16, tl.float16, tl.float32]
TYPES.append(tl.pointer_type(tl.float16))
SHAPES = [((), ()), ((2, 1), (32,))]


def tensor(kind, shape, random):
    """Of ones, or of any bits."""
    data = np.ones(shape or 1, _get_np_dtype(kind))
    if random:
        data = np.frombuffer(random.bytes(data.nbytes), data.dtype).reshape(data.shape)
    data = data.view(np.uint8) > 127 if random and kind is tl.int1 else data
    return tl.tensor(TensorHandle(data, kind), tl.block_type(kind, list(shape)) if shape else kind)


def outcome(operator, left, right):
    try:
        result = operator(left, right, _semantic=TritonSemantic(interpreter_builder))
    except Exception as error:
        return type(error)
    return result.type.name, result.handle.data.shape, result.handle.data.tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*IN_NUMPY, *(f"r{name}" for name in REFLECTED)])
def test_an_operator(name):
    operator, random, computed = getattr(tl.tensor, f"__{name}__"), np.random.default_rng(0), 0
    for kind, other, shapes in itertools.product(TYPES, [*TYPES, 3, -3, 0.1, 2**31, True], SHAPES):
        for source in None, random, random:
            left = tensor(kind, shapes[0], source)
            right = tensor(other, shapes[1], source) if isinstance(other, tl.dtype) else other
            found = outcome(operator, left, right)
            assert found == outcome(operator.__wrapped__, left, right), (kind, other, shapes)
            computed += isinstance(found, tuple)
    assert computed > 100
