"""Ops: from a Params record to its `torch.library` schema, and from a call to the tier that takes it.

A public function checks its arguments, allocates its results and builds the op's Params. The op only fills the results.
So one op serves a call with `out=` and one without, and its fake version has nothing to do.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Annotated, Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor

from nibtile.runtime import dry_run, plans, recording, tiers
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.forward_mode import refuse_tangents
from nibtile.runtime.tiers import TIERS, Declined, Taken
from nibtile.runtime.torch_internals import in_forward_mode, no_autocast

_Params = TypeVar("_Params", bound=tuple)
_LIBRARY = torch.library.Library("nibtile", "DEF")

# The fields of a Params that the op writes.
Out = Annotated[Tensor, "written"]
OptionalOut = Annotated[Tensor | None, "written"]

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Out: "Tensor({}!)",
    OptionalOut: "Tensor({}!)?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


class Op(Generic[_Params]):
    """`nibtile::{family}_{name}`. Each tier that has it exports a function `name`, which takes the Params.

    `params` is a `NamedTuple`, whose fields may be others. Its first tensor's device chooses among the tiers, and
    `load` imports the family's tier of some name. `Library.impl` costs the host 3 us a call, and `custom_op` over 15.
    """

    def __init__(self, family: str, name: str, params: type[_Params], load: Callable[[str], ModuleType]) -> None:
        self._family, self._name, self._params, self._load = family, name, params, load
        fields, aliases = list(_leaves(params)), iter("abcdefgh")
        self._written = [kind in (Out, OptionalOut) for _, kind in fields]
        schema = ", ".join(
            f"{_SCHEMA_TYPES[kind].format(next(aliases) if is_written else '')} {field}"
            for (field, kind), is_written in zip(fields, self._written, strict=True)
        )
        op_name = f"{family}_{name}"
        _LIBRARY.define(f"{op_name}({schema}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(op_name, plans.planned_op(self._run), "CompositeExplicitAutograd")
        _LIBRARY.impl(op_name, torch.library.fallthrough_kernel, "Autograd")  # see `without_backward`
        torch.library.register_fake(f"nibtile::{op_name}", lambda *args: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.nibtile, op_name).default
        recording.INLINED[self._op] = self._run

    def __call__(self, params: _Params) -> None:
        arguments = flattened(params)
        if in_forward_mode():
            refuse_tangents(f"{self._family}.{self._name}", arguments)
        self._op(*arguments)

    def _run(self, *arguments: Any) -> None:
        params = unflattened(self._params, iter(arguments))
        with torch.no_grad(), no_autocast():  # a kernel sees neither, so nor may torch's ops in a tier
            taken = self._ask_in_turn(params, tiers.ruled_out(arguments[0].device, self._family))
            if dry_run.state.with_results and taken != "torch":
                self._function("torch")(params)
        tiers.state.taken = taken
        # Autograd cannot see a kernel's writes, and must know if it had saved one of these tensors.
        written = [each for each in itertools.compress(arguments, self._written) if each is not None]
        torch.autograd.graph.increment_version(written)
        if (recorder := recording.current()) is not None:
            recorder.add_writes(written)

    def _ask_in_turn(self, params: _Params, declined: dict[str, str]) -> Taken:
        """A tier only fills results, so the next can make good what one that failed to build has left."""
        tier = next(name for name in TIERS if name not in declined)
        if tier == "torch":  # on a CPU it decides by values
            recording.abandon()
        try:
            reason = self._function(tier)(params)
        except BuildError as error:
            if not TIERS[tier].is_experimental or tiers.state.forced is not None:
                raise
            # If the next fails too, the fault is not this tier's.
            taken = self._ask_in_turn(params, declined | {tier: f"it cannot be built: {error}"})
            tiers.give_up(self._family, tier, error, taken)
            plans.forget()
            return taken
        if reason is not None:
            return self._ask_in_turn(params, declined | {tier: str(reason)})
        taken = Taken(tier)
        taken.declined = {name: declined[name] for name in itertools.takewhile(tier.__ne__, TIERS)}
        return taken

    def _function(self, tier: str) -> Callable[[_Params], Declined | None]:
        module = _loaded(self._load, tier)
        if self._name in module.__all__:
            return getattr(module, self._name)
        return lambda params: Declined(f"it has no kernel for {self._family}.{self._name}")


@functools.cache
def _loaded(load: Callable[[str], ModuleType], tier: str) -> ModuleType:
    """Importing Gluon kernels is the first step of their build."""
    return build(lambda: load(tier)) if TIERS[tier].is_experimental else load(tier)


@functools.cache
def _fields(params: type) -> dict[str, Any]:
    return get_type_hints(params, include_extras=True)


def _leaves(params: type, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, kind in _fields(params).items():
        yield from [(prefix + name, kind)] if kind in _SCHEMA_TYPES else _leaves(kind, f"{prefix}{name}_")


def flattened(params: tuple) -> list[Any]:
    values: list[Any] = []
    for each in params:
        values += flattened(each) if isinstance(each, tuple) else [each]
    return values


def unflattened(params: Any, values: Iterator[Any]) -> Any:
    kinds = _fields(params).values()
    return params._make([unflattened(kind, values) if hasattr(kind, "_fields") else next(values) for kind in kinds])
