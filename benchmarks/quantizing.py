"""How long Llama-3.1-8B's shape takes to load by each rule, and to calibrate, by docs/quality.md."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks import random_models
from benchmarks.harness import RESULTS, among_recorded, write_results
from benchmarks.models import free_memory
from nibtile import hf
from nibtile.cli import main as nibtile

MODEL = "Llama-3.1-8B"


def write_model(layers: int, folder: Path, device: str) -> None:
    config = random_models.config_of(MODEL, layers)
    random_models.write_checkpoint(config, folder, device)
    words = tokenizers.models.WordLevel({str(each): each for each in range(config.vocab_size)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def load_seconds(folder: Path, device: str, rule: str | None) -> float:
    free_memory()
    start = time.perf_counter()
    hf.from_pretrained(folder, fp4="nvfp4", rule=rule, device_map=device)
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def loading(folder: Path, device: str, repeats: int) -> dict[str, Any]:
    """Medians, in turns. The first turn compiles, and is left out."""
    turns = [[load_seconds(folder, device, rule) for rule in (None, "nearest")] for _ in range(1 + repeats)]
    print(turns, flush=True)
    default, nearest = (round(statistics.median(each), 2) for each in zip(*turns[1:], strict=True))
    return {"group": "load", "seconds": default, "nearest_seconds": nearest}


def calibrating(folder: Path, out: Path) -> dict[str, Any]:
    """The whole command, with writing the text, compiling and saving."""
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    if nibtile(["quantize", str(folder), str(out), "--calibrate"]):
        raise RuntimeError("the command failed")
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()
    return {"group": "calibrate", "seconds": round(seconds, 1), "peak_gb": round(peak / 1e9, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time loading in NVFP4, and on a GPU calibrating.")
    parser.add_argument("--layers", type=int, default=32, help="cut the model to this many")
    parser.add_argument("--repeats", type=int, default=5, help="of each load")
    parser.add_argument("--out", type=Path, default=RESULTS / "quantizing.json", help="the file to update")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    machine = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU cores"

    def record(row: dict[str, Any]) -> None:
        print(row := row | {"device": machine, "layers": options.layers, "torch": torch.__version__}, flush=True)
        facts = {"model": MODEL}
        write_results(options.out, facts, among_recorded(options.out, facts, [row], ["group", "device"]))

    with tempfile.TemporaryDirectory() as room:
        write_model(options.layers, folder := Path(room), device)
        record(loading(folder, device, options.repeats))
        if device == "cuda":
            with tempfile.TemporaryDirectory() as out:
                record(calibrating(folder, Path(out)))


if __name__ == "__main__":
    main()
