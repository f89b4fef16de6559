"""The `nibtile` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import nibtile
from nibtile.cli.audit import audit
from nibtile.cli.bench import bench
from nibtile.cli.check import check
from nibtile.cli.generate import generate
from nibtile.cli.quantize import quantize, with_calibrate_valued

app = typer.Typer(help=nibtile.__doc__, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(check)
app.command()(audit)
app.command()(bench)
app.command()(quantize)
app.command(context_settings={"ignore_unknown_options": True})(generate)  # a prompt may start with a dash


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"nibtile {nibtile.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. As a real option, `-h` would also be found inside a prompt such as "- hello"."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    given = with_calibrate_valued(given) if given[:1] == ["quantize"] else given
    try:
        app(["--help" if each == "-h" else each for each in given], prog_name="nibtile")
    except SystemExit as end:
        return int(end.code or 0)
    return 0
