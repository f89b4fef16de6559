"""The sweep's layers of FP4."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any

import torch

from nibtile.audit.sweep.layers import HALVES, Layer, Sizes, among, by_config, coins, within
from nibtile.audit.trials import fp4
from nibtile.fp4.experts import ACTIVATIONS, MOST_GEMV_CHOICES
from nibtile.fp4.formats import RULES
from nibtile.fp4.tiers.ampere import heuristics as ampere_heuristics
from nibtile.fp4.tiers.hopper import heuristics as hopper_heuristics
from nibtile.fp4.tiers.triton import heuristics as triton_heuristics
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.device import Gpu

_FORMATS = tuple(RULES)
_ROWS = (1, 2, 3, 4, 5, 7, 8, 11, 16, 19, 32, 45, 64, 77, 96, 100, 128, 150, 160, 181, 192, 250, 256, 333, 515, 1000)
_GRID = {"m": _ROWS, "n": (72, 200, 1000, 2104, 3072, 4200, 8400, 16800), "k": (256, 1280, 2048, 4352, 8448)}
# A dtype and format, by the terms that a row needs.
_KINDS = {
    1: [(torch.bfloat16, "nvfp4"), (torch.bfloat16, "mxfp4"), (torch.float16, "nvfp4")],
    2: [(torch.float16, "mxfp4")],
    3: [(torch.float32, "nvfp4"), (torch.float32, "mxfp4")],
}


def _kind(random: Random, terms: int) -> Sizes:
    return dict(zip(("dtype", "format"), random.choice(_KINDS[terms]), strict=True))


def _is_small(n: int, k: int) -> bool:
    """The definition holds several copies of a weight in 64 bits."""
    return n * k <= 5 * 2**23


def _tiles(config: triton_heuristics.GemmConfig) -> dict[str, Any]:
    tiles = {name.upper(): getattr(config, name) for name in ("block_m", "block_n", "block_k", "transposed")}
    return tiles | {"num_warps": config.warps}


def _products(gpu: Gpu, random: Random) -> Iterator[Layer]:
    for terms in _KINDS:

        def rule(m: int, n: int, k: int, terms: int = terms) -> triton_heuristics.GemmConfig | None:
            config = triton_heuristics.gemm_config(gpu, 1, m, n, k, terms)
            return replace(config, splits=0) if n * k <= 2**23 else None

        for config, points in by_config(rule, **_GRID).items():
            fixed = _kind(random, terms) | coins(random, "packed", "bias")
            yield Layer("triton", fp4.linear, fixed, among(points), [_tiles(config)])
    for format in _FORMATS:
        yield Layer("triton", fp4.linear, {"format": format, "activations": "fp8"}, within(m=(1, 200)))

        def scaled(m: int, n: int, k: int) -> triton_heuristics.GemmConfig | None:
            config = triton_heuristics.scaled_config(gpu, 1, m, n, k)
            return replace(config, splits=0) if _is_small(n, k) else None

        for config, points in (
            by_config(scaled, **_GRID).items() if triton_heuristics.has_fp4_units(gpu, format) else ()
        ):
            yield Layer(
                "triton", fp4.linear, {"format": format, "activations": format}, among(points), [_tiles(config)]
            )
        for k in 96, 448, 2048:
            fixed = {"format": format, "k": k, "n": random.randint(64, 300), "dtype": random.choice(FLOATS)}
            yield Layer("triton", fp4.matmul, fixed, within(m=(1, 200)))
            yield Layer("triton", fp4.linear, fixed | {"activations": random.choice(_FORMATS)}, within(m=(1, 60)))


def _conversions(random: Random) -> Iterator[Layer]:
    for format, rules in RULES.items():
        for k in 64, 416, 2048:
            reached = [dict(zip(("BLOCK_M", "BLOCK_K"), triton_heuristics.elementwise_tiles(k), strict=True))]
            fixed = {"format": format, "k": k, "dtype": random.choice(FLOATS)}
            yield Layer("triton", fp4.dequantize, fixed, within(m=(1, 300)), reached)
            for rule in rules:
                yield Layer("triton", fp4.quantize, fixed | {"rule": rule}, within(m=(1, 200)), reached)


def _backwards(gpu: Gpu, random: Random) -> Iterator[Layer]:
    def rule(tokens: int, dtype: torch.dtype) -> triton_heuristics.DgradConfig:
        return triton_heuristics.dgrad_config(gpu, 2 * tokens, 3, 2 * 32 * 256, dtype == torch.bfloat16)

    for config, points in by_config(rule, tokens=range(9, 400, 7), dtype=(torch.bfloat16, torch.float32)).items():
        reached = [{"kernel": "_dgrad_kernel", "BLOCK_M": config.block_m, "num_warps": config.warps}]
        yield Layer("triton", fp4.moe, {"backward": True, **coins(random, "bias")}, among(points), reached)
    for dtype in FLOATS:
        fixed = {"dtype": dtype, "format": random.choice(_FORMATS), "n": random.randint(9, 300), "backward": True}
        yield Layer("triton", fp4.linear, fixed, within(m=(1, 400)))
    # A matrix that is too large to dequantise first.
    fixed = {"experts": 1, "hidden": 2**14, "width": 2**12 + 32, "choices": 1, "format": "mxfp4", "backward": True}
    yield Layer(
        "triton", fp4.moe, fixed, within(tokens=(65, 99)), [{"kernel": "_dgrad_kernel", "BLOCK_M": 128, "num_warps": 8}]
    )


def _experts(tier: str, random: Random) -> Iterator[Layer]:
    for terms in 1, 1, 1, 2, 3:
        fixed = {"experts": random.randint(1, 40), "choices": random.randint(1, 4), **_kind(random, terms)}
        fixed |= {"hidden": 32 * random.randint(2, 20), "width": 32 * random.randint(1, 9), **coins(random, "bias")}
        fixed["activation"] = random.choice(ACTIVATIONS)
        fixed["gated"] = fixed["activation"] != "relu2"
        yield Layer(tier, fp4.moe, fixed, within(tokens=(4, 600)))


def _hopper(gpu: Gpu, random: Random) -> Iterator[Layer]:
    for packed in True, False:

        def rule(m: int, n: int, k: int, packed: bool = packed) -> hopper_heuristics.Tiling | None:
            tiling = hopper_heuristics.gemm_schedule(gpu, 1, m, n, k, 1, packed).tiling
            is_taken = not packed and hopper_heuristics.one_wave_tiling(gpu, 1, m, n, k)
            return tiling if _is_small(n, k) and not is_taken else None

        for tiling, points in by_config(rule, **_GRID).items():
            reached = [tiling._asdict() | {"packed": packed}]
            if packed:
                yield Layer("hopper", fp4.linear, _kind(random, 1) | coins(random, "bias"), among(points), reached)
            else:
                yield Layer("hopper", fp4.nvfp4_gemm, {"batch": 1}, among(points), reached)

    def one_wave(m: int, n: int, k: int) -> hopper_heuristics.OneWaveTiling | None:
        return hopper_heuristics.one_wave_tiling(gpu, 1, m, n, k)

    for wave, points in by_config(one_wave, **_GRID).items():
        yield Layer("hopper", fp4.nvfp4_gemm, {"batch": 1}, among(points), [wave._asdict()])

    def in_fp8(m: int, n: int, k: int) -> hopper_heuristics.Tiling | None:
        return hopper_heuristics.gemm_schedule(gpu, 1, m, n, k, 1, True, True).tiling if _is_small(n, k) else None

    for tiling, points in by_config(in_fp8, **_GRID).items():
        fixed = {"activations": "fp8", "format": random.choice(_FORMATS), **coins(random, "bias")}
        yield Layer("hopper", fp4.linear, fixed, among(points), [tiling._asdict() | {"fp8": True}])

    for options in {}, {"activations": "fp8"}, {"backward": True}:

        def routed(tokens: int, options: Sizes = options) -> hopper_heuristics.Tiling:
            block_m = hopper_heuristics.expert_block_m(tokens, 2, 3, 1, "backward" in options)
            return hopper_heuristics.expert_schedule(
                gpu, block_m, tokens, 2, 3, 256, 256, 1, "activations" in options
            ).tiling

        for tiling, points in by_config(routed, tokens=range(17, 500, 9)).items():
            fixed = {"width": 128, "format": random.choice(_FORMATS), **options}
            yield Layer("hopper", fp4.moe, fixed, among(points), [tiling._asdict() | {"packed": True, "grouped": True}])
    yield Layer("hopper", fp4.linear, {"n": 8 * random.randint(2, 40), "backward": True}, within(m=(1, 400)))

    def small(m: int, n: int, k: int) -> hopper_heuristics.SmallTiling | None:
        return hopper_heuristics.small_tiling(gpu, m, n, k)

    for sizes, points in by_config(small, m=_ROWS[:14], n=(64, 2112, 4096), k=(256, 512, 1536)).items():
        reached = [{"BLOCK_M": sizes.block_m, "BLOCK_N": sizes.block_n, "num_warps": sizes.warps}]
        yield Layer("hopper", fp4.mxfp4_mm, {}, among(points), reached)


def _ampere(gpu: Gpu, random: Random) -> Iterator[Layer]:
    def rule(m: int, n: int, k: int) -> ampere_heuristics.Tiling | None:
        return ampere_heuristics.gemm_schedule(gpu, m, n, k).tiling if _is_small(n, k) else None

    for tiling, points in by_config(rule, **_GRID).items():
        for format in _FORMATS:
            fixed = _kind(random, 1) if format == "nvfp4" else {"format": format}
            yield Layer("ampere", fp4.linear, fixed | coins(random, "bias"), among(points), [tiling._asdict()])
    for terms, backward in product((1, 2), (False, True)):

        def routed(tokens: int, terms: int = terms, backward: bool = backward) -> ampere_heuristics.Tiling:
            return ampere_heuristics.expert_tiling(tokens, 2, 12, terms, backward)

        for tiling, points in by_config(routed, tokens=range(17, 700, 9)).items():
            fixed = {"experts": 12, "width": 128, "backward": backward, **_kind(random, terms), **coins(random, "bias")}
            yield Layer("ampere", fp4.moe, fixed, among(points), [tiling._asdict() | {"grouped": True}])
    for format in _FORMATS:
        fixed = {
            "format": format,
            "n": 8 * random.randint(1, 40),
            "k": 32 * random.randint(1, 20),
            **coins(random, "bias"),
        }
        yield Layer("ampere", fp4.linear_by_cublas, fixed, within(), [{"kernel": "_dequantize_fragments_kernel"}])
        yield Layer(
            "ampere", fp4.linear, {"format": format, "activations": random.choice(_FORMATS)}, within(m=(1, 200))
        )


def _either_gluon_tier(tier: str, random: Random) -> Iterator[Layer]:
    for dtype in HALVES:
        fixed = {"dtype": dtype, "format": "mxfp4", "n": random.randint(64, 999), "k": 32 * random.randint(1, 99)}
        yield Layer(tier, fp4.linear, fixed, within(m=(1, 300)))
        yield Layer(tier, fp4.matmul, fixed | {"packed": True}, within(m=(1, 300)))
    for choices in random.sample(range(1, MOST_GEMV_CHOICES + 1), 6):
        fixed = {"experts": random.randint(20, 40), "choices": choices, "format": random.choice(_FORMATS)}
        fixed |= {"hidden": 32 * random.randint(1, 20), "width": 32 * random.randint(1, 24), **coins(random, "bias")}
        yield Layer(tier, fp4.moe, fixed, within(tokens=(1, 4)), [{"kernel": "_fp4_gemv_kernel"}])
    yield from _experts(tier, random)


def layers(gpu: Gpu, random: Random) -> Iterator[Layer]:
    yield from _products(gpu, random)
    yield from _conversions(random)
    yield from _backwards(gpu, random)
    yield from _experts("triton", random)
    if gpu.capability == 90:
        yield from _hopper(gpu, random)
    if gpu.has_only_mma_sync:
        yield from _ampere(gpu, random)
    if gpu.gluon_tier:
        yield from _either_gluon_tier(gpu.gluon_tier, random)
