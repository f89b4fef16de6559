"""Rewriting a dense folder as a producer of quantised checkpoints would have written it."""

import re

import torch

from nibtile import fp4
from tests.support.models import edit_json, edit_tensors

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def modelopt_nvfp4(name, dense):
    weight, layer = fp4.quantize(dense, "nvfp4"), name.removesuffix(".weight")
    scales = {f"{name}_scale": weight.scales.view(E4M3), f"{name}_scale_2": weight.global_scale}
    return {name: weight.codes, f"{layer}.input_scale": torch.tensor(0.25), **scales}


def modelopt_stack(name, dense):
    """Llama 4's `[experts, K, N]`, which stays that way round."""
    weight = fp4.quantize(dense.mT.contiguous(), "nvfp4")
    scales = {f"{name}_weight_scale": weight.scales.view(E4M3).mT, f"{name}_weight_scale_2": weight.global_scale}
    return {name: weight.codes.mT, f"{name}_input_scale": torch.tensor(0.25), **scales}


def scale_for_each_expert(name, dense):
    scales = torch.exp2(-torch.arange(len(dense)) - 8.0) / 3
    weight = fp4.quantize(dense, "nvfp4", global_scale=scales[:, None].expand(dense.shape[:2]).contiguous())
    return {name: weight.codes, f"{name}_scale": weight.scales.view(E4M3), f"{name}_scale_2": scales}


def modelopt_fp8(name, dense):
    scale = dense.abs().max().float() / 256
    inputs = {f"{name.removesuffix('.weight')}.input_scale": torch.tensor(0.25)}
    return {name: (dense.float() / scale).to(E4M3), f"{name}_scale": scale, **inputs}


def _in_blocks(dense, rows, columns):
    *experts, n, k = dense.shape
    scales = torch.exp2(torch.randint(-11, -6, (*experts, -(-n // rows), -(-k // columns))).float())
    return (dense / scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]).to(E4M3), scales


def block_fp8(name, dense, size=32):
    codes, scales = _in_blocks(dense, size, size)
    return {name: codes, f"{name}_scale_inv": scales}


def mxfp8(name, dense):
    codes, scales = _in_blocks(dense, 1, 32)
    return {name: codes, f"{name}_scale_inv": scales.to(E8M0).view(torch.uint8)}


def deepseek_fp8(name, dense, size=32):
    codes, scales = _in_blocks(dense, size, size)
    return {name: codes, name.replace(".weight", ".scale"): scales.to(E8M0)}


def deepseek_mxfp4(name, dense):
    weight = fp4.quantize(dense, "mxfp4")
    return {name: weight.codes.view(torch.int8), name.replace(".weight", ".scale"): weight.scales.view(E8M0)}


def openai_mxfp4(name, dense):
    weight = fp4.quantize(dense.mT.contiguous(), "mxfp4")
    return {f"{name}_blocks": weight.codes.unflatten(2, (-1, 16)), f"{name}_scales": weight.scales}


def one_by_one(write, transposed=False):
    """Stacked experts, as a layer for each matrix."""

    def written(name, dense):
        prefix, _, leaf = name.rpartition(".")
        parts, tensors = ["down_proj"] if leaf == "down_proj" else ["gate_proj", "up_proj"], {}
        for expert, matrices in enumerate(dense.mT if transposed else dense):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                tensors |= write(f"{prefix}.{expert}.{part}.weight", matrix.contiguous())
        return tensors

    return written


def rewrite(folder, writers, **settings):
    """Each matrix goes to the first writer whose pattern its name has. Every pattern must be used."""

    def edit(tensors):
        unused = set(writers)
        for name in [name for name, each in tensors.items() if each.ndim > 1]:
            if pattern := next((each for each in writers if re.search(each, name)), None):
                tensors |= {key: each.contiguous() for key, each in writers[pattern](name, tensors.pop(name)).items()}
                unused.discard(pattern)
        assert not unused

    edit_tensors(folder, edit)
    edit_json(folder / "config.json", lambda config: config.update(settings))
    return folder
