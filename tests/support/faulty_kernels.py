"""A kernel that the sanitizer's tool of that name must report. Run as `python -m tests.support.faulty_kernels TOOL`."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def reads_one_too_many(x, out):
    tl.store(out + tl.arange(0, 128), tl.load(x + 1 + tl.arange(0, 128)))


@triton.jit
def shares_one_cell(x, out):
    racing: tl.constexpr = "{.shared .b32 cell; st.volatile.shared.b32 [cell], $1; ld.volatile.shared.b32 $0, [cell];}"
    mine = tl.load(x + tl.arange(0, 128))
    tl.store(out + tl.arange(0, 128), tl.inline_asm_elementwise(racing, "=r,r", [mine], tl.int32, False, 1))


if __name__ == "__main__":
    x = torch.arange(128, dtype=torch.int32, device="cuda")
    {"memcheck": reads_one_too_many, "racecheck": shares_one_cell}[sys.argv[1]][(1,)](x, torch.empty_like(x))
    torch.cuda.synchronize()
