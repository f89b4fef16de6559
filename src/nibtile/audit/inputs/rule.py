"""Arguments of the gated delta rule on which an error does not decay."""

import itertools
from typing import Any

import torch


def _speeds(channels: int) -> torch.Tensor:
    return torch.where(torch.arange(channels) % 4 == 1, 1000, 1)


def problem(
    device: torch.device | str,
    lengths: tuple[int, int] | list[int] = (1, 70),
    heads: tuple[int, int] = (1, 2),
    widths: tuple[int, int] = (32, 40),
    dtype: torch.dtype = torch.bfloat16,
    rate: float = 0.002,
    state: bool = True,
    by_channel: bool = False,
) -> dict[str, Any]:
    """Keys and queries of cosine 0.9, beta near 0.835 and little decay. `lengths` is (B, T), or a list to pack.

    `by_channel` gives KDA's gates, with a quarter of each head's channels 1,000 times as fast as the others.
    """
    packed = isinstance(lengths, list)
    shape, sequences = ((1, sum(lengths)), len(lengths)) if packed else (lengths, lengths[0])
    common = 3 * torch.randn(heads[0], widths[0])
    q, k = (torch.nn.functional.normalize(common + torch.randn(*shape, *common.shape), dim=-1) for _ in "qk")
    made = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": torch.randn(*shape, heads[1], widths[1]).to(dtype),
        "g": -rate * torch.rand(*shape, heads[1]),
        "beta": 0.825 + 0.02 * torch.rand(*shape, heads[1]),
    }
    if by_channel:
        made["g"] = -rate * torch.rand(*shape, heads[1], widths[0]) * _speeds(widths[0])
    if state:
        made["initial_state"] = torch.randn(sequences, heads[1], *widths)
    if packed:
        made["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    return {name: each.to(device) for name, each in made.items()}


def in_kernel(arguments: dict[str, Any], rate: float = 1.0, bound: float | None = None) -> dict[str, Any]:
    """With every option that moves a layer's arithmetic into the kernel. Gates are about -`rate`.

    KDA's go from there down to a 400th of that, or with a `bound` from there to the bound.
    """
    like = arguments["g"]
    made: dict[str, Any] = {name: torch.randn(arguments[name].shape).to(like) for name in ("g", "beta")}
    made |= {"A_log": (rate * (0.5 + torch.rand(like.shape[2]))).log().to(like), "dt_bias": like[0, 0] + 0.5}
    if like.ndim == 4:
        made["dt_bias"] = (1 - 7 * torch.rand(like[0, 0].numel())).to(like)
    if bound is not None:
        made |= {"lower_bound": bound, "A_log": torch.rand(like.shape[2]).to(like) - 0.2}
    made |= {name: arguments[name] * (0.2 + 3 * torch.rand_like(arguments[name][..., :1])) for name in "qk"}
    flags = "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "use_qk_l2norm_in_kernel"
    return arguments | made | dict.fromkeys(flags, True)
