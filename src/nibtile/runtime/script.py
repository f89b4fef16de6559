"""Straight-line Python, written a step at a time and compiled into a function. A loop over steps would be slower."""

import functools
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

_VARIABLE = re.compile(r"\b[tn]\d+(?:_at)?\b")  # a tensor, its address or a number


class _Step(NamedTuple):
    code: str
    makes: Sequence[str]
    is_pure: bool  # it is left out if nothing uses what it makes


class Script:
    """Values are named and never written out, so calls that differ only in sizes share their compiled code."""

    def __init__(self) -> None:
        self._constants: dict[str, Any] = {}
        self._steps: list[_Step] = []

    def constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def add(self, code: str, makes: Sequence[str] = (), is_pure: bool = False, unpacks: bool = False) -> None:
        target = f"{', '.join(makes)}{',' * unpacks} = " if makes else ""
        self._steps.append(_Step(target + code, makes, is_pure))

    def function(
        self,
        inputs: Sequence[str],
        head: Sequence[str],
        result: str,
        within: str | None = None,
        with_steps: bool = True,
    ) -> Callable[..., Any]:
        """`replay(*inputs)`. The steps follow `head`, inside the context `within`. Tensors go after their last use."""
        live, body = set(_VARIABLE.findall(result)), [f"return {result}"]
        for code, makes, is_pure in reversed(self._steps if with_steps else ()):
            if is_pure and live.isdisjoint(makes):
                continue
            used = set(_VARIABLE.findall(code))
            used |= {name.removesuffix("_at") for name in used}
            if ended := sorted(name for name in used - live if name[0] == "t" and "_" not in name):
                body.append(f"del {', '.join(ended)}")
            body.append(code)
            live |= used
        body = body[::-1] if within is None else [f"with {within}:", *(f"    {line}" for line in reversed(body))]
        lines = [f"def replay({', '.join(inputs)}):", *head, *body]
        scope = dict(self._constants)
        exec(_compiled("\n    ".join(lines)), scope)
        return scope["replay"]


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<nibtile plan>", "exec")
