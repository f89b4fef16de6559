"""A checkpoint's tensors, gathered into the weights that they stand for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibtile.checkpoint.errors import CheckpointError, fault
from nibtile.checkpoint.schemes import Scheme
from nibtile.checkpoint.shards import Entry
from nibtile.fp4 import FP4Tensor
from nibtile.fp4.formats import BLOCK_SIZES
from nibtile.runtime.integers import ceil_div, row_passes

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_POWERS_OF_TWO = torch.uint8, torch.float8_e8m0fnu
# These serve quantised activations and caches, which a loaded model does without, or say nothing new.
_UNUSED = (
    *("input_scale", "input_scale_2", "input_global_scale", "input_zero_point", "activation_scale", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "k_bias", "v_bias", "kv_scale", "prob_output_scale", "weight_shape"),
)


@dataclass(frozen=True)
class Weight:
    """A tensor under the name that a dense checkpoint gives it. `format` is None, "fp8", "nvfp4" or "mxfp4"."""

    name: str
    shape: tuple[int, ...]
    data: Entry
    format: str | None = None
    scales: Entry | None = None
    tensor_scale: Entry | None = None
    block: tuple[int, ...] = ()  # of an FP8 weight
    kept: tuple[int, tuple[range, ...]] | None = None  # an axis and the runs along it that `dense` returns
    by_columns: bool = False  # a stack of FP4 matrices, whose codes and scales are stored transposed

    @property
    def is_fp4(self) -> bool:
        return self.format in BLOCK_SIZES

    @property
    def parts(self) -> dict[str, Entry]:
        """The stored tensors that it has, by their fields' names."""
        return {name: entry for name in ("data", "scales", "tensor_scale") if (entry := getattr(self, name))}

    def fault(self, cause: str) -> CheckpointError:
        return fault(self.data.path, f"{self.data.name} {cause}")

    def share(self, axis: int, runs: Sequence[range]) -> "Weight":
        """Only its bytes are read, unless the runs could cut through the blocks of its scales."""
        size, block = self.shape[axis], BLOCK_SIZES.get(self.format or "", 1) if axis == len(self.shape) - 1 else 1
        if self.format == "fp8" or any(run.start % block or run.stop % block for run in runs):
            return replace(self, kept=(axis, tuple(runs)))
        shape = *self.shape[:axis], sum(map(len, runs)), *self.shape[axis + 1 :]
        scales = None if self.scales is None else self.scales.share(axis, runs, size)
        return replace(self, shape=shape, data=self.data.share(axis, runs, size), scales=scales)

    def reshaped(self, shape: tuple[int, ...]) -> "Weight":
        """Of a dense one."""
        return replace(self, shape=shape, data=replace(self.data, shape=shape))

    def fp4(self, index: int | None = None) -> FP4Tensor:
        assert self.scales is not None
        assert self.format is not None
        codes, scales = self.data.read(index).view(torch.uint8), self.scales.read(index)
        if self.by_columns:
            codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
        codes, scale = codes.view(*self.shape[index is not None : -1], -1), self._tensor_scale()
        if scale is not None and scale.ndim:  # one for each expert
            scale = scale[:, None].expand(self.shape[:2]) if index is None else scale[index]
        return FP4Tensor(codes, scales, self.format, scale)

    def _tensor_scale(self) -> Tensor | None:
        if (entry := self.tensor_scale) is None:
            return None
        given = entry.read().float().squeeze()
        scale = given.reciprocal() if entry.name.endswith("global_scale") else given
        if (wrong := given[~((scale >= 0) & (scale < torch.inf))]).numel():
            raise fault(entry.path, f"{entry.name} is {wrong[0].item()}, but must be positive and finite")
        return scale

    def block_scales(self, index: int | None = None) -> Tensor:
        """FP8's, as float32 `[matrices, rows of blocks, columns of blocks]`. One matrix may stand for all."""
        assert self.scales is not None
        scales = self.scales.read()
        scales = scales.view(torch.float8_e8m0fnu).float() if scales.dtype in _POWERS_OF_TWO else scales.float()
        scales = scales.view(-1, *map(ceil_div, self.shape[-2:], self.block))
        return scales if index is None or len(scales) == 1 else scales[index, None]

    def dense(self, dtype: torch.dtype, index: int | None = None) -> Tensor:
        """`dtype` is that of decoded values. What was stored dense keeps its own."""
        if self.kept is not None:
            whole, (axis, runs) = replace(self, kept=None).dense(dtype), self.kept
            return torch.cat([whole.narrow(axis, run.start, len(run)) for run in runs], axis)
        if self.is_fp4:
            return self.fp4(index).dequantize(dtype)
        values = self.data.read(index)
        if self.scales is None:
            return values
        scales = self.block_scales(index)
        out, (rows, columns) = torch.empty_like(values, dtype=dtype), self.shape[-2:]
        for part in row_passes(rows, values.numel() // max(rows, 1)):
            factors = scales[:, torch.arange(part.start, part.stop) // self.block[0]]
            out[..., part, :] = (
                values[..., part, :].float() * factors.repeat_interleave(self.block[1], 2)[..., :columns]
            )
        return out


def gather_scales(entries: dict[str, Entry], scheme: Scheme | None) -> dict[str, Entry]:
    """The tensors that are no weights, and no part of one."""
    leaves = {name: name.rpartition(".")[2].rpartition("_proj_")[2] for name in entries if scheme}
    return {name: entries[name] for name, leaf in leaves.items() if leaf in _UNUSED}


def nvfp4_inputs(scales: dict[str, Entry], weights: dict[str, Weight], scheme: Scheme | None) -> dict[str, str]:
    """For each NVFP4 layer that has one, the tensor scale of its inputs in NVFP4."""
    leaves = ["input_global_scale", "input_scale_2", *(["input_scale"] if scheme and scheme.nvfp4_inputs else [])]
    layers = [name.removesuffix(".weight") for name, weight in weights.items() if weight.format == "nvfp4"]
    return {layer: f"{layer}.{leaf}" for layer in layers for leaf in leaves if f"{layer}.{leaf}" in scales}


def gather_weights(entries: dict[str, Entry], scheme: Scheme | None) -> dict[str, Weight]:
    """Every shape and type is checked here, before any data is read."""
    if scheme is None:
        return {name: Weight(name, entry.shape, entry) for name, entry in entries.items()}
    scales, weights = gather_scales(entries, scheme), {}
    left = {name: entry for name, entry in entries.items() if name not in scales}
    for name, entry in entries.items():
        if name.endswith(".weight_packed"):
            weight = _fp4(name.removesuffix("_packed"), entry, left, "_scale", "_global_scale")
        elif name.endswith("_proj_blocks"):
            weight = _fp4(name.removesuffix("_blocks"), entry, left, "_scales", "_scale_2")
        elif name.endswith("_proj") and entry.dtype == torch.uint8:  # ModelOpt's Llama 4
            weight = _fp4(name, entry, left, "_weight_scale", "_weight_scale_2", by_columns=True)
        elif name.endswith(".weight") and (entry.dtype == torch.uint8 or _has_signed_codes(entry, left)):
            weight = _fp4(name, entry, left, "_scale", "_scale_2")
        elif name.endswith((".weight", "_proj")) and entry.dtype in _FP8:
            weight = _fp8(entry, left, scheme)
        else:
            continue
        weights[weight.name] = weight
        del left[name]

    strangers = defaultdict(list)
    for name, entry in left.items():
        layer, _, leaf = name.rpartition(".")
        if leaf != "bias":
            strangers[f"{layer}.weight"].append(entry)
    for name in weights:
        for entry in strangers[name]:  # zero points, smoothing or a low-rank part: to leave one out would be wrong
            raise fault(entry.path, f"{entry.name} belongs to an unknown scheme")
    weights |= {name: Weight(name, entry.shape, entry) for name, entry in left.items()}
    places = {name: place for place, name in enumerate(entries)}
    return dict(sorted(weights.items(), key=lambda item: places[item[1].data.name]))


def _short_name(name: str) -> str:
    """What DeepSeek-V4 calls a weight's scales."""
    return f"{name.removesuffix('.weight')}.scale"


def _has_signed_codes(data: Entry, left: dict[str, Entry]) -> bool:
    return data.dtype == torch.int8 and getattr(left.get(_short_name(data.name)), "dtype", None) in _POWERS_OF_TWO


def _companion(data: Entry, left: dict[str, Entry], *names: str) -> Entry:
    for name in names:
        if name in left:
            return left.pop(name)
    raise fault(data.path, f"{data.name} lacks its scale, {names[0]}")


def _fp4(
    name: str, data: Entry, left: dict[str, Entry], scales_suffix: str, tensor_suffix: str, by_columns: bool = False
) -> Weight:
    # gpt-oss has experts, rows, blocks and a block's bytes
    axes = (4,) if data.name.endswith("_blocks") else (3,) if by_columns else (2, 3)
    if data.dtype not in (torch.uint8, torch.int8) or len(data.shape) not in axes:
        raise fault(data.path, f"{data.name} is {data.dtype} {list(data.shape)}, but must be uint8 with {axes[0]} axes")

    def by_rows(shape: tuple[int, ...]) -> list[int]:
        return [shape[0], *shape[:0:-1]] if by_columns else list(shape)

    *rows, pairs = (*data.shape[:2], data.shape[2] * data.shape[3]) if axes == (4,) else by_rows(data.shape)
    shape, scales = (*rows, 2 * pairs), _companion(data, left, name + scales_suffix, _short_name(name))
    if scales.dtype not in (torch.float8_e4m3fn, *_POWERS_OF_TWO):
        raise fault(scales.path, f"{scales.name} is {scales.dtype}, but must be float8_e4m3fn or uint8")
    format = "nvfp4" if scales.dtype == torch.float8_e4m3fn or name + tensor_suffix in left else "mxfp4"
    needed = [*shape[:-1], ceil_div(shape[-1], BLOCK_SIZES[format])]
    if not scales.shape or by_rows(scales.shape) != needed or shape[-1] % BLOCK_SIZES[format]:
        sizes = f"{list(scales.shape)}, but {format} values of shape {list(shape)} need {needed}"
        raise fault(scales.path, f"{scales.name} has shape {sizes}")
    tensor_scale = _companion(data, left, name + tensor_suffix) if format == "nvfp4" else None
    if tensor_scale is not None and _squeezed(tensor_scale.shape) not in ([], rows[:-1]):
        raise fault(
            tensor_scale.path,
            f"{tensor_scale.name} has shape {list(tensor_scale.shape)}, but must be one number a matrix",
        )
    return Weight(name, shape, data, format, scales, tensor_scale, by_columns=by_columns)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _fp8(data: Entry, left: dict[str, Entry], scheme: Scheme) -> Weight:
    """One scale serves the matrix, a row, 32 columns of a row, or a block. DeepSeek's "inverse" multiplies too."""
    names = (f"{data.name}{suffix}" for suffix in ("_scale", "_scale_inv", "_weight_scale"))
    scales = _companion(data, left, *names, _short_name(data.name))
    if len(data.shape) >= 2:
        *experts, rows, columns = data.shape
        blocks = (rows, columns), (1, columns), (1, 32), *scheme.fp8_blocks
        grids = {block: [ceil_div(rows, block[0]), ceil_div(columns, block[1])] for block in blocks}
        for seen in list, _squeezed:  # one row of blocks may have as many scales as the matrix has rows
            for block, grid in grids.items():
                if seen(scales.shape) in (seen(grid), seen(experts + grid)):
                    return Weight(data.name, data.shape, data, "fp8", scales, block=block)
    cause = f"has shape {list(scales.shape)}, which fits no blocks of FP8 values of shape {list(data.shape)}"
    raise fault(scales.path, f"{scales.name} {cause}")
