"""Keep what this version stores, in a folder named after it: `python -m tests.released.write`."""

import contextlib
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import nibtile
from nibtile import fp4
from nibtile.audit.inputs.weights import random_experts, random_weight
from nibtile.cli import main
from nibtile.nn import FP4Experts, FP4Linear
from tests.released.surface import surface
from tests.support import producers
from tests.support.calibration import dense_folder, prose
from tests.support.models import logits_of, saved, tiny

HERE = Path(__file__).parent


def results_of(objects):
    """What the pickled objects compute."""
    x, ids = torch.arange(3 * 64.0).view(3, 64).sin(), torch.tensor([[0, 1], [1, -1], [1, 0]])
    calls = {
        fp4.FP4Tensor: lambda each: each.dequantize(torch.float32),
        fp4.PackedFP4Tensor: lambda each: fp4.linear(x, each),
        FP4Linear: lambda each: each(x),
        FP4Experts: lambda each: each(x, ids, x[:, :2]),
    }
    return {name: calls[type(each)](each).detach() for name, each in objects.items()}


def write_checkpoints(folder, room):
    """Gives each one's logits, from a model that was never stored."""

    def logits(source, **options):
        return logits_of(nibtile.hf.from_pretrained(source, dtype=torch.float32, **options)).float()

    def quantize(source, name, *options):
        assert main(["quantize", *map(str, (source, folder / name, *options))]) == 0

    quantize(dense := saved(tiny("deepseek_v3", torch.bfloat16, num_hidden_layers=2), room / "nvfp4"), "nvfp4")
    found = {"nvfp4": logits(dense, fp4="nvfp4")}

    dense = saved(tiny("gpt_oss", torch.bfloat16, num_hidden_layers=1), room / "mxfp4")
    saved(nibtile.hf.from_pretrained(dense, fp4="mxfp4"), folder / "mxfp4", max_shard_size="40KB")
    found["mxfp4"] = logits(dense, fp4="mxfp4")

    (text := room / "text.txt").write_text(prose(2048), encoding="utf-8")
    dense = dense_folder(room / "calibrated", num_hidden_layers=1)
    quantize(dense, "calibrated", "--calibrate", text, "--calibration-tokens", 1024)
    found["calibrated"] = logits(dense, fp4="nvfp4", calibration=text, calibration_tokens=1024)

    source = saved(tiny("llama", torch.bfloat16, num_hidden_layers=1), room / "mixed")
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    producers.rewrite(source, {"_proj.weight$": producers.block_fp8}, quantization_config=scheme)
    quantize(source, "mixed", "--skip", "*.self_attn")
    return found | {"mixed": logits(source, fp4="nvfp4", skip="*.self_attn")}


def write_adapter(folder):
    """For the NVFP4 checkpoint, which it names by a relative path."""
    import peft

    config = peft.LoraConfig(r=2, target_modules=["o_proj", "kv_b_proj"], init_lora_weights=False)
    with contextlib.chdir(folder):
        model = peft.get_peft_model(nibtile.hf.from_pretrained("nvfp4", dtype=torch.float32), config).eval()
        model.save_pretrained("adapter")
    (folder / "adapter" / "README.md").unlink()
    return {"adapter": logits_of(model).float()}


def write(folder):
    folder.mkdir()  # a released version's files are never written again
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
    with tempfile.TemporaryDirectory() as room:
        logits = write_checkpoints(folder, Path(room)) | write_adapter(folder)

    options = {"activation": "gelu", "gated": False, "weigh_inputs": True, "activations": "fp8"}
    ungated = (fp4.quantize(torch.randn(2, *shape), "nvfp4") for shape in [(32, 64), (64, 32)])
    biases = {"gate_up_bias": torch.randn(2, 64), "down_bias": torch.randn(2, 64)}
    objects = {
        "tensor": random_weight(3, 64, "nvfp4", "cpu", torch.rand(3)),
        "packed": fp4.pack(random_weight(8, 64, "mxfp4", "cpu")),
        "linear": FP4Linear.from_weight(random_weight(8, 64, "nvfp4", "cpu"), torch.randn(8)),
        "experts": FP4Experts.from_weights(*random_experts(2, 64, 32, "mxfp4", "cpu"), **biases),
        "limited": FP4Experts.from_weights(*random_experts(2, 64, 32, "nvfp4", "cpu"), limit=0.5),
        "ungated": FP4Experts.from_weights(*ungated, **options),
    }
    torch.save(objects, folder / "pickled.pt")
    torch.save({name: objects[name].state_dict() for name in ("linear", "experts")}, folder / "states.pt")
    save_file(logits | results_of(objects), folder / "expected.safetensors")


if __name__ == "__main__":
    write(HERE / nibtile.__version__)
