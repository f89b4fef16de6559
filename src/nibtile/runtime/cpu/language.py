"""The language of CPU kernels. A kernel is a Python function, and running it once writes its LLVM IR.

A `Value` is a scalar or a vector of any length, which LLVM cuts into the CPU's registers. Python's own `for` and `if`
act at compile time, and `loop` and `when` at run time. Arithmetic is IEEE's as written: only `fma` fuses.
"""

import contextlib
import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32}
_FLOATS = ("half", "float")


class Function:
    """The IR of the kernel that this thread is writing."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.allocations: list[str] = []
        self.body: list[str] = []
        self.numbers = itertools.count()


class _ThreadState(threading.local):
    function: Function


state = _ThreadState()


class Value:
    """Integers are signed. A Python number, or a scalar beside a vector, takes the other operand's type."""

    def __init__(self, name: str, kind: str, lanes: int = 1) -> None:
        self._name, self.kind, self.lanes = name, kind, lanes

    @property
    def name(self) -> str:
        return self._name

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: use `when` or `where`")

    def to(self, kind: str, signed: bool = True) -> "Value":
        """Converted. A float becomes an integer by truncation."""
        if kind == self.kind:
            return self
        is_wider = BITS[kind] > BITS[self.kind]
        if self.kind in _FLOATS:
            cast = "fptosi" if kind not in _FLOATS else "fpext" if is_wider else "fptrunc"
        else:
            cast = "sitofp" if kind in _FLOATS else "trunc" if not is_wider else "sext" if signed else "zext"
        return emit(f"{cast} {self} to {type_of(kind, self.lanes)}", kind, self.lanes)

    def view(self, kind: str) -> "Value":
        """The same bits."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return emit(f"bitcast {self} to {type_of(kind, lanes)}", kind, lanes)

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> "Value":
        chosen = [lanes] if isinstance(lanes, int) else range(self.lanes)[lanes] if isinstance(lanes, slice) else lanes
        if self.lanes == 1:
            return self.splat(len(chosen))
        if len(chosen) == 1:
            return emit(f"extractelement {self}, i32 {chosen[0]}", self.kind)
        return shuffle(self, self, chosen)

    def splat(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        vector = type_of(self.kind, lanes)
        first = emit(f"insertelement {vector} poison, {self}, i32 0", self.kind, lanes)
        return shuffle(first, first, [0] * lanes)

    def _arithmetic(self, other: Any, for_integers: str, for_floats: str = "", swapped: bool = False) -> "Value":
        a, b = alike(other, self) if swapped else alike(self, other)
        return emit(f"{for_floats if a.kind in _FLOATS else for_integers} {a}, {b.name}", a.kind, a.lanes)

    def _compare(self, other: Any, for_integers: str, for_floats: str) -> "Value":
        a, b = alike(self, other)
        test = f"fcmp {for_floats}" if a.kind in _FLOATS else f"icmp {for_integers}"
        return emit(f"{test} {a}, {b.name}", "i1", a.lanes)

    def __add__(self, other: Any) -> "Value":
        return self._arithmetic(other, "add", "fadd")

    def __sub__(self, other: Any) -> "Value":
        return self._arithmetic(other, "sub", "fsub")

    def __rsub__(self, other: Any) -> "Value":
        return self._arithmetic(other, "sub", "fsub", swapped=True)

    def __mul__(self, other: Any) -> "Value":
        return self._arithmetic(other, "mul", "fmul")

    def __truediv__(self, other: Any) -> "Value":
        return self._arithmetic(other, "", "fdiv")

    def __rtruediv__(self, other: Any) -> "Value":
        return self._arithmetic(other, "", "fdiv", swapped=True)

    def __floordiv__(self, other: Any) -> "Value":
        """Of numbers that are not negative, as is `%`."""
        return self._arithmetic(other, "udiv")

    def __mod__(self, other: Any) -> "Value":
        return self._arithmetic(other, "urem")

    def __and__(self, other: Any) -> "Value":
        return self._arithmetic(other, "and")

    def __or__(self, other: Any) -> "Value":
        return self._arithmetic(other, "or")

    def __xor__(self, other: Any) -> "Value":
        return self._arithmetic(other, "xor")

    def __lshift__(self, other: Any) -> "Value":
        return self._arithmetic(other, "shl")

    def __rshift__(self, other: Any) -> "Value":
        return self._arithmetic(other, "ashr")

    def __neg__(self) -> "Value":
        return self * -1

    def __lt__(self, other: Any) -> "Value":
        return self._compare(other, "slt", "olt")

    def __le__(self, other: Any) -> "Value":
        return self._compare(other, "sle", "ole")

    def __gt__(self, other: Any) -> "Value":
        return self._compare(other, "sgt", "ogt")

    def __ge__(self, other: Any) -> "Value":
        return self._compare(other, "sge", "oge")

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return self._compare(other, "eq", "oeq")

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return self._compare(other, "ne", "une")

    __radd__, __rmul__ = __add__, __mul__


class Variable(Value):
    """A value that loops and branches may change. Each use reads it anew."""

    def __init__(self, first: Value) -> None:
        super().__init__(allocate(first.type), first.kind, first.lanes)
        self.set(first)

    @property
    def name(self) -> str:
        return emit(f"load {self.type}, ptr {self._name}", self.kind, self.lanes).name

    def set(self, value: Value) -> None:
        statement(f"store {value.splat(self.lanes)}, ptr {self._name}")


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def statement(text: str) -> None:
    state.function.body.append(text)


def emit(instruction: str, kind: str, lanes: int = 1) -> Value:
    name = f"%v{next(state.function.numbers)}"
    statement(f"{name} = {instruction}")
    return Value(name, kind, lanes)


def allocate(type: str) -> str:
    """On the stack of the thread that runs the kernel."""
    name = f"%v{next(state.function.numbers)}"
    state.function.allocations.append(f"{name} = alloca {type}, align 64")
    return name


def call(intrinsic: str, kind: str, lanes: int, *arguments: Value) -> Value:
    result = type_of(kind, lanes)
    state.function.declarations[f"declare {result} @{intrinsic}({', '.join(each.type for each in arguments)})"] = None
    text = f"call {result} @{intrinsic}({', '.join(map(str, arguments))})"
    if kind != "void":
        return emit(text, kind, lanes)
    statement(text)
    return Value("", kind)


def constant(numbers: float | Sequence[float], kind: str, lanes: int = 1) -> Value:
    def spelled(number: float) -> str:
        if kind == "float":  # LLVM takes the bits of the same number as a double
            return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
        assert isinstance(number, int)
        half = 1 << BITS[kind] - 1
        return str((number + half) % (2 * half) - half)

    listed = numbers if isinstance(numbers, Sequence) else [numbers] * lanes
    if len(listed) == 1:
        return Value(spelled(listed[0]), kind)
    return Value(f"<{', '.join(f'{kind} {spelled(each)}' for each in listed)}>", kind, len(listed))


def zeros(lanes: int = 1) -> Value:
    return constant(0, "float", lanes)


def alike(*operands: Any) -> list[Value]:
    values = [each for each in operands if isinstance(each, Value)]
    kinds, lanes = {each.kind for each in values} or {"i64"}, max((each.lanes for each in values), default=1)
    (kind,) = kinds
    return [each.splat(lanes) if isinstance(each, Value) else constant(each, kind, lanes) for each in operands]


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Lanes of the two vectors laid end to end."""
    return emit(f"shufflevector {first}, {second}, {constant(list(lanes), 'i32')}", first.kind, len(lanes))


def vector(scalars: Sequence[Value]) -> Value:
    made = scalars[0] if len(scalars) == 1 else Value("poison", scalars[0].kind, len(scalars))
    for lane, each in enumerate(scalars if len(scalars) > 1 else ()):
        made = emit(f"insertelement {made}, {each}, i32 {lane}", made.kind, made.lanes)
    return made


def where(condition: Value, chosen: Any, other: Any) -> Value:
    a, b = alike(chosen, other)
    lanes = max(a.lanes, condition.lanes)
    return emit(f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}", a.kind, lanes)


def fold(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """A power of two of lanes to one, by halves."""
    while values.lanes > 1:
        values = combine(values[: values.lanes // 2], values[values.lanes // 2 :])
    return values


def _label() -> str:
    return f"b{next(state.function.numbers)}"


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = _label(), _label()
    statement(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    statement(f"br label %{after}\n{after}:")


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """As `range`, with a positive step. Its body is written once."""
    counter, head = Variable(alike(start)[0]), _label()
    statement(f"br label %{head}\n{head}:")
    index = counter + 0
    with when(index < stop):
        yield index
        counter.set(index + step)
        statement(f"br label %{head}\n{_label()}:")
