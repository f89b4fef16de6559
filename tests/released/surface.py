"""The public names with their signatures, and the command's options. As a program, this prints `surface.txt`."""

import argparse
import dataclasses
import importlib
import inspect

from nibtile.cli import make_parser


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


def commands_of(parser):
    arguments = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from commands_of(each)
        elif action.dest != "help":
            default = "" if action.default in (None, False, argparse.SUPPRESS) else f"={action.default}"
            choices = f"{{{','.join(action.choices)}}}" if action.choices else ""
            arguments.append("/".join(action.option_strings or [action.metavar]) + choices + default)
    yield " ".join([parser.prog, *arguments])


def surface():
    modules = "nibtile", "nibtile.parallel", "nibtile.hf"
    return [line for name in modules for line in lines_of(name, importlib.import_module(name))] + [
        *commands_of(make_parser())
    ]


if __name__ == "__main__":
    print("\n".join(surface()))
