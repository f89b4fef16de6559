"""One small call of every public operator. Each takes `x [8, 1024]`, so that any of them can be chained or traced."""

import torch

from nibtile import compat, fp4, gdn, mla, nn
from nibtile.fp4 import layouts
from tests.support.caches import in_fp8, problem, with_indices
from tests.support.weights import random_experts, random_weight


def attention(device):
    cache, table = torch.randn(20, 64, 128, device=device).bfloat16(), torch.randperm(20, device=device).view(2, 10)
    lengths = torch.tensor([600, 70], device=device)
    return lambda x: mla.attention(
        *x.view(2, 2, 16, 128).split([96, 32], -1), *cache.split([96, 32], -1), lengths, scale=0.1, block_table=table
    )


def packed_attention_into_out(device):
    cache, lengths = torch.randn(2, 300, 128, device=device).bfloat16(), torch.tensor([300, 7], device=device)
    cu_seqlens_q = torch.tensor([0, 5, 8], device=device)

    def call(x):
        out = x.new_zeros(8, 8, 128)[..., :96]
        tensors = *x.view(8, 8, 128).split([96, 32], -1), *cache.split([96, 32], -1), lengths
        _, lse = mla.attention(*tensors, scale=0.1, cu_seqlens_q=cu_seqlens_q, return_lse=True, out=out)
        return torch.cat([out.float(), lse[..., None]], -1)

    return call


def sparse_attention_on_fp8(device):
    arguments = in_fp8(with_indices(problem(device, [300, 70], 2, 8, (256, 0)), 70), one_buffer=False)
    return lambda x: mla.attention(**arguments | {"q_latent": x.view(2, 2, 8, 256)})


def prefill(device):
    cache, lengths = torch.randn(1, 700, 160, device=device).bfloat16(), torch.tensor([700], device=device)
    weight = torch.randn(2 * 64, 128, device=device).bfloat16() / 11

    def call(x):
        q = x.view(1, 128, 2, 32)
        return mla.prefill(q, q, *cache.split([128, 32], -1), lengths, weight, scale=0.1)

    return call


def absorbed_prefill(device):
    cache, lengths = torch.randn(8, 70, 160, device=device).bfloat16(), torch.full((8,), 70, device=device)
    weight = torch.randn(32, 64, 128, device=device).bfloat16() / 11
    return lambda x: mla.prefill(*[x.view(8, 1, 32, 32)] * 2, *cache.split([128, 32], -1), lengths, weight, scale=0.1)


def append(device):
    slots = torch.tensor([3, -1, 0, 11, 7, 8, 2, 5], device=device)

    def call(x):
        pool = x.new_zeros(3, 4, 1024)
        mla.append(*x.split([960, 64], -1), pool[..., :960], pool[..., 960:], slots)
        return pool

    return call


def append_to_fp8(device):
    slots = torch.tensor([3, -1, 0, 11, 7, 8, 2, 5], device=device)

    def call(x):
        codes, scales = x.new_zeros(3, 4, 896, dtype=torch.float8_e4m3fn), x.new_zeros(3, 4, 7, dtype=torch.float32)
        mla.append(*x.split([896, 128], -1), codes, x.new_zeros(3, 4, 128), slots, latent_scales=scales)
        return torch.cat([codes.float(), scales], -1)

    return call


def merge(device):
    lses = torch.randn(4, 2, 8, device=device)
    return lambda x: mla.merge(x.view(4, 2, 8, 128), lses)[0]


def flash_mla(device):
    cache, table = torch.randn(4, 64, 1, 128, device=device).bfloat16(), torch.tensor([[1, 0], [2, 3]], device=device)
    lengths = torch.tensor([128, 0], device=device)
    return lambda x: compat.flash_mla.flash_mla_with_kvcache(x.view(2, 2, 16, 128), cache, table, lengths, 96, None)[1]


def lane_mla(device):
    kernel = compat.lane_mla.create_mla_kernel(2, 128, 16, 96, 32, None)
    cache, table = torch.randn(2, 16, 128, 8, device=device).half(), torch.tensor([[1, 0], [0, 1]], device=device)
    lengths = torch.tensor([128, 70], device=device)

    def call(x):
        q = x.half().view(2, 16, 16, 2, 8)
        out = torch.empty_like(q)
        kernel(q, cache, table, lengths, out)
        return out

    return call


def quantize(device):
    return lambda x: fp4.quantize(x, "nvfp4").dequantize()


def linear(device):
    weight, bias = fp4.pack(random_weight(64, 1024, "nvfp4", device)), torch.randn(64, device=device)
    return lambda x: fp4.linear(x, weight, bias)


def linear_with_fp4_activations(device):
    weight = random_weight(64, 1024, "mxfp4", device)
    return lambda x: fp4.linear(x.view(2, 4, 1024), weight, activations="nvfp4")


def matmul(device):
    weight = random_weight(64, 1024, "nvfp4", device)
    return lambda x: fp4.matmul(fp4.quantize(x, "nvfp4", global_scale=0.01), weight)


