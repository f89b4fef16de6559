"""The sweep's layers of MLA."""

import itertools
from collections.abc import Iterator
from random import Random

import torch

from nibtile.audit.inputs.indexer import FP8
from nibtile.audit.sweep.layers import HALVES, Layer, Sizes, among, by_config, coins, within
from nibtile.audit.trials import mla
from nibtile.mla import heuristics
from nibtile.mla.tiers.triton import heuristics as triton_heuristics
from nibtile.runtime.checks import FLOATS
from nibtile.runtime.device import Gpu

_PAGE_SIZES = (None, 1, 16, 24, 64, 128)


def _attention(gpu: Gpu, random: Random) -> Iterator[Layer]:
    def rule(
        heads: int, latent: int, rope: int, dtype: torch.dtype, fp8: bool
    ) -> triton_heuristics.AttentionConfig | None:
        return (
            None
            if fp8 and latent % 128
            else triton_heuristics.attention_config(gpu, heads, latent, rope, dtype.itemsize, fp8)
        )

    latents, ropes = (13, 16, 32, 40, 64, 96, 128, 200, 256, 384, 512, 640), (0, 7, 16, 32, 48, 64, 128, 144)
    grid = by_config(rule, heads=(5, 16, 20, 32, 40, 64), latent=latents, rope=ropes, dtype=FLOATS, fp8=(False, True))
    for config, points in grid.items():
        fixed = dict(random.choice(points)) | coins(random, "left_padded", "return_lse", "into_out")
        fixed |= {"widths": (fixed.pop("latent"), fixed.pop("rope")), "page_size": random.choice(_PAGE_SIZES)}
        reached = {name: getattr(config, name) for name in ("block_m", "block_n", "latent_tile", "rope_tile")}
        reached |= {"num_warps": config.warps, "num_stages": config.stages}
        yield Layer("triton", mla.attention, fixed, within(batch=(2, 20), length=(140, 200)), [reached])
    for _ in range(10):
        yield Layer(
            "triton",
            mla.attention,
            _addressing(random, (96, 32)),
            within(batch=(2, 9), queries=(2, 40), length=(40, 900)),
        )


def _addressing(random: Random, widths: tuple[int, int]) -> Sizes:
    fixed: Sizes = coins(random, "packed", "left_padded", "return_lse", "sinks") | {"causal": random.random() < 0.8}
    fixed |= {"heads": random.choice((1, 3, 16, 40)), "widths": widths, "dtype": random.choice(HALVES)}
    if not fixed["left_padded"] and random.random() < 0.3:
        return fixed | {"topk": random.randint(1, 300)}
    return fixed | {"page_size": random.choice(_PAGE_SIZES)}


