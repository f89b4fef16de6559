"""Real engines, with and without the plugin, against transformers in float32 on the same tokens."""

import contextlib
import copy
import http.client
import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nibtile import hf
from tests.support.helpers import ROOT, skip_without_the_hub
from tests.support.models import transformers
from tests.vllm import checkpoints

pytestmark = [
    pytest.mark.gpu(tier="hopper", gib=8),
    pytest.mark.unpoisoned,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
needs_flashinfer = pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="vLLM's own rule needs it")

OPTIONS = {"max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 640, "max_logprobs": -1}
OPTIONS |= {"kv_cache_memory_bytes": 2**29, "gpu_memory_utilization": 0.03, "disable_log_stats": False}
OPTIONS |= {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 8, 32, 256]}, "skip_tokenizer_init": True}
VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
VARIABLES |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
TAKEN = {
    "llama": "8 FP4 linear layers",
    "deepseek": "10 FP4 linear layers, 1 FP4 expert layers, 2 MLA layers",
    "modelopt": "12 FP4 linear layers, 1 FP4 expert layers, 2 MLA layers",
    "gpt-oss": "2 FP4 expert layers",
    "qwen": "12 FP4 linear layers, 2 gated delta layers",
}
CALLED = {"llama": {"_project"}, "deepseek": {"_project", "moe", "attention", "prefill"}, "gpt-oss": {"moe"}}
CALLED |= {"qwen": {"_project", "step", "_chunked"}}
# Of a request's median over its steps. bf16 itself gives about 0.02, and another request's keys about 1.
BOUND = 0.06


def rounds():
    """Prompts on both sides of every threshold, some longer than a step. Then some that begin as those did."""
    generator = torch.Generator().manual_seed(0)
    first = [
        torch.randint(3, 96, (length,), generator=generator).tolist() for length in (1, 17, 1500, 128, 129, 700, 3)
    ]
    return [{"prompts": first}, {"prompts": [first[2] + first[5][:300], first[5] + first[1], first[4][::-1]]}]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def started(log, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            env=environment | VARIABLES | variables,
            cwd=ROOT,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def run_engines(folder, rounds, variables, **options):
    """One for each set of variables, side by side."""
    job = folder / "job.json"
    job.write_text(json.dumps({"options": OPTIONS | {"model": str(folder)} | options, "rounds": rounds}))
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(started(folder / f"{at}.log", "tests.vllm.engine", job, folder / f"{at}.pt", **each))
            for at, each in enumerate(variables)
        ]
        for at, engine in enumerate(engines):
            assert engine.wait(900) == 0, (folder / f"{at}.log").read_text()[-5000:]
    return [torch.load(folder / f"{at}.pt") | {"log": (folder / f"{at}.log").read_text()} for at in range(len(engines))]


def taken(log):
    return re.findall(r"nibtile \S+ runs (.*?)\. ", log)


@torch.no_grad()
def errors(values, answers):
    """Each request's, as the root mean square over the log-probabilities that came back."""
    found = []
    for answer in answers:
        ids, steps = torch.tensor([answer["prompt"] + answer["tokens"][:-1]]), answer["logprobs"]
        expected = values.cuda()(ids.cuda(), logits_to_keep=len(steps)).logits[0].log_softmax(1).cpu()
        differences = [
            row[list(step)] - torch.tensor([*step.values()]) for row, step in zip(expected, steps, strict=True)
        ]
        found.append(torch.stack([each.square().mean().sqrt() for each in differences]).quantile(0.5))
    print("errors", torch.stack(found))
    return torch.stack(found)


def check(values, result):
    found = errors(values, [answer for answers in result["rounds"] for answer in answers])
    assert found.max() < BOUND
    assert result["compiled"] == 0
    return found.mean()


def check_sparse(values, ours, plain):
    """vLLM's indexer works in FP8, so it chooses a few other keys than the float32 one: plain vLLM sets the bound.

    Both engines would be equally far from a wrong reference. So one that keeps half the keys must be clearly farther.
    """
    found, expected = (errors(values, [*each["rounds"][0], *each["rounds"][1]]) for each in (ours, plain))
    assert found.mean() < 1.25 * expected.mean()
    assert found.max() < 1.5 * expected.max()
    for module in values.modules():
        if hasattr(module, "index_topk"):
            module.index_topk //= 2
    long = [each for each in ours["rounds"][1] if len(each["prompt"]) > 512]
    assert errors(values, long).min() > 1.5 * found.max()


