"""Real models in FP4: how far their predictions move, beside other quantisers', by docs/quality.md."""

import argparse
import importlib.metadata
import math
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import RESULTS, among_recorded, write_results
from benchmarks.peers import quality as peers
from nibtile import hf
from nibtile.checkpoint.hub import locate
from nibtile.fp4.formats import BLOCK_SIZES, MODEL_RULES, RULES
from nibtile.hf.calibration.writing import write_rows
from nibtile.hf.fp4 import quality
from nibtile.hf.fp4.plan import make_plan
from nibtile.hf.fp4.recipe import check_recipe
from nibtile.hf.fp4.source import load_tokenizer, open_source
from nibtile.hf.generation.text import plain_tokens

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
LITERATURE = Path("/usr/share/games/fortunes/literature")  # from Debian's `fortunes`
TOKENS, LAYER_TOKENS = 16384, 4096
PEER_ROWS, PEER_WINDOW = 1024, 256
OURS: dict[tuple[str, str], dict[str, Any]] = {
    (format, method): options
    for format, rules in RULES.items()
    for method, options in {
        "default": {},
        "calibrated": {"calibration": True},
        "FP8 activations": {"activations": "fp8"},
        **{rule: {"rule": rule} for rule in rules if rule != MODEL_RULES[format]},
    }.items()
} | {("nvfp4", "calibrated, NVFP4 activations"): {"calibration": True, "activations": "nvfp4"}}
CASES = [*OURS, *((each[1], method) for method, each in peers.METHODS.items())]


@torch.no_grad()
def worst_layer(original: Any, model: Any, plain: Any, tokens: Tensor) -> float:
    """The largest ratio of a layer's output error to that in `plain`, on the original model's inputs."""
    sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, 2))

    def add(name: str, _: Any, inputs: tuple[Any, ...], exact: Tensor) -> None:
        misses = (each.get_submodule(name)(*inputs).float() - exact for each in (model, plain))
        sums[name] += torch.stack([each.square().sum() for each in misses]).cpu()

    hooks = [
        original.get_submodule(name).register_forward_hook(partial(add, name)) for name in model.fp4_report.changed
    ]
    for ids in tokens.to(original.device).split(quality.WINDOW):
        original(ids[None], use_cache=False, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return math.sqrt(max(ours / theirs for ours, theirs in sums.values()))


class Judge:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device, self.tokenizer = folder, device, load_tokenizer(folder, False)
        texts = {"": "\n".join(topics.values()), "literature_": LITERATURE.read_text(encoding="utf-8")}
        self.texts = {name: torch.tensor(plain_tokens(self.tokenizer, text)[:TOKENS]) for name, text in texts.items()}
        self.load = partial(hf.from_pretrained, device_map=device, accelerate=False)
        self.original = self.load(folder)

    def closeness(self, model: Any) -> dict[str, float]:
        found = {name: quality.compare(self.original, model, tokens, []) for name, tokens in self.texts.items()}
        return {name + key: round(value, 4) for name, each in found.items() for key, value in vars(each).items()}

    def ours(self, format: str, method: str) -> dict[str, Any]:
        start = time.perf_counter()
        model = self.load(self.folder, fp4=format, **OURS[format, method])
        row = {"bits": 4 + 8 / BLOCK_SIZES[format], "seconds": round(time.perf_counter() - start, 1)}
        if method == "calibrated":
            plain = self.load(self.folder, fp4=format)
            for name, tokens in self.texts.items():
                row[f"{name}worst_layer"] = round(worst_layer(self.original, model, plain, tokens[:LAYER_TOKENS]), 3)
        return row | self.closeness(model)

    def peer(self, method: str, python: str, rows: Path) -> dict[str, Any]:
        package, format, bits, _ = peers.METHODS[method]
        if format != "nf4" and not rows.exists():
            plan = make_plan(open_source(self.folder, {}), check_recipe("nvfp4", None, None, (), ()))
            torch.save(write_rows(plan, self.tokenizer, PEER_ROWS, PEER_WINDOW, 0, self.device), rows)
        asked = [python, "-c", f"import importlib.metadata as m; print(m.version({package!r}))"]
        row = {"bits": bits, "version": subprocess.check_output(asked, text=True).strip()}
        with tempfile.TemporaryDirectory() as out:
            subprocess.run([python, "-P", peers.__file__, method, self.folder, rows, out], check=True)
            return row | self.closeness(self.load(out))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure FP4 models' quality, on the GPU if there is one.")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--folder", help="where that model is, if it is not to come from the hub")
    parser.add_argument("--format", action="append", help="only this format")
    parser.add_argument("--method", action="append", choices={each[1] for each in CASES}, help="only this method")
    parser.add_argument("--peers", metavar="PYTHON", help="measure the peers too, which this interpreter has")
    parser.add_argument("--rows", type=Path, default=Path("build/rows.pt"), help="their tokens, written if absent")
    parser.add_argument("--out", type=Path, default=RESULTS / "quality.json", help="the file whose rows are replaced")
    options = parser.parse_args()
    options.method = options.method or [method for _, method in CASES]
    options.rows.parent.mkdir(exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    judge = Judge(locate(options.folder or MODELS[options.model]), device)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU cores"
    facts = {"transformers": importlib.metadata.version("transformers")}
    for format, method in CASES:
        is_ours = (format, method) in OURS
        if (is_ours or options.peers) and format in (options.format or [format]) and method in options.method:
            row = {"group": "kl", "case": [options.model, format, method], "device": machine}
            row |= judge.ours(format, method) if is_ours else judge.peer(method, options.peers, options.rows)
            print(row, flush=True)
            write_results(options.out, facts, among_recorded(options.out, facts, [row], ["case"]))


if __name__ == "__main__":
    main()
