"""vLLM on random weights, with its default kernels, compilation and graphs, or with nibtile's plugin.

Each engine has a process. They start side by side, since that is mostly compiling, and are timed one at a time.
"""

import importlib.metadata
import importlib.util
import logging
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
import zlib
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import DummyModelLoader

from benchmarks.random_models import config_of, spread
from nibtile.vllm import logger

_FEW, _MANY, _REPEATS = 16, 272, 2  # new tokens. The prompts are cached, so the two calls differ by steps alone.
_FIRST_TOKENS, _LONGEST_GRAPH = 7, 512
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_SCHEMES = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {
        **{"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "quantization_status": "compressed"},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _NVFP4 | {"dynamic": False}}},
        "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*in_proj_[ab]$"],
    },
}
_PLUGINS_LOG: list[str] = []


def _keep(record: logging.LogRecord) -> bool:
    _PLUGINS_LOG.append(record.getMessage())
    return True


logger.addFilter(_keep)  # vLLM would remove a handler as it sets up its logging


def version() -> str:
    return importlib.metadata.version("vllm")


class Extension:
    """Of vLLM's worker, which so imports this module before it loads a model."""

    def gigabytes(self: Any) -> tuple[float, float]:
        """The weights', and the most that torch has held since the start."""
        return self.model_runner.model_memory_usage / 1e9, torch.cuda.max_memory_allocated() / 1e9

    def plugins_log(self) -> str:
        return " ".join(_PLUGINS_LOG)

    def start_trace(self) -> None:
        self.trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.trace.start()

    def end_trace(self) -> dict[str, list[float]]:
        """Under PDL kernels overlap, so each is given the time from the end of the one before it to its own."""
        self.trace.stop()
        kernels = [each for each in self.trace.events() if each.device_type == torch.autograd.DeviceType.CUDA]
        ends, found = sorted((each.time_range.end, each.name) for each in kernels), defaultdict(list)
        for (before, _), (end, name) in pairwise(ends):
            found[name].append(end - before)
        return dict(found)


def _load(loader: Any, model: Any, model_config: Any) -> None:
    """vLLM's own random values are all tiny, scales and norms too, so NVFP4 would overflow and no router choose."""
    for name, parameter in model.named_parameters():
        tensor = parameter.data
        torch.manual_seed(zlib.crc32(name.encode()))
        if "global_scale" in name:
            tensor.fill_(16384)  # it divides
        elif tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(torch.empty_like(tensor, dtype=torch.float32).uniform_(64, 120))
        elif tensor.dtype == torch.uint8:
            tensor.random_(*(119, 121) if "scale" in name else (0, 256))
        elif tensor.is_floating_point() and tensor.ndim:
            tensor.normal_(float("norm" in name), spread(name, model_config.hf_config))


DummyModelLoader.load_weights = _load


def _prompts(batch: int, length: int, seed: int = 0) -> list[list[int]]:
    generator = random.Random(f"{batch} {length} {seed}")
    return [generator.choices(range(100, 30000), k=length) for _ in range(batch)]


