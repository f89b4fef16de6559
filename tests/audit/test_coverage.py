"""The audit reaches every kernel and configuration of an H100. No GPU is needed to see that."""

import itertools
import json
import re

import pytest

from nibtile.fp4.tiers.hopper import heuristics as hopper_heuristics
from nibtile.gdn.common.heuristics import scan_config
from nibtile.gdn.tiers.hopper.heuristics import backward_schedule, rule_schedule
from nibtile.gdn.tiers.triton.heuristics import backward_config
from nibtile.mla.tiers.triton.heuristics import attention_config
from tests.support.helpers import ROOT, run_python

pytest.importorskip("triton")
from nibtile.audit.sweep.drawing import layers_of
from tests.support.offline import GPUS

H100 = GPUS["sm_90"]


@pytest.fixture(scope="module")
def launches():
    return json.loads(run_python("-m", "tests.support.dry_runs", "kernels").splitlines()[-1])


@pytest.mark.slow
def test_the_table_launches_every_kernel(launches):
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    kernels = set(re.findall(r"\.jit.*\n(?:(?!def ).*\n)*def (\w+_kernel)\(", sources))
    launched = {kernel for row in launches.values() for kernel, _ in row}
    assert kernels ^ launched == {"_scaled_gemm_kernel", "_unpack_kernel"}  # which are for FP4 units


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["gdn.chunk_gated_delta_rule", "gdn.chunk_kda"])
@pytest.mark.parametrize(
    ("row", "argument"),
    [("overlapped, hopper", "counters")]
    + [(f"{split}, {tier}", "maps") for split in ("split", "split backward") for tier in ("hopper", "triton")],
)
def test_the_rules_rows_take_the_schedule_that_they_name(launches, rule, row, argument):
    scans = [given for kernel, given in launches[f"{rule}, {row}"] if "scan" in kernel]
    assert f"has_{argument}" in scans[-1]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
def test_each_layer_of_the_sweep_launches_its_configuration(arch):
    assert int(run_python("-m", "tests.support.dry_runs", "sweep", arch).splitlines()[-1]) > 300


def test_finer_grids_find_no_configuration_that_the_sweep_lacks():
    wanted = []
    for rows, latent, rope, (size, fp8) in itertools.product(
        (16, 32, 64), range(8, 700, 8), range(0, 160, 8), [(2, False), (4, False), (2, True)]
    ):
        if not fp8 or latent % 128 == 0:
            *tiles, warps, stages = vars(attention_config(H100, rows, latent, rope, size, fp8)).items()
            wanted.append(dict(tiles) | {"num_warps": warps[1], "num_stages": stages[1]})
    for *sizes, kda in itertools.product(range(8, 257, 8), range(4, 300, 4), (2, 4), (False, True)):
        for kernel, scan in (
            ("scan_kernel", scan_config(H100, *sizes, kda)),
            ("scans_kernel", backward_config(H100, *sizes).scan),
        ):
            if scan is not None:
                wanted.append({"kernel": kernel, "block_k": scan.block_k, "block_v": scan.block_v, "has_decayed": kda})
    for batch, *sizes, kda in itertools.product(
        (1, 2, 3, 9, 70), (1, 300, 2000, 9000, 70_000), (1, 8, 16, 24, 32, 64), (48, 128), (False, True)
    ):
        call = H100, batch, batch, *sizes[:2], *sizes[1:], 128, kda
        forward = rule_schedule(*call)
        ways = {"has_counters": forward.overlap is not None, "has_maps": forward.may_split}
        for kernel, scan, more in ("scan", forward.scan, ways), ("scans", backward_schedule(*call).scan, {}):
            tiles = {"block_k": scan.block_k, "block_v": scan.block_v, "stages": scan.stages}
            wanted.append({"kernel": f"hopper_{kernel}_kernel", "has_decayed": kda} | tiles | more)
    for *sizes, packed in itertools.product(
        [*range(1, 34), *range(40, 600, 23), 4096],
        (64, 1024, 3072, 4096, 14336, 65536),
        (512, 2048, 7168),
        (True, False),
    ):
        if packed or not hopper_heuristics.one_wave_tiling(H100, 1, *sizes):
            wanted.append(
                hopper_heuristics.gemm_schedule(H100, 1, *sizes, 1, packed).tiling._asdict() | {"packed": packed}
            )
    for sizes in itertools.product((1, 4, 12, 64, 999), (1, 8), (1, 8, 128), (512, 4096, 7168), (256, 2048), (1, 2)):
        for fp8 in (False, True) if sizes[-1] == 1 else (False,):
            block_m = hopper_heuristics.expert_block_m(*sizes[:3], sizes[-1])
            wanted.append(
                hopper_heuristics.expert_schedule(H100, block_m, *sizes, fp8).tiling._asdict() | {"packed": True}
            )

    reached = [each.items() for layer in layers_of(H100, 0) for each in layer.reaches]
    assert [
        each for each in {frozenset(each.items()) for each in wanted} if not any(each <= some for some in reached)
    ] == []
