"""A checkpoint's FP8 layers against the same layers in bf16. docs/performance.md says what each group's cases are."""

from functools import cache, partial

import torch
from torch import Tensor

from benchmarks import harness
from nibtile.bench import timing
from nibtile.bench.timing import Call, Case, normal
from nibtile.fp4.experts import SILU
from nibtile.fp4.reference import activated
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor
from nibtile.layers.params import Matrix
from nibtile.layers.triton.dense_gemm import dense_moe

# Qwen3.6-35B-A3B's, with a scale for each matrix, and DeepSeek-V4-Flash's, with one for each block.
WEIGHTS = [(8192, 2048, 2048), (2048, 4096, 4096), (512, 2048, 2048), (1024, 4096, 128), (32768, 1024, 128)]
WEIGHTS += [(4096, 8192, 128)]


def random_weight(columns: int, *shape: int) -> FP8Tensor:
    codes = (64 * normal(*shape)).to(torch.float8_e4m3fn).view(torch.uint8)
    return FP8Tensor(codes, (1 + torch.rand(*shape[:-1], shape[-1] // columns, device="cuda")) / 4096, columns)


def values_of(weight: FP8Tensor) -> Tensor:
    return weight.codes.view(torch.float8_e4m3fn).double() * weight.scales.repeat_interleave(weight.group, -1)


def linear_case(group: str, m: int, n: int, k: int, columns: int, blocks: int = 1) -> Case:
    def error(name: str, result: Tensor, x: Tensor, weight: FP8Tensor) -> float:
        expected = x[:, -k:].double() @ values_of(weight.at(slice(-256, None))).T
        return timing.relative_error(result[:, -256:], expected)

    def in_bf16(x: Tensor, weight: FP8Tensor) -> Call:
        dense = fp8.dequantize(weight, x.dtype)
        if blocks == 1:
            return partial(torch.nn.functional.linear, x, dense)
        parts = x.view(m, blocks, k).transpose(0, 1), dense.view(blocks, -1, k).mT
        return lambda: torch.bmm(*parts).transpose(0, 1).reshape(m, n)

    return Case(
        group,
        (m, n, k, columns),
        n * k + 2 * m * k,
        lambda: (normal(m, blocks * k), random_weight(columns, n, k)),
        error,
        lambda x, weight: partial(fp8.linear, x, weight, None, blocks),
        {"cublas_bf16": in_bf16},
    )


@cache
def experts_of(experts: int, hidden: int, width: int) -> tuple[list[FP8Tensor], list[Tensor]]:
    weights = [random_weight(128, experts, 2 * width, hidden), random_weight(128, experts, hidden, width)]
    return weights, [fp8.dequantize(each, torch.bfloat16) for each in weights]


def moe_case(tokens: int, experts: int, top_k: int, hidden: int, width: int) -> Case:
    """The calls share their weights, and differ in their routing."""
    weights = partial(experts_of, experts, hidden, width)

    def make_inputs() -> tuple[Tensor, Tensor, Tensor]:
        ids = torch.rand(tokens, experts, device="cuda").topk(top_k).indices
        return normal(tokens, hidden), ids, normal(tokens, top_k).softmax(-1)

    def error(name: str, result: Tensor, x: Tensor, ids: Tensor, factors: Tensor) -> float:
        up, down = (values_of(each.at(ids[-1])) for each in weights()[0])
        results = (down @ activated(up @ x[-1].double(), "silu")[..., None])[..., 0]
        return timing.relative_error(result[-1], factors[-1].double() @ results)

    def in_bf16(x: Tensor, ids: Tensor, factors: Tensor) -> Call:
        (up, down), out = map(Matrix.of, weights()[1]), torch.empty_like(x)
        return lambda: dense_moe(x, up, down, ids, factors, SILU, out) or out

    return Case(
        "moe",
        (tokens, experts, top_k, hidden, width),
        timing.COLD_BYTES // 16,
        make_inputs,
        error,
        lambda x, ids, factors: partial(fp8.moe, x, *weights()[0], ids, factors, SILU),
        {"nibtile_dense": in_bf16},
    )


CASES = [
    *(linear_case("decode", m, *weight) for m in (1, 16, 64) for weight in WEIGHTS),
    *(linear_case("grouped", m, 8192, 4096, 128, 8) for m in (1, 16)),
    *(moe_case(tokens, 128, 8, 2048, 768) for tokens in (1, 16, 64)),
    *(linear_case("prefill", m, *weight) for m in (256, 4096) for weight in (WEIGHTS[0], WEIGHTS[-1])),
]

if __name__ == "__main__":
    harness.main("fp8", CASES)
