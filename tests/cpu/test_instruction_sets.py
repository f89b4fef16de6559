"""Every instruction set gives the definitions' results, and one that never ran on real hardware proves it first."""

import dataclasses
import math

import pytest
import torch

import nibtile
from nibtile import fp4
from nibtile.audit import cpu_trial
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.weights import random_weight
from nibtile.audit.table import SMALL
from nibtile.audit.trial import seeded
from nibtile.fp4 import reference
from nibtile.layers.cpu import dense
from nibtile.layers.cpu.attention import History, attend, rotate_and_append
from nibtile.layers.cpu.rows import rms_norm
from nibtile.runtime.cpu import compiling, host, runner
from nibtile.runtime.cpu.instruction_sets import AVX2, AVX512, INSTRUCTION_SETS, NEON
from tests.fp8.test_fp8 import random_weight as random_fp8
from tests.support import other_cpus
from tests.support.weights import every_code_and_scale

WITH_KERNELS = [
    *("fp4.quantize", "fp4.quantize, mxfp4", "fp4.linear", "fp4.linear, FP4 activations", "fp4.moe"),
    *("mla.attention", "mla.attention, sparse on FP8", "gdn.gated_rms_norm", "gdn.chunk_gated_delta_rule, packed"),
    *("gdn.fused_recurrent_gated_delta_rule, pool of drafts", "gdn.causal_conv1d, pool of drafts"),
]
NAMED = {each.name: each for each in INSTRUCTION_SETS}


def need(isa):
    if not host._features().issuperset(isa.features):
        pytest.skip(f"this CPU lacks {isa.name}")


@pytest.fixture(scope="session")
def room(tmp_path_factory):
    return tmp_path_factory.mktemp("arm")


@pytest.fixture(params=[*NAMED, "avx512 modelled", pytest.param("neon under qemu", marks=pytest.mark.slow)])
def isa(request, monkeypatch, room):
    if request.param == "neon under qemu":
        other_cpus.use_neon_under_qemu(monkeypatch, room)
    else:
        need(chosen := NAMED.get(request.param, other_cpus.MODELLED_AVX512))
        other_cpus.use(monkeypatch, chosen)
    return host.instruction_set()


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_an_operator(isa, name):
    trial = seeded(SMALL[name], torch.device("cpu"))
    assert nibtile.tier_of(trial.runner()) == "cpu"
    trial.hold(trial.runner()(), trial.expected())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.bfloat16), (7, torch.bfloat16), (1, torch.float32), (33, torch.float32)]
)
def test_rows_shorter_than_a_chunk_and_rows_that_end_inside_one(isa, format, rows, dtype):
    for k in 32, 96, 256, 288, 736:
        x, weight = torch.randn(rows, k).to(dtype), random_weight(53, k, format, "cpu")
        assert relative_error(fp4.linear(x, weight), reference.linear(x, weight)) <= (
            5e-6 if x.itemsize == 4 else 2**-8
        )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_one_row_reads_every_code_and_scale_exactly(isa, format):
    weight = every_code_and_scale(format, "cpu")
    values = reference.dequantize(weight)
    magnitudes = values.abs().where(values != 0, 1)
    in_range = ((magnitudes >= 2.0**-126) & (magnitudes < 2.0**128)).all(1)
    result = torch.cat([fp4.linear(each, weight) for each in torch.eye(32, dtype=torch.bfloat16).split(4)])
    assert torch.equal(result[:, in_range], values[in_range].T.bfloat16())
    assert result[:, values.isnan().any(1)].isnan().all()


def test_the_largest_bytes_do_not_saturate(isa):
    """Every code is 6 or -6, and every activation's two bytes are near their limits."""
    codes = torch.tensor([[0x77], [0xFF]], dtype=torch.uint8).repeat(1, 256)
    weight = fp4.FP4Tensor(codes, torch.full((2, 32), 0x38, dtype=torch.uint8), "nvfp4")
    x = torch.tensor([[254.0], [255], [-254], [-255]], dtype=torch.bfloat16).repeat(1, 512)
    assert torch.equal(fp4.linear(x, weight), reference.linear(x, weight).bfloat16())


def test_the_search_rule_gives_the_same_bytes(isa):
    x = torch.randn(9, 256) * torch.logspace(-3, 2, 9)[:, None]
    found, expected = fp4.quantize(x, "nvfp4", rule="search"), reference.quantize(x, "nvfp4", "search")
    assert same_bits(found.codes, expected.codes)
    assert same_bits(found.scales, expected.scales)


@pytest.mark.parametrize(("rows", "k"), [(1, 96), (3, 50), (7, 64)])
def test_the_dense_gemv(isa, rows, k):
    x, weight, bias, out = torch.randn(rows, k), torch.randn(37, k).bfloat16(), torch.randn(37), torch.randn(rows, 37)
    expected = out + x.double() @ weight.double().T + bias
    dense.gemv(x, weight, bias, out, residual=out)
    assert relative_error(out, expected) <= 1e-6


@pytest.mark.parametrize(("rows", "k", "group"), [(1, 304, 128), (2, 200, 200), (17, 304, 128)])
def test_the_fp8_gemv_stays_within_its_rows(isa, rows, k, group):
    (weight, values), x = random_fp8("cpu", group, 37, k), torch.full((rows + 1, k + 1), math.nan)
    room = torch.full((rows + 2, 41), 7.0)
    dense.gemv(x[:rows, :k].normal_(), weight, None, out := room[:rows, :37])
    assert relative_error(out, x[:rows, :k].double() @ values.T) <= 1e-6
    assert (room == 7).sum() == room.numel() - out.numel()


