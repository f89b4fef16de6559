"""Rewrite the tables of the README and the docs from `results/*.json`.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a key of `SPECIAL` or `family.group`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

ROOT = Path(__file__).parents[1]
_DOCS = "performance", "design/fp4-hopper", "models-speed", "quality", "cpu", "vllm"
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in _DOCS)]
PEER_NAMES = {
    "copy": "device copy",
    "cublas_bf16": "cuBLAS bf16",
    "cudnn": "cuDNN",
    "deep_gemm": "DeepGEMM and the fastest top k",
    "expand_sdpa": "expanding for cuDNN",
    "fla": "flash-linear-attention",
    "fla_fused": "flash-linear-attention, fused",
    "fla_unfused": "flash-linear-attention, unfused",
    "flash_attention_3": "FlashAttention-3",
    "flashinfer": "FlashInfer",
    "flashkda": "FlashKDA",
    "flashmla": "FlashMLA",
    "flashqla": "FlashQLA",
    "flashqla_ungated": "FlashQLA, no gate",
    "grouped_mm_bf16": "grouped bf16 GEMM",
    "humming": "Humming",
    "humming_fp8": "Humming, FP8",
    "marlin": "Marlin",
    "nibtile_0.1.0": "nibtile 0.1.0",
    "nibtile_16_bit": "nibtile, bf16 activations",
    "nibtile_bf16": "nibtile, bf16 cache",
    "nibtile_dense": "nibtile, bf16 experts",
    "nibtile_triton": "nibtile, `triton` tier",
    "nibtile_unfused": "nibtile, unfused",
}
CPU_NAMES = {
    "smollm2-135m": "SmolLM2-135M",
    "llama-3.2-1b": "Llama-3.2-1B's shape",
    "qwen": "four Qwen3.5 layers of width 2,048",
    "deepseek": "four layers of DeepSeek-V2-Lite",
    "nvfp4": "NVFP4",
    "nvfp4-all": "NVFP4 with the output layer",
    "bf16": "transformers in bf16",
    "float32": "in float32",
    "stock": "transformers",
    "llama_cpp": "llama.cpp in Q4_0",
}
MODEL_NAMES = {
    "llama": "Llama-3.1-8B",
    "deepseek": "DeepSeek-V2-Lite",
    "gpt-oss": "gpt-oss-20b",
    "qwen": "Qwen3.5-9B",
    "kimi": "eight layers of Kimi-Linear",
    "phi": "Phi-3-mini, captured",
    "starcoder": "StarCoder2-3B, captured",
}
WEIGHTS = {"bf16": "bf16", "nvfp4": "NVFP4", "mxfp4": "MXFP4"}
REAL_MODELS = {"smollm2-135m": "SmolLM2-135M", "smollm2-360m": "SmolLM2-360M", "granite-1b": "granite-3.1-1b-a400m"}
TEXTS = {"": "Python's language reference", "literature_": "literature"}  # by their keys' prefix
MLA_PEERS = ["flashmla", "flash_attention_3", "flashinfer"]
HEADLINES = [
    ("Gated delta rule, prefill", "gdn.forward", ["flashqla", "fla"]),
    ("Gated delta rule, forward and backward", "gdn.training", ["fla"]),
    ("Gated delta rule, forward and backward", "gdn.training", ["flashqla"]),
    ("Gated delta rule, decode", "gdn.decode", ["fla"]),
    ("Gated delta rule, fused solve", "gdn.solve", ["fla_fused"]),
    ("KDA, prefill with bounded gates", "gdn.kda_bounded", ["flashkda"]),
    ("KDA, prefill with any gates", "gdn.kda_forward", ["fla"]),
    ("KDA, forward and backward", "gdn.kda_training", ["fla"]),
    ("KDA, decode", "gdn.kda_decode", ["fla"]),
    ("FP4 `linear`, 1 and 16 rows", "fp4.decode", ["cublas_bf16"]),
    ("FP4 `linear`, 1 and 16 rows", "fp4.decode", ["humming"]),
    ("FP4 `linear`, 64 and 256 rows", "fp4.batch", ["humming", "cublas_bf16"]),
    ("FP4 `linear`, 4,096 rows", "fp4.prefill", ["humming"]),
    ("FP4 `moe`, 1 to 64 tokens", "fp4.moe", ["humming"]),
    ("FP4 `moe`, 2,048 tokens", "fp4.moe_prefill", ["humming"]),
    ("MLA decode, 16 heads", "mla.few_heads", MLA_PEERS),
    ("MLA decode, 128 heads", "mla.many_heads", MLA_PEERS),
    ("MLA decode, ragged batches", "mla.ragged", MLA_PEERS),
    ("MLA decode, FP8 cache and top 2,048", "mla.sparse", ["flashmla"]),
    ("MLA prefill", "mla.prefill", ["flash_attention_3", "expand_sdpa"]),
    ("MLA prefill, top 2,048", "mla.sparse_prefill", ["flashmla"]),
    ("MLA indexer, decode", "mla.index_decode", ["deep_gemm"]),
    ("MLA indexer, prompts", "mla.index_prefill", ["deep_gemm"]),
]
HOST_TIMES = {
    "chunked gated delta rule": "gdn.forward",
    "recurrent gated delta rule": "gdn.decode",
    "chunked KDA": "gdn.kda_forward",
    "fused solve": "gdn.solve",
    "convolution": "gdn.conv",
    "gated norm": "gdn.norm",
    "`linear`": "fp4.decode",
    "`moe`": "fp4.moe",
    "MLA decode": "mla.few_heads",
    "MLA prefill": "mla.prefill",
    "`append`": "mla.append",
}


def results(family: str) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks" / "results" / f"{family}.json").read_text(encoding="utf-8"))


def rows_of(name: str) -> list[dict[str, Any]]:
    family, group = name.split(".")
    return [row for row in results(family)["rows"] if row["group"] == group]


def speedup(rows: Iterable[dict[str, Any]], peers: Sequence[str]) -> str:
    """The geometric mean of the fastest peer's time over ours."""
    return f"{geometric_mean(min(row['peers'][peer] for peer in peers) / row['us'] for row in rows):.2f}x"


def markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in [header, ["---"] * len(header), *lines])


def group_table(name: str) -> str:
    rows = rows_of(name)
    peers = [peer for peer in rows[0]["peers"] if all(peer in row["peers"] for row in rows)]
    lines = [
        [tuple(row["case"]), f"{row['error']:.0e}", *(f"{us:.1f}" for us in [row["us"], *map(row["peers"].get, peers)])]
        for row in rows
    ]
    if peers:
        lines.append(["nibtile's speed", "", "", *(f"**{speedup(rows, [peer])}**" for peer in peers)])
    return markdown(["case", "error", "nibtile", *map(PEER_NAMES.__getitem__, peers)], lines)


def headlines() -> list[tuple[str, str, str]]:
    def against(peers: Sequence[str]) -> str:
        return ("the fastest of " if len(peers) > 1 else "") + ", ".join(map(PEER_NAMES.__getitem__, peers))

    return [(title, against(peers), speedup(rows_of(name), peers)) for title, name, peers in HEADLINES]


def first_call_table() -> str:
    def line(row: dict[str, Any]) -> list[object]:
        forward, backward = row["seconds"], row.get("backward_seconds")
        return [row["case"], forward, *(["", ""] if backward is None else [backward, f"{forward + backward:.1f}"])]

    return markdown(["operator", "first call", "first backward", "both"], map(line, results("first_call")["rows"]))


def host_table() -> str:
    lines = []
    for title, name in HOST_TIMES.items():
        rows = rows_of(name)
        peers = (
            f"{PEER_NAMES[peer]}: {median(row['peer_host_us'][peer] for row in rows):.0f}" for peer in rows[0]["peers"]
        )
        lines.append((title, f"{median(row['host_us'] for row in rows):.0f}", "; ".join(peers)))
    return markdown(["operator", "nibtile", "peers"], lines)


def machine_table() -> str:
    on_gpu = "gdn", "mla", "fp4", "fp4_sweep", "ampere", "generate", "vllm", "models", "long_context", "first_call"
    lines = [(f"`{name}`", *map(results(name).get, ["gpu", "torch", "triton"])) for name in on_gpu]
    return markdown(["results", "device", "torch", "Triton"], lines)


def cpu_table() -> str:
    lines = [(row["case"], row["seconds"], row["extra_mib"]) for row in rows_of("cpu.memory")]
    return markdown(["case", "seconds", "MiB beyond the inputs"], lines)


def cpu_linear_table() -> str:
    def line(row: dict[str, Any]) -> list[object]:
        times = (f"{each / 1000:,.2f}" for each in (row["us"], *row["peers"].values()))
        return [" x ".join(map(str, row["case"])), *times, speedup([row], list(row["peers"]))]

    rows = sorted(rows_of("cpu.linear"), key=lambda row: row["case"][0])
    return markdown(["M x N x K", "NVFP4", "torch in bf16", "in float32", "against the faster"], map(line, rows))


