"""The sweep's layers of the gated delta rule."""

import itertools
from collections.abc import Iterator
from random import Random
from typing import Any

import torch

from nibtile.audit.sweep.layers import Layer, Sizes, among, by_config, coins, within
from nibtile.audit.trials import gdn
from nibtile.gdn.common import heuristics
from nibtile.gdn.tiers.hopper import heuristics as hopper_heuristics
from nibtile.gdn.tiers.triton import heuristics as triton_heuristics
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.device import Gpu

_KEYS, _VALUES = (16, 24, 32, 48, 64, 96, 128, 160, 256), (16, 24, 32, 48, 64, 80, 128, 200)
_WIDTHS = [(key, value) for key in _KEYS for value in _VALUES]
_SHORT = within(batch=(2, 4), tokens=(20, 150))


def _options(random: Random) -> Sizes:
    return {"heads": random.choice(((1, 1), (1, 2), (2, 6))), **coins(random, "packed", "raw", "v_first")}


def _scan(config: heuristics.ScanConfig, kernel: str, kda: bool) -> dict[str, Any]:
    tiles = {"block_k": config.block_k, "block_v": config.block_v, "stages": config.stages}
    return tiles | {"kernel": kernel, "has_decayed": kda}


def _chunked(gpu: Gpu, random: Random, kda: bool) -> Iterator[Layer]:
    def forward(widths: tuple[int, int], dtype: torch.dtype) -> heuristics.ScanConfig | None:
        return heuristics.scan_config(gpu, *widths, dtype.itemsize, kda)

    for scan, points in by_config(forward, widths=_WIDTHS, dtype=FLOATS).items():
        reached = [_scan(scan, "scan_kernel", kda) | {"chunk": scan.chunk}]
        yield Layer("triton", gdn.chunked, random.choice(points) | _options(random) | {"kda": kda}, _SHORT, reached)

    def backward(widths: tuple[int, int], dtype: torch.dtype) -> tuple[Any, ...]:
        sizes = *widths, 2 if dtype == torch.bfloat16 else 4
        config = triton_heuristics.backward_config(gpu, *sizes)
        gradients = triton_heuristics.channel_gradients_config(gpu, config.scan.chunk, *sizes) if kda else config
        return config.scan, gradients

    for (scan, _), points in by_config(backward, widths=_WIDTHS, dtype=FLOATS).items():
        fixed = random.choice(points) | _options(random) | {"kda": kda, "backward": True}
        yield Layer("triton", gdn.chunked, fixed, _SHORT, [_scan(scan, "scans_kernel", kda)])


def _rules(gpu: Gpu, random: Random) -> Iterator[Layer]:
    for kda in False, True:
        yield from _chunked(gpu, random, kda)

    for chain, points in by_config(lambda key: heuristics.chain_config(gpu, key), key=_KEYS).items():
        fixed = {"widths": (random.choice(points)["key"], 256), "batch": 1, "heads": (1, 1), **coins(random, "raw")}
        reached = [{"kernel": "_chain_kernel", "depth": chain.depth, "stages": chain.stages}]
        yield Layer("triton", gdn.chunked, fixed, within(tokens=(2900, 3500)), reached)

    for step, points in by_config(lambda widths: triton_heuristics.recurrent_config(*widths), widths=_WIDTHS).items():
        fixed = random.choice(points) | _options(random) | {"dtype": random.choice(FLOATS)}
        fixed["pool"] = None if fixed["packed"] else random.choice((None, "sequences", "tokens"))
        reached = [{"block_k": step.block_k, "block_v": step.block_v, "num_warps": step.warps}]
        yield Layer("triton", gdn.recurrent, fixed, within(batch=(4, 30), tokens=(1, 5)), reached)


def _kda_gates(gpu: Gpu, random: Random) -> Iterator[Layer]:
    """One layer for each kind of gate, direction and tier."""
    tiers = ["triton", *["hopper"] * (gpu.capability == 90)]
    for tier, backward, (raw, bound) in itertools.product(
        tiers, (False, True), ((False, None), (True, None), (True, -5.0))
    ):
        fixed = _options(random) | {"kda": True, "backward": backward, "raw": raw, "bound": bound}
        if tier == "triton":
            fixed |= {"widths": (random.choice(_KEYS), random.choice(_VALUES[1:])), "dtype": random.choice(FLOATS)}
        else:
            fixed |= {"widths": (random.choice((48, 64, 112, 128)), random.choice((80, 128, 208) if raw else (128,)))}
            fixed |= {} if raw else {"heads": (3, 3)}  # as Hopper's own gradients need
        yield Layer(tier, gdn.chunked, fixed, _SHORT)
    fixed = _options(random) | {"kda": True, "widths": random.choice(_WIDTHS), "packed": False, "pool": "tokens"}
    yield Layer("triton", gdn.recurrent, fixed, within(batch=(4, 30), tokens=(1, 5)))


