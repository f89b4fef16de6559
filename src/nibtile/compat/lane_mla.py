"""MLA attention in the convention of an NPU kernel that keeps features in lanes of 8."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibtile.mla.params import AttentionParams, attention_op
from nibtile.runtime.autograd import without_backward
from nibtile.runtime.checks import INDICES, check_count, check_output, check_tensor
from nibtile.runtime.plans import planned

__all__ = ["create_mla_kernel"]

_LANES = 8


def create_mla_kernel(
    batch_size: int, max_k_seq_len: int, num_head: int, num_hidden_nope: int, num_hidden_pe: int, q_seq_len: int | None
) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]:
    """Return `kernel(Q, KV_cache, block_tables, cache_pos, Output)`, which fills `Output`.

    With D = nope + pe and T = `max_k_seq_len`, `Q` and `Output` are float16 `[B, H, D / 8, S, 8]` and `KV_cache` is
    `[B, D / 8, T, 8]`. `block_tables [B, pages]` names 64-token pages of a request's own slab, and `cache_pos [B]`
    counts its keys with the new tokens. `q_seq_len` is S, or None for any S. The layouts are read in place.
    """
    sizes = {"batch_size": batch_size, "max_k_seq_len": max_k_seq_len, "num_head": num_head}
    widths = {"num_hidden_nope": num_hidden_nope, "num_hidden_pe": num_hidden_pe}
    for name, size in (sizes | widths | ({} if q_seq_len is None else {"q_seq_len": q_seq_len})).items():
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{name} is {size!r}, but must be a whole number that is not negative")
        if name in widths and size % _LANES:
            raise ValueError(f"{name} is {size}, but must be a multiple of {_LANES}")
    if num_hidden_nope == 0:
        raise ValueError(f"num_hidden_nope is 0, but must be at least {_LANES}")
    check_count("max_k_seq_len", max_k_seq_len)
    width = num_hidden_nope + num_hidden_pe
    groups, latent_groups = width // _LANES, num_hidden_nope // _LANES

    def kernel(Q: Tensor, KV_cache: Tensor, block_tables: Tensor, cache_pos: Tensor, Output: Tensor) -> None:
        queries = "S" if q_seq_len is None else q_seq_len
        check_tensor("Q", Q, (batch_size, num_head, groups, queries, _LANES), (torch.float16, torch.bfloat16))
        check_tensor("KV_cache", KV_cache, (batch_size, groups, max_k_seq_len, _LANES), (Q.dtype,), Q.device)
        check_tensor("block_tables", block_tables, (batch_size, "pages"), INDICES, Q.device)
        check_tensor("cache_pos", cache_pos, (batch_size,), INDICES, Q.device)
        check_output("Output", Output, Q.shape, (Q.dtype,), Q)
        check_count("the number of queries times heads", Q.numel() // width)

        q, cache, out = Q.permute(0, 3, 1, 2, 4), KV_cache.transpose(1, 2), Output.permute(0, 3, 1, 2, 4)
        params = AttentionParams(
            q_latent=q[:, :, :, :latent_groups],
            q_rope=q[:, :, :, latent_groups:],
            latent_cache=cache[:, :, :latent_groups],
            rope_cache=cache[:, :, latent_groups:],
            latent_scales=None,
            lengths=cache_pos,
            table=block_tables,
            first_key=None,
            cu_seqlens_q=None,
            scale=width**-0.5,
            causal=True,
            right_padded=True,
            addressing="slabs",
            out=out[:, :, :, :latent_groups],
            lse=None,
        )
        attention_op(params)
        Output[:, :, latent_groups:].zero_()
        without_backward("compat.lane_mla", Output, Q, KV_cache)

    return kernel if torch.compiler.is_compiling() else planned(kernel)
