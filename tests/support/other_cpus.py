"""Running the cpu tier's kernels for instruction sets that this machine may lack."""

import dataclasses
import functools
import shutil
import struct
import subprocess

import pytest
import torch

from nibtile.runtime import plans
from nibtile.runtime.cpu import compiling, host, kernels, launch
from nibtile.runtime.cpu.instruction_sets import AVX2, AVX512, NEON
from nibtile.runtime.cpu.language import shuffle

_BASE = 2**36  # where the emulated program maps its standard input: the number of tasks, the words, and the tensors
_START = f"""
.global _start, memset, memcpy
_start: mov x0, {_BASE}; mov x1, {2**30}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0; mov x8, 222; svc 0
        ldr x2, [x0], 8; mov x1, 0; bl kernel; mov x0, 0; mov x8, 93; svc 0
memset: cbz x2, 1f; sub x2, x2, 1; strb w1, [x0, x2]; b memset
memcpy: cbz x2, 1f; sub x2, x2, 1; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b memcpy
1:      ret
"""


def _vpshufb(table, at):
    return shuffle(AVX2.lookup(table, at[:32]), AVX2.lookup(table, at[32:]), range(64))


def _vpdpbusd(weights, inputs, factor):
    products = sum(left.to("i32", signed=False) * right.to("i32") for left, right in zip(weights, inputs, strict=True))
    return sum(products[byte::4] for byte in range(4)) * factor


# AVX-512's kernels on AVX2: its 16 lanes and its tiles, with its two instructions written out as Intel defines them.
MODELLED_AVX512 = dataclasses.replace(
    AVX512, llvm_cpu=AVX2.llvm_cpu, features=AVX2.features, lookup=_vpshufb, dot=_vpdpbusd, has_run=False
)


def use(monkeypatch, isa):
    monkeypatch.setattr(host, "_choice", lambda: isa)


@functools.cache
def _program(ir, room):
    stem = room / f"kernel{_program.cache_info().currsize}"
    stem.with_suffix(".o").write_bytes(compiling.object_code(ir, NEON, "aarch64-unknown-linux-gnu"))
    subprocess.run(["aarch64-linux-gnu-as", "-o", room / "start.o"], input=_START, text=True, check=True)
    subprocess.run(["aarch64-linux-gnu-ld", "-o", stem, room / "start.o", stem.with_suffix(".o")], check=True)
    return stem


def use_neon_under_qemu(monkeypatch, room):
    """Each launch copies its tensors into a file, runs Arm's machine code on that, and copies them back."""
    if not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-ld"])):
        pytest.skip("needs qemu-user and binutils-aarch64-linux-gnu")
    last = {}

    def encode(arguments, words, tensors):
        last.update(words=words, tensors=tensors)
        return kernels.encode(arguments, words, tensors)

    def address_of(kernel, signature, constants, isa):
        last["program"] = _program(kernels.ir_of(kernel, signature, constants), room)
        return 0

    def run(table, is_parallel):
        words, size, places = list(last["words"]), 4096, {}
        for at, tensor in last["tensors"].items():
            storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
            if storage.data_ptr() not in places:
                places[storage.data_ptr()], size = (size, storage.numpy()), size + len(storage)
            words[at] += _BASE + places[storage.data_ptr()][0] - storage.data_ptr()
        head = table[16:24] + struct.pack(f"{len(words)}q", *words)
        (path := room / "memory").write_bytes(head.ljust(4096) + b"".join(each for _, each in places.values()))
        with path.open("r+b") as file:
            subprocess.run(["qemu-aarch64", "-cpu", "neoverse-n1", last["program"]], stdin=file, check=True)
        after = memoryview(path.read_bytes())
        for start, memory in places.values():
            memory[:] = after[start : start + len(memory)]

    use(monkeypatch, NEON)
    monkeypatch.setattr(plans, "_on_miss", lambda key, tensors, call: call())
    for name, function in {"encode": encode, "address_of": address_of, "runner": lambda isa: run}.items():
        monkeypatch.setattr(launch, name, function)
