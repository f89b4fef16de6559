"""Operators one after another."""

import pytest
import torch

import nibtile
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.weights import random_experts


@pytest.mark.slow
@pytest.mark.unpoisoned
def test_compiles_once_for_all_sizes():
    weight, up = nibtile.fp4.quantize(torch.randn(8, 32), "nvfp4"), torch.randn(4 * 64, 32) / 6

    def layer(x, cache, lengths):
        out = nibtile.mla.attention(x, x[..., :8], cache, cache[..., :8], lengths, scale=0.2)
        out = nibtile.mla.prefill(out, x[..., :8], cache, cache[..., :8], lengths, up, scale=0.2)
        out = nibtile.gdn.causal_conv1d(out.flatten(2), up.view(128, 64)[:, :4])[0].unflatten(2, (4, 32))
        out = nibtile.gdn.chunk_gated_delta_rule(x, x, out, None, None, use_qk_l2norm_in_kernel=True)[0]
        out = nibtile.gdn.gated_rms_norm(out, x)
        return nibtile.fp4.linear(out, weight), nibtile.gdn.chunk_gated_delta_rule_fwd_kkt_solve(out / 8)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (batch, queries, tokens) in enumerate([(6, 3, 50), (5, 7, 90)]):
        inputs = torch.randn(batch, queries, 4, 32), torch.randn(batch, tokens, 32), torch.full((batch,), tokens)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert all(map(same_bits, compiled(*inputs), layer(*inputs)))


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_each_kernel_waits_for_the_one_before_it():
    """A kernel may start before its predecessor ends. Here nothing stands between them, and each reads the last."""
    fp4, gdn = nibtile.fp4, nibtile.gdn
    weight = fp4.quantize(torch.randn(4096, 4096, device="cuda") / 64, "nvfp4")
    packed, experts = fp4.pack(weight), list(map(fp4.pack, random_experts(4, 4096, 256, "mxfp4", "cuda")))
    lengths, rows = torch.full((32,), 512, device="cuda"), torch.randn(128, 128, device="cuda").bfloat16() / 11
    table, logs = torch.arange(8, device="cuda").repeat(32, 1), torch.zeros(1, 16, device="cuda")

    def attend(x):
        q, cache = x.view(2, 1, 512, 64), x.view(2, 512, 64)
        return nibtile.mla.attention(q, q[..., :16], cache, cache[..., :16], lengths[:2], scale=0.3)

    def attend_by_pages(x, heads):
        q, cache = x.view(-1, 1, heads, 128), x.view(8, 64, 128)
        tensors = q, q[..., :32], cache, cache[..., :32], lengths[: len(q)]
        return nibtile.mla.attention(*tensors, scale=0.3, block_table=table[: len(q)])

    def prefill(x):
        q, cache = x.view(2, 512, 2, 32), x.view(2, 256, 128)
        return nibtile.mla.prefill(q, q, cache, cache[..., :32], lengths[:2], rows, scale=0.3, causal=False)

    def mix(x):
        q = gdn.causal_conv1d(x.view(1, 512, 128), rows[:, :4])[0].view(1, 512, 1, 128)
        out, state = gdn.chunk_gated_delta_rule(q, q, q, None, None, None, None, True, True)
        new = out.view(1, 1, 512, 128)[:, :, -1:]
        last, _ = gdn.fused_recurrent_gated_delta_rule(new, new, new, initial_state=state, use_qk_l2norm_in_kernel=True)
        return gdn.gated_rms_norm(out, last.expand_as(out), activation="sigmoid")

    steps = [
        lambda x: fp4.linear(x, weight),
        lambda x: fp4.linear(x, packed),
        lambda x: fp4.linear(x, packed, x[0]),
        lambda x: fp4.linear(rows, fp4.quantize(x.view(512, 128), "mxfp4")),
        lambda x: fp4.linear(rows, fp4.quantize(x.view(512, 128), "mxfp4"), activations="mxfp4"),
        lambda x: fp4.moe(x, *experts, x.view(torch.int32)[:, :2] & 3, x[:, :2].sigmoid(), activation="clamped_swiglu"),
        attend,
        lambda x: attend_by_pages(x, 16),
        lambda x: attend_by_pages(x, 128),
        lambda x: nibtile.mla.merge(x[None], logs)[0],
        prefill,
        mix,
        lambda x: fp4.linear(x, weight, activations="nvfp4"),
        lambda x: gdn.chunk_local_cumsum(x.view(1, 1024, 64), 16, scale=0.002, output_dtype=x.dtype),
        lambda x: gdn.chunk_gated_delta_rule_fwd_kkt_solve(x.view(1, 512, 2, 64)),
        lambda x: gdn.solve_tril(x.view(1, 512, 2, 64), output_dtype=x.dtype),
        lambda x: fp4.quantize(x, "nvfp4").dequantize(x.dtype),
        lambda x: fp4.matmul(fp4.quantize(x, "mxfp4"), weight),
    ]

    def chain(x, pause):
        results = [x]
        for step in steps * 3:
            results.append(step(results[-1].view(16, 4096)))
            pause()
        return results

    x, graph = torch.randn(16, 4096, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    chain(x, lambda: None)
    with torch.cuda.graph(graph):
        results = chain(x, lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert all(map(same_bits, results, chain(x, torch.cuda.synchronize)))
        assert results[-1].isfinite().all()
