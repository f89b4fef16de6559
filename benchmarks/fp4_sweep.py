"""`fp4.linear` from 1 to 8,192 rows, on the layers of three models. A layer's weights are packed once for all rows."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from nibtile import fp4
from nibtile.bench import timing
from nibtile.bench.cases.fp4 import BYTES_A_WEIGHT, product_error, quantized
from nibtile.bench.peers import humming
from nibtile.bench.timing import Call, normal, workspace_mib

# (N, K) of the fused query, key and value projection, the output, the fused gate and up, and the down projection.
MODELS = {
    "Qwen2.5-1.5B": [(2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960)],
    "Llama-3.1-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Qwen3-32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
}
# Powers of two, the sizes halfway between, and those just past a tile's edge, where the next tile is emptiest.
PAST_AN_EDGE = [9, 17, 33, 65, 97, 129, 161, 193, 257, 321, 385, 513, 1025]
ROWS = sorted({*(2**n for n in range(14)), *(3 * 2**n for n in range(3, 11)), *PAST_AN_EDGE})

Layer = Callable[[Tensor], Call]


def ours(weight: fp4.FP4Tensor) -> Layer:
    packed = fp4.pack(weight)
    return lambda x: partial(fp4.linear, x, packed)


def cublas_bf16(weight: fp4.FP4Tensor) -> Layer:
    dense = weight.dequantize(torch.bfloat16)
    return lambda x: partial(torch.nn.functional.linear, x, dense)


def sweep(model: str, n: int, k: int, contenders: dict[str, Callable[..., Layer]]) -> Iterator[dict[str, Any]]:
    def copies(m: int) -> int:
        return max(2, math.ceil(timing.COLD_BYTES / (n * k * BYTES_A_WEIGHT["nvfp4"] + 2 * m * k)))

    torch.manual_seed(0)
    weights = [quantized(n, k, "nvfp4") for _ in range(copies(0))]
    layers = {name: list(map(make, weights)) for name, make in contenders.items()}
    time.sleep(1)  # the last layer's largest GEMMs leave the clocks low
    for m in ROWS:
        inputs, times, errors = [normal(m, k) for _ in range(copies(m))], {}, {}
        for name, each in layers.items():
            calls = [layer(x) for layer, x in zip(each, inputs, strict=False)]
            errors[name] = product_error(name, calls[0]()[-64:], inputs[0][-64:], weights[0])
            timing.check_error(name, errors[name], model, (m, n, k))
            # A graph's own start would count for much among few short calls.
            times[name] = round(timing.device_micros(calls * math.ceil(8 / len(calls)) if m <= 256 else calls), 2)
        row = {"group": model, "case": [m, n, k], "us": times.pop("nibtile"), "error": round(errors["nibtile"], 4)}
        yield row | {"workspace_mib": workspace_mib(layers["nibtile"][0](inputs[0])), "peers": times}


def main() -> None:
    options = harness.parse_options("fp4_sweep", list(MODELS))
    contenders = {"nibtile": ours} | (
        {} if options.no_peers else {"cublas_bf16": cublas_bf16, "humming": humming.packed}
    )
    shapes = [(model, *shape) for model in options.group or MODELS for shape in MODELS[model]]
    if options.share is not None:
        for _, n, k in shapes[options.share :: options.jobs]:
            weight = quantized(n, k, "nvfp4")
            layers = [make(weight) for name, make in contenders.items() if name != "cublas_bf16"]
            for m in ROWS:
                for layer in layers:
                    layer(normal(m, k))()
        return
    harness.compile_in_parallel("fp4_sweep", options.jobs)
    rows = []
    for shape in shapes:
        rows += sweep(*shape, contenders)
        print(*shape, [row["us"] for row in rows[-len(ROWS) :]], flush=True)
    harness.record("fp4_sweep", options, rows)


if __name__ == "__main__":
    main()