def test_the_norm(isa):
    x, weight = 1e-3 * torch.randn(2, 3, 48), torch.randn(48).half()
    expected = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight
    rms_norm(x, weight, 1e-5, x)
    assert relative_error(x, expected) <= 1e-6


@pytest.mark.parametrize("position", [0, 63, 64, 150])
def test_grouped_attention(isa, position):
    """All that is hidden, or beyond the new token, holds NaN. One sequence's first block of keys is all hidden."""
    qkv, turns, out = torch.randn(2, 10, 24), torch.randn(2, 2, 12), torch.full((2, 6, 24), math.nan)
    visible = torch.rand(2, 200) < 0.8
    visible[1, :70], visible[:, position:] = False, True
    seen = visible & (torch.arange(200) <= position)
    keys, values = torch.randn(2, 2, 2, 200, 24).where(seen[:, None, :, None], math.nan).bfloat16()
    (first, second), (cos, sin) = qkv.double().chunk(2, -1), turns.repeat(1, 1, 2)
    q, k = (qkv * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None])[:, :8].split(6, 1)
    new_values = qkv[:, 8:].bfloat16()

    history = History(keys, values, visible.int() - 1, torch.full((2,), position + 1))
    rotate_and_append(*qkv.split([6, 2, 2], 1), turns, history)
    attend(qkv[:, :6], history, 0.3, out)
    assert relative_error(keys[:, :, position], k) <= 2**-8
    assert torch.equal(values[:, :, position], new_values)
    k, v = (each.double().nan_to_num().repeat_interleave(3, 1) for each in (keys, values))
    weights = (0.3 * q[:, :, None] @ k.mT).where(seen[:, None, None], -math.inf).softmax(-1)
    assert relative_error(out, (weights @ v)[:, :, 0]) <= 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("isa", "triple", "instruction"),
    [(AVX512, "x86_64-unknown-linux-gnu", r"vpdpbusd"), (NEON, "arm64-apple-darwin", "sdot")],
    ids=["avx512", "apple"],
)
def test_it_compiles_for_machines_that_are_not_here(monkeypatch, isa, triple, instruction):
    modules = [runner.runner_ir()]
    other_cpus.use(monkeypatch, dataclasses.replace(isa))
    monkeypatch.setattr(compiling, "load", lambda ir, isa: modules.append(ir) or 0)
    monkeypatch.setattr("nibtile.runtime.cpu.launch.runner", lambda isa: lambda *args: None)
    list(cpu_trial._results(torch.randn))
    assert len(modules) > 10
    assert all(compiling.object_code(each, isa, triple) for each in modules)
    target = compiling._target(isa, triple)
    assert any(
        instruction in target.emit_assembly(compiling.optimized(each, target))
        for each in modules
        if "@llvm.x86" in each or "sdot" in each
    )


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """As on a user's machine, among the given instruction sets."""
    need(AVX2)
    monkeypatch.setenv("NIBTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv(host.VARIABLE, raising=False)

    def among(*sets):
        monkeypatch.setattr(host, "INSTRUCTION_SETS", sets)
        return host._choice.__wrapped__()

    return among


@pytest.mark.slow
def test_a_new_instruction_set_is_checked_once_and_leaves_no_trace(choose, monkeypatch):
    before = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        assert choose(other_cpus.MODELLED_AVX512, AVX2) is other_cpus.MODELLED_AVX512
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.setattr(cpu_trial, "_first_fault", lambda isa: "it was checked again")
    assert choose(other_cpus.MODELLED_AVX512, AVX2) is other_cpus.MODELLED_AVX512


@pytest.mark.parametrize(
    "fault", [{"dot": lambda weights, inputs, factor: AVX2.dot(inputs, weights, factor)}, {"lookup": None}]
)
def test_a_faulty_instruction_set_is_not_trusted(choose, fault):
    faulty = dataclasses.replace(AVX2, name="new", has_run=False, **fault)
    with pytest.warns(RuntimeWarning, match="its new kernels fail their check"):
        assert choose(faulty, AVX2) is AVX2
    with pytest.warns(RuntimeWarning):
        assert "fail their check" in choose(faulty)


def test_features_and_the_variable_choose(choose, monkeypatch):
    monkeypatch.setattr(host, "_features", lambda: set(AVX512.features))
    assert choose(AVX512, AVX2, NEON) is AVX512
    monkeypatch.setenv(host.VARIABLE, "avx2")
    assert choose(AVX512, AVX2, NEON) is AVX2
    monkeypatch.setenv(host.VARIABLE, "neon")
    assert choose(AVX512, AVX2, NEON) == "this CPU lacks neon"
    monkeypatch.setenv(host.VARIABLE, "sse")
    with pytest.raises(ValueError, match="NIBTILE_CPU_ISA is 'sse'"):
        choose(AVX512, AVX2, NEON)
    monkeypatch.delenv(host.VARIABLE)
    monkeypatch.setattr(host, "_features", lambda: set(AVX512.features) - {"avx512vnni"})
    assert choose(AVX512, AVX2, NEON) is AVX2
    monkeypatch.setattr(host, "_features", lambda: {"avx"})
    assert choose(AVX512, AVX2, NEON).startswith("this CPU lacks AVX2")
