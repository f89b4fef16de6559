"""What the commands that load a model share: their common options, and how they end."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable

import torch

from nibtile.fp4.formats import BLOCK_SIZES, RULES


def add_arguments(parser: argparse.ArgumentParser, default_format: str | None) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a model's name on the Hugging Face hub")
    parser.add_argument(
        "--fp4",
        "--format",
        type=str.lower,
        choices=list(BLOCK_SIZES),
        default=default_format,
        help=f"the format to quantise dense layers to (default: {default_format or 'leave them'})",
    )
    rules = "; ".join(f"{', '.join(names)} for {format}" for format, names in RULES.items())
    parser.add_argument("--rule", type=str.lower, help=f"how scales are chosen, by default the first of: {rules}")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the best one present)")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")


def up_to(most: int) -> Callable[[str], int]:
    """An option's type."""

    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:,}")
        return int(text)

    return count


def device_of(options: argparse.Namespace) -> torch.device:
    name = options.device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.ones(1, device=str(name).lower())
        probe.item()  # the meta device, for one, holds no values
        return probe.device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"--device {name} cannot be used: {error}") from error


def size_in_words(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:.{2 if count < 100 * unit else 0}f} {name}"


def run(command: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> int:
    """Bad input ends in one line. A request to stop unwinds as Ctrl-C does, so that partial files are removed."""
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    stops = [each for each in stops if signal.getsignal(each) == signal.SIG_DFL]  # `nohup` ignores one
    stops = stops if threading.current_thread() is threading.main_thread() else []
    for stop in stops:
        signal.signal(stop, signal.default_int_handler)
    try:
        _quieten()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *others, **options: print(f"nibtile: {message}", file=sys.stderr)
            command(options)
        return 0
    except KeyboardInterrupt:
        print("\nnibtile: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MemoryError, ModuleNotFoundError, OSError, ValueError, torch.OutOfMemoryError) as error:
        print(f"nibtile: {(str(error).strip() or type(error).__name__).splitlines()[0]}", file=sys.stderr)
        return 1
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)


def _quieten() -> None:
    from nibtile.hf.logs import quieten

    quieten(keep_progress=sys.stderr.isatty())