def cpu_models_table(group: str) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        peers = "; ".join(f"{CPU_NAMES[name]}: {1e6 / us:.1f}" for name, us in row["peers"].items())
        model, weights = row["case"]
        title = f"{CPU_NAMES[model]}, {'bf16' if weights == 'bf16' else CPU_NAMES[weights]}"
        return [title, f"{1e6 / row['us']:.1f}", peers, speedup([row], list(row["peers"]))]

    return markdown(["model", "tokens/s", "peers' tokens/s", "against the fastest"], map(line, rows_of(f"cpu.{group}")))


def sweep_table() -> str:
    peers, lines = ["humming", "cublas_bf16"], []
    for first, last in (1, 16), (17, 64), (65, 256), (257, 1024), (1025, 8192):
        rows = [row for row in results("fp4_sweep")["rows"] if first <= row["case"][0] <= last]
        worst = (min(row["peers"][peer] / row["us"] for row in rows) for peer in peers)
        cells = (f"{speedup(rows, [peer])} ({least:.2f}x)" for peer, least in zip(peers, worst, strict=True))
        lines.append((f"{first:,} to {last:,}", *cells))
    return markdown(["rows", *(f"against {PEER_NAMES[peer]}" for peer in peers)], lines)


def large_prefill_table() -> str:
    rows = rows_of("mla.mixed") + rows_of("mla.long_prefill")
    lines = [
        (tuple(row["case"]), f"{row['error']:.0e}", f"{row['us'] / 1000:.1f}", f"{row['workspace_mib']:.0f}")
        for row in rows
    ]
    return markdown(["case", "error", "milliseconds", "workspace, MiB"], lines)


def peak_table(name: str) -> str:
    rows = rows_of(name)
    sides = list(rows[0]["peak_mib"])
    lines = [(tuple(row["case"]), *(f"{row['peak_mib'][side]:,.0f}" for side in sides)) for row in rows]
    return markdown(["case", *(PEER_NAMES.get(side, side) for side in sides)], lines)


def errors_table(name: str) -> str:
    (row,) = rows_of(name)
    errors = {"nibtile": row["error"]} | {PEER_NAMES[peer]: error for peer, error in row["peer_errors"].items()}
    return markdown(list(errors), [[f"{error:.1e}" for error in errors.values()]])


def _speeds(row: dict[str, Any]) -> list[str]:
    """nibtile's, vLLM's and transformers'."""
    times = row["us"], *map(row["peers"].get, ["vllm", "stock"])
    return ["" if us is None else f"{1e6 * row['case'][2] / us:,.0f}" for us in times]


def decode_table() -> str:
    def line(row: dict[str, Any]) -> list[object]:
        model, weights, batch, prompt = row["case"]
        how = {"decode": "", "sampling": ", sampling", "lora": " with LoRA"}[row["group"]]
        checks = f"{row['peak_gb']:.1f}", f"{row['error']:.3f}" if "error" in row else ""
        return [MODEL_NAMES[model], WEIGHTS[weights] + how, batch, f"{prompt:,}", *_speeds(row), *checks]

    sides = "nibtile", f"vLLM {results('generate')['peers']['vllm']}", "transformers in bf16"
    header = ["model's shape", "weights", "batch", "prompt", *sides, "peak GB", "shortfall"]
    return markdown(header, (line(row) for row in results("generate")["rows"] if "first" not in row["group"]))


def decode_headline_table() -> str:
    rows = {tuple(row["case"]): row for row in rows_of("generate.decode") if "vllm" in row["peers"]}
    lines = [
        (f"{MODEL_NAMES[model]} in {WEIGHTS[weights]}", *_speeds(row), *_speeds(rows[model, weights, 16, 512])[:2])
        for (model, weights, *size), row in rows.items()
        if size == [1, 512]
    ]
    return markdown(
        ["model's shape", "nibtile", "vLLM", "transformers in bf16", "nibtile, batch 16", "vLLM, batch 16"], lines
    )


