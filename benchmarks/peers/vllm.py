"""vLLM's decode steps on random weights, with its default kernels, compilation and graphs.

Each engine has a process. They start side by side, since that is mostly compiling, and are timed one at a time.
"""

import importlib.metadata
import importlib.util
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import DummyModelLoader

from benchmarks.random_models import config_of, spread

_HAS_FLASHINFER = importlib.util.find_spec("flashinfer") is not None
_FEW, _MANY = 16, 272  # new tokens. The prompts are cached, so the two calls differ by steps alone.
_CACHE_BYTES = {"qwen": 6 * 2**30}  # and 3 GiB for the others
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_SCHEMES = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {
        **{"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "quantization_status": "compressed"},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _NVFP4 | {"dynamic": False}}},
        "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*in_proj_[ab]$"],
    },
}


def version() -> str:
    return importlib.metadata.version("vllm")


class Randomiser:
    """A worker extension, which makes vLLM's worker import this module before it loads a model."""


def _load(loader: Any, model: Any, model_config: Any) -> None:
    """vLLM's own random values are all tiny, scales and norms too, so NVFP4 would overflow and no router choose."""
    for name, parameter in model.named_parameters():
        tensor = parameter.data
        if "global_scale" in name:
            tensor.fill_(16384)  # it divides
        elif tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(torch.empty_like(tensor, dtype=torch.float32).uniform_(64, 120))
        elif tensor.dtype == torch.uint8:
            tensor.random_(*(119, 121) if "scale" in name else (0, 256))
        elif tensor.is_floating_point() and tensor.ndim:
            tensor.normal_(float("norm" in name), spread(name, model_config.hf_config))


DummyModelLoader.load_weights = _load


def _serve(name: str, shape: str, format: str, sizes: list[tuple[int, int]], layers: int | None, pipe: Any) -> None:
    folder, config = Path(tempfile.gettempdir(), f"nibtile-vllm-{name}"), config_of(shape, layers)
    config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__], torch.bfloat16
    config.quantization_config = _SCHEMES[format]
    config.save_pretrained(folder)
    batches = sorted({batch for batch, _ in sizes})
    engine = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        worker_extension_cls=f"{__name__}.Randomiser",
        max_model_len=max(length for _, length in sizes) + 512,
        max_num_seqs=batches[-1],
        cudagraph_capture_sizes=batches,
        kv_cache_memory_bytes=_CACHE_BYTES.get(name, 3 * 2**30),
        gpu_memory_utilization=0.05,  # only checked against what is free
        **({"gdn_prefill_backend": "triton"} if name == "qwen" and not _HAS_FLASHINFER else {}),
    )

    def seconds(prompts: list[Any], count: int) -> float:
        settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        answers = engine.generate(prompts, settings, use_tqdm=False)
        assert {len(each.outputs[0].token_ids) for each in answers} == {count}
        return time.perf_counter() - start

    calls = {
        (name, format, batch, length): [
            {"prompt_token_ids": random.choices(range(100, 30000), k=length)} for _ in range(batch)
        ]
        for batch, length in sizes
    }
    for prompts in calls.values():
        seconds(prompts, _MANY)
        seconds(prompts, _FEW)
    pipe.send("started")
    pipe.recv()
    found = {}
    for case, prompts in calls.items():
        few, many = (min(seconds(prompts, count) for _ in range(3)) for count in (_FEW, _MANY))
        found[case] = round(1e6 * (many - few) / (_MANY - _FEW), 1)
    engine.llm_engine.engine_core.shutdown()
    pipe.send(found)


def start(models: Mapping[str, Any], layers: int | None) -> dict[str, Any]:
    """Gives the pipes of the engines that have started."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = str(int(_HAS_FLASHINFER))
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, model in models.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(name, *model, layers, theirs)).start()
        theirs.close()
    for name, pipe in list(pipes.items()):
        try:
            pipe.recv()
        except EOFError:
            print(f"vLLM did not start for {name}", flush=True)
            del pipes[name]
    return pipes


def time_started(pipes: Mapping[str, Any]) -> dict[tuple[Any, ...], float]:
    """By model, weights, batch and prompt."""
    found = {}
    for pipe in pipes.values():
        pipe.send("go")
        found |= pipe.recv()
    return found
