"""A checkpoint's FP8 layers against the same layers in bf16. A case is (rows, N, K, the columns that share a scale)."""

from functools import partial

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Case, normal
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor

# Qwen3.6-35B-A3B's, with a scale for each matrix, and DeepSeek-V4-Flash's, with one for each block.
WEIGHTS = [(8192, 2048, 2048), (2048, 4096, 4096), (512, 2048, 2048), (1024, 4096, 128), (32768, 1024, 128)]
WEIGHTS += [(4096, 8192, 128)]


def linear_case(group: str, m: int, n: int, k: int, columns: int) -> Case:
    def make_inputs() -> tuple[Tensor, FP8Tensor]:
        codes = (64 * normal(n, k)).to(torch.float8_e4m3fn).view(torch.uint8)
        return normal(m, k), FP8Tensor(codes, (1 + torch.rand(n, k // columns, device="cuda")) / 4096, columns)

    def error(name: str, result: Tensor, x: Tensor, weight: FP8Tensor) -> float:
        values = weight.codes[-256:].view(torch.float8_e4m3fn).double()
        values *= weight.scales[-256:].repeat_interleave(columns, 1)
        return harness.relative_error(result[:, -256:], x.double() @ values.T)

    return Case(
        group,
        (m, n, k, columns),
        n * k + 2 * m * k,
        make_inputs,
        error,
        lambda x, weight: partial(fp8.linear, x, weight),
        {"cublas_bf16": lambda x, weight: partial(torch.nn.functional.linear, x, fp8.dequantize(weight, x.dtype))},
    )


CASES = [
    *(linear_case("decode", m, *weight) for m in (1, 16, 64) for weight in WEIGHTS),
    *(linear_case("prefill", m, *weight) for m in (256, 4096) for weight in (WEIGHTS[0], WEIGHTS[-1])),
]

if __name__ == "__main__":
    harness.main("fp8", CASES)