class _Served:
    """In the engine's own process."""

    def __init__(
        self,
        shape: str,
        format: str,
        batches: list[int],
        longest: int,
        cache_gib: int,
        layers: int | None,
        cache_dtype: str = "auto",
    ) -> None:
        folder = Path(tempfile.gettempdir(), f"nibtile-vllm-{shape}-{os.environ['NIBTILE_VLLM']}")
        config, start = config_of(shape, layers), time.perf_counter()
        config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__], torch.bfloat16
        if format != "bf16":
            config.quantization_config = _SCHEMES[format]
        config.save_pretrained(folder)
        lacks_flashinfer = shape.startswith("Qwen") and importlib.util.find_spec("flashinfer") is None
        self._llm = LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            worker_extension_cls=f"{__name__}.Extension",
            max_model_len=longest + 512,
            max_num_seqs=max(batches),
            max_logprobs=-1,
            cudagraph_capture_sizes=[*batches, _LONGEST_GRAPH],
            kv_cache_memory_bytes=cache_gib * 2**30,
            kv_cache_dtype=cache_dtype,
            gpu_memory_utilization=0.05,  # only checked against what is free
            **({"gdn_prefill_backend": "triton"} if lacks_flashinfer else {}),
        )
        self._seconds, self._cache_gb = time.perf_counter() - start, cache_gib * 2**30 / 1e9
        log = self._llm.collective_rpc("plugins_log")[0]
        if os.environ["NIBTILE_VLLM"] == "1" and (not re.search(r"runs \d", log) or "a backend is named" in log):
            raise RuntimeError(f"this would time vLLM's kernels as the plugin's: {log or 'it did not load'}")

    def _generate(self, prompts: list[list[int]], count: int, **options: Any) -> tuple[float, Any]:
        settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **options)
        start = time.perf_counter()
        answers = self._llm.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
        assert {len(each.outputs[0].token_ids) for each in answers} == {count}
        return time.perf_counter() - start, answers[-1]

    def warm(self, batch: int, length: int) -> None:
        for _ in range(2):
            self._generate(_prompts(batch, length), _FEW)

    def step(self, batch: int, length: int) -> tuple[float, list[int], list[int]]:
        """In microseconds, with the last request's prompt and tokens."""
        prompts = _prompts(batch, length)
        self._generate(prompts, 1)
        few, many = ([self._generate(prompts, count) for _ in range(_REPEATS)] for count in (_FEW, _MANY))
        seconds = min(each for each, _ in many) - min(each for each, _ in few)
        return round(1e6 * seconds / (_MANY - _FEW), 1), prompts[-1], list(many[0][1].outputs[0].token_ids)

    def first_token(self, batch: int, length: int) -> tuple[float, list[int], list[int]]:
        """Each prompt is new, and so is its length."""
        prompts = [_prompts(batch, length - at, seed=1) for at in range(_FIRST_TOKENS)]
        micros = round(1e6 * statistics.median(self._generate(each, 1)[0] for each in prompts))
        prompt = _prompts(1, length, seed=2)
        return micros, prompt[0], list(self._generate(prompt, _FEW)[1].outputs[0].token_ids)

    def shortfall(self, prompt: list[int], tokens: list[int]) -> float:
        """How many standard deviations of the logits these tokens are below this engine's best, on average."""
        logprobs = self._generate([prompt], 1, logprobs=-1)[1].outputs[0].logprobs[0]
        spread = statistics.pstdev(each.logprob for each in logprobs.values())
        steps = self._generate([prompt + tokens], 1, prompt_logprobs=1)[1].prompt_logprobs[len(prompt) :]
        gaps = [
            max(each.logprob for each in step.values()) - step[token].logprob
            for step, token in zip(steps, tokens, strict=True)
        ]
        return round(statistics.mean(gaps) / spread, 4)

    def footprint(self) -> dict[str, float]:
        weights, peak = self._llm.collective_rpc("gigabytes")[0]
        return {
            "start_s": round(self._seconds),
            "weights_gb": round(weights, 2),
            "peak_gb": round(peak - self._cache_gb, 2),
        }

    def profile(self, batch: int, length: int) -> list[str]:
        """A step's kernels, from requests whose prompts are cached."""
        self._generate(_prompts(batch, length), 1)
        self._llm.collective_rpc("start_trace")
        self._generate(_prompts(batch, length), _FEW)
        found = self._llm.collective_rpc("end_trace")[0]
        steps = sorted(((sum(times), name) for name, times in found.items() if len(times) >= _FEW - 1), reverse=True)
        return [
            f"{total / _FEW:5.0f} us, {len(found[name]) / _FEW:5.1f} x {statistics.median(found[name]):5.1f}: {name}"
            for total, name in steps
        ]

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


def _serve(pipe: Any, with_plugin: bool, *settings: Any) -> None:
    os.environ["NIBTILE_VLLM"] = str(int(with_plugin))
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }  # none draws
    served, method = _Served(*settings), None
    while method != "close":
        method, *arguments = pipe.recv()
        pipe.send(getattr(served, method)(*arguments))


class Engine:
    """It starts in the background. A call waits for that, and runs a method of `_Served`."""

    def __init__(self, with_plugin: bool, *settings: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, with_plugin, *settings))
        self._process.start()
        theirs.close()

    def __call__(self, method: str, *arguments: Any) -> Any:
        self._pipe.send((method, *arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self("close")
        self._process.join()
