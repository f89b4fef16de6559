"""The workspace in which teams that share a group leave their results.

Each CTA has two slots, since only its first and last jobs can be shared. A slot holds the rows' results and
log-sum-exps, and has a record of who shares what. Every call writes every record, so the workspace needs no clearing.

Results are fp16, with a float32 scale for each half of a row. In bf16 they would add as much error as the output's own
rounding does, and in float32 twice the traffic.

The kernel for 16 rows of a 16-bit cache leaves room for the merge to start beside it. A CTA raises a flag of
`runtime.kernels.semaphores` once its records are written, and the merge then works out its addresses while the last
keys arrive.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from nibtile.mla.tiers.hopper.storage import as_vector
from nibtile.runtime.kernels.gluon import barrier
from nibtile.runtime.kernels.semaphores import raise_flag, take_flag

MAX_CTAS = 256
# Where its parts start, in 32-bit words. Records are first. They and the flags have a sector each.
_SECTOR = gl.constexpr(8)
_FLAGS = gl.constexpr(2 * MAX_CTAS * _SECTOR.value)
_PAIRS = gl.constexpr(_FLAGS.value + MAX_CTAS * _SECTOR.value)
_ACC = gl.constexpr(_PAIRS.value + 2 * MAX_CTAS * 64 * 4)


class Record(NamedTuple):
    peers: gl.tensor  # how many CTAs share the rows, or 0 if the slot is unused
    index: gl.tensor  # which of them this is
    opening: gl.tensor  # which of its slots the first of them used; the others used their first
    batch: gl.tensor
    first_row: gl.tensor
    end_row: gl.tensor


def workspace_size(ctas: int, rows: int, width: int) -> int:
    """In 16-bit elements."""
    return 2 * _ACC.value + 2 * ctas * rows * width


@gluon.jit
def acc_of(workspace: gl.tensor, slot: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """`[rows, L]`, typed as the output is."""
    return workspace + (2 * _ACC + slot * (CFG.rows * 2 * CFG.half))


@gluon.jit
def pair_of(workspace: gl.tensor, slot: gl.tensor, row: gl.tensor, half: gl.tensor) -> gl.tensor:
    """The row's log-sum-exp in base 2, and after it that half's scale. The merge reads both in one load."""
    return workspace.to(gl.pointer_type(gl.float32)) + (_PAIRS + (slot * 64 + row) * 4 + half * 2)


@gluon.jit
def read_record(workspace: gl.tensor, slot: gl.tensor) -> gl.tuple:
    numbers: gl.tuple = ()
    for each in gl.static_range(6):
        numbers += (gl.load(workspace.to(gl.pointer_type(gl.int32)) + slot * _SECTOR + each),)
    return Record(*numbers)


@gluon.jit
def write_record(workspace: gl.tensor, slot: gl.tensor, numbers: gl.tuple) -> None:
    vector = as_vector(numbers)
    gl.store(
        workspace.to(gl.pointer_type(gl.int32)) + slot * _SECTOR + gl.arange(0, _SECTOR, vector.type.layout), vector
    )


@gluon.jit
def _flag(workspace: gl.tensor, cta: gl.tensor) -> gl.tensor:
    return workspace.to(gl.pointer_type(gl.int64)) + (_FLAGS + cta * _SECTOR) // 2


@gluon.jit
def publish_records(workspace: gl.tensor, nonce: gl.tensor, CFG: gl.constexpr) -> None:
    if CFG.flags:
        barrier()
        raise_flag(_flag(workspace, gl.program_id(0)), nonce)


@gluon.jit
def await_records(workspace: gl.tensor, cta: gl.tensor, nonce: gl.tensor, CFG: gl.constexpr) -> None:
    """This cannot hang: the merge starts only when every CTA before it has, and those wait for nobody."""
    if CFG.flags:
        take_flag(_flag(workspace, cta), nonce)
    else:
        gdc_wait()
