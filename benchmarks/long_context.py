"""`generate` on long prompts through a sparse MLA model, beside stock transformers, by docs/models-speed.md."""

import argparse
import importlib.metadata
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import random_models
from benchmarks.generate import NEW_TOKENS, STOCK_TOKENS, UNTIMED, Clock, prompts
from benchmarks.harness import RESULTS, write_results
from benchmarks.models import WORST_LOGIT_ERROR, free_memory
from nibtile import hf
from nibtile.bench.timing import check_error, relative_error
from nibtile.hf.logs import quieten

MODEL, LENGTHS = "DeepSeek-V3.2, three layers", [8192, 32768, 131072]
_SCORES = 2**31  # that stock may hold, where a whole prompt's do not fit
_PATIENCE = 10  # seconds. A call that takes longer is not repeated.


def timed(model: Any, ids: Tensor, count: int, **options: Any) -> tuple[dict[str, float], Any]:
    """The second of two calls."""
    options |= {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(ids)}
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        out = model.generate(ids, max_new_tokens=count, streamer=(clock := Clock()), **options)
        if clock.times[1] - start > _PATIENCE:
            break
    return {
        "prompt_s": round(clock.times[1] - start, 3),
        "step_us": round(1e6 * (clock.times[-1] - clock.times[UNTIMED]) / (count - UNTIMED)),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
    }, out


def stock(model: Any, ids: Tensor) -> tuple[dict[str, Any], Tensor | None]:
    """Its figures and the first token's logits. A prompt that does not fit whole goes in chunks."""
    for chunk in None, _SCORES // (model.config.index_n_heads * ids.shape[1]):
        options = {"prefill_chunk_size": chunk, "output_logits": True, "return_dict_in_generate": True}
        try:
            figures, out = timed(model, ids, STOCK_TOKENS, **options)
        except torch.OutOfMemoryError:
            continue
        return figures | {"chunk": chunk}, out.logits[0]
    return {}, None


@torch.no_grad()
def row_for(model: Any, length: int) -> dict[str, Any]:
    hf.accelerate(model)
    logits = model(ids := prompts(1, length), logits_to_keep=1, use_cache=False).logits[0]
    row = {"group": "sparse", "case": [MODEL, length], **timed(model, ids, NEW_TOKENS)[0]}
    hf.restore(model)
    row["stock"], expected = stock(model, ids)
    if expected is not None:
        row["error"] = error = round(relative_error(logits, expected.double()), 4)
        check_error("nibtile", error, MODEL, (length,), WORST_LOGIT_ERROR)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a sparse MLA model's long prompts. It needs 80 GB on the GPU.")
    parser.add_argument("--out", type=Path, default=RESULTS / "long_context.json", help="the results' file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found")
    quieten(keep_progress=False)
    facts = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    facts |= {name: importlib.metadata.version(name) for name in ("triton", "transformers")}
    model, rows = random_models.on_a_gpu(random_models.config_of(MODEL, None)), []
    for length in LENGTHS:
        rows.append(row_for(model, length))
        print(rows[-1], flush=True)
        write_results(options.out, facts, rows)


if __name__ == "__main__":
    main()
