"""Recording what one call does on its device, as a plan that later calls of its kind replay.

A dispatch mode sees every allocation, view and copy, and `kernels.launch` reports every launch. So no operator or tier
has code of its own for this. A view costs a replay nothing: a kernel gets its base's address plus a constant. Whatever
cannot be replayed, such as a read on the host or a tensor that came from elsewhere, leaves the call without a plan.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nibtile.runtime import tiers, torch_internals
from nibtile.runtime.script import Script

# Takes a call's tensors. It gives MISS if they are unlike the recorded ones, and UNPLANNED if they must run in full.
Plan = Callable[..., Any]
MISS, UNPLANNED = object(), object()

INLINED: dict[object, Callable[..., None]] = {}  # nibtile's own ops, whose work is recorded in their place

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty.memory_format, _aten.empty_strided.default, _aten.new_empty.default}
_ALLOCATORS = {"cuda": torch_internals.empty_on_current_device, "cpu": torch_internals.empty_on_cpu}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_ALIGNMENT = 16  # bytes. Triton, TMA and the tiers ask for no more.


class _Value(NamedTuple):
    name: str
    base: str  # the argument or the new tensor that it is a view of
    base_address: int


class Recorder(torch_internals.ThreadMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.script, self._device = Script(), tensors[0].device
        self._values = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._drawn: dict[int, str] = {}
        self._exceptions: dict[Callable[[], bool], None] = {}
        self._runs_ops = self._is_abandoned = self._is_paused = False

        self._inputs = [f"t{next(self._numbers)}" for _ in tensors]
        self._conditions = [
            f"{self.script.constant(torch_internals.likeness_test(tensors))}({', '.join(self._inputs)})"
        ]
        self._residues = []
        for name, tensor in zip(self._inputs, tensors, strict=True):
            if tensor in self._values:
                self._conditions.append(f"{name} is {self._values[tensor].name}")
            else:
                self._values[tensor] = _Value(name, name, tensor.data_ptr())
                self._residues.append((name, tensor.data_ptr() % _ALIGNMENT))

    def abandon(self) -> None:
        self._is_abandoned = True

    def unplanned_if(self, test: Callable[[], bool]) -> None:
        self._exceptions[test] = None

    def unseen(self, function: Callable[[], Any]) -> Any:
        self._is_paused = True
        result = function()
        self._is_paused = False
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in INLINED and not self._is_paused:
            return self.around(INLINED[op], *args)
        result = op(*args, **(kwargs or {}))
        if not (self._is_paused or self._is_abandoned):
            self._add_op(op, args, kwargs or {}, result)
        return result

    def _add_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        results = result if isinstance(result, (list, tuple)) else [result]
        if _UNREPEATABLE.intersection(op.tags) or not all(isinstance(each, Tensor) for each in results):
            return self.abandon()
        if op in _ALLOCATIONS and result.device == self._device and self._device.type in _ALLOCATORS:
            sizes = self.script.constant((tuple(result.shape), result.stride(), result.dtype))
            return self._define([result], f"{self.script.constant(_ALLOCATORS[self._device.type])}(*{sizes})")

        listed = [*map(self.tensors_in, args), *(f"{name}={self.tensors_in(each)}" for name, each in kwargs.items())]
        code = f"{self.script.constant(op)}({', '.join(listed)})"
        code = code if results is result else f"{code},"
        source = self._values.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if torch_internals.is_mutating(op):
            self._runs_ops = True
            self.script.add(code)
        elif source is not None and all(each.untyped_storage() is args[0].untyped_storage() for each in results):
            if result is not args[0]:
                names = [f"t{next(self._numbers)}" for _ in results]
                self.script.add(code, makes=names, is_pure=True, unpacks=True)
                for name, view in zip(names, results, strict=True):
                    self._values[view] = source._replace(name=name)
        else:
            self._runs_ops = True
            self._define(results, code, unpacks=True)

    def _define(self, tensors: Sequence[Tensor], code: str, unpacks: bool = False) -> None:
        names = [f"t{next(self._numbers)}" for _ in tensors]
        self.script.add(code, makes=names, unpacks=unpacks)
        for name, tensor in zip(names, tensors, strict=True):
            self._values[tensor] = _Value(name, name, tensor.data_ptr())
            self.script.add(f"{name}.data_ptr()", makes=[f"{name}_at"], is_pure=True)

    def draw(self, source: Callable[[], int]) -> int:
        """A number that is new at each call, and unlike any other argument."""
        number, name = source(), f"n{next(self._numbers)}"
        self._drawn[number] = name
        self.script.add(f"{self.script.constant(source)}()", makes=[name], is_pure=True)
        return number

    def add_writes(self, tensors: Sequence[Tensor]) -> None:
        bases = [name for each in tensors if (name := self._value_of(each).base) in self._inputs]
        if bases:
            self.script.add(f"{self.script.constant(torch.autograd.graph.increment_version)}(({', '.join(bases)},))")

    def tensors_in(self, value: Any) -> str:
        """The code that gives a replay this argument."""
        return self._code_for(value, lambda tensor: self._value_of(tensor).name)

    def addresses_in(self, value: Any) -> str:
        """The same with addresses for tensors."""
        return self._code_for(value, self._address_of)

    def _code_for(self, value: Any, of_tensor: Callable[[Tensor], str]) -> str:
        if isinstance(value, Tensor):
            return of_tensor(value)
        if isinstance(value, (tuple, list)) and any(isinstance(each, (Tensor, tuple, list)) for each in value):
            is_named = hasattr(value, "_fields") and of_tensor != self._address_of  # the C launcher needs no names
            kind = self.script.constant(type(value)) if is_named else ""
            return f"{kind}({''.join(f'{self._code_for(each, of_tensor)}, ' for each in value)})"
        return self._drawn[value] if type(value) is int and value in self._drawn else self.script.constant(value)

    def _value_of(self, tensor: Tensor) -> _Value:
        if tensor not in self._values:
            self.abandon()
        return self._values.get(tensor, _Value("None", "None", 0))

    def _address_of(self, tensor: Tensor) -> str:
        _, base, base_address = self._value_of(tensor)
        if tensor.data_ptr() in (0, base_address):  # an empty tensor has none
            return f"{base}_at" if tensor.data_ptr() else "0"
        return f"{base}_at + {self.script.constant(tensor.data_ptr() - base_address)}"

    def finish(self, result: Any) -> Plan:
        script, code = self.script, self.tensors_in(result)
        parts = result if type(result) is tuple else [result]
        miss, constant = script.constant(MISS), script.constant
        head = [f"if not ({' and '.join(self._conditions)}): return {miss}"]
        if self._is_abandoned or not all(each is None or isinstance(each, Tensor) for each in parts):
            return script.function(self._inputs, head, constant(UNPLANNED), with_steps=False)

        head += [f"{name}_at = {name}.data_ptr()" for name, _ in self._residues]
        offsets = (f"{name}_at - {residue}" if residue else f"{name}_at" for name, residue in self._residues)
        head.append(f"if ({' | '.join(offsets)}) & {_ALIGNMENT - 1}: return {miss}")
        head += [f"if {constant(test)}(): return {constant(UNPLANNED)}" for test in self._exceptions]
        if self._device.type == "cuda":
            index, elsewhere = self._device.index, constant(_on_device)
            is_elsewhere = f"{constant(torch_internals.current_device)}() != {index}"
            head.append(f"if {is_elsewhere}: return {elsewhere}({index}, replay, {', '.join(self._inputs)})")
            head.append(f"stream = {constant(torch_internals.current_raw_stream)}({index})")
        script.add(f"{constant(tiers.state)}.taken = {constant(tiers.state.taken)}")
        # The ops were recorded after autocast had its say.
        within = f"{constant(torch_internals.no_autocast)}()" if self._runs_ops else None
        return script.function(self._inputs, head, code, within=within)


def _on_device(index: int, plan: Plan, *tensors: Tensor) -> Any:
    with torch.cuda.device(index):
        return plan(*tensors)


def current() -> Recorder | None:
    mode = torch_internals.innermost_mode()
    return mode if isinstance(mode, Recorder) else None


def abandon() -> None:
    """Leave this call without a plan. A CPU tensor's `tolist` reads it where no mode can see."""
    if (recorder := current()) is not None:
        recorder.abandon()


def record(call: Callable[[], Any], tensors: Sequence[Tensor]) -> tuple[Any, Plan]:
    """Make the call, whose only tensors are `tensors`. Returns its result and its plan."""
    recorder = Recorder(tensors)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        recorder.abandon()
        return call(), recorder.finish(None)
    result = recorder.around(call)
    return result, recorder.finish(result)