@pytest.mark.parametrize("name", ["llama", "deepseek", "gpt-oss", pytest.param("qwen", marks=needs_flashinfer)])
def test_it_is_as_right_as_plain_vllm_and_reloads(name, tmp_path):
    values, later = checkpoints.write(name, tmp_path), checkpoints.write(name, tmp_path / "later", seed=1)
    job, options = rounds(), {}
    if name == "qwen":  # whose chunked rule takes long prompts, one at a time
        long, options = 7 * job[0]["prompts"][2], {"max_model_len": 10240, "max_num_batched_tokens": 4800}
        job += [{"prompts": [long[start:end]]} for start, end in [(1, 4200), (1, 4300), (1, 9000), (2, 9700)]]
    variables = [{"RELOAD_FROM": str(tmp_path / "later")}, {"NIBTILE_VLLM": "0"}]  # vLLM's NVFP4 kernel cannot reload
    ours, plain = run_engines(tmp_path, job, variables, **options)
    assert (taken(ours["log"]), taken(plain["log"])) == ([TAKEN[name]], [])
    assert (CALLED[name] - ours["called"], plain["called"]) == (set(), set())
    assert check(values, ours) < 1.25 * check(values, plain)
    assert ours["rounds"][1][0]["cached"] > 1000
    assert errors(later, ours["reloaded"]).max() < BOUND
    folders = [set(re.findall(r"torch_compile_cache/[\w/]*?(\w+)/rank", each["log"])) for each in (ours, plain)]
    assert name == "qwen" or (all(folders) and not set.intersection(*folders))  # vLLM does not compile Qwen3.5


def test_kimi_linear_is_as_right_as_in_plain_vllm(tmp_path):
    values = checkpoints.write("kimi", tmp_path)
    ours, plain = run_engines(tmp_path, rounds(), [{}, {"NIBTILE_VLLM": "0"}])
    assert taken(ours["log"]) == ["2 gated delta layers"]
    assert ours["called"] >= {"step", "_advance"}
    assert check(values, ours) < 1.25 * check(values, plain)
    assert ours["rounds"][1][0]["cached"] > 1000


@pytest.mark.parametrize(
    "options",
    [{"enforce_eager": True}, {"compilation_config": OPTIONS["compilation_config"] | {"cudagraph_mode": "PIECEWISE"}}],
    ids=["eager", "piecewise"],
)
def test_modelopt_with_a_tensor_scale_for_each_projection(options, tmp_path):
    values = checkpoints.write("modelopt", tmp_path)
    (ours,) = run_engines(tmp_path, rounds(), [{}], **options)
    assert taken(ours["log"]) == [TAKEN["modelopt"]]
    check(values, ours)


def test_speculative_tokens(tmp_path):
    values = checkpoints.write("deepseek", tmp_path)
    (ours,) = run_engines(tmp_path, [each | {"top": 20} for each in rounds()], [{}], speculative_config=DRAFTS)
    assert taken(ours["log"]) == [TAKEN["deepseek"]]
    assert ours["drafts"]["vllm:spec_decode_num_draft_tokens"] > 100
    check(values, ours)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v3.2", {}),
        ("v3.2", {"kv_cache_dtype": "fp8", "speculative_config": DRAFTS}),
        ("glm", {"kv_cache_dtype": "fp8_ds_mla"}),
        ("hy", {}),
    ],
)
def test_sparse_models_are_as_right_as_in_plain_vllm(name, options, tmp_path):
    values, job = checkpoints.write(name, tmp_path), [each | {"top": 20} for each in rounds()]
    ours, plain = run_engines(tmp_path, job, [{}, {"NIBTILE_VLLM": "0"}], **options)
    assert taken(ours["log"]) == [f"3 sparse MLA layers, {3 if name == 'v3.2' else 2} indexers"]
    assert ({"attention", "index_topk"} - ours["called"], ours["compiled"]) == (set(), 0)
    check_sparse(values, ours, plain)


def test_lora_on_some_requests(tmp_path):
    values = checkpoints.write("no experts", tmp_path)
    adapted = copy.deepcopy(values)
    adapter = checkpoints.write_adapter(adapted, tmp_path / "adapter", ("q_proj", "o_proj", "gate_proj", "up_proj"))
    job = [rounds()[0] | {"adapter": str(adapter)}]
    (ours,) = run_engines(tmp_path, job, [{}], enable_lora=True, max_lora_rank=8)
    assert taken(ours["log"]) == ["10 FP4 linear layers"]
    (answers,) = ours["rounds"]
    assert max(errors(adapted, answers[::2]).max(), errors(values, answers[1::2]).max()) < BOUND
    assert errors(values, answers[::2]).min() > 2 * BOUND


