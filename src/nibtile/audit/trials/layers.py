"""The kernels of `generate`'s step on a GPU, in short chains. They need Triton, so each trial imports its own."""

from typing import Any

import torch
from torch import Tensor

from nibtile import fp4
from nibtile.audit.trial import Arguments, Trial
from nibtile.fp4.experts import SILU
from nibtile.fp4.packed import takes_fragments
from nibtile.gdn import reference as gdn_reference
from nibtile.layers import reference
from nibtile.layers.params import Heads, History, Matrix, Norm, Recurrence, Router, Routing
from nibtile.runtime.tiers import use_tier

_LIMIT = 1e-2  # for a few roundings to bf16
_ROUTER = Router(Routing(True, True, 4, 2, 2), 6, 2.5, None)


def _normal(device: torch.device, *shape: int, spread: float = 1.0) -> Tensor:
    return (torch.randn(shape) * spread).to(device, torch.bfloat16)


def experts(device: torch.device, hidden: int = 1056, width: int = 352) -> Trial:
    """Two tokens through a router and their experts, on the GEMVs. The Gluon tiers' are in FP4."""
    from nibtile.layers.triton.dense_gemv import dense_gemv
    from nibtile.layers.triton.gemv import Gemv

    gemv: Any = dense_gemv
    shapes = {"router": (16, hidden), "up": (16, 2 * width, hidden), "down": (16, hidden, width)}
    arguments: Arguments = {name: _normal(device, *shape, spread=shape[-1] ** -0.5) for name, shape in shapes.items()}
    arguments |= {"x": _normal(device, 2, hidden), "gains": _normal(device, hidden)}
    if takes_fragments(device):
        from nibtile.layers.ampere.fp4_gemv import fp4_gemv as gemv

        with use_tier("torch"):
            arguments |= {
                name: fp4.quantize(arguments[name], each) for name, each in (("up", "nvfp4"), ("down", "mxfp4"))
            }

    def operator(x: Tensor, gains: Tensor, router: Tensor, up: Any, down: Any) -> Tensor:
        norm, ids, weights = (
            Norm(gains, 1e-6),
            *(x.new_empty((2, 6), dtype=each) for each in (torch.int32, torch.float32)),
        )
        logits = Gemv(x, [Matrix.of(router)], weights.new_empty(2, 16), norm)
        dense_gemv(logits, (_ROUTER, ids.new_zeros(2), ids, weights))
        gemv(Gemv(x, Matrix.of(up).halves(), between := x.new_empty(12, width), norm, SILU, ids))
        gemv(Gemv(between, [Matrix.of(down)], out := x.new_empty(x.shape), None, None, ids, weights, x))
        return out

    def definition(x: Tensor, gains: Tensor, router: Tensor, up: Any, down: Any) -> Tensor:
        up, down = (each if isinstance(each, Tensor) else each.dequantize(torch.float32) for each in (up, down))
        normed = reference.normalised(x, Norm(gains, 1e-6))
        ids, weights = reference.routed(normed @ router.double().T, _ROUTER)
        gate, rest = torch.einsum("tk,tcnk->tcn", normed, up[ids].double()).chunk(2, 2)
        return x + torch.einsum("tck,tcnk,tc->tn", gate * gate.sigmoid() * rest, down[ids].double(), weights)

    def pack(given: Arguments) -> Arguments:
        return {name: fp4.pack(each) if isinstance(each, fp4.FP4Tensor) else each for name, each in given.items()}

    return Trial(operator, definition, arguments, _LIMIT, prepare=pack)


