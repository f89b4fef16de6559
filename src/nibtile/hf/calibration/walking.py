"""Calibrating a model one decoder layer at a time.

Every batch goes through twice: as a stream of the original model, and as one of the quantised model. A decoder layer is
run up to each of its inputs in turn, so that a weight is fitted behind all that come before it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from tqdm.auto import tqdm
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from nibtile.hf.calibration.experts import ExpertsRun, Routed
from nibtile.hf.calibration.fitting import Statistics
from nibtile.hf.calibration.lockstep import Call, Pass, in_lockstep
from nibtile.hf.calibration.rounding import Keep, Pair, Rounder
from nibtile.hf.fp4.building import load
from nibtile.hf.fp4.eligible import is_plain
from nibtile.hf.fp4.experts import StandIn
from nibtile.hf.fp4.mixins import BLOCKS
from nibtile.hf.fp4.plan import Plan
from nibtile.hf.fp4.quantizer import Request

HELD_OUT = 8  # one row in so many judges the weights, and has no part in making them
_BATCH_TOKENS = 2048


class _Reached(BaseException):
    """Ends a trial at the input that it was for."""


def _working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Without instructions for bf16, a CPU is many times faster in float32."""
    has_bf16 = any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    return dtype if device.type != "cpu" or (has_bf16 and dtype == torch.bfloat16) else torch.float32


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _stops_of(model: Any, plan: Plan) -> list[str]:
    """The decoder layers, and outside them each packed layer and the output layer."""
    stops: list[str] = []
    for name, module in model.named_modules():
        is_block = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in model._no_split_modules
        is_stop = name and (is_block or name in plan.layers or module is model.get_output_embeddings())
        if is_stop and not (stops and _is_within(name, stops[-1])):
            stops.append(name)
    return stops


def _move(modules: Iterable[Module], device: torch.device) -> None:
    """Their own tensors, and not their children's."""
    for module in modules:
        own = {"recurse": False, "remove_duplicate": False}
        for name, each in [*module.named_parameters("", **own), *module.named_buffers("", **own)]:
            if not each.is_meta:
                moved = each.to(device)
                setattr(module, name, Parameter(moved, False) if isinstance(each, Parameter) else moved)


