"""FP4 GEMMs, expert layers and quantisation. docs/performance.md says what each group's cases are."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Call, Case, normal
from benchmarks.peers import fp4 as peers
from nibtile import compat, fp4
from nibtile.fp4 import FP4Tensor, layouts, reference

WEIGHTS = [(4096, 4096), (14336, 4096), (7168, 16384)]
NVFP4_GEMM = [(128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)]
MXFP4_MM = [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)]
EXPERTS = [(32, 4, 2880, 2880), (128, 8, 2048, 768)]  # gpt-oss-20b and Qwen3-30B-A3B
BYTES_A_WEIGHT = {"nvfp4": 9 / 16, "mxfp4": 17 / 32}


packed_once = cache(fp4.pack)


def quantized(rows: int, k: int, format: str) -> FP4Tensor:
    return fp4.quantize(normal(rows, k), format, global_scale=1.0 if format == "nvfp4" else None)


def product_error(name: str, result: Tensor, left: Tensor | FP4Tensor, weight: FP4Tensor) -> float:
    """Over the last 256 features."""
    values = left.double() if isinstance(left, Tensor) else reference.dequantize(left)
    last = FP4Tensor(weight.codes[-256:], weight.scales[-256:], weight.format, weight.global_scale)
    return harness.relative_error(result[:, -256:], reference.linear(values, last))


def linear_case(group: str, format: str, m: int, n: int, k: int) -> Case:
    return Case(
        group,
        (m, n, k),
        int(n * k * BYTES_A_WEIGHT[format]) + 2 * m * k,
        lambda: (normal(m, k), quantized(n, k, format)),
        product_error,
        lambda x, weight: partial(fp4.linear, x, fp4.pack(weight)),
        {"cublas_bf16": peers.cublas_bf16, "humming": peers.humming},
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


@cache
def expert_weights(experts: int, hidden: int, width: int) -> tuple[FP4Tensor, ...]:
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    return tuple(fp4.quantize(normal(*shape).mul_(shape[2] ** -0.5), "mxfp4") for shape in shapes)


def last_token(x: Tensor, gate_up: FP4Tensor, down: FP4Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    chosen = (FP4Tensor(each.codes[ids[-1]], each.scales[ids[-1]], "mxfp4") for each in (gate_up, down))
    return reference.moe(x, *chosen, torch.arange(ids.shape[1]).cuda(), weights[-1])


def moe_case(tokens: int, experts: int, top_k: int, hidden: int, width: int) -> Case:
    """The calls share their weights, and differ in their routing."""

    def make_inputs() -> tuple[Any, ...]:
        ids = torch.rand(tokens, experts, device="cuda").topk(top_k).indices
        return normal(tokens, hidden), *expert_weights(experts, hidden, width), ids, normal(tokens, top_k).softmax(-1)

    def error(name: str, result: Tensor, x: Tensor, *others: Any) -> float:
        return harness.relative_error(result[-1], last_token(x[-1], *others))

    return Case(
        "moe",
        (tokens, experts, top_k, hidden, width),
        harness.COLD_BYTES // 16,  # one token's experts are more than this
        make_inputs,
        error,
        lambda x, gate_up, down, *routing: partial(fp4.moe, x, packed_once(gate_up), packed_once(down), *routing),
        {"grouped_mm_bf16": peers.grouped_mm_bf16},
    )


def training_case(group: str, forward: Case, peer: str) -> Case:
    """Forward and backward over frozen weights. The loss is half the result's square."""

    def trained(prepare: harness.Prepare) -> harness.Prepare:
        def prepared(x: Tensor, *others: Any) -> Call:
            call = prepare(leaf := x.detach().requires_grad_(), *others)
            return lambda: torch.autograd.grad(out := call(), leaf, out.detach())[0]

        return prepared

    def error(name: str, result: Tensor, x: Tensor, *others: Any) -> float:
        leaf = x[-1].double().requires_grad_()
        out = reference.linear(leaf, *others) if len(others) == 1 else last_token(leaf, *others)
        return harness.relative_error(result[-1], torch.autograd.grad(out, leaf, out.detach())[0])

    rivals = {peer: trained(forward.peers[peer])}
    return replace(forward, group=group, error=error, ours=trained(forward.ours), peers=rivals)


def quantize_case(rows: int, columns: int) -> Case:
    copied = int(rows * columns * (2 + BYTES_A_WEIGHT["mxfp4"]) / 4)  # bf16 values, each read once and written once

    def error(name: str, result: Any, x: Tensor) -> float:
        if name == "copy":
            return harness.relative_error(result, x.flatten()[:copied].double())
        return harness.relative_error(
            result.dequantize()[-16:], reference.dequantize(reference.quantize(x[-16:], "mxfp4"))
        )

    return Case(
        "quantize",
        (rows, columns),
        2 * copied,  # what the copy reads, which is less than the quantiser does
        lambda: (normal(rows, columns),),
        error,
        lambda x: partial(fp4.quantize, x, "mxfp4"),
        {"copy": lambda x: x.flatten()[:copied].clone},
    )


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
            *(moe_case(tokens, *layer) for tokens in (1, 8, 64) for layer in EXPERTS),
            *(replace(moe_case(4096, *layer), group="moe_prefill") for layer in EXPERTS),
            *(training_case("training", linear_case("", "nvfp4", 4096, *each), "cublas_bf16") for each in WEIGHTS),
            *(training_case("training_moe", moe_case(4096, *layer), "grouped_mm_bf16") for layer in EXPERTS),
            *(quantize_case(*shape) for shape in WEIGHTS[:2]),
        ],
    )
