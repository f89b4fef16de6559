"""How long each operator's first call and first backward take, in a fresh process with an empty Triton cache."""

import argparse
import importlib.metadata
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import RESULTS, write_results
from nibtile.audit.inputs.caches import FULL
from nibtile.audit.trial import Trial
from nibtile.audit.trials import fp4, gdn, mla

_ATTENTION = partial(mla.attention, batch=8, length=4096, widths=FULL)
_LINEAR = partial(fp4.linear, n=4096, k=4096)
_MOE = partial(fp4.moe, tokens=64, experts=32, choices=4, hidden=2048, width=768)
_RULE = partial(gdn.chunked, batch=1, tokens=2048, heads=(16, 32), widths=(128, 128), raw=True)
CASES = {  # at a model's sizes
    "`mla.attention`, 16 heads": partial(_ATTENTION, heads=16),
    "`mla.attention`, 128 heads, sparse on FP8": partial(_ATTENTION, heads=128, fp8=True, topk=2048),
    "`mla.prefill`": partial(mla.prefill, nope=128, value=128, queries=2048, length=2048, heads=16, widths=FULL),
    "`mla.index_topk`": partial(mla.index_topk, length=32768, k=2048, heads=64, dtype=torch.float8_e4m3fn),
    "`mla.append`": partial(mla.append, widths=FULL, fp8=True),
    "`mla.merge`": partial(mla.merge, width=512),
    "`fp4.quantize`": partial(fp4.quantize, m=4096, k=4096),
    "`fp4.linear`, 16 rows": partial(_LINEAR, m=16),
    "`fp4.linear`, 4,096 rows": partial(_LINEAR, m=4096, backward=True),
    "`fp4.matmul`": partial(fp4.matmul, m=128, n=4096, k=4096),
    "`fp4.moe`": partial(_MOE, backward=True),
    "`gdn.chunk_gated_delta_rule`": partial(_RULE, backward=True),
    "`gdn.chunk_gated_delta_rule`, a long sequence on few heads": partial(
        _RULE, tokens=16384, heads=(2, 4), backward=True
    ),
    "`gdn.chunk_kda`": partial(_RULE, heads=(32, 32), kda=True, backward=True),
    "`gdn.fused_recurrent_gated_delta_rule`": partial(gdn.recurrent, tokens=1, heads=(16, 32), widths=(128, 128)),
    "`gdn.chunk_gated_delta_rule_fwd_kkt_solve`": partial(gdn.kkt_solve, tokens=2048, heads=(16, 32), width=128),
    "`gdn.causal_conv1d`": partial(gdn.conv, tokens=2048, channels=8192, backward=True),
    "`gdn.gated_rms_norm`": partial(gdn.norm, rows=2048, backward=True),
}


def seconds_of(trial: Trial) -> float:
    run = trial.runner()
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(case: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        make, device = CASES[case], torch.device("cuda")
        trial = make(device)
        forward = make(device, backward=False) if trial.is_backward else trial
        row = {"case": case, "seconds": round(seconds_of(forward), 1)}
        if trial.is_backward:  # torch's own first backward imports and loads much
            (leaf := torch.ones(8, 8, device=device, requires_grad=True)).mm(leaf).backward(leaf)
            row["backward_seconds"] = round(seconds_of(trial), 1)
        return row | {"second_call_seconds": round(seconds_of(trial), 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="cases at a time; each should have about three cores")
    parser.add_argument("--out", type=Path, default=RESULTS / "first_call.json", help="the results' file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=1) as pool:
        rows = pool.map(measure, CASES, chunksize=1)
    print(*rows, sep="\n")
    facts = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cores": os.cpu_count()}
    write_results(options.out, facts | {"triton": importlib.metadata.version("triton"), "jobs": options.jobs}, rows)


if __name__ == "__main__":
    main()
