"""The ampere tier's PTX, run by `tests.support.emulator`. Run as `python tests/ampere/emulated.py CHECK ARCH`."""

import re
import sys
from dataclasses import replace

import pytest
import torch

import nibtile
from nibtile import fp4
from nibtile.audit.comparing import Fault, same_bits
from nibtile.audit.launches import constants_of
from nibtile.audit.trials import fp4 as fp4_trials
from nibtile.audit.trials import gdn as gdn_trials
from nibtile.audit.trials import mla as mla_trials
from nibtile.fp4 import reference
from nibtile.fp4.packed import operand_of
from nibtile.fp4.tiers.ampere import ops
from nibtile.fp4.tiers.ampere.dequantize import dequantize_fragments
from nibtile.fp4.tiers.ampere.heuristics import Schedule, Tiling
from nibtile.fp4.tiers.triton.unpack import unpacked
from nibtile.gdn.common import launch as gdn_launch
from nibtile.gdn.tiers.ampere import ops as gdn_ops
from tests.support.emulator import launching
from tests.support.emulator.launching import emulating
from tests.support.offline import BF16, FP16, GPUS, pretend


def made(make, **sizes):
    with nibtile.use_tier("torch"):
        return make(torch.device("cpu"), **sizes)


def check(trial, *kernels, **options):
    with emulating(**options) as launches:
        results = trial.runner()()
    assert set(kernels) <= {each.kernel.__name__ for each in launches}
    trial.hold(results, trial.expected())
    return results, [constants_of(each) for each in launches]


def split_tiles_give_the_same_bits_in_either_order():
    """Backwards, an owner's peers have not started, so it hands its tile over."""
    ops.gemm_schedule = lambda *sizes: Schedule(Tiling(16, 2, 4, 3, 1), 5, 3, polls=2)
    trial = made(fp4_trials.linear, m=13, n=70, k=1040, bias=True)
    assert same_bits(*(check(trial, backwards=each)[0][0] for each in (False, True)))


def a_missing_wait_or_barrier_shows():
    ops.gemm_schedule = lambda *sizes: Schedule(Tiling(16, 2, 4, 3, 1), 5, 3, polls=2)
    trial, parse = made(fp4_trials.linear, m=13, n=64, k=4096, bias=True), launching._parsed
    for instruction in r"cp\.async\.wait_group 1;", r"bar\.sync %r\d+, 64;":
        launching._parsed = lambda ptx, instruction=instruction: parse(re.sub(instruction, "", ptx))
        with pytest.raises(Fault):
            check(trial)


def every_code_under_every_scale_is_exact():
    """With a row for each scale byte, negative ones, subnormals and NaN too."""
    for format, block, dtypes in ("nvfp4", 16, (BF16, FP16)), ("mxfp4", 32, (BF16,)):
        codes = (torch.arange(16, dtype=torch.uint8) * 17).flip(0).roll(3).repeat(256, 1) ^ 0x50
        scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32 // block)
        weight = fp4.FP4Tensor(codes, scales, format)
        expected, dense = reference.dequantize(weight), torch.empty(256, 32, dtype=BF16)
        usual = ~expected.bfloat16().isinf().any(1)  # an infinity times the other rows' zeros is NaN
        with emulating():
            packed = fp4.pack(weight)
            results = [fp4.linear(torch.eye(32, dtype=each), packed).T for each in dtypes]
            dequantize_fragments(operand_of(packed), dense)
            plain = unpacked(operand_of(packed).at(None), 256, 32)
        assert torch.equal(plain.codes[0], codes)
        assert torch.equal(plain.scales[0], scales)
        for result in *results, dense:
            torch.testing.assert_close(result[usual], expected.to(result.dtype)[usual], rtol=0, atol=0, equal_nan=True)


def experts():
    check(made(fp4_trials.moe, tokens=20, bias=True), "_ampere_gemm_kernel")
    check(made(fp4_trials.moe, format="mxfp4", dtype=FP16, gated=False, activation="relu2"), "_ampere_gemm_kernel")
    trial = made(fp4_trials.moe, tokens=1)
    check(trial, "_fp4_gemv_kernel")
    # The GEMV's fast step cannot take so small an x, and must notice that.
    trial = made(fp4_trials.moe, tokens=1, gated=False, activation="relu")
    check(trial.mapped(lambda x: x * 2.0**-105, "x"), "_fp4_gemv_kernel")


def attention():
    kernel, options = "ampere_attention_kernel", {"left_padded": True, "return_lse": True}
    check(
        made(mla_trials.attention, batch=1, length=100, heads=64, widths=(512, 64), **options), kernel, "_merge_kernel"
    )
    check(made(mla_trials.attention, queries=3, heads=7, page_size=None, packed=True, dtype=FP16, **options), kernel)
    trial = made(mla_trials.attention, heads=20, widths=(256, 0), topk=70)
    check(trial.mapped(lambda queries: 30 * queries, "q_latent"), kernel)  # whose shifts move


def rule():
    trial = made(gdn_trials.chunked, tokens=50, heads=(1, 2), widths=(48, 80), packed=True, raw=True)
    check(trial, "ampere_wy_kernel", "ampere_scan_kernel")
    # A key that comes twice, under a beta near 2, makes an inverse that is left to the substitution.
    trial = made(gdn_trials.chunked, batch=1, tokens=40)
    trial.arguments["k"][:, 21], trial.arguments["beta"][:, 21] = trial.arguments["k"][:, 20], 1.95
    trial.arguments["g"][:, 21] = 0
    _, launches = check(trial)
    assert launches[0]["left"].tolist() == [1]


def rule_in_segments_and_its_gradients():
    gdn_launch.segment_length = gdn_ops.backward_segment_length = lambda *sizes: 64
    trial = made(gdn_trials.chunked, batch=1, tokens=270, heads=(1, 2), widths=(16, 80), raw=True, backward=True)
    check(trial, "_chain_kernel", "ampere_scans_kernel", "ampere_gradients_kernel")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.Tensor.new_empty = lambda *given, empty=torch.Tensor.new_empty, **options: (
        made := empty(*given, **options)
    ).fill_(torch.nan if made.is_floating_point() else -1)
    pretend(replace(GPUS[sys.argv[2]], num_sms=3))
    globals()[sys.argv[1]]()