def moe(device):
    gate_up, down = map(fp4.pack, random_experts(3, 1024, 32, "nvfp4", device))
    ids, weights = torch.randint(-1, 3, (8, 2), device=device), torch.rand(8, 2, device=device)
    return lambda x: fp4.moe(x, gate_up, down, ids, weights)


def modules(device):
    layer = nn.FP4Linear.from_linear(torch.nn.Linear(1024, 64, device=device))
    experts = nn.FP4Experts.from_weights(*random_experts(2, 64, 32, "mxfp4", device))
    ids, weights = torch.randint(0, 2, (8, 1), device=device), torch.rand(8, 1, device=device)
    return lambda x: experts(layer(x), ids, weights)


def nvfp4_gemm(device):
    b = random_weight(64, 1024, "nvfp4", device)
    sfb_perm = layouts.to_permuted(b.scales[..., None])

    def call(x):
        a, c = fp4.quantize(x, "nvfp4", global_scale=1.0), x.new_empty(8, 64, 1, dtype=torch.float16)
        data = a.codes[..., None], b.codes[..., None], a.scales[..., None], None, None, sfb_perm, c
        return compat.nvfp4_gemm.custom_kernel(data)

    return call


def mxfp4_mm(device):
    b = random_weight(64, 1024, "mxfp4", device)
    shuffled = layouts.to_aiter_codes(b.codes), layouts.to_aiter_scales(b.scales)
    return lambda x: compat.mxfp4_mm.custom_kernel((x, None, None, *shuffled))


def kkt_solve(device):
    g, cu_seqlens = -torch.rand(1, 128, 2, device=device), torch.tensor([0, 30, 128], device=device)
    beta = torch.rand_like(g) / 32
    return lambda x: gdn.chunk_gated_delta_rule_fwd_kkt_solve(x.view(1, 128, 2, 32), g, beta, cu_seqlens)


def kkt(device):
    return lambda x: gdn.chunk_scaled_dot_kkt_fwd(x.view(1, 128, 2, 32))


def solve_tril(device):
    return lambda x: gdn.solve_tril(x.view(2, 128, 2, 16))


def cumsum(device):
    return lambda x: gdn.chunk_local_cumsum(x.view(2, 128, 32), 32)


def chunked_rule(device):
    g, cu_seqlens = -torch.rand(1, 64, 1, device=device), torch.tensor([0, 64], device=device)
    beta, initial = torch.rand_like(g), torch.randn(1, 1, 80, 16, device=device)
    options = {"use_qk_l2norm_in_kernel": True, "state_v_first": True, "cu_seqlens": cu_seqlens}

    def call(x):
        q, k, v, _ = x.view(1, 64, 1, 128).split([16, 16, 80, 16], -1)
        out, state = gdn.chunk_gated_delta_rule(q, k, v, g, beta, None, initial, True, **options)
        return torch.cat([out.flatten(), state.flatten()])

    return call


def recurrent_rule_on_a_pool(device):
    states, slots = torch.randn(5, 1, 16, 16, device=device), torch.tensor([[3, 0], [4, -1]], device=device)

    def call(x):
        (q, k, v), pool = x[:4, :48].view(2, 2, 1, 48).split(16, -1), states.clone()
        out, _ = gdn.fused_recurrent_gated_delta_rule(q, k, v, initial_state=pool, state_indices=slots)
        return torch.cat([out.flatten(), pool.flatten()])

    return call


def conv(device):
    weight, cu_seqlens = torch.randn(128, 4, device=device), torch.tensor([0, 30, 64], device=device)
    options = {"activation": "silu", "output_final_state": True, "cu_seqlens": cu_seqlens}
    return lambda x: torch.cat([each.flatten() for each in gdn.causal_conv1d(x.view(1, 64, 128), weight, **options)])


def norm(device):
    weight = torch.randn(64, device=device)
    return lambda x: gdn.gated_rms_norm(*x.view(8, 8, 128).split(64, -1), weight)


# Quantised data is integers, so no gradient reaches `x` through these.
THROUGH_INTEGERS = [quantize, matmul, nvfp4_gemm]
WITHOUT_BACKWARD = [
    *(attention, packed_attention_into_out, sparse_attention_on_fp8, prefill, absorbed_prefill),
    *(append, append_to_fp8, merge, flash_mla, lane_mla, mxfp4_mm),
    *(kkt_solve, kkt, solve_tril, cumsum, recurrent_rule_on_a_pool),
]
WITH_BACKWARD = [linear, linear_with_fp4_activations, moe, modules, chunked_rule, conv, norm]
OPERATORS = WITHOUT_BACKWARD + WITH_BACKWARD + THROUGH_INTEGERS


def gradient_of(make):
    """An operator's backward, as an operator on x."""

    def made(device):
        call = make(device)

        def gradient(x):
            result = call(x := x.detach().requires_grad_())
            return torch.autograd.grad(result, x, result.detach())[0]

        return gradient

    made.__name__ = f"{make.__name__}_backward"
    return made


BACKWARDS = [gradient_of(make) for make in WITH_BACKWARD]


def operator_input(device):
    return torch.randn(8, 1024, device=device).bfloat16()