def on_two_ranks(folder, job, **options):
    """NCCL lets them share a card only if it takes them for separate hosts."""
    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    options |= {"tensor_parallel_size": 2, "enforce_eager": True}
    options |= {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}
    ranks = [shared | {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}"} for rank in range(2)]
    return run_engines(folder, job, ranks, **options)


@pytest.mark.parametrize(("name", "by_expert"), [("deepseek", True), ("gpt-oss", False)])
def test_two_ranks_on_one_card(name, by_expert, tmp_path):
    values = checkpoints.write(name, tmp_path)
    first, second = on_two_ranks(tmp_path, rounds(), enable_expert_parallel=by_expert)
    assert (taken(first["log"]), taken(second["log"])) == ([TAKEN[name]], [])
    check(values, first)


@pytest.mark.parametrize(("name", "cache"), [("v3.2", "auto"), ("hy", "fp8_ds_mla")])
def test_sparse_attention_on_two_ranks(name, cache, tmp_path):
    """They share out a long prompt's steps by token, and all other steps by head."""
    values, job = checkpoints.write(name, tmp_path), [each | {"top": 20} for each in rounds()]
    sharing = {"sparse_mla_shard_q_min_tokens": 256}
    ours, other = on_two_ranks(tmp_path, job, kv_cache_dtype=cache, attention_config=sharing)
    (plain,) = run_engines(tmp_path, job, [{"NIBTILE_VLLM": "0"}], kv_cache_dtype=cache, enforce_eager=True)
    assert taken(ours["log"]) == [f"3 sparse MLA layers, {3 if name == 'v3.2' else 2} indexers"]
    assert {"attention", "index_topk"} <= ours["called"] & other["called"]
    assert ours["compiled"] == other["compiled"] == 0
    check_sparse(values, ours, plain)


def test_the_real_smollm2(tmp_path):
    name = os.environ.get("NIBTILE_SMOLLM2")  # a folder that holds it, where there is no network
    if name is None:
        skip_without_the_hub()
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hf.from_pretrained(name, fp4="nvfp4").save_pretrained(tmp_path)
    text = transformers.AutoTokenizer.from_pretrained(name)((ROOT / "LICENSE").read_text()).input_ids
    job = [
        {
            "prompts": [
                text[start : start + length] for start, length in [(900, 9), (50, 200), (300, 1200), (700, 60)]
            ],
            "top": 10,
        }
    ]
    ours, plain = run_engines(tmp_path, job, [{}, {"NIBTILE_VLLM": "0"}])
    assert taken(ours["log"]) == ["120 FP4 linear layers"]
    values = checkpoints.values_of(tmp_path)
    found, expected = (errors(values, each["rounds"][0]).mean() for each in (ours, plain))
    assert found < 1.25 * expected < 0.25


def test_vllm_serve_answers_concurrent_requests_while_one_is_cancelled(tmp_path):
    values, port, log = checkpoints.write("deepseek", tmp_path), free_port(), tmp_path / "0.log"

    def ask(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        return connection, connection.getresponse()

    def complete(prompt, count=24, **options):
        body = {"model": str(tmp_path), "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return ask("/v1/completions", body | {"logprobs": 10, "return_tokens_as_token_ids": True} | options)

    def answer(prompt):
        found = json.load(complete(prompt)[1])["choices"][0]["logprobs"]
        steps = [{int(name.partition(":")[2]): value for name, value in step.items()} for step in found["top_logprobs"]]
        return {
            "prompt": prompt,
            "tokens": [int(each.partition(":")[2]) for each in found["tokens"]],
            "logprobs": steps,
        }

    def cancel():
        connection, response = complete([5] * 40, 2000, stream=True)
        assert response.readline().startswith(b"data:")
        response.close()
        connection.close()

    flags = [f"--{name}={json.dumps(value)}" for name, value in OPTIONS.items() if not isinstance(value, bool)]
    command = "vllm.entrypoints.cli.main", "serve", tmp_path, "--host=127.0.0.1", f"--port={port}", *flags
    with started(log, *command, VLLM_ENABLE_V1_MULTIPROCESSING="1") as server:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()[-5000:]
            assert time.monotonic() < deadline
            time.sleep(0.5)
        with ThreadPoolExecutor(8) as pool:
            cancelled, answers = pool.submit(cancel), list(pool.map(answer, rounds()[0]["prompts"]))
        cancelled.result()
        answers += map(answer, rounds()[1]["prompts"])
        metrics = ask("/metrics")[1].read().decode()
    assert taken(log.read_text()) == [TAKEN["deepseek"]]
    assert errors(values, answers).max() < BOUND
    assert re.search(r'request_success_total\{.*"length".*\} 10\.0', metrics)  # and not the cancelled one
    assert re.search(r"num_requests_running\{.*\} 0\.0", metrics)
