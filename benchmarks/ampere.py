"""The ampere tier's cases, with every Triton kernel compiled for sm_80. docs/performance.md has the method."""

import os
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

import nibtile
from benchmarks import gdn, harness, mla
from benchmarks.experts import LAYERS, moe_case
from benchmarks.fp4 import WEIGHTS, linear_case
from benchmarks.harness import Call, Case
from benchmarks.peers import fp4 as torch_peers
from benchmarks.peers import gdn as gdn_peers
from benchmarks.peers import marlin, released


def fla(inputs: dict[str, Any]) -> Call:
    """At its import it leaves out some of its configurations on an H100."""
    with mock.patch.multiple(torch.cuda, get_device_name=lambda *_: "A100", get_device_capability=lambda *_: (8, 0)):
        call = gdn_peers.fla(inputs)
    return call


def against(case: Case, **peers: harness.Prepare) -> Case:
    """And against the triton tier, which these GPUs would otherwise take."""

    def on_the_triton_tier(*inputs: Any) -> Call:
        with nibtile.use_tier("triton"):
            return nibtile.use_tier("triton")(case.ours(*inputs))

    return replace(case, peers=peers | ({} if case.group == "moe" else {"nibtile_triton": on_the_triton_tier}))


def cases() -> list[Case]:
    linears = [linear_case("linear", "nvfp4", m, *weight) for m in (1, 16, 64, 256, 1024, 4096) for weight in WEIGHTS]
    earlier = {"nibtile_0.1.0": partial(mla.bind, released.attention)}
    return [
        *(against(each, marlin=marlin.linear, cublas_bf16=torch_peers.cublas_bf16) for each in linears),
        *(against(moe_case("moe", m, *layer), marlin=marlin.moe) for layer in LAYERS for m in (1, 8, 64, 2048)),
        *(against(gdn.rule_case("forward", shape), fla=fla) for shape in gdn.RULE_SHAPES),
        *(against(gdn.training_case("training", shape)) for shape in gdn.RULE_SHAPES),
        *(replace(mla.paged_case("few_heads", 16, 1, *each), peers=earlier) for each in mla.CACHES),
        *(replace(mla.paged_case("many_heads", 128, 1, *each), peers=earlier) for each in mla.CACHES),
    ]


if __name__ == "__main__":
    os.environ.setdefault("TRITON_OVERRIDE_ARCH", "sm80")
    harness.main("ampere", cases())
