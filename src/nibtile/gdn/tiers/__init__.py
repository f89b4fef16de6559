"""One folder for each row of `runtime.tiers.TIERS`. Each exports a function for every op that it has."""

from types import ModuleType


def load(name: str) -> ModuleType:
    """At its first use, since `import nibtile` needs no Triton."""
    match name:
        case "hopper":
            from nibtile.gdn.tiers import hopper

            return hopper
        case "triton":
            from nibtile.gdn.tiers import triton

            return triton
        case _:
            from nibtile.gdn.tiers import torch

            return torch