def _merges(gpu: Gpu, random: Random) -> Iterator[Layer]:
    def rule(length: int, latent: int) -> tuple[int, int] | None:
        key_tiles = -(-(length + 3) // triton_heuristics.attention_config(gpu, 8, latent, 0, 2, False).block_n)
        splits = heuristics.split_count(gpu.num_sms, 1, key_tiles)
        return heuristics.merge_tiles(splits, latent) if splits > 1 else None

    grid = by_config(rule, length=range(70, 9000, 37), latent=(16, 32, 64, 128, 256, 512))
    for (splits, features), points in grid.items():
        latent = random.choice(points)["latent"]
        lengths = [{"length": each["length"]} for each in points if each["latent"] == latent]
        fixed = {"batch": 1, "heads": 8, "widths": (latent, 0), "page_size": None}
        yield Layer("triton", mla.attention, fixed, among(lengths), [{"SPLIT_TILE": splits, "FEATURE_TILE": features}])
    for dtype in FLOATS:
        yield Layer(
            "triton", mla.merge, {"dtype": dtype, "width": random.randint(16, 700)}, within(parts=(1, 9), rows=(2, 99))
        )
        fixed = {"dtype": dtype, "widths": (256, random.randint(1, 70)), **coins(random, "fp8")}
        yield Layer("triton", mla.append, fixed, within(tokens=(1, 3000)))


def _prefill(gpu: Gpu, random: Random) -> Iterator[Layer]:
    def rule(nope: int, value: int, rope: int) -> triton_heuristics.ExpandedConfig:
        return triton_heuristics.expanded_config(gpu, nope, rope, value)

    for config, points in by_config(rule, nope=(32, 128, 256), value=(32, 128, 256), rope=(16, 64, 128)).items():
        fixed = dict(random.choice(points)) | coins(random, "fp8", "left_padded")
        fixed |= {"widths": (512, fixed.pop("rope")), "heads": 2, "dtype": random.choice(HALVES)}
        reached = {"block_m": config.block_m, "block_n": config.block_n, "num_stages": config.stages}
        sizes = within(batch=(1, 3), queries=(500, 900), length=(900, 1000))
        yield Layer("triton", mla.prefill, fixed, sizes, [reached | {"kernel": "_expanded_attention_kernel"}])


def _hopper(random: Random) -> Iterator[Layer]:
    for rows, latent, rope, fp8 in itertools.product((16, 32, 64), (128, 256, 512), (0, 32, 64), (False, True)):
        if fp8 and latent == 128:
            continue
        heads = random.choice((rows, rows // 2 + 3, 128 if rows == 64 else rows))
        fixed: Sizes = {"heads": heads, "widths": (latent, rope), "fp8": fp8, "dtype": random.choice(HALVES)}
        fixed |= {"page_size": random.choice(_PAGE_SIZES), **coins(random, "left_padded", "return_lse", "into_out")}
        scanned = random.choice((32, 32, 128))
        sizes = within(batch=(1, 32), length=(1, 3000)) if scanned == 32 else within(batch=(33, 200), length=(1, 200))
        reached = {"rows": rows, "half": latent // 2, "rope": rope, "fp8": fp8, "scanned": scanned}
        yield Layer("hopper", mla.attention, fixed, sizes, [reached])
    for _ in range(10):
        sizes = within(batch=(2, 9), queries=(8, 40), length=(40, 2000))
        yield Layer("hopper", mla.attention, _addressing(random, (256, 64)), sizes)
    for nope, value in itertools.product((32, 64, 128), repeat=2):
        fixed = {"nope": nope, "value": value, "widths": (random.choice((256, 512)), random.choice((0, 32, 64)))}
        fixed |= {"dtype": random.choice(HALVES), **coins(random, "fp8", "left_padded", "packed", "return_lse")}
        sizes = within(batch=(1, 3), queries=(500, 900), length=(900, 1000))
        yield Layer(
            "hopper", mla.prefill, fixed, sizes, [{"kernel": "hopper_expanded_kernel", "nope": nope, "v": value}]
        )


def _ampere(random: Random) -> Iterator[Layer]:
    for rows, latent, rope in itertools.product((32, 64), (128, 256, 512), (0, 32, 64)):
        heads = random.choice((rows, rows // 2 + 3, 128 if rows == 64 else rows))
        fixed: Sizes = {"heads": heads, "widths": (latent, rope), "dtype": random.choice(HALVES)}
        fixed |= {"page_size": random.choice(_PAGE_SIZES), **coins(random, "left_padded", "return_lse", "into_out")}
        reached = {"kernel": "ampere_attention_kernel", "block_m": rows, "latent": latent, "rope": rope}
        yield Layer("ampere", mla.attention, fixed, within(batch=(1, 200), length=(1, 1000)), [reached])
    for _ in range(10):
        sizes = within(batch=(2, 9), queries=(17, 40), length=(40, 2000))
        yield Layer("ampere", mla.attention, _addressing(random, (256, 64)), sizes)
    yield Layer("ampere", mla.prefill, {"heads": 20}, within(queries=(1, 9)), [{"kernel": "ampere_attention_kernel"}])


def _indexer(tier: str, random: Random) -> Iterator[Layer]:
    """Decode and prompts in each dtype, and then each size of the selection's cluster."""
    for dtype, queries in itertools.product((*FLOATS, FP8), ((1, 1), (2, 40))):
        fixed: Sizes = coins(random, "packed", "left_padded", "bounded") | {"page_size": random.choice(_PAGE_SIZES)}
        fixed |= {"heads": random.choice((5, 16, 32, 64, 128)), "dtype": dtype}
        fixed |= {"width": 128 if tier == "hopper" else random.choice((24, 64, 128))}
        yield Layer(tier, mla.index_topk, fixed, within(batch=(1, 9), queries=queries, length=(1, 3000), k=(1, 600)))
    for ctas in (2, 4, 8) if tier == "hopper" else (1,):
        sizes = within(batch=(1, 3), length=(ctas * 8192 + 1, ctas * 16_000), k=(1, 4096))
        reached = [{"CLUSTER": ctas}] * (ctas > 1)
        yield Layer(tier, mla.index_topk, {"dtype": FP8, "heads": 16, **coins(random, "left_padded")}, sizes, reached)


def layers(gpu: Gpu, random: Random) -> Iterator[Layer]:
    for some in _attention, _merges, _prefill:
        yield from some(gpu, random)
    yield from _indexer("triton", random)
    if gpu.capability == 90:
        yield from _hopper(random)
    if gpu.has_only_mma_sync:
        yield from _ampere(random)
    if gpu.gluon_tier:
        yield from _indexer(gpu.gluon_tier, random)