def gains_table() -> str:
    def line(where: str, name: str, case: list[object], peer: str, before: str) -> list[str]:
        (row,) = (each for each in rows_of(name) if each["case"] == case)
        speeds = f"{1e6 / row['peers'][peer]:.0f} in {before}", f"**{1e6 / row['us']:.0f}** in NVFP4"
        return [where, (CPU_NAMES | MODEL_NAMES)[str(case[0])], *speeds]

    lines = [
        line("plain `generate` on an H100", "generate.decode", ["llama", "nvfp4", 1, 512], "stock", "bf16"),
        line("vLLM on an H100", "vllm.decode", ["llama", "nvfp4", 1, 512], "vllm", "NVFP4"),
        line("plain `generate` on two CPU cores", "cpu.generate", ["smollm2-135m", "nvfp4"], "bf16", "bf16"),
    ]
    return markdown(["decode at batch 1, tokens/s", "model's shape", "without nibtile", "with it"], lines)


def first_token_table() -> str:
    lines = []
    for model, title in MODEL_NAMES.items():
        rows = {row["case"][1] == "bf16": row for row in rows_of("generate.first_token") if row["model"] == model}
        times = rows[False]["us"], rows.get(True, {}).get("us"), rows[False]["peers"]["stock"]
        lines.append((title, *("" if us is None else f"{us / 1000:.0f}" for us in times)))
    return markdown(["first token after 512, ms", "FP4", "bf16", "transformers in bf16"], lines)


def first_generate_table() -> str:
    names = {"nibtile": "nibtile in NVFP4", "stock": "transformers in bf16"}
    lines = [
        (names[row["side"]], *(f"{each:.1f}" for each in row["seconds"])) for row in results("first_generate")["rows"]
    ]
    return markdown(["a process's first call, extra seconds", "least", "median", "most"], lines)


def _served(row: dict[str, Any]) -> str:
    names = MODEL_NAMES | dict.fromkeys(["v3.2", "v3.2-fp8"], "three layers of DeepSeek-V3.2")
    return f"{names[row['model']]} in {WEIGHTS[row['case'][1]]}" + ", FP8 cache" * row["model"].endswith("-fp8")


def vllm_decode_table() -> str:
    def line(row: dict[str, Any]) -> list[object]:
        batch, prompt = row["case"][2:]
        return [_served(row), batch, f"{prompt:,}", *_speeds(row)[:2], speedup([row], ["vllm"]), f"{row['error']:.3f}"]

    header = ["decode, tokens/s", "batch", "prompt", "with the plugin", "without", "speed", "shortfall"]
    return markdown(header, map(line, rows_of("vllm.decode")))


def _by_model(rows: Iterable[dict[str, Any]], cell: Callable[[dict[str, Any]], str]) -> list[list[str]]:
    return [[title, *map(cell, own)] for title, own in groupby(rows, _served)]


def vllm_headline_table() -> str:
    rows = (row for row in rows_of("vllm.decode") if row["case"][3] == 512)
    return markdown(["model's shape", "batch 1", "16", "128"], _by_model(rows, lambda row: speedup([row], ["vllm"])))


def vllm_first_token_table() -> str:
    def cell(row: dict[str, Any]) -> str:
        return f"{row['us'] / 1000:.1f} / {row['peers']['vllm'] / 1000:.1f}"

    header = ["first token, ms", "after 512", "2,048", "8,192"]
    return markdown(header, _by_model(rows_of("vllm.first_token"), cell))


def vllm_footprint_table() -> str:
    columns = {"start_s": "start-up, s", "weights_gb": "weights, GB", "peak_gb": "peak, GB"}
    lines = (
        [_served(row), *(f"{row[name]} / {row['plain'][name]}" for name in columns)]
        for row in rows_of("vllm.footprint")
    )
    return markdown(["model's shape", *columns.values()], lines)


def _speed_and_memory(row: dict[str, Any]) -> list[str]:
    return [
        f"{row['tokens_per_second']:,.0f}",
        f"{row['peak_gb']:.1f}",
        f"{row['reserved_gb']:.1f}",
        f"{row['error']:.3f}",
    ]


def prefill_table() -> str:
    lines = [(row["side"], row["route"], *_speed_and_memory(row)) for row in rows_of("models.delta")]
    return markdown(["layers", "run", "tokens/s", "peak GB", "reserved GB", "logits' error"], lines)


def long_context_table() -> str:
    def line(row: dict[str, Any]) -> list[object]:
        sides, chunk = (row, row["stock"]), row["stock"]["chunk"]
        cells = [
            " / ".join(format(each[name] * unit, style) for each in sides)
            for name, unit, style in [("prompt_s", 1, ".2f"), ("step_us", 1e-3, ".2f"), ("peak_gb", 1, ".0f")]
        ]
        return [f"{row['case'][1]:,}", *cells, f"{chunk:,}" if chunk else "none", f"{row['error']:.3f}"]

    header = ["prompt", "first token, s", "step, ms", "peak GB", "transformers' chunks", "logits' error"]
    return markdown(header, map(line, rows_of("long_context.sparse")))


