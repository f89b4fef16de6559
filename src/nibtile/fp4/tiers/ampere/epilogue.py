"""From the warps' accumulators to the result in memory, in parts of a few rows that pass through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.fp4.common.activation import activate
from nibtile.fp4.common.dequantize import residual_scale
from nibtile.fp4.common.operand import load_vector
from nibtile.runtime.kernels.arguments import at
from nibtile.runtime.kernels.warps import as_tensor, flattened, upto


@gluon.constexpr_function
def _layout(slices: int, rows: int, features: int, warps: int) -> gl.BlockedLayout:
    """For `[slices, rows, features]`: whole lines, with all slices in one thread."""
    vector = 4 if rows * features >= 128 * warps else 2
    lanes = min(32, features // vector)
    across = min(warps, features // (vector * lanes))
    return gl.BlockedLayout([slices, 1, vector], [1, 32 // lanes, lanes], [1, warps // across, across], [2, 1, 0])


@gluon.jit
def _as_rows(acc: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    if CFG.terms == 2:
        acc = [(each[0] + each[1], each[2] + each[3]) for each in acc]
    ROWS: gl.constexpr = CFG.part_rows // CFG.terms
    # Axes: slice, warp, the halves of g, l, 8 rows, 16 features, the feature of a pair, the row of a pair.
    tile = as_tensor(flattened(acc))
    tile = tile.reshape([CFG.slices, CFG.warps_n, 2, 4, 4, CFG.part_rows // 8, 2, 2, 2 // CFG.terms])
    tile = tile.permute(0, 5, 4, 8, 1, 6, 3, 7, 2) if CFG.gated else tile.permute(0, 5, 4, 8, 1, 6, 2, 3, 7)
    tile = tile.reshape([CFG.slices, ROWS, CFG.block_n])
    return gl.sum(gl.convert_layout(tile, _layout(CFG.slices, ROWS, CFG.block_n, gl.num_warps())), 0)


@gluon.jit
def as_parts(acc: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Matrices `[rows, features]`, with terms and slices added up. Under a gate, its features alternate with up's."""
    EACH: gl.constexpr = CFG.part_rows // 8 * 2
    return [_as_rows(acc[part * EACH : (part + 1) * EACH], CFG) for part in upto(len(acc) // EACH)]


@gluon.jit
def load_features(args: gl.tuple, problem: gl.tuple, segment: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Their factors and biases, or stand-ins."""
    ROWS: gl.constexpr = CFG.part_rows // CFG.terms
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _layout(CFG.slices, ROWS, CFG.block_n, gl.num_warps()))
    features = segment.panel * 16 + gl.arange(0, CFG.block_n, gl.SliceLayout(0, LAYOUT))[None, :]
    if CFG.gated:
        features = features // 2 + features % 2 * (problem.n // 2)
    factor, bias, matrix = 1.0, 0.0, segment.matrix.to(gl.int64)
    if args.weight_scale is not None:
        factor = load_vector(args.weight_scale, features, problem.n, matrix)
    if args.bias is not None:
        bias = load_vector(args.bias, features, problem.n, matrix)
    return factor, bias


@gluon.jit
def _rows(result: gl.tensor, first: gl.tensor) -> gl.tensor:
    return first + gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]


@gluon.jit
def store(
    result: gl.tensor,
    features: gl.tuple,
    args: gl.tuple,
    problem: gl.tuple,
    segment: gl.tuple,
    PART: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = result.shape[0]
    INPUTS: gl.constexpr = 2 if CFG.gated else 1
    TERMS: gl.constexpr = 1 if CFG.grouped else CFG.terms  # the table counts a row's terms as one
    first, end = segment.first_row // TERMS + PART * ROWS, segment.end_row // TERMS
    if args.a_scale is not None:
        result *= load_vector(args.a_scale, _rows(result, first), end)
    result *= features[0] * residual_scale(CFG.format, CFG.dtype)
    if args.bias is not None:
        result += features[1]
    if CFG.gated:
        gate, up = result.reshape([ROWS, CFG.block_n // 2, 2]).split()
        result = activate(gate, up, CFG)
    elif CFG.function is not None:
        result = activate(result, 1.0, CFG)

    rows, columns = _rows(result, first), gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    columns = segment.panel * (16 // INPUTS) + columns[None, :]
    inside = (rows < end) & (columns < problem.n // (INPUTS * CFG.vector) * CFG.vector)
    gl.store(at(args.out, (rows, columns)), result, inside)
