"""The `nibtile` command."""

import argparse
from collections.abc import Sequence

import nibtile
from nibtile.cli import audit, check, generate, models, quantize


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nibtile", description=nibtile.__doc__)
    parser.add_argument("--version", action="version", version=f"nibtile {nibtile.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("check", help=check.SUMMARY, description=check.SUMMARY)
    with_models = {"quantize": quantize, "generate": generate}
    for name, module in {"audit": audit, **with_models}.items():
        module.add_arguments(commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY))
    options = parser.parse_args(arguments)
    if options.command in with_models:
        return models.run(with_models[options.command].run, options)
    return check.run() if options.command == "check" else audit.run(options)