def quality_rows(model: str) -> list[dict[str, Any]]:
    """The best first."""
    return sorted((row for row in rows_of("quality.kl") if row["case"][0] == model), key=itemgetter("kl_divergence"))


def quantiser_of(row: dict[str, Any]) -> str:
    """Only a peer's row has a version."""
    method = row["case"][2].removesuffix(", MXFP4")
    is_rule = method.isalpha() and method not in ("default", "calibrated")
    return method if "version" in row else f"nibtile, {f'`{method}`' if is_rule else method}"


def quality_table(model: str) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        divergences = (f"{row[f'{text}kl_divergence']:.3f}" for text in TEXTS)
        closeness = f"{row['perplexity']:.2f}", f"{row['same_top_token']:.0%}"
        return [quantiser_of(row), row["case"][1].upper(), f"{row['bits']:.3g}", *divergences, *closeness]

    header = ["quantiser", "format", "bits", "KL, Python", "KL, literature", "perplexity", "same likeliest token"]
    return markdown(header, map(line, quality_rows(model)))


def calibration_table() -> str:
    rows, lines = {tuple(row["case"]): row for row in rows_of("quality.kl")}, []
    for (model, title), format in product(REAL_MODELS.items(), ["nvfp4", "mxfp4"]):
        plain, fitted = (rows[model, format, each] for each in ("default", "calibrated"))
        gains = (f"{plain[f'{text}kl_divergence']:.3f} to {fitted[f'{text}kl_divergence']:.3f}" for text in TEXTS)
        worst = max(fitted[f"{text}worst_layer"] for text in TEXTS)
        lines.append([title, WEIGHTS[format], *gains, f"{worst:.3f}", f"{fitted['seconds']:.0f}", fitted["device"]])
    return markdown(["model", "format", "KL, Python", "KL, literature", "worst layer", "seconds", "on"], lines)


def loading_table() -> str:
    def line(row: dict[str, Any]) -> list[object]:
        ours, nearest = row["seconds"], row["nearest_seconds"]
        return [row["device"], row["layers"], f"{ours:.1f}", f"{nearest:.1f}", f"{ours / nearest:.2f}x"]

    return markdown(["loading, s", "layers", "`search`", "`nearest`", "ratio"], map(line, rows_of("quantizing.load")))


def calibrating_table() -> str:
    lines = [
        (row["device"], row["layers"], f"{row['seconds']:.0f}", row["peak_gb"])
        for row in rows_of("quantizing.calibrate")
    ]
    return markdown(["calibrating", "layers", "seconds", "peak GB"], lines)


SPECIAL: dict[str, Callable[[], str]] = {
    "gains": gains_table,
    "decode": decode_table,
    "decode_headline": decode_headline_table,
    "first_token": first_token_table,
    "first_generate": first_generate_table,
    "vllm_decode": vllm_decode_table,
    "vllm_headline": vllm_headline_table,
    "vllm_first_token": vllm_first_token_table,
    "vllm_footprint": vllm_footprint_table,
    "prefill": prefill_table,
    "long_context": long_context_table,
    "quality": partial(quality_table, "smollm2-135m"),
    "calibration": calibration_table,
    "loading": loading_table,
    "calibrating": calibrating_table,
    "rule_errors": partial(errors_table, "gdn.correlated"),
    "gradient_errors": partial(errors_table, "gdn.training_correlated"),
    "training_memory": partial(peak_table, "gdn.training"),
    "large_prefill": large_prefill_table,
    "headline": lambda: markdown(["operator", "against", "nibtile's speed"], headlines()),
    "first_call": first_call_table,
    "host": host_table,
    "machines": machine_table,
    "cpu": cpu_table,
    "cpu_linear": cpu_linear_table,
    "cpu_decode": partial(cpu_models_table, "generate"),
    "cpu_prompt": partial(cpu_models_table, "prompt"),
    "sweep": sweep_table,
}


def with_current_tables(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- table: {name} -->\n{SPECIAL[name]() if name in SPECIAL else group_table(name)}\n<!-- end -->"

    return re.sub(r"<!-- table: (\S+) -->.*?<!-- end -->", table, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
