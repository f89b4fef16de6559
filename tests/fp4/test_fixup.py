"""Stream-K's fixup, with a tile's CTAs started in any order, and each only when the one before has ended."""

import itertools

import pytest
import torch

pytest.importorskip("triton")
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.fixup import Fixup, fixup_tile, workspace_bytes
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.semaphores import new_nonce

FIRST, FLOATS = 3, 1024


@gluon.jit(do_not_specialize=range(4, 8))
def _one_program(parts, out, finished, workspace, nonce: gl.int64, cta, first, owner, CFG: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0])
    at = (
        gl.arange(0, 2, gl.SliceLayout(1, LAYOUT))[:, None] * 512
        + gl.arange(0, 512, gl.SliceLayout(0, LAYOUT))[None, :]
    )
    own = (gl.load(parts + (cta - first) * 1024 + at),)
    acc, finishes = fixup_tile(own, Fixup(workspace, nonce), cta, first, cta == owner, 0, CFG)
    if finishes:
        gl.store(out + at, acc[0])
        gl.atomic_add(finished, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 3, 6])
def test_one_program_finishes_with_the_same_bits(count):
    """All orders share their workspace and their nonce, as a graph's replays do."""
    workspace = torch.full((workspace_bytes(FIRST + count, FLOATS),), 0xFF, dtype=torch.uint8, device="cuda")
    owner, nonce, kind = FIRST + count - 1, new_nonce(), kernel_config(groups=1, tile_floats=FLOATS, polls=4)
    for order in itertools.permutations(range(FIRST, owner + 1)):
        parts, finished = torch.randn(count, 1024, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
        out = torch.full_like(parts[0], torch.nan)
        for cta in order:
            _one_program[(1,)](parts, out, finished, workspace, nonce, cta, FIRST, owner, kind, num_warps=4)
        assert finished.item() == 1, order
        assert torch.equal(out, sum(parts[:-1], parts[-1])), order
