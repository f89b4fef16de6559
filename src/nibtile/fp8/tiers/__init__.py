"""One file for each row of `runtime.tiers.TIERS` that has kernels."""

from types import ModuleType

from nibtile.runtime.tiers import GLUON_TIERS

_NO_KERNELS = ModuleType("gluon")
vars(_NO_KERNELS)["__all__"] = []


def load(name: str) -> ModuleType:
    if name in GLUON_TIERS:
        return _NO_KERNELS
    if name == "triton":
        from nibtile.fp8.tiers import triton

        return triton
    if name == "cpu":
        from nibtile.fp8.tiers import cpu

        return cpu
    from nibtile.fp8.tiers import torch

    return torch
