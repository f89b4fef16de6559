"""The public names with their signatures, and the command's options. As a program, this prints `surface.txt`."""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import typing

import typer

from nibtile.cli import app


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def lines_of(name, value):
    if inspect.ismodule(value):
        for each in value.__all__:
            yield from lines_of(f"{name}.{each}", getattr(value, each))
    elif not inspect.isclass(value):
        yield name + signature_of(value)
    else:
        own = [each for each in value.__mro__ if each.__module__.startswith("nibtile")]
        members = {key: member for each in reversed(own) for key, member in vars(each).items()}
        bases = ", ".join(each.__name__ for kind in own for each in kind.__bases__ if each not in (*own, object))
        yield name + (signature_of(value) if "__init__" in members else "") + (bases and f" is a {bases}")
        fields = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for key in sorted({*members, *fields}):
            if not key.startswith("_"):
                member = None if key in fields else getattr(value, key)
                yield f"{name}.{key}{signature_of(member) if inspect.isroutine(member) else ''}"


def choices_in(hint):
    is_enum = isinstance(hint, enum.EnumType)
    return f"{{{','.join(hint)}}}" if is_enum else "".join(map(choices_in, typing.get_args(hint)))


def line_of(name, command):
    arguments = []
    for each in command.params:
        if not getattr(each, "hidden", False):
            default = "" if each.default in (None, False) else f"={each.default}"
            choices = choices_in(command.callback.__annotations__[each.name])
            arguments.append(
                ("/".join(each.opts) if each.opts[0].startswith("-") else each.metavar) + choices + default
            )
    return " ".join([name, *arguments])


def commands():
    group = typer.main.get_command(app)
    return [*(line_of(f"nibtile {name}", each) for name, each in group.commands.items()), line_of("nibtile", group)]


def surface():
    modules = "nibtile", "nibtile.parallel", "nibtile.hf"
    return [line for name in modules for line in lines_of(name, importlib.import_module(name))] + commands()


def name_in(line):
    return re.match(r"[\w.]+(?: [\w-]+$| [a-z]+ (?!a ))?", line)[0].strip()


def parameters_in(signature):
    """The names that go by position, and every parameter's default, which is `...` where it needs a value."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults + found.kw_defaults
    pairs = zip(found.args + found.kwonlyargs, defaults, strict=True)
    rest = {stars: None for stars, each in [("*", found.vararg), ("**", found.kwarg)] if each}
    return [each.arg for each in found.args], rest | {
        each.arg: ast.unparse(value) if value else ... for each, value in pairs
    }


def keeps(line, released):
    """Whether what the released line of that name takes means the same today."""
    if not line or line == released:
        return bool(line)
    if released.startswith("nibtile "):
        words, old_words = ([each for each in text.split() if each[0] != "-"] for text in (line, released))
        return words == old_words and set(released.split()) <= set(line.split())
    (call, _, bases), (old_call, _, old_bases) = line.partition(" is a "), released.partition(" is a ")
    if ("(" in call) != ("(" in old_call) or not set(old_bases.split(", ")) <= {"", *bases.split(", ")}:
        return False
    (order, defaults), (old_order, old_defaults) = (
        parameters_in(each.removeprefix(name_in(each)) or "()") for each in (call, old_call)
    )
    return (
        order[: len(old_order)] == old_order
        and all(name in defaults and value in (..., defaults[name]) for name, value in old_defaults.items())
        and all(name in old_defaults for name, value in defaults.items() if value is ...)
    )


if __name__ == "__main__":
    print("\n".join(surface()))
