"""Keep what this version stores, in a folder named after it: `python -m tests.released.write`."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import nibtile
from nibtile import fp4
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.cli import main
from nibtile.nn import FP4Experts, FP4Linear
from tests.support.models import logits_of, saved, tiny

HERE = Path(__file__).parent


def results_of(objects):
    """What the pickled objects compute."""
    x, ids = torch.arange(3 * 64.0).view(3, 64).sin(), torch.tensor([[0, 1], [1, -1], [1, 0]])
    return {
        "tensor": objects["tensor"].dequantize(torch.float32),
        "packed": fp4.linear(x, objects["packed"]),
        "linear": objects["linear"](x).detach(),
        "experts": objects["experts"](x, ids, x[:, :2]).detach(),
    }


def write(folder):
    folder.mkdir()  # a released version's files are never written again
    logits = {}
    with tempfile.TemporaryDirectory() as room:
        for format, kind, layers in ("nvfp4", "deepseek_v3", 2), ("mxfp4", "gpt_oss", 1):
            dense = saved(tiny(kind, torch.bfloat16, num_hidden_layers=layers), Path(room, kind))
            logits[format] = logits_of(nibtile.hf.from_pretrained(dense, fp4=format, dtype=torch.float32)).float()
            if format == "nvfp4":
                assert main(["quantize", str(dense), str(folder / format)]) == 0
            else:
                saved(nibtile.hf.from_pretrained(dense, fp4=format), folder / format, max_shard_size="40KB")

    biases = {"gate_up_bias": torch.randn(2, 64), "down_bias": torch.randn(2, 64)}
    objects = {
        "tensor": random_weight(3, 64, "nvfp4", "cpu", torch.rand(3)),
        "packed": fp4.pack(random_weight(8, 64, "mxfp4", "cpu")),
        "linear": FP4Linear.from_weight(random_weight(8, 64, "nvfp4", "cpu"), torch.randn(8)),
        "experts": FP4Experts.from_weights(*random_experts(2, 64, 32, "mxfp4", "cpu"), **biases),
    }
    torch.save(objects, folder / "pickled.pt")
    torch.save({name: objects[name].state_dict() for name in ("linear", "experts")}, folder / "states.pt")
    save_file(logits | results_of(objects), folder / "expected.safetensors")


if __name__ == "__main__":
    write(HERE / nibtile.__version__)
