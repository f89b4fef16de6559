"""For `offline.py`: the kernels of a decode step."""

import torch

from nibtile import fp4
from nibtile.fp4.experts import SILU
from nibtile.fp8 import api as fp8
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.generation.decoder import Decoder, Experts, Grouped, Layer, Projection
from nibtile.hf.generation.gpu.cache import Buffers
from nibtile.hf.generation.gpu.step import Step
from nibtile.layers.ampere.fp4_gemv import fp4_gemv
from nibtile.layers.params import Heads, History, Matrix, Norm, Recurrence, Router, Routing
from nibtile.layers.triton import delta, latent, rotary, sampling
from nibtile.layers.triton.gemv import Gemv
from tests.support.offline import BF16, FP32, empty, weight


def _step(batch, mixer, widths, feed_forward, dtype=BF16):
    def numbers(*shape, dtype=torch.int32):
        return empty(batch, *shape, dtype=dtype)

    norm, head = Norm(empty(1024, dtype=dtype), 1e-6), Projection(empty(4096, 1024, dtype=dtype))
    layers = (Layer(norm, mixer, norm, feed_forward),)
    decoder = Decoder(head.weight, empty(32, dtype=FP32), 1.0, layers, norm, head, 1.0, 1.0, 1.0)
    caches = tuple(numbers(1, 256, each, dtype=dtype) for each in widths)
    counts = numbers(dtype=torch.int64), numbers(dtype=torch.int64), numbers(), numbers(256)
    Step(decoder, {}, Buffers(*counts, numbers(), numbers(), (caches,), ({},), numbers(4096, dtype=FP32))).launch()


def _experts(project):
    router = Router(Routing(True, True, 4, 2, 2), 6, 1.0, empty(64, dtype=FP32))
    return Experts(
        Projection(empty(64, 1024)), router, project(64, 2048, 1024), project(64, 1024, 1024), SILU, False, None, None
    )


def _grouped(project):
    """With the widest heads, and all that adds code."""
    norm = Norm(empty(256), 1e-6)
    heads = Heads(0.1, norm, norm, True, 128, empty(4))
    return Grouped(*(project(each, 1024) for each in (2048, 256, 256, 1024)), 256, True, heads), (256, 256)


def compile_dense():
    def dense(*shape):
        return Projection(empty(*shape), empty(*shape[:-1]))

    for batch in 1, 200:
        _step(batch, *_grouped(dense), _experts(dense))
    for rows, group in (1, 128), (16, 128), (128, 1024), (200, 32):
        scaled = FP8Tensor(empty(256, 1024, dtype=torch.uint8), empty(256, 1024 // group, dtype=FP32), group)
        fp8.linear(empty(rows, 1024), scaled)
    up, rows, turns = empty(4, 256, 512), empty(2, 768), empty(2, 2, 32, dtype=FP32)
    history = History(empty(2, 1, 64, 512), empty(2, 1, 64, 64), None, empty(2, dtype=torch.int32))
    sums, _ = latent.absorb_and_append(rows, rows[:, :576], up, Norm(empty(512), 1e-6), turns, "pairs", history)
    latent.expand(sums, up, 128)
    rotary.rotate(empty(2, 8, 128), None, turns, True)
    layer = Recurrence(empty(1024, 4), None, empty(4), empty(4), Norm(empty(128), 1e-6), "silu")
    inputs = empty(2, 2, 784)[..., :772].split([128, 128, 256, 256, 2, 2], 2)
    delta.gated_delta(inputs, layer, empty(2, 1024, 4), empty(2, 4, 128, 128, dtype=FP32))
    scores, state = empty(2, 50_000, dtype=FP32), empty(2, 2, dtype=torch.int64)
    cuts = sampling.least_scores(scores, history.lengths, 0.7, 50, 0.9, 0.0)
    sampling.choose(scores, scores, cuts, 0.7, state[0], 0, history.lengths, state)


def compile_fp4():
    def packed(format):
        return lambda *shape: Projection(fp4.pack(weight(*shape[-2:], format, *shape[:-2])))

    _step(1, *_grouped(packed("nvfp4")), _experts(packed("mxfp4")))
    fp4_gemv(Gemv(empty(1, 32), [Matrix.of(packed("nvfp4")(16, 32).weight)], empty(1, 16), is_in_step=False))
