"""One file for each row of `runtime.tiers.TIERS` that has kernels."""

from types import ModuleType

_NO_KERNELS = ModuleType("hopper")
vars(_NO_KERNELS)["__all__"] = []


def load(name: str) -> ModuleType:
    if name == "hopper":
        return _NO_KERNELS
    if name == "triton":
        from nibtile.fp8.tiers import triton

        return triton
    if name == "cpu":
        from nibtile.fp8.tiers import cpu

        return cpu
    from nibtile.fp8.tiers import torch

    return torch
