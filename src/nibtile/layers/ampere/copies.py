"""What a thread of `fp4_gemv.py` copies, and where to.

`fp4/fragments.py` already has the codes as `mma.sync` wants them, so each thread copies just what it will multiply,
through a ring in shared memory that needs no barrier. The ring is in PTX, since Gluon would put barriers around each
copy. Loads to registers would not do: ptxas delays them until they are needed.

A token's experts may go in *rounds*, of one for each part, and a *turn* counts the steps of all rounds. The ring runs
on from round to round, so an expert with a short K does not cost a wait for memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.layers.ampere.ptx import copy_ptx
from nibtile.layers.triton.gemv import Place, is_inside, locate
from nibtile.layers.triton.matrices import pick
from nibtile.runtime.kernels.gluon import from_lane, shared_start, special_register

COMMIT = gl.constexpr("cp.async.commit_group;")


class Thread(NamedTuple):
    number: gl.tensor
    part: gl.tensor
    warp: gl.tensor  # of its part
    pair: gl.tensor
    lane: gl.tensor  # of its pair's four


class Inputs(NamedTuple):
    x: gl.tensor
    norm: "gl.tensor | None"
    datas: gl.tuple
    scales: gl.tuple
    factors: "gl.tuple | None"
    biases: "gl.tuple | None"
    routing_weights: "gl.tensor | None"
    residual: "gl.tensor | None"
    eps: gl.tensor
    scale: gl.tensor


@gluon.jit
def locate_thread(ids: "gl.tensor | None", zero: gl.tensor, CFG: gl.constexpr, PDL: gl.constexpr) -> gl.tuple:
    """With several rounds, each lane gets the place of one choice."""
    thread = special_register("tid.x") + zero
    part = (thread.to(gl.uint32) // (32 * CFG.splits)).to(gl.int32) & CFG.parts - 1
    threads = Thread(thread, part, thread >> 5 & CFG.splits - 1, thread >> 2 & 7, thread & 3)
    return locate(ids, gl.program_id(0) + zero, thread & 31 if CFG.rounds > 1 else part, CFG, PDL), threads


@gluon.jit
def features_of(place: gl.tuple, pair: gl.tensor, lane: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Lanes 0 and 1 have one each, and whether it is in the matrix."""
    features = place.first + 2 * pair + lane
    return features, (lane < 2) & is_inside(place.index, features, CFG)


@gluon.jit
def in_round(place: gl.tuple, part: gl.tensor, round: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    if CFG.rounds == 1:
        return place
    else:
        choice = round * CFG.parts + part
        expert = from_lane(gl.where(place.exists, place.expert, -1).to(gl.int32), choice)
        source = place.row * CFG.choices + gl.minimum(choice, CFG.choices - 1)
        return Place(place.row, source, place.index, gl.maximum(expert, 0).to(gl.int64), place.first, expert >= 0)


@gluon.jit
def places_of(thread: gl.tensor, turn: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """A stage has, for each thread, 16 bytes of each unit, then 8 of x, 4 of scales and 8 of any norm's weight."""
    start = shared_start() + turn % CFG.depth * CFG.stage
    return start + 16 * thread, start + 32 * CFG.threads + 8 * thread, start + 40 * CFG.threads + 4 * thread


@gluon.jit
def _bound(left: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """For `copy_ptx`. Where K is whole steps it is a constant, so that no instruction compares it."""
    return 2 if CFG.k == CFG.steps * CFG.splits * 128 and CFG.mode != "summed" else left


@gluon.jit
def _copy_row(
    target: gl.tensor, row: gl.tensor, blocks: gl.tensor, threads: gl.tuple, step: gl.tensor, CFG: gl.constexpr
) -> None:
    """Of x or of the norm's weight: the two pairs that the instruction wants of this thread."""
    _, _, warp, pair, lane = threads
    block = (step * CFG.splits + warp) * 8 + pair
    operands = target, row + (block * 16 + lane * 2), _bound(blocks - block, CFG)
    gl.inline_asm_elementwise(copy_ptx(4, 0, 0, 0, 4, 16, 0), "=r,r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def _split(turn: gl.tensor, CFG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Its round and its step."""
    return (0, turn) if CFG.rounds == 1 else (turn // CFG.steps, turn % CFG.steps)


@gluon.jit
def copy_x(inputs: gl.tuple, place: gl.tuple, threads: gl.tuple, turn: gl.tensor, CFG: gl.constexpr) -> None:
    round, step = _split(turn, CFG)
    place = in_round(place, threads.part, round, CFG)
    # The row of an expert that does not exist was never written, and might send the CTA through its work again.
    blocks = gl.where(place.exists, CFG.k // 16, 0) if CFG.mode == "summed" else CFG.k // 16
    _copy_row(
        places_of(threads.number, turn, CFG)[1], inputs.x + place.source * CFG.x_stride, blocks, threads, step, CFG
    )


@gluon.jit
def copy_weights(inputs: gl.tuple, place: gl.tuple, threads: gl.tuple, turn: gl.tensor, CFG: gl.constexpr) -> None:
    _, part, warp, pair, lane = threads
    round, step = _split(turn, CFG)
    place, targets = in_round(place, part, round, CFG), places_of(threads.number, turn, CFG)
    stored = place.first + pick(CFG.firsts, place.index)
    panel, own = place.expert * CFG.panels + stored // 64, stored % 64 // 2 + pair
    unit, done = panel * CFG.units + 2 * warp, step * (2 * CFG.splits)
    codes = pick(inputs.datas, place.index) + unit * 2048 + (own * 4 + lane) * 16
    scales = pick(inputs.scales, place.index) + (unit + panel + lane // 2) * CFG.unit_scales
    scales += own * 8 + lane % 2 * 4 if CFG.format == "nvfp4" else own * 4
    units = CFG.units - 2 * warp
    if CFG.mode == "summed":
        units = gl.where(place.exists, units, 0)

    ptx: gl.constexpr = copy_ptx(16, 0, 0, 0, 16 * CFG.threads, 2048, 1)
    operands = targets[0], codes + done * 2048, _bound(units - done, CFG)
    gl.inline_asm_elementwise(ptx, "=r,r,l,r", operands, gl.int32, False, 1)
    operands = targets[2], scales + done * CFG.unit_scales, _bound(units - done - lane // 2, CFG)
    gl.inline_asm_elementwise(copy_ptx(4, 0, 0, 0), "=r,r,l,r", operands, gl.int32, False, 1)
    if inputs.norm is not None:
        _copy_row(targets[1] + 12 * CFG.threads, inputs.norm, CFG.k // 16, threads, step, CFG)
