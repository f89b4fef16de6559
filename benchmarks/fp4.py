"""FP4 GEMMs, expert layers and quantisation. docs/performance.md says what each group's cases are."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.experts import FP8_ERRORS, LAYERS, expert_cases
from nibtile import compat, fp4
from nibtile.bench import timing
from nibtile.bench.cases.experts import last_token, moe_case
from nibtile.bench.cases.fp4 import BYTES_A_WEIGHT, linear_case, product_error, quantize_case, quantized
from nibtile.bench.peers import humming
from nibtile.bench.peers import pytorch as peers
from nibtile.bench.timing import Call, Case, normal
from nibtile.fp4 import FP4Tensor, layouts, reference

WEIGHTS = [(4096, 4096), (14336, 4096), (7168, 16384)]
NVFP4_GEMM = [(128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)]
MXFP4_MM = [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)]


def linear_fp8_case(group: str, format: str, m: int, n: int, k: int) -> Case:
    """Its error is against the product of the rows as they were given."""
    case = linear_case(group, format, m, n, k)
    settings = {f"humming_fp8:{each}": partial(humming.linear, fp8_group=each) for each in (0, 128)}
    return replace(
        case,
        ours=lambda x, weight: partial(fp4.linear, x, fp4.pack(weight), activations="fp8"),
        peers={"nibtile_16_bit": case.ours, **(settings if format == "mxfp4" else {})},
        **FP8_ERRORS,
    )


def nvfp4_gemm_case(m: int, n: int, k: int) -> Case:
    def ours(a: FP4Tensor, b: FP4Tensor) -> Call:
        scales = (layouts.to_permuted(each.scales[..., None]) for each in (a, b))
        c = torch.empty(1, m, n, dtype=torch.float16, device="cuda").permute(1, 2, 0)
        return partial(
            compat.nvfp4_gemm.custom_kernel, (a.codes[..., None], b.codes[..., None], None, None, *scales, c)
        )

    def make_inputs() -> tuple[FP4Tensor, FP4Tensor]:
        return quantized(m, k, "nvfp4"), quantized(n, k, "nvfp4")

    read_bytes = int((m + n) * k * BYTES_A_WEIGHT["nvfp4"])
    return Case(
        "nvfp4_gemm", (m, n, k), read_bytes, make_inputs, product_error, ours, {"cublas_bf16": peers.cublas_bf16}
    )


def mxfp4_mm_case(m: int, n: int, k: int) -> Case:
    def ours(a: Tensor, b: FP4Tensor) -> Call:
        shuffled = layouts.to_aiter_codes(b.codes), layouts.to_aiter_scales(b.scales)
        return partial(compat.mxfp4_mm.custom_kernel, (a, None, None, *shuffled))

    return Case(
        "mxfp4_mm",
        (m, n, k),
        int(n * k * BYTES_A_WEIGHT["mxfp4"]) + 2 * m * k,
        lambda: (normal(m, k), quantized(n, k, "mxfp4")),
        lambda name, result, a, b: product_error(name, result, reference.quantize(a, "mxfp4"), b),
        ours,
        {"cublas_bf16": lambda a, b: peers.cublas_bf16(fp4.quantize(a, "mxfp4"), b)},
    )


def training_case(group: str, forward: Case, peer: str) -> Case:
    """Forward and backward over frozen weights. The loss is half the result's square."""

    def trained(prepare: timing.Prepare) -> timing.Prepare:
        def prepared(x: Tensor, *others: Any) -> Call:
            call = prepare(leaf := x.detach().requires_grad_(), *others)
            return lambda: torch.autograd.grad(out := call(), leaf, out.detach())[0]

        return prepared

    def error(name: str, result: Tensor, x: Tensor, *others: Any) -> float:
        leaf = x[-1].double().requires_grad_()
        out = reference.linear(leaf, *others) if len(others) == 1 else last_token(leaf, *others)
        return timing.relative_error(result[-1], torch.autograd.grad(out, leaf, out.detach())[0])

    rivals = {peer: trained(forward.peers[peer])}
    return replace(forward, group=group, error=error, ours=trained(forward.ours), peers=rivals)


if __name__ == "__main__":
    groups = {"decode": (1, 16), "batch": (64, 256), "prefill": (4096,)}
    harness.main(
        "fp4",
        [
            *(
                linear_case(group, "nvfp4", m, *weight)
                for group, sizes in groups.items()
                for m in sizes
                for weight in WEIGHTS
            ),
            *(linear_case("decode_mxfp4", "mxfp4", m, *weight) for m in groups["decode"] for weight in WEIGHTS),
            *(nvfp4_gemm_case(*shape) for shape in NVFP4_GEMM),
            *(mxfp4_mm_case(*shape) for shape in MXFP4_MM),
            *(linear_fp8_case("linear_fp8", "mxfp4", m, *WEIGHTS[1]) for m in (256, 4096)),
            *(linear_fp8_case("linear_fp8_nvfp4", "nvfp4", m, *each) for m in (1, 256, 512, 4096) for each in WEIGHTS),
            *expert_cases(),
            *(training_case("training", linear_case("", "nvfp4", 4096, *each), "cublas_bf16") for each in WEIGHTS),
            *(training_case("training_moe", moe_case("", 4096, *layer), "grouped_mm_bf16") for layer in LAYERS),
            *(quantize_case(*shape) for shape in WEIGHTS[:2]),
        ],
    )
