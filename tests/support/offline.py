"""Compile kernels for a GPU that is not there. Run as `python -m tests.support.offline TASK ARCH`; prints JSON.

The public operators run as usual on uninitialised CPU tensors, but each launch only compiles.
"""

import gc
import importlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

import nibtile
from nibtile import compat, fp4, gdn, mla
from nibtile.audit.inputs.caches import fp8_views
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.fp4.params import GptqBlockParams, gptq_block_op
from nibtile.fp4.tiers.ampere import cublas
from nibtile.fp4.tiers.ampere import heuristics as ampere_heuristics
from nibtile.fp4.tiers.hopper import heuristics as hopper_heuristics
from nibtile.fp4.tiers.triton.heuristics import gemm_config, has_fp4_units, scaled_config
from nibtile.mla.params import GatherParams, gather_rows_op
from nibtile.mla.tiers.triton.heuristics import attention_config
from nibtile.runtime import device, tiers
from nibtile.runtime.device import Gpu
from nibtile.runtime.dry_run import instead_of_launching
from tests.support.ptx import early_accesses, unfenced_tma_loads
from tests.support.sass import broken_descriptors
from tests.support.weights import in_fragments

GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_80", 108, 166_912),
        Gpu("sm_86", 82, 101_376, -1, 936e9, 1.7e9),
        Gpu("sm_89", 128, 101_376, -1, 1008e9, 2.52e9),
        Gpu("sm_90", 132, 232_448),
        Gpu("sm_100", 148, 232_448),
        Gpu("sm_120", 170, 101_376, -1, 1792e9, 2.41e9),
        Gpu("gfx950", 256, 163_840),
    )
}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class AbsentDriver:
    def __init__(self, gpu):
        self.target = GPUTarget("hip", gpu.arch, 64) if gpu.is_amd else GPUTarget("cuda", gpu.capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return 0


def pretend(gpu):
    """From now on, CPU tensors count as being on `gpu`."""
    os.environ.pop("TRITON_OVERRIDE_ARCH", None)  # that is for the real GPU
    triton.runtime.driver.set_active(AbsentDriver(gpu))
    device._INTERPRETER = gpu
    cublas._library = lambda: "that no dry run calls"
    tiers._obstacles = lambda device, forced: {} if forced == "ampere" else {"ampere": "it is not forced"}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def weight(features, k, format, *leading):
    sizes = 2, 16 if format == "nvfp4" else 32
    codes, scales = (empty(*leading, features, k // size, dtype=torch.uint8) for size in sizes)
    return fp4.FP4Tensor(codes, scales, format, 1.0 if format == "nvfp4" else None)


def adapt_mxfp4(rows, features=8192, k=1024):
    b = weight(features, k, "mxfp4")
    compat.mxfp4_mm.custom_kernel((empty(rows, k), None, None, b.codes, b.scales))


def adapt_nvfp4(rows):
    """cuBLAS does not take this N."""
    a, b = weight(rows, 1024, "nvfp4"), weight(8200, 1024, "nvfp4")
    scales = (fp4.layouts.to_permuted(each.scales[..., None]) for each in (a, b))
    c = empty(rows, 8200, 1, dtype=FP16)
    compat.nvfp4_gemm.custom_kernel((a.codes[..., None], b.codes[..., None], None, None, *scales, c))


def route(tokens, format, dtype=BF16, operator=fp4.moe, scaled_rows=False, choices=2, width=256, **options):
    experts = weight(2 * width, 256, format, 8), weight(256, width, format, 8)
    if scaled_rows:
        experts = [
            fp4.FP4Tensor(each.codes, each.scales, format, empty(*each.shape[:2], dtype=FP32)) for each in experts
        ]
    experts = map(fp4.pack, experts)
    operator(
        empty(tokens, 256, dtype=dtype),
        *experts,
        empty(tokens, choices, dtype=torch.int64),
        empty(tokens, choices),
        **options,
    )


def cache_of(widths, dtype, page_size, fp8):
    if fp8:
        return fp8_views(empty(8, page_size, widths[0] * 33 // 32 + widths[1] * 2, dtype=torch.uint8), widths[0], dtype)
    latent, rope = empty(8, page_size, sum(widths), dtype=dtype).split(widths, -1)
    return {"latent_cache": latent, "rope_cache": rope}


def attend(batch, heads, widths=(512, 64), dtype=BF16, length=4096, page_size=64, queries=1, fp8=False, **options):
    q, caches = empty(batch, queries, heads, sum(widths), dtype=dtype), cache_of(widths, dtype, page_size, fp8)
    table, lengths = empty(batch, length // page_size, dtype=torch.int32), empty(batch, dtype=torch.int32)
    mla.attention(*q.split(widths, -1), **caches, lengths=lengths, scale=0.1, block_table=table, **options)


def attend_packed(heads):
    q, cache, edges = empty(99, heads, 512), empty(2, 999, 512), empty(3, dtype=torch.int64)
    options = {"cu_seqlens_q": edges, "first_key": edges[1:], "return_lse": True}
    mla.attention(q, q[..., :0], cache, cache[..., :0], edges[1:], scale=0.1, **options)


def attend_in_lanes(heads):
    q, cache = empty(2, heads, 72, 1, 8, dtype=FP16), empty(2, 72, 999, 8, dtype=FP16)
    table = empty(2, 1024, dtype=torch.int32)
    compat.lane_mla.create_mla_kernel(2, 999, heads, 512, 64, 1)(q, cache, table, table[0, :2], q)


def prefill(batch, queries, length, nope=128, value=128, fp8=False, **options):
    q, caches = empty(batch, queries, 2, nope + 64).split([nope, 64], -1), cache_of((512, 64), BF16, 64, fp8)
    table, lengths = empty(batch, length // 64, dtype=torch.int32), empty(batch, dtype=torch.int32)
    weight = empty(2, nope + value, 512)
    mla.prefill(*q, **caches, lengths=lengths, kv_b_weight=weight, scale=0.1, block_table=table, **options)


def index(batch, queries, length, heads=64, width=128, dtype=torch.float8_e4m3fn, page_size=64, **options):
    q, keys = empty(batch, queries, heads, width, dtype=dtype), empty(8, page_size, width, dtype=dtype)
    table, lengths = empty(batch, length // page_size, dtype=torch.int32), empty(batch, dtype=torch.int32)
    scales = empty(8, page_size, dtype=FP32) if dtype.itemsize == 1 else None
    weights = empty(batch, queries, heads, dtype=FP32)
    mla.index_topk(q, weights, keys, lengths, 2048, block_table=table, key_scales=scales, **options)


def solve(batch=1, tokens=256, chunk=64, dtype=BF16, cu_seqlens=None):
    k, gate = empty(batch, tokens, 2, 128, dtype=dtype), empty(batch, tokens, 2, dtype=FP32)
    gdn.chunk_gated_delta_rule_fwd_kkt_solve(k, gate, gate, cu_seqlens, chunk)


def delta_rule(operator, batch=1, tokens=256, heads=(1, 2), widths=(128, 128), dtype=BF16, **options):
    k, gate = empty(batch, tokens, heads[0], widths[0], dtype=dtype), empty(batch, tokens, heads[1], dtype=FP32)
    v, states = empty(batch, tokens, heads[1], widths[1], dtype=dtype), empty(batch, heads[1], *widths, dtype=FP32)
    operator(k, k, v, gate, beta=gate, **{"initial_state": states, "output_final_state": True} | options)


def trained(operator):
    """The operator, and then its backward."""

    def call(first, *others, **options):
        results = operator(first.requires_grad_(), *others, **options)
        results = [each for each in (results if type(results) is tuple else [results]) if each is not None]
        torch.autograd.grad(results, first, [torch.empty_like(each) for each in results])

    return call


def long_packed_rule(heads, operator=gdn.chunk_gated_delta_rule):
    """Every option that adds code, and a length that is split."""
    options = {"use_gate_in_kernel": True, "A_log": empty(heads[1]), "dt_bias": empty(heads[1])}
    options |= {"use_beta_sigmoid_in_kernel": True, "use_qk_l2norm_in_kernel": True, "state_v_first": True}
    delta_rule(operator, 1, 8192, heads, cu_seqlens=empty(2, dtype=torch.int64), **options)


def compile_mla(gpu):
    widths = [(512, 64), (512, 128), (256, 32), (1024, 64)]
    problems = list(itertools.product([16, 32, 128], widths, [BF16, FP32]))
    for heads, widths, dtype in {
        attention_config(gpu, p[0], *p[1], p[2].itemsize, False): p for p in problems
    }.values():
        attend(2, heads, widths, dtype)
    attend(1024, 128, length=64, queries=2)
    attend(2, 16, dtype=FP16, page_size=1)
    attend(2, 128, page_size=16)
    attend_packed(20)
    for heads in (16, 128):
        attend_in_lanes(heads)
        attend(2, heads, fp8=True, indices=empty(2, 1, 2048, dtype=torch.int32))
    prefill(2, 1024, 1024, return_lse=True)
    prefill(1, 1024, 8192, 192, 256, fp8=True)
    for fp8 in (False, True):
        tokens = empty(9, 576).split([512, 64], -1)
        mla.append(*tokens, **cache_of((512, 64), BF16, 64, fp8), slots=empty(9, dtype=torch.int64))
    mla.merge(empty(2, 9, 512), empty(2, 9, dtype=FP32))
    index(1, 9, 4096, 32, page_size=16)
    rows, indices = empty(2, 64, 576, dtype=torch.uint8), empty(2, 9, dtype=torch.int32)
    cache = rows[..., :448], rows[..., :7], rows[..., 448:].view(BF16)
    gather_rows_op(GatherParams(*cache, indices, indices[:, 0], 0, empty(2, 9, 512), indices))


def compile_mla_hopper(gpu):
    for heads in (16, 128):
        attend(2, heads)
        q, kv, indices = (
            empty(2, heads, 160, dtype=FP16),
            empty(9, 1, 160, dtype=FP16),
            empty(2, 1, 99, dtype=torch.int32),
        )
        compat.flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.1, 128, empty(heads, dtype=FP32))
        attend(2, heads, fp8=True, indices=empty(2, 1, 2048, dtype=torch.int32))
        attend_in_lanes(heads)
    attend(2, 128, fp8=True)
    attend(2, 32)
    attend(2, 32, fp8=True)
    attend(2, 16, (512, 0), FP16, fp8=True)
    attend_packed(20)
    index(2, 1, 2**17)
    index(1, 99, 4096, 32, dtype=BF16, page_size=16, key_ends=empty(1, 99, dtype=torch.int32))
    prefill(33, 1024, 1024, return_lse=True)
    prefill(1, 512, 8192, 64, 32, fp8=True, causal=False)


def compile_fp4(gpu):
    kinds = {(BF16, "nvfp4"): 1, (FP16, "nvfp4"): 1, (BF16, "mxfp4"): 1, (FP16, "mxfp4"): 2, (FP32, "nvfp4"): 3}
    problems = {
        (replace(gemm_config(gpu, 1, rows, 8192, 1024, terms), splits=0), kind): rows
        for rows, (kind, terms) in itertools.product(range(1, 300), kinds.items())
    }
    for (_, (dtype, format)), rows in problems.items():
        fp4.linear(empty(rows, 1024, dtype=dtype), weight(8192, 1024, format), empty(8192))
    if gpu.arch == "sm_90":  # the triton tier reads Hopper's packed layout too
        for rows, dtype in itertools.product([1, 24, 64, 200], [BF16, FP32]):
            fp4.linear(empty(rows, 1024, dtype=dtype), in_fragments(weight(8192, 1024, "nvfp4")))
    for rows in (1, 2, 4, 8):
        fp4.linear(empty(rows, 512, dtype=FP32), weight(256, 512, "mxfp4"), activations="mxfp4")
    fp4.linear(empty(1, 464), weight(35, 464, "nvfp4"), activations="nvfp4")
    for rows in (4, 16, 32, 64, 256):
        adapt_mxfp4(rows)
        adapt_nvfp4(rows)
    route(1, "mxfp4", activation="clamped_swiglu", gate_up_bias=empty(8, 512), down_bias=empty(8, 256))
    route(1, "mxfp4", activation="gelu", limit=10)
    route(1000, "nvfp4")
    route(9, "nvfp4", activations="fp8")
    fp4.linear(empty(200, 1024), weight(8192, 1024, "mxfp4"), activations="fp8")
    for (format, rule), k in itertools.product([("nvfp4", "nearest"), ("nvfp4", "search"), ("mxfp4", None)], [64, 256]):
        fp4.quantize(empty(64, k), format, rule=rule).dequantize(BF16)
    for format, block in BLOCK_SIZES.items():
        values, codes = empty(block, 64, dtype=FP32), empty(block, 64, dtype=torch.uint8)
        gptq_block_op(GptqBlockParams(values, values[:, :block], format, codes, codes[0], values))


def compile_fp4_units(gpu):
    sizes = {replace(scaled_config(gpu, 1, rows, 8192, 1024), splits=0): rows for rows in range(1, 600)}.values()
    for rows, format in itertools.product(sizes, ["nvfp4", "mxfp4"]):
        if has_fp4_units(gpu, format):
            fp4.linear(empty(rows, 1024), weight(8192, 1024, format), empty(8192), activations=format)
            (adapt_nvfp4 if format == "nvfp4" else adapt_mxfp4)(rows)


def compile_fp4_hopper(gpu):
    from nibtile.fp4.tiers.hopper import ops

    for rows, k in itertools.product([1, 32], [512, 1024]):
        adapt_mxfp4(rows, 4096, k)
    route(1, "mxfp4", activation="clamped_swiglu", gate_up_bias=empty(8, 512), down_bias=empty(8, 256))
    route(4, "mxfp4", choices=9, width=128)
    route(20, "mxfp4", activation="clamped_swiglu", gate_up_bias=empty(8, 512), down_bias=empty(8, 256))
    route(1000, "nvfp4", operator=trained(fp4.moe), scaled_rows=True)
    route(500, "nvfp4", activations="fp8")
    route(300, "mxfp4", FP16)
    route(1000, "mxfp4", FP32)
    for rows, n in (64, 4096), (256, 3072):
        adapt_mxfp4(rows, n, 1536)
    ops.one_wave_tiling = lambda *args: None

    def each_tiling(sizes):
        for rows in hopper_heuristics.BLOCK_MS:
            for tiling in hopper_heuristics.tilings(rows, sizes):
                ops.gemm_schedule = lambda *args, tiling=tiling: hopper_heuristics.Schedule(tiling, gpu.num_sms, 2)
                yield tiling

    # NVFP4 needs the most shared memory. The other kinds take turns.
    kinds = itertools.cycle([(FP16, "nvfp4"), (BF16, "mxfp4"), (FP16, "mxfp4")])
    for _ in each_tiling(hopper_heuristics.PACKED):
        fp4.linear(empty(300, 1024), fp4.pack(weight(64, 1024, "nvfp4")), empty(64))
    for _ in each_tiling({width: sizes for width, sizes in hopper_heuristics.FP8.items() if width > 64}):
        fp4.linear(empty(300, 1024), fp4.pack(weight(64, 1024, "nvfp4")), empty(64), activations="fp8")
    for _, (dtype, format) in zip(each_tiling(hopper_heuristics.BRIEF), kinds, strict=False):
        fp4.linear(empty(300, 1024, dtype=dtype), fp4.pack(weight(64, 1024, format)))
    for _, adapt in zip(each_tiling(hopper_heuristics.UNPACKED), itertools.cycle([adapt_nvfp4, adapt_mxfp4])):
        adapt(300)


def compile_fp4_ampere(gpu):
    from nibtile.fp4.tiers.ampere import ops

    biases = {"gate_up_bias": empty(8, 512), "down_bias": empty(8, 256)}
    for tokens in 1, 20, 40, 80, 200, 1000:
        route(tokens, "mxfp4" if tokens % 80 else "nvfp4", activation="clamped_swiglu", **biases)
    fp4.linear(empty(30_000, 64), fp4.pack(weight(64, 64, "nvfp4")))
    fp4.linear(empty(999, 1024), fp4.pack(weight(64, 1024, "nvfp4")), activations="nvfp4")
    kinds = itertools.cycle([(FP16, "mxfp4"), (BF16, "nvfp4"), (FP16, "nvfp4"), (BF16, "mxfp4")])
    for tiling, (dtype, format) in zip(ampere_heuristics.TILINGS, kinds, strict=False):
        ops.gemm_schedule = lambda *args, tiling=tiling: ampere_heuristics.Schedule(tiling, gpu.num_sms, 2)
        fp4.linear(empty(300, 1024, dtype=dtype), fp4.pack(weight(64, 1024, format)), empty(64, dtype=dtype))


def compile_mla_ampere(gpu):
    attend(2, 128)
    attend(1024, 32, dtype=FP16, page_size=1, queries=2, return_lse=True)
    attend(2, 32, (256, 32), indices=empty(2, 1, 2048, dtype=torch.int32))
    attend_packed(20)


def compile_gdn_ampere(gpu):
    long_packed_rule((1, 2), trained(gdn.chunk_gated_delta_rule))


def kda(batch=1, heads=2, widths=(128, 128), dtype=BF16, operator=gdn.chunk_kda, **options):
    k, v = (empty(batch, 1200, heads, width, dtype=dtype) for width in widths)
    raw = {"use_gate_in_kernel": True, "A_log": empty(heads), "dt_bias": empty(heads * widths[0])}
    operator(k, k, v, k, empty(batch, 1200, heads), use_qk_l2norm_in_kernel=True, **raw | options)


def compile_kda(gpu):
    kda(heads=32, operator=trained(gdn.chunk_kda))
    kda(heads=32, widths=(128, 256), operator=trained(gdn.chunk_kda))  # which takes the most shared memory
    kda(operator=gdn.fused_recurrent_kda, lower_bound=-5.0)


def compile_kda_hopper(gpu):
    kda(8, 32, operator=trained(gdn.chunk_kda))
    kda(1, 24, lower_bound=-5.0)  # in narrow tiles, beside the scan


def compile_mixed_swizzles(gpu):
    """In these, tiles of two swizzles take the same address."""
    delta_rule(gdn.chunk_gated_delta_rule, widths=(32, 128), dtype=FP16)
    kda(heads=1, widths=(16, 64), operator=trained(gdn.chunk_kda))


def compile_mixed_swizzles_unchanged(gpu):
    importlib.import_module("nibtile.runtime.kernels.launch").wgmma_options = dict
    compile_mixed_swizzles(gpu)


def compile_gdn(gpu):
    for chunk, dtype in itertools.product([16, 32, 64], [BF16, FP32]):
        solve(chunk=chunk, dtype=dtype)
        gdn.solve_tril(gdn.chunk_scaled_dot_kkt_fwd(empty(1, 256, 2, 128), chunk_size=chunk), output_dtype=dtype)
    solve(cu_seqlens=empty(4, dtype=torch.int32))
    gdn.chunk_local_cumsum(empty(1, 256, 32), 64, True, cu_seqlens=empty(4, dtype=torch.int64))


def compile_gdn_rule(gpu):
    long_packed_rule((1, 2))
    for widths, dtype in ((256, 256), BF16), ((96, 48), FP16), ((128, 128), FP32):
        delta_rule(gdn.chunk_gated_delta_rule, widths=widths, dtype=dtype)
    edges, slots = empty(3, dtype=torch.int32), empty(2, 4, dtype=torch.int32)
    drafts = {"cu_seqlens": edges, "state_indices": slots, "num_accepted_tokens": edges[1:]}
    delta_rule(gdn.fused_recurrent_gated_delta_rule, tokens=1, widths=(256, 96))
    delta_rule(gdn.fused_recurrent_gated_delta_rule, tokens=8, **drafts)
    gdn.causal_conv1d(empty(2, 99, 512), empty(512, 4), activation="silu", output_final_state=True)
    gdn.causal_conv1d(empty(1, 8, 512), empty(512, 4), empty(512), initial_state=empty(9, 512, 3), **drafts)
    for width in 128, 2**14:
        gdn.gated_rms_norm(empty(9, width), empty(9, width), empty(width))


def compile_backward(gpu):
    long_packed_rule((1, 2), trained(gdn.chunk_gated_delta_rule))
    for widths, dtype in ((256, 256), BF16), ((256, 64), FP32):
        delta_rule(trained(gdn.chunk_gated_delta_rule), widths=widths, dtype=dtype)
    trained(gdn.causal_conv1d)(empty(2, 99, 512), empty(512, 4), activation="silu", initial_state=empty(2, 512, 4))
    trained(gdn.gated_rms_norm)(empty(9, 128), empty(9, 128), empty(128))
    packing = in_fragments if gpu.arch == "sm_90" else fp4.pack
    for rows, dtype, format in (9, FP32, "mxfp4"), (99, BF16, "nvfp4"), (999, BF16, "nvfp4"):
        trained(fp4.linear)(empty(rows, 1024, dtype=dtype), packing(weight(512, 1024, format)))
    route(2000, "mxfp4", operator=trained(fp4.moe))


def compile_gdn_hopper(gpu):
    delta_rule(trained(gdn.chunk_gated_delta_rule), 8, 2048, (16, 32))
    long_packed_rule((1, 2), trained(gdn.chunk_gated_delta_rule))
    delta_rule(gdn.chunk_gated_delta_rule, heads=(1, 1), widths=(64, 80), initial_state=None)
    delta_rule(gdn.chunk_gated_delta_rule, heads=(1, 4))
    long_packed_rule((8, 32))  # like the first, it runs the scan beside the factors


def compile_layers(gpu):
    from tests.support import offline_steps  # which brings transformers

    offline_steps.compile_dense()


def compile_layers_hopper(gpu):
    from tests.support import offline_steps

    offline_steps.compile_fp4()


compile_layers_ampere = compile_layers_hopper


def sweep(batches, lengths):
    layer = weight(256, 1024, "nvfp4")
    for batch, length in itertools.product(batches, lengths):
        solve(batch, length)
        solve(1, length, cu_seqlens=empty(batch + 1, dtype=torch.int32))
        for operator in trained(gdn.chunk_gated_delta_rule), gdn.fused_recurrent_gated_delta_rule:
            delta_rule(operator, batch, length, widths=(16, 32))
        tokens = empty(batch, length, 2, 16)
        gdn.gated_rms_norm(tokens, tokens)
        gdn.causal_conv1d(tokens.flatten(2), empty(32, 4), output_final_state=True)
        attend(batch, 16, (64, 16), length=64 * length)
        with nibtile.use_tier("hopper"):
            attend(batch, 16, (128, 32), length=64 * length)
            index(batch, 1, 64 * length)
            index(batch, 8 + length, 64 * length, key_ends=empty(batch, 8 + length, dtype=torch.int32))
        fp4.linear(empty(batch * length, 1024), layer)


INSTRUCTIONS = {
    **{name: re.escape(name) for name in ("wgmma", "tcgen05.mma", "mma.sync", "v_mfma", "griddepcontrol.wait")},
    "tcgen05.mma, FP4": r"tcgen05\.mma\S*kind::mxf4\S*\.block_scale",
    "mma.sync, FP4": r"mma\.sync\S*kind::mxf4\S*\.block_scale",
    "v_mfma, FP4": r"v_mfma_scale_f32_\w+_f8f6f4.* cbsz:4 blgp:4",
}


def machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        quickly = "--no-dataflow", "--print-code", "--print-raw"
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, *quickly, file.name], text=True)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def describe(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    code = machine_code(kernel) if "wgmma" in assembly or re.search("hopper|^_fp4_gemv", kernel.name) else ""
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": spilled_bytes(kernel) if "cubin" in kernel.asm else None,
        "tensor_memory_columns": getattr(kernel.metadata, "tmem_size", None) or 0,
        "instructions": [name for name, pattern in INSTRUCTIONS.items() if re.search(pattern, assembly)],
        "early_accesses": early_accesses(assembly) if "griddepcontrol.wait" in assembly else [],
        "unfenced_fp8_loads": unfenced_tma_loads(assembly) if "cvt.rn.f16x2.e4m3x2" in assembly else 0,
        "caches_inputs": "ld.global.nc" in assembly,
        "waits_and_products": (code.count("WARPGROUP.DEPBAR"), code.count("GMMA")),
        "cluster_arrivals_and_waits": [assembly.count(f"barrier.cluster.{each}") for each in ("arrive", "wait")],
        "broken_descriptors": broken_descriptors(code),
        "may_diverge": "BRA.DIV" in code,
    }


def variant_of(call):
    """What Triton keys a compilation on."""
    specialise = call.kernel.device_caches[0][-1]
    return call.kernel.__name__, repr(specialise(*call.arguments, **call.options)[1:])


def variants_in_sweep(batches, lengths):
    heard = set()
    with instead_of_launching(lambda call: heard.add(variant_of(call))):
        sweep(batches, lengths)
    return heard


def main(task, arch):
    gc.disable()  # Triton's front end makes millions of small objects
    pretend(GPUS[arch])
    kernels = {}

    def build(launch):
        assert all(size <= 65_535 for size in launch.grid[1:])
        # Without `debug`, the checks for overflow are made and then dropped.
        built = launch.kernel.warmup(*launch.arguments, grid=launch.grid, sanitize_overflow=False, **launch.options)
        kernels[built.hash] = built

    with (
        nibtile.use_tier(next((each for each in tiers.GLUON_TIERS if task.endswith(each)), "triton")),
        instead_of_launching(build),
    ):
        if task == "sweep":
            known = variants_in_sweep([1, 2, 5, 20, 200], [1, 3, 12, 50, 256, 5000])
            later = variants_in_sweep([1, 3, 7, 16, 33, 64, 130, 1000], [1, 2, 16, 17, 64, 65, 195, 256])
            print(json.dumps({"launched": sorted({name for name, _ in later}), "new": sorted(later - known)}))
            return
        globals()[f"compile_{task}"](GPUS[arch])
    print(json.dumps([describe(kernel) for kernel in kernels.values()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
