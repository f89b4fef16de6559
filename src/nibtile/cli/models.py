"""What the commands that load a model share: their common options, and how they end."""

import contextlib
import enum
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Annotated

import torch
import typer
from rich import filesize

from nibtile.fp4.formats import BLOCK_SIZES, MODEL_RULES, RULES

Format = enum.StrEnum("Format", list(BLOCK_SIZES))  # type: ignore[misc]
_RULES = "; ".join(
    f"{', '.join(names)} for {format} (default: {MODEL_RULES[format]})" for format, names in RULES.items()
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a model's name on the Hugging Face hub.")]
Fp4 = Annotated[
    Format | None, typer.Option("--fp4", "--format", case_sensitive=False, help="Quantise dense layers to this format.")
]
Rule = Annotated[str | None, typer.Option(help=f"How scales are chosen: {_RULES}.")]
Device = Annotated[str | None, typer.Option("--device", help="Such as cpu or cuda:1. By default the best one present.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")]


def size_in_words(count: int) -> str:
    return filesize.decimal(count, precision=2)


def device_of(option: str | None) -> torch.device:
    name = option or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.ones(1, device=str(name).lower())
        probe.item()  # the meta device, for one, holds no values
        return probe.device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"--device {name} cannot be used: {error}") from error


@contextlib.contextmanager
def ending_cleanly() -> Iterator[None]:
    """Bad input ends in one line. A request to stop unwinds as Ctrl-C does, so that partial files are removed."""
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    stops = [each for each in stops if signal.getsignal(each) == signal.SIG_DFL]  # `nohup` ignores one
    stops = stops if threading.current_thread() is threading.main_thread() else []
    for stop in stops:
        signal.signal(stop, signal.default_int_handler)
    try:
        from nibtile.hf.logs import quieten

        quieten(keep_progress=sys.stderr.isatty())
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *others, **options: print(f"nibtile: {message}", file=sys.stderr)
            yield
    except KeyboardInterrupt:
        print("\nnibtile: interrupted", file=sys.stderr)
        raise typer.Exit(130) from None
    except BrokenPipeError:  # the reader has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except (MemoryError, ModuleNotFoundError, OSError, ValueError, torch.OutOfMemoryError) as error:
        print(f"nibtile: {(str(error).strip() or type(error).__name__).splitlines()[0]}", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)
