"""The ops, each with the Params that every tier takes."""

from typing import NamedTuple

from torch import Tensor

from nibtile.fp4.experts import Activation
from nibtile.fp4.tiers import load
from nibtile.runtime.dispatch import Op, OptionalOut, Out
from nibtile.runtime.integers import ceil_div


class FP4Operand(NamedTuple):
    """`codes [..., rows, K / 2]` with their scales. The tensor scale has one value or one a row.

    A layout is "plain", "blocked" (cuBLAS's scales), "aiter" (its codes and scales) or "fragments" (Hopper's `pack`).
    """

    codes: Tensor
    scales: Tensor
    format: str
    layout: str
    global_scale: Tensor | None

    def at(self, matrices: int | slice | None) -> "FP4Operand":
        """Indexed along a leading axis, or with None given one. The tensor scale stays as it is."""
        return FP4Operand(self.codes[matrices], self.scales[matrices], self.format, self.layout, self.global_scale)

    def part(self, matrices: slice, rows: slice) -> "FP4Operand":
        """Of a plain one, or of a blocked one from a multiple of 128 rows on."""
        scale_rows = rows
        if self.layout == "blocked":
            tile_bytes = ceil_div(self.codes.shape[2], 32) * 512
            scale_rows = slice(rows.start // 128 * tile_bytes, ceil_div(rows.stop, 128) * tile_bytes)
        return self._replace(codes=self.codes[matrices, rows], scales=self.scales[matrices, scale_rows])


class QuantizeParams(NamedTuple):
    """For NVFP4 the op either reads `given_scale`, or derives one for the tensor and writes it to `found_scale`."""

    x: Tensor
    format: str
    rule: str
    given_scale: Tensor | None
    codes: Out
    scales: Out
    found_scale: OptionalOut


class GptqBlockParams(NamedTuple):
    """One block of each of N rows, in units of the tensor scale, rounded a value at a time under each candidate scale.

    Value i's error, over `upper[i, i]`, is taken from each later value j times `upper[i, j]`. The scale whose errors
    have the least sum of squares wins, and the lowest on a tie. All values are finite.
    """

    values: Tensor  # float32 [block, N]
    upper: Tensor  # float32 [block, block]
    format: str
    codes: Out  # uint8 [block, N], one to a byte
    scales: Out  # uint8 [N]
    errors: Out  # float32 [block, N]


class DequantizeParams(NamedTuple):
    operand: FP4Operand  # a plain matrix
    out: Out


class LinearParams(NamedTuple):
    x: Tensor
    activations: str | None
    input_scale: Tensor | None
    weight: FP4Operand
    bias: Tensor | None
    out: Out


class LinearBackwardParams(NamedTuple):
    d_out: Tensor
    weight: FP4Operand
    d_x: Out


class MatmulParams(NamedTuple):
    """Codes, scales and `out [L, M, N]` lead with a batch axis, which the tensor scales do not have."""

    a: FP4Operand
    b: FP4Operand
    out: Out


class Layer(NamedTuple):
    """Of experts. Both weights lead with the experts' axis, and so does the bias."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    activation: Activation
    width: int  # an expert's intermediate size
    up: FP4Operand
    up_bias: Tensor | None
    down: FP4Operand

    @property
    def experts(self) -> int:
        return self.up.codes.shape[0]

    @property
    def up_features(self) -> int:
        return self.activation.parts * self.width


class MoeParams(NamedTuple):
    layer: Layer
    down_bias: Tensor | None
    activations: str | None
    out: Out


class MoeBackwardParams(NamedTuple):
    """It leaves out the bias of `down`. The last two are float32, and `d_weights` comes filled with zeros."""

    layer: Layer
    d_out: Tensor
    d_x: Out
    d_weights: Out
    d_up_bias: OptionalOut


quantize_op = Op("fp4", "quantize", QuantizeParams, load)
gptq_block_op = Op("fp4", "gptq_block", GptqBlockParams, load)
dequantize_op = Op("fp4", "dequantize", DequantizeParams, load)
linear_op = Op("fp4", "linear", LinearParams, load)
linear_backward_op = Op("fp4", "linear_backward", LinearBackwardParams, load)
matmul_op = Op("fp4", "matmul", MatmulParams, load)
moe_op = Op("fp4", "moe", MoeParams, load)
moe_backward_op = Op("fp4", "moe_backward", MoeBackwardParams, load)
