"""Quantise the linear layers of SmolLM2-135M-Instruct to FP4, and see what that saves and what it costs.

Needs the `examples` extra, and downloads 270 MB the first time.
"""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from nibtile import fp4

device = "cuda" if torch.cuda.is_available() else "cpu"
tensors = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), device=device)
weights = [tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")]
dense_bytes = sum(weight.nbytes for weight in weights)
print(f"{len(weights)} linear layers take {dense_bytes / 1e6:.1f} MB in bf16. On {device}, with random inputs:")

for format, rule in [("nvfp4", "nearest"), ("nvfp4", "search"), ("mxfp4", "even")]:
    torch.manual_seed(0)
    saved, errors = dense_bytes, []
    for weight in weights:
        packed = fp4.pack(fp4.quantize(weight, format, rule=rule))
        x = torch.randn(16, weight.shape[1], dtype=torch.bfloat16, device=device)
        exact = x.double() @ weight.double().T
        errors.append(((fp4.linear(x, packed) - exact).norm() / exact.norm()).item())
        saved -= packed.nbytes
    print(
        f"{format} {rule:<8} saves {saved / 1e6:.1f} MB ({saved / dense_bytes:.0%}); "
        f"output error {sum(errors) / len(errors):.1%} on average, {max(errors):.1%} at worst"
    )
