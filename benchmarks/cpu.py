"""Time and peak memory of single calls on a CPU, at sizes where a dense intermediate would show. Linux only."""

import ctypes
import importlib.metadata
import importlib.util
import multiprocessing
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import RESULTS, among_recorded, write_results
from nibtile import fp4, gdn, mla
from nibtile.bench.timing import Call
from nibtile.runtime import dry_run
from nibtile.runtime.cpu import host


def attention(batch: int, queries: int, heads: int, length: int) -> Call:
    q, cache = (
        torch.randn(*shape, 576, dtype=torch.bfloat16)
        for shape in [(batch, queries, heads), (batch * length // 64, 64)]
    )
    table, lengths = torch.randperm(len(cache)).view(batch, -1), torch.full((batch,), length)
    return partial(
        mla.attention, *q.split([512, 64], -1), *cache.split([512, 64], -1), lengths, scale=0.1, block_table=table
    )


def prefill(queries: int, length: int) -> Call:
    q, cache = torch.randn(1, queries, 16, 192).bfloat16(), torch.randn(1, length, 576).bfloat16()
    tensors = *q.split([128, 64], -1), *cache.split([512, 64], -1), torch.tensor([length])
    return partial(mla.prefill, *tensors, torch.randn(16 * 256, 512).bfloat16() / 22, scale=0.1)


def weight(rows: int) -> fp4.FP4Tensor:
    return fp4.quantize(torch.randn(rows, 16384, dtype=torch.bfloat16), "nvfp4")


def solve() -> Call:
    k = torch.nn.functional.normalize(torch.randn(2, 16384, 32, 128, dtype=torch.bfloat16), dim=-1)
    g = gdn.chunk_local_cumsum(-0.01 * torch.rand(k.shape[:3]), 64)
    return partial(gdn.chunk_gated_delta_rule_fwd_kkt_solve, k, g, torch.rand_like(g))


def delta_rule(tokens: int, heads: int, in_transformers: bool) -> Call:
    """transformers' own form takes no grouped heads."""
    q, k, v = torch.randn(3, 1, tokens, heads, 128, dtype=torch.bfloat16)
    gate, beta = torch.rand(2, 1, tokens, heads)
    operator = gdn.chunk_gated_delta_rule
    if in_transformers:
        operator = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5").torch_chunk_gated_delta_rule
    g = -2 * torch.logspace(-3, 0, heads) * gate
    return partial(operator, q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)


CASES: dict[str, Callable[[], Call]] = {
    "attention: 1 query, 128 heads, 131,072 keys": partial(attention, 1, 1, 128, 2**17),
    "attention: 256 queries, 16 heads, 131,072 keys": partial(attention, 1, 256, 16, 2**17),
    "attention: 128 requests, 16 heads, 1,024 keys": partial(attention, 128, 1, 16, 1024),
    "prefill: 4,096 queries, 16 heads, as many keys": partial(prefill, 4096, 4096),
    "prefill: 256 queries, 16 heads, 131,072 keys": partial(prefill, 256, 2**17),
    "quantize: 7168 x 16384 to NVFP4": lambda: partial(
        fp4.quantize, torch.randn(7168, 16384, dtype=torch.bfloat16), "nvfp4"
    ),
    "linear: 1 row, 7168 x 16384 weight": lambda: partial(fp4.linear, torch.randn(1, 16384).bfloat16(), weight(7168)),
    "linear: 4,096 rows, the same weight": lambda: partial(
        fp4.linear, torch.randn(4096, 16384).bfloat16(), weight(7168)
    ),
    "matmul: 128 rows, the same weight": lambda: partial(fp4.matmul, weight(128), weight(7168)),
    "fused solve: (2, 16384, 32)": solve,
}
for tokens, heads in (8192, 32), (32768, 2):
    CASES[f"chunked rule: {tokens:,} tokens, {heads} heads"] = partial(delta_rule, tokens, heads, False)
    if importlib.util.find_spec("transformers"):
        name = f"the same by transformers {importlib.metadata.version('transformers')}, {heads} heads"
        CASES[name] = partial(delta_rule, tokens, heads, True)


def _resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str) -> dict[str, Any]:
    call = CASES[name]()
    with dry_run.instead_of_launching(print):  # the compiler's time and memory are no call's
        call()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the call could hide in what the set-up freed
    Path("/proc/self/clear_refs").write_text("5")  # restart the peak from the present size
    before, start = _resident_mib("VmRSS"), time.perf_counter()
    call()
    return {
        "group": "memory",
        "case": name,
        "seconds": round(time.perf_counter() - start, 2),
        "extra_mib": round(_resident_mib("VmHWM") - before),
    }


def record(rows: list[dict[str, Any]]) -> None:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    facts = {"cpu": processor[0], "threads": torch.get_num_threads(), "torch": torch.__version__}
    facts |= {"instruction_set": host.instruction_set().name, "llvmlite": importlib.metadata.version("llvmlite")}
    write_results(RESULTS / "cpu.json", facts, among_recorded(RESULTS / "cpu.json", facts, rows))


if __name__ == "__main__":
    rows = []
    # A process a case, so that none reuses memory that another freed.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, CASES):
            print(row, flush=True)
            rows.append(row)
    record(rows)
