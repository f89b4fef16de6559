"""A real model on a CPU: what each format and rule costs in quality."""

import json
import platform
import tempfile
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.harness import RESULTS, among_recorded, write_results
from nibtile import hf
from nibtile.checkpoint.hub import locate
from nibtile.fp4.formats import RULES
from nibtile.hf.fp4 import quality
from nibtile.hf.fp4.source import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 16384


def main() -> None:
    folder = locate(MODEL)
    with tempfile.TemporaryDirectory() as room:  # the language reference, which comes with Python
        (text := Path(room, "text")).write_text("\n".join(topics.values()), encoding="utf-8")
        tokens = quality.read_tokens(text, load_tokenizer(folder, False), TOKENS)
    original, rows = hf.from_pretrained(folder), []
    machine = {"threads": torch.get_num_threads(), "torch": torch.__version__, "python": platform.python_version()}
    recipes = [(None, None, None), *((format, rule, None) for format, rules in RULES.items() for rule in rules)]
    for format, rule, activations in *recipes, *((format, rules[0], "fp8") for format, rules in RULES.items()):
        model = hf.from_pretrained(folder, fp4=format, rule=rule, activations=activations)
        row = {"group": "small", "side": format or "bf16", "route": rule or "", "model": MODEL, "cpu": machine}
        row["activations"] = activations or "bf16"
        row["megabytes"] = round(model.get_memory_footprint() / 1e6, 1)
        row |= {key: round(value, 4) for key, value in asdict(quality.compare(original, model, tokens, [])).items()}
        print(row, flush=True)
        rows.append(row)
    path = RESULTS / "models.json"
    facts = json.loads(path.read_text(encoding="utf-8"))
    del facts["rows"]
    write_results(path, facts, among_recorded(path, facts, rows))


if __name__ == "__main__":
    main()
