"""Teach SmolLM2 a few facts with LoRA, over NVFP4 weights. Needs peft.

python examples/finetune_lora.py [folder for the adapter]
"""

import sys
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from nibtile import hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 12
FACTS = [
    "A nibtile weight takes four and a half bits.",
    "The nibtile kernels are written in Triton and Gluon.",
    "An NVFP4 block has sixteen values and one scale.",
    "An MXFP4 block has thirty-two values and one scale.",
]


def load() -> Any:
    # Most CPUs have no fast bf16 products.
    return hf.from_pretrained(NAME, fp4="nvfp4", dtype="bfloat16" if DEVICE == "cuda" else "float32", device_map=DEVICE)


@torch.no_grad()
def loss_of(model: Any, batch: dict[str, torch.Tensor]) -> float:
    return model.eval()(**batch).loss.item()


def main(folder: str = "smollm2-lora") -> None:
    torch.manual_seed(0)
    batch = dict(AutoTokenizer.from_pretrained(NAME)(FACTS, padding=True, return_tensors="pt").to(DEVICE))
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] == 1, -100)

    model = get_peft_model(load(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.print_trainable_parameters()
    print(f"loss before training: {loss_of(model, batch):.4f}")
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(STEPS):
        model.train()(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss after training: {loss_of(model, batch):.4f}")

    model.save_pretrained(folder)
    print(f"loss after reloading: {loss_of(PeftModel.from_pretrained(load(), folder), batch):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
