"""The ampere tier's cases, with every Triton kernel compiled for sm_80. docs/performance.md has the method."""

import os
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import harness
from benchmarks.experts import LAYERS
from benchmarks.fp4 import WEIGHTS
from benchmarks.gdn import RULE_SHAPES
from benchmarks.mla import CACHES
from benchmarks.peers import released
from nibtile.bench.cases import gdn, mla
from nibtile.bench.cases.experts import moe_case
from nibtile.bench.cases.fp4 import linear_case
from nibtile.bench.peers import gdn as gdn_peers
from nibtile.bench.peers import marlin
from nibtile.bench.peers import pytorch as torch_peers
from nibtile.bench.timing import Call, Case, Prepare, on_tier


def fla(inputs: dict[str, Any]) -> Call:
    """At its import it leaves out some of its configurations on an H100."""
    with mock.patch.multiple(torch.cuda, get_device_name=lambda *_: "A100", get_device_capability=lambda *_: (8, 0)):
        return gdn_peers.fla(inputs)


def against(case: Case, **peers: Prepare) -> Case:
    """And against the triton tier, which these GPUs would otherwise take."""
    return replace(case, peers=peers | {"nibtile_triton": on_tier("triton", case.ours)})


def cases() -> list[Case]:
    linears = [linear_case("linear", "nvfp4", m, *weight) for m in (1, 16, 64, 256, 1024, 4096) for weight in WEIGHTS]
    layers = [moe_case("moe", tokens, *layer) for layer in LAYERS for tokens in (1, 8, 64, 2048)]
    earlier = {f"nibtile_0.1.0:{kib} KiB": partial(mla.bind, partial(released.attention, kib)) for kib in (99, 163)}
    prompts = [
        mla.prefill_case("prefill", *each) for each in ((16, 4096, 1, 4096), (128, 512, 4, 8192), (128, 64, 8, 8192))
    ]
    return [
        *(against(each, marlin=marlin.linear, cublas_bf16=torch_peers.cublas_bf16) for each in linears),
        *(replace(each, peers={"marlin": marlin.moe}) for each in layers),
        *(against(gdn.rule_case("forward", shape), fla=fla) for shape in RULE_SHAPES),
        *(against(gdn.training_case("training", shape)) for shape in RULE_SHAPES),
        *(replace(mla.paged_case("few_heads", 16, 1, *each), peers=earlier) for each in CACHES),
        *(replace(mla.paged_case("many_heads", 128, 1, *each), peers=earlier) for each in CACHES),
        *(replace(mla.paged_case("ragged", heads, 1, 64, 8192), peers=earlier) for heads in (16, 32, 128)),
        *(against(each) for each in prompts),
    ]


if __name__ == "__main__":
    os.environ.setdefault("TRITON_OVERRIDE_ARCH", "sm80")
    harness.main("ampere", cases())
