"""Which kernels a trial launches, and with what constants."""

from collections.abc import Callable
from typing import Any

import torch

from nibtile.runtime.dry_run import Launch, instead_of_launching


def launches_of(run: Callable[[], object]) -> list[Launch]:
    """None of them is made."""
    heard: list[Launch] = []
    with torch.autograd.set_multithreading_enabled(False), instead_of_launching(heard.append):
        run()
    return heard


def constants_of(launch: Launch) -> dict[str, Any]:
    """The kernel's name as `kernel`, its options, and its arguments, a `KernelConfig`'s by their own names.

    `has_NAME` says whether an argument is given, since a kernel is compiled apart for one that is None.
    """
    given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    given |= {f"has_{name}": each is not None for name, each in given.items()}
    given |= given["CFG"].given if "CFG" in given else {}
    return given | {"kernel": launch.kernel.__name__}
