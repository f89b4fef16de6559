"""Every public operator, as trials. A name is the operator's, and after a comma what sets that trial apart."""

from functools import partial

import torch

from nibtile.audit.inputs.caches import FULL
from nibtile.audit.inputs.indexer import FP8 as FP8_KEYS
from nibtile.audit.trial import Maker
from nibtile.audit.trials import fp4, fp8, gdn, layers, mla, mla_adapters

# What `nibtile check` runs, on any device.
PLAIN: dict[str, Maker] = {
    "mla.attention": mla.attention,
    "mla.prefill": partial(mla.prefill, queries=70, length=70, heads=2),
    "mla.index_topk": mla.index_topk,
    "mla.append": mla.append,
    "mla.merge": mla.merge,
    "fp4.quantize": fp4.quantize,
    "fp4.quantize, mxfp4": partial(fp4.quantize, format="mxfp4"),
    "fp4.FP4Tensor.dequantize": fp4.dequantize,
    "fp4.linear": partial(fp4.linear, bias=True),
    "fp4.linear, mxfp4": partial(fp4.linear, format="mxfp4", packed=False),
    "fp4.matmul": fp4.matmul,
    "fp4.moe": fp4.moe,
    "gdn.chunk_gated_delta_rule": gdn.chunked,
    "gdn.fused_recurrent_gated_delta_rule": gdn.recurrent,
    "gdn.chunk_kda": partial(gdn.chunked, kda=True),
    "gdn.fused_recurrent_kda": partial(gdn.recurrent, kda=True, raw=True),
    "gdn.chunk_gated_delta_rule_fwd_kkt_solve": gdn.kkt_solve,
    "gdn.chunk_scaled_dot_kkt_fwd": gdn.kkt,
    "gdn.solve_tril": partial(gdn.solve_tril, chunk=16),
    "gdn.chunk_local_cumsum": gdn.cumsum,
    "gdn.causal_conv1d": gdn.conv,
    "gdn.gated_rms_norm": gdn.norm,
    "nn.FP4Linear": fp4.linear_module,
    "nn.FP4Experts": fp4.experts_module,
    "compat.flash_mla": mla_adapters.flash_mla,
    "compat.flash_mla, sparse prefill": mla_adapters.flash_mla_sparse,
    "compat.lane_mla": mla_adapters.lane_mla,
    "compat.nvfp4_gemm": fp4.nvfp4_gemm,
    "compat.mxfp4_mm": fp4.mxfp4_mm,
}

# The other ways to address memory, and the backwards.
VARIANTS: dict[str, Maker] = {
    "mla.attention, packed into out": partial(
        mla.attention, queries=3, page_size=None, packed=True, left_padded=True, into_out=True, return_lse=True
    ),
    "mla.attention, sparse on FP8": partial(mla.attention, widths=(256, 32), fp8=True, topk=70, sinks=True),
    "mla.index_topk, packed in FP8": partial(
        mla.index_topk, queries=3, page_size=16, packed=True, left_padded=True, bounded=True, dtype=FP8_KEYS
    ),
    "compat.flash_mla, V4": mla_adapters.flash_mla_v4,
    "mla.prefill, absorbed": partial(mla.prefill, page_size=16),
    "mla.append, FP8": partial(mla.append, widths=(384, 32), fp8=True),
    "fp4.linear, FP4 activations": partial(fp4.linear, format="mxfp4", activations="nvfp4"),
    "fp4.linear, FP8 activations": partial(fp4.linear, activations="fp8"),
    "fp4.moe, FP8 activations": partial(fp4.moe, width=128, bias=True, activations="fp8"),
    "fp4.linear, backward": partial(fp4.linear, backward=True),
    "fp4.moe, backward": partial(fp4.moe, bias=True, backward=True),
    "gdn.chunk_gated_delta_rule, packed": partial(gdn.chunked, packed=True, raw=True, v_first=True),
    "gdn.chunk_gated_delta_rule, backward": partial(gdn.chunked, backward=True),
    "gdn.fused_recurrent_gated_delta_rule, pool": partial(gdn.recurrent, tokens=1, pool="sequences"),
    "gdn.fused_recurrent_gated_delta_rule, pool of drafts": partial(gdn.recurrent, pool="tokens"),
    "gdn.chunk_kda, packed backward": partial(gdn.chunked, kda=True, packed=True, raw=True, bound=-5.0, backward=True),
    "gdn.fused_recurrent_kda, pool of drafts": partial(gdn.recurrent, kda=True, pool="tokens"),
    "gdn.chunk_gated_delta_rule_fwd_kkt_solve, packed": partial(gdn.kkt_solve, packed=True),
    "gdn.chunk_scaled_dot_kkt_fwd, packed": partial(gdn.kkt, packed=True),
    "gdn.solve_tril, packed": partial(gdn.solve_tril, tokens=200, packed=True),
    "gdn.chunk_local_cumsum, packed": partial(gdn.cumsum, tokens=200, packed=True),
    "gdn.causal_conv1d, pool": partial(gdn.conv, tokens=1, pool="sequences"),
    "gdn.causal_conv1d, pool of drafts": partial(gdn.conv, tokens=3, pool="tokens"),
    "gdn.causal_conv1d, backward": partial(gdn.conv, packed=True, backward=True),
    "gdn.gated_rms_norm, backward": partial(gdn.norm, backward=True),
}

