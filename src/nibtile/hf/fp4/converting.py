"""From one checkpoint to an FP4 one, a matrix at a time, with no whole model in memory."""

import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from nibtile.checkpoint import compressed
from nibtile.checkpoint.errors import fault, naming
from nibtile.checkpoint.folder import CONFIG, copy_side_files, write_json
from nibtile.checkpoint.pieces import Matrix, Piece
from nibtile.checkpoint.shards import Layout, ShardWriter, read_entries, size_of
from nibtile.checkpoint.weights import Weight
from nibtile.fp4 import FP4Tensor
from nibtile.fp8.tensor import FP8Tensor
from nibtile.hf.calibration.fitting import relative
from nibtile.hf.calibration.request import Calibration
from nibtile.hf.fp4.finishing import Names, dense_layers, finish, to_keep_apart
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.replacing import outdated_files
from nibtile.hf.fp4.staging import files_in, staged
from nibtile.runtime.integers import row_passes


@dataclass(frozen=True)
class Outcome:
    bytes_before: int
    bytes_after: int
    errors: dict[str, float]  # each quantised layer's relative L2 error, if it was not calibrated
    output_errors: dict[str, tuple[float, float]]  # if it was, that of its results: with calibration, and without


def check_destination(destination: Path, overwrite: bool) -> None:
    with naming(destination, "cannot be written"):
        if destination.is_file():
            raise fault(destination, "is a file, but must be a folder")
        names = os.listdir(destination) if destination.exists() else []
    if not overwrite and any(not name.startswith(".nibtile-partial-") for name in names):
        raise fault(destination, "is not empty; give --overwrite to replace the model in it")


def convert(
    plan: Plan,
    destination: Path,
    device: torch.device,
    *,
    overwrite: bool,
    shard_bytes: int,
    calibration: Calibration | None = None,
    with_input_scales: bool = True,
) -> Outcome:
    source = plan.source
    check_destination(destination, overwrite)
    if destination.exists() and destination.samefile(source.folder):
        raise fault(destination, "is the model being read, which would be lost")
    owners = {matrix.name: name for name, matrices in plan.layers.items() for matrix in matrices}
    places = {name: place for place, name in enumerate(source.weights)}
    dense = plan.dense_weights()
    axes = {name: len(each.shape) for name, each in dense.items()}
    apart = {name: dense.pop(name).dense(source.dtype) for name in to_keep_apart(source.skeleton, axes)}
    jobs: list[Matrix | Weight] = [*(each for layer in plan.layers.values() for each in layer), *dense.values()]
    jobs.sort(key=lambda job: places[_piece_of(job).weight.name])  # the order of the shards' bytes
    layouts = {name: layout for job in jobs for name, layout in _layouts(plan, job).items()}
    total = sum(map(size_of, layouts.values()))
    shards = {weight.data.path for weight in source.weights.values()}
    sources = [*shards, *source.folder.iterdir()]

    sums: dict[str, Tensor] = {}
    with staged(destination, total + plan.leftovers().nbytes, with_tokenizer=True, sources=sources) as folder:
        copy_side_files(source.folder, folder)
        # A file in the way should not wait for the end.
        outdated_files(destination, folder, [*files_in(folder), CONFIG], with_tokenizer=True, sources=sources)
        writer = ShardWriter(folder, layouts, shard_bytes)
        fitted = {} if calibration is None else calibration.run(device, partial(_write_matrix, plan, writer))
        if not with_input_scales:
            plan.largest_inputs.clear()
        jobs = [job for job in jobs if isinstance(job, Weight) or job.name not in fitted]
        left = sum(size_of(layout) for job in jobs for layout in _layouts(plan, job).values())
        with tqdm(total=left, desc="quantising", unit="B", unit_scale=True, leave=False) as progress:
            for job in jobs:
                progress.set_postfix_str(_piece_of(job).weight.data.path.name, refresh=False)
                if (squares := _write(plan, job, writer, device)) is not None:
                    sums[owners[job.name]] = squares + sums.get(owners[job.name], 0)
                progress.update(sum(map(size_of, _layouts(plan, job).values())))
        writer.finish()
        write_json(folder / CONFIG, _untied(source.settings) if plan.unties else source.settings)
        finish(folder, source.skeleton, _names(plan), plan.leftovers(), apart, source.dtype, shard_bytes)
        after = sum(entry.nbytes for entry in read_entries(folder).values())
        check_destination(destination, overwrite)  # another run may have ended meanwhile

    before = sum(path.stat().st_size for path in shards)
    errors = {name: math.sqrt(sums[name][0] / sums[name][1].clamp(min=1e-300)) for name in plan.layers if name in sums}
    by_layer = {
        name: [fitted[each.name] for each in layer if each.name in fitted] for name, layer in plan.layers.items()
    }
    return Outcome(before, after, errors, {name: relative(each) for name, each in by_layer.items() if each})


def _untied(settings: dict[str, Any]) -> dict[str, Any]:
    inner = settings.get("text_config")
    return settings | {"tie_word_embeddings": False} | ({"text_config": _untied(inner)} if inner else {})


def _piece_of(job: Matrix | Weight) -> Piece:
    return job.values if isinstance(job, Matrix) else Piece(job)


def _layouts(plan: Plan, job: Matrix | Weight) -> dict[str, Layout]:
    if isinstance(job, Weight):
        return {job.name: (plan.source.dtype if job.format else job.data.dtype, job.shape)}
    if (format := plan.formats[job.name]) == "fp8":
        scales = compressed.fp8_scales(job.values.row_scales(), job.values.group)
        codes = torch.float8_e4m3fn, job.values.shape
        return {f"{job.name}.weight": codes, f"{job.name}.weight_scale": (scales.dtype, tuple(scales.shape))}
    layouts = compressed.layouts_of(job.name, job.values.shape, format)
    return layouts | ({f"{job.name}.bias": (job.bias.weight.data.dtype, job.bias.shape)} if job.bias else {})


def _write_matrix(plan: Plan, writer: ShardWriter, matrix: Matrix, weight: FP4Tensor | FP8Tensor) -> None:
    for name, tensor in compressed.tensors_of(matrix.name, weight).items():
        writer.write(name, tensor)
    if matrix.bias is not None:
        writer.write(f"{matrix.name}.bias", matrix.bias.dense(plan.source.dtype))


def _write(plan: Plan, job: Matrix | Weight, writer: ShardWriter, device: torch.device) -> Tensor | None:
    """Returns the sums of squares of a quantised matrix's error and of its values."""
    if isinstance(job, Weight):
        writer.write(job.name, job.dense(plan.source.dtype))
        return None
    weight, dense = plan.values_of(job, device)
    _write_matrix(plan, writer, job, weight)
    if dense is None or not isinstance(weight, FP4Tensor):
        return None
    sums = []
    for rows in row_passes(*dense.shape):
        exact = dense[rows].float()
        rounded = FP4Tensor(weight.codes[rows], weight.scales[rows], weight.format, weight.global_scale).dequantize()
        sums.append(torch.stack([rounded.sub_(exact).norm(), exact.norm()]))
    return torch.stack(sums).cpu().double().square().sum(0)


def _names(plan: Plan) -> Names:
    stored = {name: each.name for name, each in plan.matrices_by_name().items()}
    return Names(stored, dense_layers(plan.source.skeleton, but=plan.layers))