class Walk:
    def __init__(self, plan: Plan, device: torch.device, keep: Keep) -> None:
        dtype = _working_dtype(plan.source.dtype, device)
        self.rounder, self._plan, self._device = Rounder(plan, device, dtype, keep), plan, device
        hollow = replace(plan, source=replace(plan.source, dtype=dtype))
        self._model = load(hollow, plan.dense_weights(), Request(hollow, packs=False), {"device_map": "cpu"})
        self._weights: dict[str, Pair] = {}  # of the linear layers at hand
        self._results: dict[str, dict[Pass, Tensor]] = {}  # of the experts at hand
        self._batches: list[tuple[Pass, Pass, bool]] = []  # the two streams, and whether it is held out
        self._running: tuple[Pass, int]  # and its stream
        self._listener: Callable[[str, tuple[Tensor, ...]], None] | None = None
        for name in plan.layers:
            self._tap(name)

    def _tap(self, name: str) -> None:
        layer = self._model.get_submodule(name)
        if experts := self._plan.matches.experts.get(name):
            if block := BLOCKS.get(type(layer).__name__):
                block.add_to(self._model.get_submodule(name.rpartition(".")[0]))
            self._model.set_submodule(name, layer := StandIn(experts.number, *experts.slots[0].shape))
        layer.forward = partial(self._heard, name, None if experts else layer.forward)

    def _heard(self, name: str, forward: Callable[..., Tensor] | None, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._listener is not None:
            self._listener(name, (*args, *kwargs.values()))
        if forward is not None:
            return forward(*args, **kwargs)
        results = self._results.get(name)  # none yet, while the order of calls is found
        return torch.zeros_like(args[0]) if results is None else results[self._running[0]].view_as(args[0]).clone()

    @torch.no_grad()
    def run(self, rows: Tensor) -> None:
        """`rows` is `[rows, tokens]`."""
        model, stops = self._model, _stops_of(self._model, self._plan)
        waiting = {each for name in stops for each in model.get_submodule(name).modules()}
        _move((each for each in model.modules() if each not in waiting), self._device)
        for name in stops:  # the model's own code may read these
            if name in self._plan.layers and name not in self._plan.matches.experts:
                self._fill(name)

        is_held_out, size = torch.arange(len(rows)) % HELD_OUT == HELD_OUT - 1, max(1, _BATCH_TOKENS // rows.shape[1])
        parts = [
            (ids, each) for each in (False, True) for ids in rows[is_held_out == each].to(self._device).split(size)
        ]
        counted = [stop for stop in stops if any(_is_within(name, stop) for name in self._plan.layers)]
        with (
            in_lockstep(model, stops, [ids for ids, _ in parts for _ in range(2)]) as passes,
            tqdm(total=len(counted), desc="calibrating", unit="layer", leave=False) as progress,
        ):
            self._batches = list(zip(passes[0::2], passes[1::2], [each for _, each in parts], strict=True))
            while counted and (stop := _common_stop(passes)) is not None:
                is_last = counted == [stop] or model.get_submodule(stop) is model.get_output_embeddings()
                if stop in counted or not is_last:
                    self._visit(stop, is_last)
                if stop in counted:
                    counted.remove(stop)
                    progress.update()
                if is_last:
                    break

    def _visit(self, stop: str, is_last: bool) -> None:
        names, block = [name for name in self._plan.layers if _is_within(name, stop)], self._model.get_submodule(stop)
        linears = [name for name in names if name not in self._plan.matches.experts]
        _move(block.modules(), self._device)
        for name in linears:
            self._fill(name)
        pending = [name for name in linears if self.rounder.is_pending(self._plan.layers[name][0])]
        pending = [name for name in pending if is_plain(self._plan.source.skeleton.get_submodule(name))]
        for stage in self._stages(pending):
            if stage[0] in self._plan.matches.experts:
                self._run_experts(stage[0])
            else:
                self._fit_together(stage)
        self._fit_singly([name for name in pending if self.rounder.is_pending(self._plan.layers[name][0])])
        for *streams, _ in () if is_last else self._batches:
            for stream, each in enumerate(streams):
                each.go_on(self._enter(each, stream).run())
        for name in linears if names != [stop] else ():
            self._set_weight(name, self._weights.pop(name)[0].to("meta"))
        self._results.clear()
        _move(block.modules() if names != [stop] else (), torch.device("cpu"))

    def _fill(self, name: str) -> None:
        if name not in self._weights:
            (self._weights[name],) = self.rounder.pairs(self._plan.layers[name], None)
            self._set_weight(name, self._weights[name][0])

    def _set_weight(self, name: str, weight: Tensor) -> None:
        layer = self._model.get_submodule(name)
        layer.weight = Parameter(weight.T if isinstance(layer, Conv1D) else weight, False)

    def _enter(self, each: Pass, stream: int) -> Call:
        self._running = each, stream
        for name, pair in self._weights.items():
            self._set_weight(name, pair[stream])
        assert each.call is not None
        return each.call

    def _try_out(self, each: Pass, stream: int, listener: Callable[[str, tuple[Tensor, ...]], None]) -> None:
        self._listener = listener
        with contextlib.suppress(_Reached):
            self._enter(each, stream).try_out()
        self._listener = None

    def _stages(self, pending: Sequence[str]) -> list[list[str]]:
        """In the order of their calls: the experts, and the linear layers that get every token once, by their input."""
        calls, first = list[tuple[str, Tensor]](), self._batches[0][0]
        self._try_out(first, 0, lambda name, inputs: calls.append((name, inputs[0])))
        called, stages = [name for name, _ in calls], dict[object, list[str]]()
        for name, x in calls:
            if name in self._plan.matches.experts:
                if called.count(name) > 1:
                    raise ValueError(f"{name} runs more than once in its layer, so the model cannot be calibrated")
                stages[name] = [name]
            elif name in pending and called.count(name) == 1 and x.shape[:-1].numel() >= first.ids.numel():
                stages.setdefault(id(x), []).append(name)
        return list(stages.values())

    def _inputs_of(self, name: str) -> Iterator[tuple[list[list[Tensor]], bool]]:
        """For each batch: the layer's arguments in each stream, as rows, and whether it is held out."""

        def listen(called: str, inputs: tuple[Tensor, ...]) -> None:
            if called == name:
                found.append([each.reshape(-1, each.shape[-1]) for each in inputs])
                raise _Reached

        for *streams, is_held_out in self._batches:
            found: list[list[Tensor]] = []
            for stream, each in enumerate(streams):
                self._try_out(each, stream, listen)
            if len(found) == 2 and found[0][0].shape == found[1][0].shape:
                yield found, is_held_out

    def _fit_together(self, names: Sequence[str]) -> None:
        matrices = [self._plan.layers[name][0] for name in names]
        statistics = Statistics(matrices[0].values.shape[1], self._device)
        for (exact, actual), is_held_out in self._inputs_of(names[0]):
            statistics.add(exact[0], actual[0], is_held_out)
            self.rounder.note_inputs(matrices, actual[0])
        self._weights |= zip(names, self.rounder.pairs(matrices, statistics), strict=True)

    def _fit_singly(self, names: Sequence[str]) -> None:
        """Layers that get some tokens, or are called again. The streams' rows need not match, so one stream serves."""
        found: dict[str, Statistics] = {}

        def listen(is_held_out: bool, name: str, inputs: tuple[Tensor, ...]) -> None:
            if name in names and (x := inputs[0].flatten(0, -2)).numel():
                found[name] = found.get(name) or Statistics(x.shape[1], self._device)
                found[name].add(x, x, is_held_out)
                self.rounder.note_inputs(self._plan.layers[name], x)

        for _, each, is_held_out in self._batches if names else ():
            self._try_out(each, 1, partial(listen, is_held_out))
        for name in list(found):
            (self._weights[name],) = self.rounder.pairs(self._plan.layers[name], found.pop(name))

    def _run_experts(self, name: str) -> None:
        """Their results for every batch are kept, since their weights are not."""
        inputs, held_out = zip(*self._inputs_of(name), strict=True)
        sizes = [len(each[0][0]) for each in inputs]
        streams = [Routed(*map(torch.cat, zip(*each, strict=True))) for each in zip(*inputs, strict=True)]
        del inputs
        is_held_out = torch.tensor(held_out).repeat_interleave(torch.tensor(sizes)).to(self._device)
        run = ExpertsRun(self._plan.matches.experts[name], streams, is_held_out, self.rounder)
        self._results[name] = {
            batch[stream]: part  # type: ignore[misc]
            for stream, result in enumerate(run.results(self._plan.layers[name]))
            for batch, part in zip(self._batches, result.split(sizes), strict=True)
        }


def _common_stop(passes: Sequence[Pass]) -> str | None:
    stop, *others = {each.call and each.call.name for each in passes}
    if others:
        raise ValueError("the model takes different layers for different text, so it cannot be calibrated")
    return stop
