"""The `nibtile` command."""

import argparse
from collections.abc import Sequence

import nibtile
from nibtile.cli import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nibtile", description=nibtile.__doc__)
    parser.add_argument("--version", action="version", version=f"nibtile {nibtile.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("check", help=check.SUMMARY, description=check.SUMMARY).set_defaults(run=check.run)
    return parser.parse_args(arguments).run()
