"""What the dense and the FP4 GEMV share: which rows a CTA multiplies, the order of its waits, and its epilogue.

A CTA takes a few features over all of K, so it can normalise its input and finish its results alone. It asks for its
weights before it waits for the kernel in front, and lets the next kernel start at once. The CTAs of later kernels thus
take each place that comes free, and memory stays busy between kernels.

A CTA has `parts`, which depend on the mode:

| mode | parts | result |
| --- | --- | --- |
| "concat" | one | each matrix's features, side by side |
| "gated" | any gate's rows, and the up projection's | their activation; with ids, a row for each token's each expert |
| "summed" | a token's experts | their sum under the routing weights |

The last must follow a gated one with the same ids, since it reads those before its wait. An id that names no
expert adds nothing. CTAs of the same features run together, so tokens that share an expert read it from memory once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nibtile.fp4.experts import MOST_GEMV_CHOICES, Activation
from nibtile.layers.params import Matrix, Norm
from nibtile.layers.triton.matrices import find_matrix, load_by_feature, pick, pointers_of, sizes_of
from nibtile.runtime.integers import ceil_div, tile_for
from nibtile.runtime.kernels.arguments import kernel_config
from nibtile.runtime.kernels.counting import divide
from nibtile.runtime.kernels.launch import launch
from nibtile.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait, pdl_wait_only


class Gemv(NamedTuple):
    """`out = residual + scale * result`, for `norm(x)`. The last axes are contiguous, and so is all of the routing.

    `out` shares no memory with the others.
    """

    x: Tensor
    matrices: Sequence[Matrix]
    out: Tensor
    norm: Norm | None = None
    activation: Activation | None = None
    ids: Tensor | None = None  # [tokens, choices]
    routing_weights: Tensor | None = None
    residual: Tensor | None = None
    scale: float = 1.0
    is_in_step: bool = True  # Among other libraries' kernels, it lets the next one start only after its own wait.

    @property
    def mode(self) -> str:
        return "gated" if self.activation else "concat" if self.ids is None else "summed"

    @property
    def choices(self) -> int:
        return 1 if self.ids is None else self.ids.shape[1]

    @property
    def tokens(self) -> int:
        """That are routed."""
        return 0 if self.ids is None else len(self.ids)

    @property
    def parts(self) -> int:
        return self.activation.parts if self.activation else tile_for(self.choices, 1, MOST_GEMV_CHOICES)


class Place(NamedTuple):
    row: tl.tensor  # of the result
    source: tl.tensor  # x's row
    index: tl.tensor  # of the matrix
    expert: tl.tensor
    first: tl.tensor  # feature
    exists: tl.tensor  # whether there is such an expert


def launch_gemv(
    kernel: Any, call: Gemv, block_n: int, warps: int, *others: Any, registers: int | None = None, **tiling: Any
) -> None:
    x, matrices, out, norm, activation, ids, routing_weights, residual, scale, is_in_step = call
    sizes = sizes_of(matrices, block_n) | ({"tiles": ceil_div(matrices[0].n, block_n)} if activation else {})
    config = kernel_config(
        **sizes | {name: getattr(call, name) for name in ("mode", "choices", "parts")} | tiling,
        **(activation._asdict() if activation else {}),
        experts=0 if ids is None else len(matrices[0].data),
        by_tile=call.tokens > 1,
        is_in_step=is_in_step,
        offset=0 if norm is None else norm.offset,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
    )
    launch(
        kernel,
        (len(out) * sizes["tiles"],),
        *(x, None if norm is None else norm.weight, *pointers_of(matrices), ids, routing_weights, residual, out),
        *(0.0 if norm is None else float(norm.eps), float(scale), *others, config),
        num_warps=warps,
        maxnreg=registers,
    )


def gemv_moe(
    gemv: Callable[[Gemv], None],
    x: Tensor,
    up: Matrix,
    down: Matrix,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    out: Tensor,
) -> None:
    """`fp4.moe` in two launches, for at most `MOST_GEMV_CHOICES` choices."""
    ids, weights, activated = ids.contiguous(), weights.contiguous(), x.new_empty(ids.numel(), down.k)
    gemv(Gemv(x, up.halves() if activation.gated else [up], activated, activation=activation, ids=ids))
    gemv(Gemv(activated, [down], out, ids=ids, routing_weights=weights))


@triton.jit
def locate(ids: "tl.tensor | None", cta: tl.tensor, part: tl.tensor, CFG: tl.constexpr, PDL: tl.constexpr) -> tl.tuple:
    """Weights may be read after this."""
    if not CFG.by_tile:
        row, tile = (cta // CFG.tiles).to(tl.int64), cta % CFG.tiles
    else:
        rows = tl.num_programs(0) // CFG.tiles
        tile = divide(cta, rows)
        row = (cta - tile * rows).to(tl.int64)
    if ids is None:
        pdl_launch_dependents(PDL and CFG.is_in_step)
        index, first = find_matrix(tile, CFG) if CFG.mode == "concat" else (part, tile * CFG.block_n)
        return Place(row, row, index, row * 0, first, True)
    else:
        if CFG.mode == "summed":
            pdl_launch_dependents(PDL)
            source, index = row * CFG.choices + tl.minimum(part, CFG.choices - 1), tile * 0
            expert = tl.where(part < CFG.choices, tl.load(ids + source, cache_modifier=".cg"), -1).to(tl.int64)
        else:
            pdl_wait(PDL)
            source, index, expert = row // CFG.choices, part, tl.load(ids + row).to(tl.int64)
        exists = expert.to(tl.uint64) < CFG.experts
        return Place(row, source, index, tl.where(exists, expert, 0), tile * CFG.block_n, exists)


@triton.jit
def wait(CFG: tl.constexpr, PDL: tl.constexpr) -> None:
    """x may be read after this."""
    pdl_wait_only(PDL)
    pdl_launch_dependents(PDL and not CFG.is_in_step)


@triton.jit
def is_inside(index: tl.tensor, features: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    if CFG.mode == "concat":
        return features < pick(CFG.sizes, index)
    else:
        return features < CFG.sizes[0]


@triton.jit
def load_constants(
    factors: "tl.tuple | None",
    biases: "tl.tuple | None",
    place: tl.tuple,
    features: tl.tensor,
    inside: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tuple:
    index, expert = place.index, place.expert
    factor = load_by_feature(
        factors, CFG.factor_by_expert, CFG.factor_by_feature, index, expert, features, inside, 1.0, CFG
    )
    return factor, load_by_feature(
        biases, CFG.bias_by_expert, CFG.bias_by_feature, index, expert, features, inside, 0.0, CFG
    )


@triton.jit
def load_addends(
    routing_weights: "tl.tensor | None",
    residual: "tl.tensor | None",
    place: tl.tuple,
    features: tl.tensor,
    inside: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tuple:
    """Right after the wait, so that the epilogue does not wait for memory."""
    weights, addend = 1.0, 0.0
    if routing_weights is not None:
        weights = tl.load(routing_weights + place.source).to(tl.float32)
    if residual is not None:
        at = residual + place.row * CFG.residual_stride + features
        addend = tl.load(at, mask=inside).to(tl.float32)
    return weights, addend


@triton.jit
def weigh(acc: tl.tensor, constants: tl.tuple, weights: tl.tensor, place: tl.tuple, CFG: tl.constexpr) -> tl.tensor:
    acc = acc * constants[0] + constants[1]
    return tl.where(place.exists, acc * weights, 0.0) if CFG.mode == "summed" else acc


@triton.jit
def store_result(
    acc: tl.tensor,
    addend: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    place: tl.tuple,
    features: tl.tensor,
    inside: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    if CFG.mode == "concat":
        features += pick(CFG.columns, place.index)
    tl.store(out + place.row * CFG.out_stride + features, addend + scale * acc, mask=inside)
