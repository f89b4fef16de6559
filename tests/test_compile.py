"""Every configuration that a GPU's rules select compiles for that GPU, and fits it. No GPU is needed."""

import json
from importlib.metadata import version

import pytest

from nibtile.gdn.tiers.hopper.heuristics import resident_wy_ctas
from tests.support.helpers import run_python

pytest.importorskip("triton")
from tests.support.offline import GPUS

pytestmark = pytest.mark.slow
TENSOR_CORES = {
    "sm_80": {"mma.sync"},
    "sm_86": {"mma.sync"},
    "sm_90": {"wgmma"},
    "sm_100": {"tcgen05.mma", "mma.sync"},
    "sm_120": {"mma.sync"},
    "gfx950": {"v_mfma"},
}
FP4_UNITS = {"sm_100": "tcgen05.mma, FP4", "sm_120": "mma.sync, FP4", "gfx950": "v_mfma, FP4"}
# The kernels that docs/design/architecture.md allows to touch memory before they wait, and how.
EARLY = {
    "recurrent_kernel": "ld.volatile",
    "_hopper_gemm_kernel": ("cp.async", "ld.global.cg"),
    "_hopper_one_wave_kernel": "ld.global",
    "merge_partials_kernel": "ld.relaxed",
    "radix_select_kernel": "ld.global",
    "hopper_scan_kernel": "",
    "_fp4_gemv_kernel": ("cp.async", "ld.global"),
    **dict.fromkeys(["_dense_gemv_kernel", "_absorb_kernel", "_expand_kernel"], "ld.global"),
    **dict.fromkeys(["_delta_rule_kernel", "_delta_norm_kernel"], "ld.global"),
    **dict.fromkeys(["_grouped_attention_kernel", "_merge_and_append_kernel"], "ld.global.cg"),
}


def offline(task, arch):
    return json.loads(run_python("-m", "tests.support.offline", task, arch).splitlines()[-1])


def compiled(task, arch):
    kernels, gpu = offline(task, arch), GPUS[arch]
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > gpu.shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory_columns"] > 512] == []
    assert [kernel for kernel in kernels if kernel["broken_descriptors"]] == []
    assert all(("griddepcontrol.wait" in kernel["instructions"]) == gpu.has_pdl for kernel in kernels)
    if gpu.shared_bytes <= 99 * 1024:  # The stack of that one is the cosine's own.
        assert [kernel for kernel in kernels if kernel["spilled_bytes"] and kernel["name"] != "_advance_kernel"] == []
    for kernel in kernels:
        assert all(each.startswith(EARLY.get(kernel["name"], ())) for each in kernel["early_accesses"]), kernel
        # ptxas moves such loads past the wait. That one's are of the cosine's own table.
        assert not (gpu.has_pdl and kernel["caches_inputs"]) or kernel["name"] == "_advance_kernel", kernel
    return kernels


def test_the_hopper_tier_compiles_and_keeps_its_products_in_flight():
    """Where ptxas cannot prove that safe, it silently waits after every wgmma."""
    kernels = compiled("fp4_hopper", "sm_90")
    # Its mbarriers are found behind its rows, which holds while no other buffer is as large as their 1 KiB.
    assert max(each["shared_bytes"] for each in kernels if "one_wave" in each["name"]) < 2**17 + 2**11
    assert {"_small_gemm_kernel", "_hopper_one_wave_kernel", "_fp4_gemv_kernel"} <= {each["name"] for each in kernels}
    assert any(kernel["early_accesses"] for kernel in kernels)
    assert [each["name"] for each in kernels if each["may_diverge"]] == []  # as `gluon.from_lane` explains
    assert {tuple(each["cluster_arrivals_and_waits"]) for each in kernels} == {(0, 0), (3, 3)}  # one for each warpgroup
    counts = [kernel["waits_and_products"] for kernel in kernels if "hopper" in kernel["name"]]
    assert counts
    assert all(0 < 4 * waits <= products for waits, products in counts)


