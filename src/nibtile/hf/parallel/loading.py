"""Loading one rank's share of a model."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from nibtile.hf.fp4.building import load
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.quantizer import Request
from nibtile.hf.parallel.ranks import from_all, mesh_for, together
from nibtile.hf.parallel.reading import make_split, own_matrices, own_weights
from nibtile.hf.parallel.running import connect, shrink
from nibtile.hf.report import Report


def load_share(
    planned: Callable[[], Plan], tp_plan: object, given_mesh: Any, options: dict[str, Any]
) -> tuple[Plan, Any]:
    mesh = mesh_for(tp_plan, given_mesh, options)
    plan = together(mesh, planned)
    split = together(mesh, partial(make_split, plan, mesh))
    if split.left:
        warnings.warn(f"every rank holds the whole of some layers:\n{Report(left=split.left)}", stacklevel=3)
    weights, plan.layers = own_weights(plan, split, plan.dense_weights()), own_matrices(plan, split)

    # A tensor scale follows from the whole matrix, so the shares are those of one process's bytes.
    cut = [matrices[0] for name, matrices in plan.layers.items() if f"{name}.weight" in split.cuts]
    cut = [each for each in cut if plan.formats[each.name] == "nvfp4" and not each.values.weight.is_fp4]
    found = from_all(mesh, together(mesh, lambda: [plan.largest_of(each, options["device_map"][""]) for each in cut]))
    plan.largest = {each.name: max(shares) for each, *shares in zip(cut, *found, strict=True)}

    request = Request(plan, partial(shrink, split=split))
    loaded = together(mesh, partial(load, plan, weights, request, options, split.shape_of))
    model: Any = loaded[0] if isinstance(loaded, tuple) else loaded
    if not plan.layers:  # the quantizer served only to shrink it
        for name in "hf_quantizer", "is_quantized", "quantization_method":
            model.__dict__.pop(name, None)
        vars(model.config).pop("quantization_config", None)
    connect(model, split)
    return plan, loaded
