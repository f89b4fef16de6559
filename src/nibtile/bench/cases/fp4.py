"""FP4 GEMMs and quantisation."""

from functools import partial
from typing import Any

from torch import Tensor

from nibtile import fp4
from nibtile.bench import timing
from nibtile.bench.peers import humming
from nibtile.bench.peers import pytorch as peers
from nibtile.bench.timing import Case, normal
from nibtile.fp4 import FP4Tensor, reference

BYTES_A_WEIGHT = {"nvfp4": 9 / 16, "mxfp4": 17 / 32}


def quantized(rows: int, k: int, format: str) -> FP4Tensor:
    return fp4.quantize(normal(rows, k), format, global_scale=1.0 if format == "nvfp4" else None)


def product_error(name: str, result: Tensor, left: Tensor | FP4Tensor, weight: FP4Tensor) -> float:
    """Over the last 256 features."""
    values = left.double() if isinstance(left, Tensor) else reference.dequantize(left)
    last = FP4Tensor(weight.codes[-256:], weight.scales[-256:], weight.format, weight.global_scale)
    return timing.relative_error(result[:, -256:], reference.linear(values, last))


def linear_case(group: str, format: str, m: int, n: int, k: int) -> Case:
    return Case(
        group,
        (m, n, k),
        int(n * k * BYTES_A_WEIGHT[format]) + 2 * m * k,
        lambda: (normal(m, k), quantized(n, k, format)),
        product_error,
        lambda x, weight: partial(fp4.linear, x, fp4.pack(weight)),
        {"cublas_bf16": peers.cublas_bf16, "humming": humming.linear},
    )


def quantize_case(rows: int, columns: int) -> Case:
    copied = int(rows * columns * (2 + BYTES_A_WEIGHT["mxfp4"]) / 4)  # bf16 values, each read once and written once

    def error(name: str, result: Any, x: Tensor) -> float:
        if name == "copy":
            return timing.relative_error(result, x.flatten()[:copied].double())
        return timing.relative_error(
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