def batch(device: torch.device, rows: int = 19, hidden: int = 1000) -> Trial:
    """A residual and a norm, a dense GEMM, and routing by other logits."""
    from nibtile.layers.triton.dense_gemm import dense_gemm
    from nibtile.layers.triton.routing import route_tokens
    from nibtile.layers.triton.rows import add_and_normalise

    def operator(x: Tensor, branch: Tensor, gains: Tensor, weight: Tensor, logits: Tensor) -> Any:
        total, normed = add_and_normalise(x, Norm(gains, 0.1, 1), branch, branch[:, :1], 0.7)
        dense_gemm(normed, Matrix.of(weight).halves(), out := x.new_empty(rows, len(weight)))
        route_tokens(
            logits, _ROUTER, ids := x.new_empty((rows, 6), dtype=torch.int32), weights := logits.new_empty(rows, 6)
        )
        return total, out, ids.float(), weights

    def definition(x: Tensor, branch: Tensor, gains: Tensor, weight: Tensor, logits: Tensor) -> Any:
        total = x + 0.7 * branch[:, :1].double().sigmoid() * branch
        ids, weights = reference.routed(logits, _ROUTER)
        return total, reference.normalised(total, Norm(gains, 0.1, 1)) @ weight.double().T, ids.double(), weights

    shapes = {"x": (rows, hidden), "branch": (rows, hidden), "gains": (hidden,), "weight": (74, hidden)}
    arguments = {name: _normal(device, *shape) for name, shape in shapes.items()}
    return Trial(operator, definition, arguments | {"logits": torch.randn(rows, 16).to(device)}, _LIMIT)