# Only for a GPU. At these sizes a call splits its work, and its programs or kernels hand results to each other.
_LONG = partial(gdn.chunked, tokens=1500, heads=(1, 2), widths=(64, 128), packed=True)
FULL_SIZE: dict[str, Maker] = {
    "mla.attention, 16 heads": partial(mla.attention, length=5000, heads=16, widths=FULL),
    "mla.attention, 128 heads": partial(mla.attention, length=3000, heads=128, widths=FULL),
    "mla.attention, 24 heads, sparse": partial(mla.attention, heads=24, widths=FULL, topk=500),
    "mla.attention, 40 heads, packed": partial(
        mla.attention, queries=3, heads=40, page_size=16, packed=True, left_padded=True, return_lse=True
    ),
    "mla.attention, 32 heads on FP8": partial(mla.attention, length=3000, heads=32, widths=FULL, fp8=True),
    "mla.attention, 128 heads on FP8": partial(mla.attention, length=3000, heads=128, widths=FULL, fp8=True),
    "mla.attention, 128 heads, sparse on FP8": partial(mla.attention, heads=128, widths=FULL, fp8=True, topk=2048),
    "mla.index_topk, long": partial(mla.index_topk, length=40_000, k=2048, heads=64, dtype=FP8_KEYS),
    "mla.index_topk, prompt": partial(mla.index_topk, length=3000, queries=70, k=512, heads=32, page_size=None),
    "compat.flash_mla, sparse prefill of 64 heads": partial(
        mla_adapters.flash_mla_sparse, heads=64, topk=700, widths=FULL
    ),
    "mla.prefill, packed": partial(
        mla.prefill, nope=128, value=128, queries=500, length=1500, widths=FULL, packed=True
    ),
    "fp4.linear, deep": partial(fp4.linear, m=16, n=1024, k=8192),
    "fp4.linear, 300 rows": partial(fp4.linear, m=300, n=1000, k=4096),
    "fp4.moe, 64 experts": partial(fp4.moe, tokens=200, experts=64, choices=4, hidden=1024, width=256, format="mxfp4"),
    "fp4.moe, ten choices": partial(fp4.moe, tokens=6, experts=40, choices=10, width=128, format="mxfp4"),
    "fp4.moe, wide": partial(fp4.moe, tokens=250, width=1024),
    "fp4.moe, wide in FP8": partial(fp4.moe, tokens=250, width=1024, activations="fp8"),
    "fp4.moe, float32 backward": partial(fp4.moe, tokens=300, dtype=torch.float32, backward=True),
    "fp4.moe, long backward": partial(fp4.moe, tokens=300, backward=True),
    "compat.nvfp4_gemm, 128 rows": partial(fp4.nvfp4_gemm, m=128, n=512, k=4096),
    "compat.lane_mla, 128 heads": partial(mla_adapters.lane_mla, heads=128),
    "gdn.chunk_gated_delta_rule, overlapped": partial(
        gdn.chunked, batch=1, tokens=1200, heads=(32, 32), widths=(128, 128)
    ),
    "gdn.chunk_kda, overlapped": partial(
        gdn.chunked, batch=1, tokens=1700, heads=(16, 16), widths=(128, 128), kda=True, raw=True
    ),
    "gdn.chunk_gated_delta_rule, split": _LONG,
    "gdn.chunk_kda, split": partial(_LONG, kda=True),
    "gdn.chunk_kda, split backward": partial(_LONG, kda=True, backward=True),
    "gdn.chunk_gated_delta_rule, split backward": partial(_LONG, backward=True),
    "gdn.fused_recurrent_gated_delta_rule, packed": partial(
        gdn.recurrent, heads=(2, 4), widths=(128, 128), packed=True
    ),
}

SMALL = PLAIN | VARIANTS
TABLE = SMALL | FULL_SIZE

# The kernels of `generate`'s step are no operators: they check no sizes, and have no tier for a CPU.
STEP: dict[str, Maker] = {
    f"generate, {each.__name__}": each
    for each in (layers.experts, layers.batch, layers.attention, layers.delta, layers.sampling)
} | {"generate, KDA": partial(layers.delta, widths=(72, 128), activation="sigmoid", kda=True)}
FP8: dict[str, Maker] = {
    "an FP8 layer, one row": partial(fp8.linear, m=1),
    "an FP8 layer": fp8.linear,
    "an FP8 layer, dequantised": fp8.dequantize,
    "FP8 experts": fp8.moe,
}
CALIBRATION: dict[str, Maker] = {"calibration, a block of GPTQ": fp4.gptq_block}
# It has no plan, so it is no row of the table.
CUBLAS: dict[str, Maker] = {"fp4.linear, by cuBLAS": fp4.linear_by_cublas}
AUDITED = TABLE | STEP | FP8 | CALIBRATION | CUBLAS