def _solves(gpu: Gpu, random: Random) -> Iterator[Layer]:
    def rule(chunk: int, width: int, dtype: torch.dtype, output_dtype: torch.dtype) -> triton_heuristics.ChunkConfig:
        return triton_heuristics.chunk_config(gpu, chunk, width, dtype.itemsize, output_dtype == torch.float32)

    grid = by_config(rule, chunk=(16, 32, 64), width=_KEYS, dtype=FLOATS, output_dtype=(torch.bfloat16, torch.float32))
    for config, points in grid.items():
        reached = [{"BLOCK_K": config.block_k, "num_warps": config.warps}]
        reached[0] |= {"maxnreg": config.max_registers} if config.max_registers else {}
        yield Layer("triton", gdn.kkt_solve, random.choice(points) | coins(random, "packed"), _SHORT, reached)
    for chunk in 16, 32, 64:
        yield Layer(
            "triton", gdn.kkt, {"chunk": chunk, "dtype": random.choice(FLOATS), **coins(random, "packed")}, _SHORT
        )
        yield Layer("triton", gdn.solve_tril, {"chunk": chunk, **coins(random, "packed")}, _SHORT)
        yield Layer(
            "triton",
            gdn.cumsum,
            {"chunk": chunk, "heads": random.randint(1, 70), **coins(random, "packed", "reverse")},
            _SHORT,
        )


def _surroundings(random: Random) -> Iterator[Layer]:
    for dtype in FLOATS:
        for backward in False, True:
            fixed = {"dtype": dtype, "backward": backward}
            window = {"channels": random.randint(64, 700), "taps": random.randint(2, 8), **coins(random, "packed")}
            yield Layer("triton", gdn.conv, fixed | window, _SHORT)
            yield Layer(
                "triton", gdn.norm, fixed | {"width": random.choice((72, 128, 1000, 5000))}, within(rows=(1, 300))
            )


def _hopper_forward(gpu: Gpu, random: Random, key: int, kda: bool) -> Iterator[Layer]:
    def rule(batch: int, tokens: int, heads: tuple[int, int]) -> tuple[Any, ...] | None:
        made = hopper_heuristics.rule_schedule(gpu, batch, batch, tokens, *heads, key, 128, kda)
        if batch * tokens > 6000 or (made.may_split and heads[1] > 2):
            return None
        return made.scan, heads, made.sharing, made.may_split, made.overlap is not None

    heads = ((1, 2), (16, 16)) if kda else ((1, 1), (1, 2), (1, 3), (2, 8), (16, 32))
    grid = by_config(rule, batch=(1, 2, 3, 5), tokens=(1, 21, 64, 130, 333, 500, 1111, 5500, 5900), heads=heads)
    for (scan, _, sharing, splits, overlaps), points in grid.items():
        fixed = {"widths": (key - random.choice((0, 16)), 128), "kda": kda, **coins(random, "raw", "v_first")}
        schedule = {"has_maps": splits, "has_counters": overlaps}
        reached = [_scan(scan, "hopper_scan_kernel", kda) | schedule, {"sharing": sharing}]
        yield Layer("hopper", gdn.chunked, fixed, among(points), reached)


def _hopper_backward(gpu: Gpu, random: Random, key: int, kda: bool) -> Iterator[Layer]:
    def rule(batch: int, tokens: int, heads: tuple[int, int]) -> tuple[Any, ...]:
        return hopper_heuristics.backward_schedule(gpu, batch, batch, tokens, *heads, key, 128, kda).scan, heads

    heads = ((16, 16),) if kda else ((1, 3), (8, 16))
    for (scan, _), points in by_config(rule, batch=(2, 3, 5), tokens=(20, 31, 65), heads=heads).items():
        fixed = {"widths": (key, 128), "kda": kda, "backward": True, **coins(random, "raw", "v_first")}
        yield Layer("hopper", gdn.chunked, fixed, among(points), [_scan(scan, "hopper_scans_kernel", kda)])


def _hopper(gpu: Gpu, random: Random) -> Iterator[Layer]:
    for key in 64, 128:
        for kda in False, True:
            yield from _hopper_forward(gpu, random, key, kda)
            yield from _hopper_backward(gpu, random, key, kda)
        for trained in False, True:
            fixed = _options(random) | {"widths": (key, random.choice((80, 208))), "packed": True, "backward": trained}
            yield Layer("hopper", gdn.chunked, fixed, _SHORT)


def _ampere(random: Random) -> Iterator[Layer]:
    for key in 32, 64, 112, 128:
        for trained in False, True:
            fixed = _options(random) | {"widths": (key, random.choice((80, 128, 208))), "backward": trained}
            reached = [{"kernel": "ampere_gradients_kernel" if trained else "ampere_scan_kernel"}]
            yield Layer("ampere", gdn.chunked, fixed, _SHORT, reached)
            if key % 64 == 0:
                fixed = fixed | {"heads": (1, 2), "batch": 1, "widths": (key, 208)}
                yield Layer(
                    "ampere", gdn.chunked, fixed, within(tokens=(3000, 3500)), [*reached, {"kernel": "_chain_kernel"}]
                )


def layers(gpu: Gpu, random: Random) -> Iterator[Layer]:
    yield from _rules(gpu, random)
    yield from _kda_gates(gpu, random)
    yield from _solves(gpu, random)
    yield from _surroundings(random)
    if gpu.capability == 90:
        yield from _hopper(gpu, random)
    if gpu.has_only_mma_sync:
        yield from _ampere(random)
