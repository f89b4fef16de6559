"""One small problem for each operator, with its float64 answer. Inputs and answers are made on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibtile import compat, fp4, gdn, mla
from nibtile.fp4 import layouts
from nibtile.fp4 import reference as fp4_reference
from nibtile.gdn import reference as gdn_reference
from nibtile.mla import reference as mla_reference


@dataclass(frozen=True)
class Trial:
    name: str
    call: Callable[[], Tensor]
    expected: Callable[[], Tensor]
    limit: float  # on the relative L2 error


def trials(device: torch.device) -> Iterator[Trial]:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for family in (_mla_trials, _lane_trials, _fp4_trials, _solve_trials, _rule_trials):
        yield from family(normal, device)


def _bind(operator: Callable[..., Any], device: torch.device, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    def moved(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return value.to(device) if isinstance(value, (Tensor, fp4.FP4Tensor)) else value

    return partial(operator, *moved(args), **{name: moved(value) for name, value in kwargs.items()})


def _mla_trials(normal: Callable[..., Tensor], device: torch.device) -> Iterator[Trial]:
    caches = normal(16, 64, 576).bfloat16().split([512, 64], -1)
    options: dict[str, Any] = {"scale": 0.1352, "block_table": normal(16).argsort().view(2, 8).int()}

    lengths, weight = torch.tensor([500, 77]), (normal(16, 256, 512) / 512**0.5).bfloat16()

    def paged(name: str, label: str, queries: int, width: int, *others: Tensor, limit: float = 4e-3) -> Trial:
        args = *normal(2, queries, 16, width + 64).bfloat16().split([width, 64], -1), *caches, lengths, *others
        expected = partial(getattr(mla_reference, name), *args, **options)
        call = _bind(getattr(mla, name), device, *args, **options)
        return Trial(f"mla.{name}{label}", call, lambda: expected()[0], limit)

    yield paged("attention", ", decode", 1, 512)
    yield paged("attention", ", 8 queries", 8, 512)
    yield paged("prefill", "", 300, 128, weight, limit=8e-3)

    pool = torch.zeros(16, 64, 576, dtype=torch.bfloat16, device=device)
    slots = torch.arange(1024).view(16, 64).flip(0)
    append = _bind(mla.append, device, *caches, *pool.split([512, 64], -1), slots)

    def append_call() -> Tensor:
        append()
        return pool

    yield Trial("mla.append", append_call, lambda: torch.cat(caches, -1).flip(0).double(), 0)

    outs, lses = normal(3, 32, 512), normal(3, 32)
    merge = _bind(mla.merge, device, outs, lses)
    yield Trial("mla.merge", lambda: merge()[0], lambda: (outs * lses.double().softmax(0)[..., None]).sum(0), 1e-5)

    rows, table = normal(2, 1, 16, 576).bfloat16(), options["block_table"]
    decode = _bind(
        compat.flash_mla.flash_mla_with_kvcache, device, rows, torch.cat(caches, -1)[:, :, None], table, lengths, 512
    )
    plain: Any = partial(mla_reference.attention, lengths=lengths, scale=576**-0.5, block_table=table)
    yield Trial("compat.flash_mla", lambda: decode()[0], lambda: plain(*rows.split([512, 64], -1), *caches)[0], 4e-3)


def _lane_trials(normal: Callable[..., Tensor], device: torch.device) -> Iterator[Trial]:
    q, cache, lengths = normal(2, 8, 72, 1, 8).half(), normal(2, 72, 256, 8).half(), torch.tensor([256, 99]).int()
    table, out = torch.arange(1024).int().repeat(2, 1), torch.empty_like(q, device=device)
    fill = _bind(compat.lane_mla.create_mla_kernel(2, 256, 8, 512, 64, 1), device, q, cache, table, lengths, out)

    def lane_call() -> Tensor:
        fill()
        return out[:, :, :64].permute(0, 3, 1, 2, 4).flatten(3)

    def lane_expected() -> Tensor:
        rows = (each.flatten(-2).split([512, 64], -1) for each in (q.permute(0, 3, 1, 2, 4), cache.transpose(1, 2)))
        (q_latent, q_rope), (latent, rope) = rows
        return mla_reference.attention(q_latent, q_rope, latent, rope, lengths, scale=576**-0.5)[0]

    yield Trial("compat.lane_mla", lane_call, lane_expected, 1e-3)


def _fp4_trials(normal: Callable[..., Tensor], device: torch.device) -> Iterator[Trial]:
    x, dense = normal(16, 1024).bfloat16(), normal(256, 1024).bfloat16()

    def of_format(format: str) -> Iterator[Trial]:
        left, weight = fp4_reference.quantize(x, format), fp4_reference.quantize(dense, format)
        quantize = _bind(fp4.quantize, device, dense, format)
        values = partial(fp4_reference.dequantize, weight)
        yield Trial(f"fp4.quantize, {format}", lambda: quantize().dequantize(), values, 1e-7)
        linear = _bind(fp4.linear, device, x, fp4.pack(weight).to(device))
        yield Trial(f"fp4.linear, {format}", linear, partial(fp4_reference.linear, x, weight), 3e-3)
        matmul = _bind(fp4.matmul, device, left, weight)
        yield Trial(f"fp4.matmul, {format}", matmul, partial(fp4_reference.matmul, left, weight), 3e-3)

    yield from of_format("nvfp4")
    yield from of_format("mxfp4")

    gate_up, down = (fp4_reference.quantize(normal(4, *shape) / 32, "mxfp4") for shape in [(256, 1024), (1024, 128)])
    routing = normal(16, 4).topk(2).indices, normal(16, 2).softmax(-1)
    moe = _bind(fp4.moe, device, x, fp4.pack(gate_up).to(device), fp4.pack(down).to(device), *routing)
    yield Trial("fp4.moe", moe, partial(fp4_reference.moe, x, gate_up, down, *routing), 8e-3)

    a, b = (fp4_reference.quantize(each, "nvfp4", global_scale=torch.tensor(1.0)) for each in (x, dense))
    scales = (layouts.to_permuted(each.scales[..., None]) for each in (a, b))
    data = a.codes[..., None], b.codes[..., None], None, None, *scales, torch.empty(16, 256, 1, dtype=torch.float16)
    gemm = _bind(compat.nvfp4_gemm.custom_kernel, device, data)
    yield Trial("compat.nvfp4_gemm", gemm, lambda: fp4_reference.matmul(a, b)[..., None], 5e-4)

    weight = fp4_reference.quantize(dense, "mxfp4")
    shuffled = layouts.to_aiter_codes(weight.codes), layouts.to_aiter_scales(weight.scales)
    mm = _bind(compat.mxfp4_mm.custom_kernel, device, (x, None, None, *shuffled))
    yield Trial("compat.mxfp4_mm", mm, partial(fp4_reference.linear, x, weight, None, "mxfp4"), 3e-3)


def _solve_trials(normal: Callable[..., Tensor], device: torch.device) -> Iterator[Trial]:
    # Keys of cosine 0.9 and hardly any decay: on small random keys, even I - A would pass for the inverse.
    k = torch.nn.functional.normalize(3 * normal(4, 128) + normal(1, 200, 4, 128), dim=-1).bfloat16()
    rates, beta = -1e-3 * normal(1, 200, 4).abs(), torch.full((1, 200, 4), 0.835)
    g = gdn_reference.cumsum(rates, 64).float()
    lower = gdn_reference.kkt(k, g, beta).float()
    problems: list[tuple[Callable[..., Tensor], Callable[..., Tensor], tuple[Any, ...], float]] = [
        (gdn.chunk_gated_delta_rule_fwd_kkt_solve, gdn_reference.kkt_solve, (k, g, beta), 3e-3),
        (gdn.chunk_scaled_dot_kkt_fwd, gdn_reference.kkt, (k, g, beta), 1e-5),
        (gdn.solve_tril, gdn_reference.solve_tril, (lower,), 1e-5),
        (gdn.chunk_local_cumsum, gdn_reference.cumsum, (rates, 64), 1e-6),
    ]
    for operator, definition, args, limit in problems:
        yield Trial(f"gdn.{operator.__name__}", _bind(operator, device, *args), partial(definition, *args), limit)


def _rule_trials(normal: Callable[..., Tensor], device: torch.device) -> Iterator[Trial]:
    q, k = (3 * normal(2, 128) + normal(2, 1, 200, 2, 128)).bfloat16()
    inputs = q, k, normal(1, 200, 4, 128).bfloat16(), -1e-3 * normal(1, 200, 4).abs(), torch.full((1, 200, 4), 0.835)
    rule = dict(zip(("q", "k", "v", "g", "beta"), inputs, strict=True))
    options = {"initial_state": normal(1, 4, 128, 128), "use_qk_l2norm_in_kernel": True}
    conv = {"x": normal(2, 50, 256).bfloat16(), "weight": normal(256, 4), "activation": "silu"}

    def with_state(operator: Callable[..., Any], definition: Callable[..., Any], limit: float, **named: Any) -> Trial:
        call = _bind(operator, device, **named)
        return Trial(f"gdn.{operator.__name__}", lambda: call()[0], lambda: definition(**named)[0], limit)

    yield with_state(gdn.chunk_gated_delta_rule, gdn_reference.rule, 1e-2, **rule, **options)
    draft = {name: each[:, :4] for name, each in rule.items()}
    yield with_state(gdn.fused_recurrent_gated_delta_rule, gdn_reference.rule, 3e-3, **draft, **options)
    yield with_state(gdn.causal_conv1d, gdn_reference.conv, 3e-3, **conv)
    args = q, k, normal(128)
    yield Trial(
        "gdn.gated_rms_norm", _bind(gdn.gated_rms_norm, device, *args), partial(gdn_reference.norm, *args), 3e-3
    )
