"""One folder for each row of `runtime.tiers.TIERS`. Its `ops.py` exports a function for every op that it has."""

from types import ModuleType


def load(name: str) -> ModuleType:
    """At its first use, since `import nibtile` needs neither Triton nor llvmlite."""
    if name == "hopper":
        from nibtile.mla.tiers.hopper import ops as hopper

        return hopper
    if name == "ampere":
        from nibtile.mla.tiers.ampere import ops as ampere

        return ampere
    if name == "triton":
        from nibtile.mla.tiers.triton import ops as triton

        return triton
    if name == "cpu":
        from nibtile.mla.tiers.cpu import ops as cpu

        return cpu
    from nibtile.mla.tiers.torch import ops as torch

    return torch
