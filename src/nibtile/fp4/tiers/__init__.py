"""One folder for each row of `runtime.tiers.TIERS`. Each exports a function for every op that it has."""

from types import ModuleType


def load(name: str) -> ModuleType:
    """At its first use, since `import nibtile` needs no Triton."""
    match name:
        case "hopper":
            from nibtile.fp4.tiers import hopper

            return hopper
        case "triton":
            from nibtile.fp4.tiers import triton

            return triton
        case _:
            from nibtile.fp4.tiers import torch

            return torch
