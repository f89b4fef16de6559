"""One vLLM engine answers a job's rounds of prompts.

python -m tests.vllm.engine JOB.json RESULT.pt
"""

import json
import os
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.attention.ops import cp_common

from nibtile.runtime import plans
from nibtile.runtime.kernels.compiling import observers


def answers(llm, prompts, adapter=None, top=-1):
    """Requests end at different steps, so graphs run padded. Only every other one takes the adapter."""
    settings = [
        SamplingParams(temperature=0, max_tokens=12 + 3 * at, ignore_eos=True, logprobs=top, detokenize=False)
        for at in range(len(prompts))
    ]
    adapters = adapter and [None if at % 2 else LoRARequest("adapter", 1, adapter) for at in range(len(prompts))]
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], settings, lora_request=adapters)
    return [
        {
            "prompt": prompt,
            "cached": result.num_cached_tokens,
            "tokens": list(result.outputs[0].token_ids),
            "logprobs": [{token: each.logprob for token, each in step.items()} for step in result.outputs[0].logprobs],
        }
        for prompt, result in zip(prompts, results, strict=True)
    ]


def main(job, target):
    cp_common.symm_mem_available = False  # which ranks that share a card cannot use
    llm, compiled = LLM(**job["options"]), []
    observers.append(lambda started, finished: compiled.append(started))
    result = {"rounds": [answers(llm, **each) for each in job["rounds"]]}
    if folder := os.environ.get("RELOAD_FROM"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        llm.reset_prefix_cache()
        result["reloaded"] = answers(llm, **job["rounds"][0])
    drafts = {
        each.name: each.value for each in llm.get_metrics() if each.name.endswith(("draft_tokens", "accepted_tokens"))
    }
    called = {key[0].__name__ for key in plans.cache}
    torch.save(result | {"compiled": sum(compiled), "drafts": drafts, "called": called}, target)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
