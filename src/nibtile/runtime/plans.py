"""The plan cache, which is also the eager fast path.

Checking arguments, torch's dispatcher, choosing a tier and its tiles, and Triton's own launch take the host longer than
a decode kernel runs. All of them depend only on a call's options and on its tensors' types, shapes, strides and
alignment. So the second call of a kind is recorded, and later ones replay its allocations and launches on their own
addresses. A plan keeps no tensor. The first call is not recorded, since sizes that never return would pay for nothing.
"""

import functools
import warnings
from collections.abc import Callable
from types import NoneType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from nibtile.runtime import dry_run, recording, tiers
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.recording import MISS, UNPLANNED, Plan
from nibtile.runtime.torch_internals import is_autocast_enabled, is_observed, likeness_test

_Function = TypeVar("_Function", bound=Callable[..., Any])

MAX_KEYS = 4096
MAX_VARIANTS = 16  # of one key, which differ in dtypes, strides or alignment
_OPTIONS = frozenset({NoneType, bool, int, float, str, torch.dtype, torch.Size})

# For each class that holds tensors, such as an FP4 weight: all that an instance consists of.
CONTAINERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {}

cache: dict[tuple[Any, ...], list[Plan]] = {}
_seen: set[tuple[Any, ...]] = set()


def planned(function: _Function) -> _Function:
    """For a public function. Where torch must observe a call, it runs in full, and its op enters the cache instead."""
    return _with_plans(function, is_observed)


def planned_op(function: _Function) -> _Function:
    """For an op's implementation, which runs once torch has observed it."""
    return _with_plans(function, bool)


def forget() -> None:
    cache.clear()
    _seen.clear()
    recording.abandon()


def _with_plans(function: _Function, is_observed: Callable[[], bool]) -> _Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_observed() or dry_run.state.listener is not None:
            return function(*args, **kwargs)
        autocast = is_autocast_enabled() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
        parts: list[Any] = [function, tiers.state.forced, torch.is_grad_enabled(), autocast, *kwargs]
        tensors, values = [], [*args, *kwargs.values()]
        for each in values:
            kind = type(each)
            if kind is Tensor or kind is Parameter:
                tensors.append(each)
                parts.append(each.shape)
            elif kind in _OPTIONS:
                parts += kind, each
            elif kind in CONTAINERS:
                parts.append(kind)
                values += CONTAINERS[kind](each)
            else:
                return function(*args, **kwargs)
        key = tuple(parts)
        for plan in cache.get(key, ()):
            result = plan(*tensors)
            if result is not MISS:
                return function(*args, **kwargs) if result is UNPLANNED else result
        return _on_miss(key, tensors, functools.partial(function, *args, **kwargs))

    # Dynamo counts its compilations by code object, and these functions must not share one limit.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(call))


def _on_miss(key: tuple[Any, ...], tensors: list[Tensor], call: Callable[[], Any]) -> Any:
    if not tensors or tiers.best_tier(tensors[0].device, "") == "torch" or not _has_guards():
        return call()
    if key not in cache and key not in _seen:
        if len(_seen) >= MAX_KEYS:
            _seen.clear()
        _seen.add(key)
        return call()
    if len(cache.get(key, ())) >= MAX_VARIANTS:
        return call()
    result, plan = recording.record(call, tensors)
    if len(cache) >= MAX_KEYS:
        cache.clear()
    cache[key] = [plan, *cache.get(key, ())]
    return result


@functools.cache
def _has_guards() -> bool:
    """Plans lean on torch's internals, which are tried once."""
    try:
        build(lambda: likeness_test([sample := torch.empty(1)])(sample))
    except BuildError as error:
        message = "nibtile.runtime cannot launch directly, so eager calls cost the host more"
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=4)
        return False
    return True
