"""From a kernel's PTX to a list of instructions, with each name unique across scopes."""

import re
import struct
from typing import NamedTuple

_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")


class Instruction(NamedTuple):
    """An operand is a register's or a label's name, a constant's bits, a tuple of those, or an `Address`."""

    guard: str | None  # a predicate, perhaps after "!"
    parts: tuple[str, ...]
    operands: list


class Address(NamedTuple):
    base: str | int
    offset: int


class Program(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]


def _operand(text, resolve):
    text = text.strip()
    if text[0] == "{":
        return tuple(_operand(each, resolve) for each in text[1:-1].split(","))
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, resolve), int(offset.strip() or "0", 0))
    if text[0] == "!":
        return "!" + resolve(text[1:])
    if text[:2] == "0f":
        return int(text[2:], 16)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return struct.unpack("I", struct.pack("f", float(text)))[0]
    if re.match(r"-?\d", text):
        return int(text.rstrip("U"), 0) % 2**64
    return 0 if text == "global_smem" else resolve(text)


def parse(ptx):
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx.partition("\t.section")[0], flags=re.MULTILINE)
    head, _, body = ptx[ptx.index(".entry") :].partition("{")
    scopes, found, labels, count = [(0, set())], [], {}, 0
    for brace, label, statement in _TOKEN.findall(body):
        if brace == "{":
            scopes = [*scopes, (count := count + 1, set())]
        elif brace:
            scopes = scopes[:-1]
        elif label:
            scopes[-1][1].add(label)
            labels[f"{label}@{scopes[-1][0]}"] = len(found)
        elif statement.startswith(".reg"):
            for name, size in re.findall(r"([%\w]+)(?:<(\d+)>)?", re.sub(r"\.\w+", "", statement)):
                scopes[-1][1].update([f"{name}{each}" for each in range(int(size))] if size else [name])
        elif statement and statement[0] != ".":
            found.append((statement, scopes))

    def instruction(statement, scopes):
        def resolve(name):
            return next((f"{name}@{number}" for number, names in reversed(scopes) if name in names), name)

        guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", statement, re.DOTALL).groups()
        operands = [_operand(each, resolve) for each in re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)]
        return Instruction(guard and _operand(guard, resolve), tuple(name.split(".")), operands)

    return Program(re.findall(r"\w+_param_\d+", head), [instruction(*each) for each in found], labels)