def attention(device: torch.device, lengths: tuple[int, ...] = (700, 1, 65), width: int = 64) -> Trial:
    """The start of a step, grouped attention over two key heads, and the same rows through MLA's two kernels."""
    from nibtile.layers.triton import latent
    from nibtile.layers.triton.attention import attend
    from nibtile.layers.triton.rotary import rotate
    from nibtile.layers.triton.rows import begin_step

    rows, capacity, scale, frequencies = len(lengths), max(lengths) + 1, width**-0.5, torch.rand(width // 2).to(device)

    def operator(tokens: Tensor, embedding: Tensor, gains: Tensor, up: Tensor, **state: Tensor) -> Any:
        counts, norm = (state["positions"], state["lengths"], state["slots"]), Norm(gains, 1e-6)
        hidden, turns = begin_step(tokens, embedding, 1.0, frequencies, 1.0, counts)
        q, k, v = hidden.split([6 * width, 2 * width, 2 * width], 1)
        grouped, history = (
            History(each[0], each[1], counts[2], counts[1]) for each in (state["cache"], state["latents"])
        )
        out = attend(q, k, v, turns, Heads(scale, norm), False, grouped)
        absorbed, ropes = latent.absorb_and_append(q, k, up, norm, turns, "halves", history)
        prompts = rotate(q.unflatten(1, (6, width)), norm, turns, True)
        return out, prompts, ropes[:, 0], latent.expand(absorbed, up, width), state["cache"], state["latents"]

    def definition(tokens: Tensor, embedding: Tensor, gains: Tensor, up: Tensor, **state: Tensor) -> Any:
        angles, norm = (state["positions"] + 1)[:, None] * frequencies.double(), Norm(gains, 1e-6)
        turns, (q, k, v) = (
            torch.stack([angles.cos(), angles.sin()], 1),
            embedding[tokens].view(rows, 10, -1).split([6, 2, 2], 1),
        )
        queries, each, ends = reference.turned(reference.normalised(q, norm), turns), range(rows), state["lengths"]
        cache, latents, keys = state["cache"].double(), state["latents"].double(), reference.turned(k, turns)
        cache[0, each, :, ends], cache[1, each, :, ends] = keys, v.double()
        latents[0, each, 0, ends], latents[1, each, 0, ends] = reference.normalised(k[:, 0], norm), keys[:, 1]
        shown = torch.arange(capacity, device=device) <= ends[:, None, None, None]
        out = (queries.view(rows, 2, 3, -1) @ cache[0].mT * scale).where(shown, -torch.inf).softmax(3) @ cache[1]
        expanded = torch.einsum("thn,hnl,hvl->thv", q[:, ::2].double(), *up.double().chunk(2, 1))
        return out.flatten(1), queries, reference.turned(q[:, 1::2], turns), expanded.flatten(1), cache, latents

    shapes = {"embedding": (50, 10 * width), "gains": (width,), "up": (3, 2 * width, width)}
    arguments = {name: _normal(device, *shape) for name, shape in shapes.items()}
    state = {name: _normal(device, 2, rows, heads, capacity, width) for name, heads in (("cache", 2), ("latents", 1))}
    state["lengths"], state["positions"] = (
        torch.tensor(lengths).to(device, each) for each in (torch.int32, torch.int64)
    )
    state["slots"] = state["lengths"].new_zeros(rows, capacity)
    arguments["tokens"] = torch.randint(50, (rows,)).to(device)
    return Trial(operator, definition, arguments | state, _LIMIT, written=tuple(state))


def delta(
    device: torch.device,
    rows: int = 3,
    heads: tuple[int, int] = (2, 3),
    widths: tuple[int, int] = (128, 72),
    taps: int = 4,
    activation: str = "silu",
    dtype: torch.dtype = torch.bfloat16,
    kda: bool = False,
) -> Trial:
    """A norm and a gated delta layer. `heads` are those of the keys, and those of the values for each."""
    from nibtile.layers.triton.delta import gated_delta
    from nibtile.layers.triton.rows import add_and_normalise

    (key_heads, group), (key_width, width), count = heads, widths, heads[0] * heads[1]
    gates, channels = (count, key_width) if kda else (count,), 2 * key_heads * key_width + count * width
    sizes = [key_width] * 2 + [group * width] * 2 + [group, group * key_width if kda else group]

    def parts_of(x: Tensor) -> list[Tensor]:
        return list(x.view(rows, key_heads, -1).split(sizes, 2))

    def operator(x: Tensor, ones: Tensor, window: Tensor, state: Tensor, gains: Tensor, **weights: Tensor) -> Any:
        layer = Recurrence(**weights, norm=Norm(gains, 1e-4), activation=activation)
        return gated_delta(parts_of(add_and_normalise(x, Norm(ones, 0.0))[1]), layer, window, state), window, state

    def definition(x: Tensor, ones: Tensor, window: Tensor, state: Tensor, gains: Tensor, **weights: Tensor) -> Any:
        *qkv, gate, beta, decay = (
            each.flatten(1)[:, None] for each in parts_of(reference.normalised(x, Norm(ones, 0)))
        )
        mixed, window = gdn_reference.conv(torch.cat(qkv, 2), weights["taps"], weights["taps_bias"], "silu", window)
        q, k, v = (
            each.view(rows, 1, -1, size)
            for each, size in zip(mixed.split([each.shape[2] for each in qkv], 2), (key_width, *widths), strict=True)
        )
        rates = weights["A_log"].double().exp()[:, None] if kda else weights["A_log"].double().exp()
        g = -rates * torch.nn.functional.softplus(decay.view(rows, 1, *gates) + weights["dt_bias"])
        out, state = gdn_reference.rule(q, k, v, g, beta.sigmoid(), None, state, True)
        return gdn_reference.norm(out, gate.view(out.shape), gains, 1e-4, activation).flatten(1), window, state

    shapes = {"x": (rows, key_heads * sum(sizes)), "window": (rows, channels, taps), "gains": (width,)}
    shapes |= {"taps": (channels, taps), "taps_bias": (channels,), "A_log": (count,), "dt_bias": gates}
    arguments = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    arguments |= {"ones": torch.ones_like(arguments["x"][0]), "state": torch.randn(rows, count, *widths).to(device)}
    return Trial(operator, definition, arguments, _LIMIT if dtype.itemsize == 2 else 2e-5, written=("window", "state"))


def sampling(device: torch.device, rows: int = 5, size: int = 50_001) -> Trial:
    from nibtile.layers.triton.sampling import choose, least_scores

    def operator(scores: Tensor, noise: Tensor) -> Tensor:
        counters, state = scores.new_zeros(rows, dtype=torch.int32), scores.new_ones((2, rows), dtype=torch.int64)
        choose(scores, noise, least_scores(scores, counters, 0.8, 50, 0.9, 0.0), 0.8, state[0, :0], 0, counters, state)
        return state[0].double()

    def definition(scores: Tensor, noise: Tensor) -> Tensor:
        kept = reference.kept(scores, 0.8, 50, 0.9, 0.0)
        return ((scores.double() / 0.8).softmax(1) * kept / noise).argmax(1).double()

    scores, noise = torch.randn(rows, size).to(device), torch.empty(rows, size).exponential_().to(device)
    return Trial(operator, definition, {"scores": scores, "noise": noise}, 0.0)
