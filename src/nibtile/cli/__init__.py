"""The `nibtile` command."""

import argparse
from collections.abc import Sequence

import nibtile
from nibtile.cli import audit, check, generate, models, quantize

_WITH_MODELS = {"quantize": quantize, "generate": generate}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nibtile", description=nibtile.__doc__)
    parser.add_argument("--version", action="version", version=f"nibtile {nibtile.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("check", help=check.SUMMARY, description=check.SUMMARY)
    for name, module in {"audit": audit, **_WITH_MODELS}.items():
        module.add_arguments(commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    if options.command in _WITH_MODELS:
        return models.run(_WITH_MODELS[options.command].run, options)
    return check.run() if options.command == "check" else audit.run(options)
