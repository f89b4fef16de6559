"""llama.cpp on a Llama's shape, with every matrix in Q4_0. It needs the `gguf` package, and a build for this CPU."""

import json
import subprocess
from pathlib import Path
from typing import Any

import torch


class LlamaCpp:
    def __init__(self, programs: Path, config: Any, room: Path) -> None:
        self._programs, self._model = programs, room / "q4_0.gguf"
        _write_random(source := room / "f16.gguf", config)
        self._run("llama-quantize", "--pure", source, self._model, "Q4_0")
        source.unlink()

    def seconds_a_token(self, prompt: int = 0, new: int = 0) -> float:
        """Of a prompt, or of decode. llama-bench warms up first, and does not sample."""
        options = "-t", torch.get_num_threads(), "-p", prompt, "-n", new, "-r", 1, "-o", "json"
        (row,) = json.loads(self._run("llama-bench", "-m", self._model, *options))
        return 1 / row["avg_ts"]

    def _run(self, program: str, *arguments: object) -> bytes:
        return subprocess.run([self._programs / program, *map(str, arguments)], check=True, capture_output=True).stdout


def _write_random(path: Path, config: Any) -> None:
    """The output layer is tied to the embedding."""
    import gguf

    hidden, inner, keys = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    layer = {"attn_norm": [hidden], "attn_q": [hidden, hidden], "attn_k": [keys, hidden], "attn_v": [keys, hidden]}
    layer |= {"attn_output": [hidden, hidden], "ffn_norm": [hidden], "ffn_down": [hidden, inner]}
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], [inner, hidden])  # noqa: RUF024
    shapes = {"token_embd": [config.vocab_size, hidden], "output_norm": [hidden]}
    shapes |= {f"blk.{at}.{name}": each for at in range(config.num_hidden_layers) for name, each in layer.items()}

    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "context_length": 2048,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "no_vocab",
    }.items():
        getattr(writer, f"add_{key}")(value)
    for name, shape in shapes.items():
        values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape).mul_(0.02).half()
        writer.add_tensor(f"{name}.weight", values.numpy())
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
