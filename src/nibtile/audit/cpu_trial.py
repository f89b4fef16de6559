"""The check that an instruction set's kernels pass on the user's machine, if they never ran on real hardware here.

What differs between instruction sets is the FP4 unpacking and the tiles, so those kernels are held to their float64
definitions. A pass is remembered beside the compiled code. The check leaves torch's random numbers alone.
"""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import nibtile
from nibtile import fp4, gdn, mla
from nibtile.audit.comparing import relative_error
from nibtile.fp4 import reference as fp4_reference
from nibtile.gdn import reference as gdn_reference
from nibtile.mla import reference as mla_reference
from nibtile.runtime import plans
from nibtile.runtime.building import BuildError, build
from nibtile.runtime.cpu import compiling, host
from nibtile.runtime.cpu.instruction_sets import InstructionSet

_LIMITS = {torch.float64: 0, torch.bfloat16: 2**-8, torch.float32: 1e-5}


def fault_of(isa: InstructionSet) -> str | None:
    sources = sorted(path for path in Path(nibtile.__file__).parent.rglob("*.py") if path.parent.name == "cpu")
    subject = f"the check of {hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()}"
    if compiling.recall(subject, isa) is not None:
        return None
    try:
        fault = build(lambda: _first_fault(isa))  # on a thread of its own, where none of the caller's modes is on
    except BuildError as error:
        fault = str(error)
    plans.forget()
    if fault is None:
        compiling.remember(subject, isa, b"passed")
    return fault


def _first_fault(isa: InstructionSet) -> str | None:
    host.state.on_trial, generator = isa, torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    with nibtile.use_tier("cpu"):
        for name, found, expected in _results(normal):
            if not (error := relative_error(found, expected)) <= _LIMITS[found.dtype]:
                return f"{name} errs by {error:.1e}"
    return None


def _results(normal: Callable[..., Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    for format in "nvfp4", "mxfp4":
        dense = normal(53, 608) * normal(53, 19).exp().repeat_interleave(32, 1)
        weight, expected = fp4.quantize(dense, format), fp4_reference.quantize(dense, format)
        yield f"fp4.quantize to {format}", fp4_reference.dequantize(weight), fp4_reference.dequantize(expected)
        for x in normal(1, 608).bfloat16(), normal(2, 608), normal(19, 608):
            yield f"fp4.linear on {len(x)} rows of {format}", fp4.linear(x, weight), fp4_reference.linear(x, weight)

    q, k, v, g, beta = *normal(3, 1, 5, 2, 64), -normal(1, 5, 2).abs(), normal(1, 5, 2).sigmoid()
    found = gdn.fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, use_qk_l2norm_in_kernel=True)[0]
    yield "the gated delta rule", found, gdn_reference.rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]

    tensors = *normal(1, 1, 16, 80).split(64, -1), *normal(1, 200, 80).split(64, -1), torch.tensor([199], device="cpu")
    yield "mla.attention", mla.attention(*tensors, scale=0.1), mla_reference.attention(*tensors, scale=0.1)[0]