def test_the_hopper_attention_compiles_and_keeps_its_products_in_flight():
    kernels = compiled("mla_hopper", "sm_90")
    most_waits = {"hopper_attention_kernel": 4, "hopper_expanded_kernel": 8, "hopper_expansion_kernel": 8}
    most_waits["hopper_index_scores_kernel"] = 3
    assert {kernel["name"] for kernel in kernels} == {
        *most_waits,
        "merge_partials_kernel",
        "_merge_kernel",
        "radix_select_kernel",
    }
    for kernel in kernels:
        if kernel["name"] in most_waits:
            assert 0 < kernel["waits_and_products"][0] <= most_waits[kernel["name"]]
    # TMA could overtake the threads that read FP8 codes. One load needs no fence: only wgmma reads its rope.
    assert sum(each["unfenced_fp8_loads"] for each in kernels if each["name"] == "hopper_attention_kernel") <= 1


@pytest.mark.parametrize(
    ("rule", "others"),
    [("gdn", {"_chain_kernel", "hopper_gradients_kernel"}), ("kda", {"hopper_channel_gradients_kernel"})],
)
def test_the_hopper_scan_compiles_and_keeps_its_products_in_flight(rule, others):
    kernels = compiled(f"{rule}_hopper", "sm_90")
    assert {kernel["name"] for kernel in kernels} == others | {
        f"hopper_{name}_kernel" for name in ("wy", "scan", "scans")
    }
    counts = [kernel["waits_and_products"] for kernel in kernels if "hopper" in kernel["name"]]
    assert all(0 < 3 * waits <= products for waits, products in counts)
    # The overlap counts on this many to fill an SM. Each also takes 1 KiB for the driver.
    sizes = [kernel["shared_bytes"] for kernel in kernels if "wy" in kernel["name"]]
    assert resident_wy_ctas(rule == "kda") * (max(sizes) + 1024) <= 228 * 1024


def test_the_hopper_gemv_compiles_and_asks_for_its_weights_before_its_wait():
    kernels = [kernel for kernel in compiled("layers_hopper", "sm_90") if kernel["name"] == "_fp4_gemv_kernel"]
    assert [bool(kernel["early_accesses"]) for kernel in kernels] == [True, True, False, True, True]  # but the experts'
    assert all("mma.sync" in kernel["instructions"] for kernel in kernels)


@pytest.mark.parametrize("family", ["mla", "fp4", "gdn", "layers"])
@pytest.mark.parametrize("arch", ["sm_86", "sm_120"])
def test_the_ampere_tier_compiles_and_keeps_to_its_registers(arch, family):
    kernels = compiled(f"{family}_ampere", arch)
    own = [kernel for kernel in kernels if "ampere" in kernel["name"] or kernel["name"] == "_fp4_gemv_kernel"]
    assert own
    assert all("mma.sync" in kernel["instructions"] for kernel in own)
    if family == "fp4":  # On sm_120, many rows in FP4 still take the FP4 units, though the weight is packed.
        assert any(FP4_UNITS["sm_120"] in kernel["instructions"] for kernel in kernels) == (arch == "sm_120")


def test_descriptors_that_ptxas_would_break_are_whole():
    compiled("mixed_swizzles", "sm_90")
    if version("triton").startswith("3.6"):
        broken = {each["name"] for each in offline("mixed_swizzles_unchanged", "sm_90") if each["broken_descriptors"]}
        assert broken == {"scan_kernel", "_channel_gradients_kernel"}


def test_new_lengths_and_batch_sizes_compile_nothing():
    found = offline("sweep", "sm_90")
    operators = {"_kkt_kernel", "scan_kernel", "scans_kernel", "recurrent_kernel", "_conv_kernel", "_gated_norm_kernel"}
    assert set(found["launched"]) >= operators | {"_attention_kernel", "hopper_attention_kernel", "_gemm_kernel"}
    assert found["new"] == []


@pytest.mark.parametrize("family", ["mla", "fp4", "gdn", "gdn_rule", "kda", "backward", "layers"])
@pytest.mark.parametrize("arch", TENSOR_CORES)
def test_kernels_compile_and_fit(arch, family):
    if arch == "sm_80" and family not in ("mla", "gdn_rule", "backward"):
        pytest.skip("sm_86 has the same kernels")
    assert any(TENSOR_CORES[arch] & set(kernel["instructions"]) for kernel in compiled(family, arch))


@pytest.mark.parametrize("arch", FP4_UNITS)
def test_every_tile_takes_the_fp4_units(arch):
    products = [kernel for kernel in compiled("fp4_units", arch) if "gemm" in kernel["name"]]
    assert products
    assert [kernel for kernel in products if FP4_UNITS[arch] not in kernel["instructions"]] == []
