"""Every private name of torch that nibtile uses. `tests/runtime/test_internals.py` says which one a release moved."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

EXTENSION_PATH = inspect.getfile(_C)
no_autocast = _C._DisableAutocast  # a context, for every device
is_autocast_enabled = _C._is_any_autocast_enabled
scaled_mm = torch._scaled_mm
cudnn_attention: Any = torch._scaled_dot_product_cudnn_attention  # it also returns the LSE

# What torch.compile's own code calls. The allocators need no dispatcher. A build for the
# CPU lacks the others.
empty_on_current_device = _C._dynamo.guards._empty_strided_cuda
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

# What `torch.cuda.use_mem_pool` calls. Its `MemPool` cannot exist under cudaMallocAsync.
allocate_to_pool: Any = getattr(_C, "_cuda_beginAllocateCurrentThreadToPool", None)
stop_allocating_to_pool: Any = getattr(_C, "_cuda_endAllocateToPool", None)
release_pool: Any = getattr(_C, "_cuda_releasePool", None)


def likeness_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tests others for these tensors' classes, dtypes, devices, shapes, strides, `requires_grad` and dispatch keys.

    It keeps none of them. It is torch.compile's guard, which takes a sixth of the time that Python does.
    """
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def in_forward_mode() -> bool:
    """Inside `forward_ad.dual_level`, as in `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def in_nested_jvp() -> bool:
    return eager_transforms.JVP_NESTING > 1


def is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler wants to see this thread's ops."""
    return (
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or _C._autograd._profiler_enabled()
    )


def is_compiled(module: torch.nn.Module) -> bool:
    """By its `compile` method, or with a forward from `torch.compile`."""
    return module._compiled_call_impl is not None or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def innermost_mode() -> object:
    depth = _C._len_torch_dispatch_stack()
    return _C._get_dispatch_stack_at(depth - 1) if depth else None


class ThreadMode(TorchDispatchMode):
    """A dispatch mode that one thread alone can notice. `with` would set flags that stop torch.compile on all."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import Dynamo, which takes seconds

    def around(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` under the mode. Unlike with `finally`, no line can be interrupted and leave it on."""
        try:
            _C._push_on_torch_dispatch_stack(self)
            result = function(*args, **kwargs)
            _C._pop_torch_dispatch_stack(None)
        except BaseException:
            if innermost_mode() is self:
                _C._pop_torch_dispatch_stack(None)
            raise
        return result
