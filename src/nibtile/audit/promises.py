"""Checks of one trial on a device. Each raises `Fault`, and otherwise returns how many calls it judged."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nibtile.audit.comparing import Fault, bits, same_bits
from nibtile.audit.inputs.views import framed
from nibtile.audit.trial import Maker, Trial, seeded
from nibtile.runtime.checks import INDICES

_HOSTILE = (-(2**31), -(2**20), -2, -1, 0, 2**10, 2**20, 2**30, 2**31 - 1)
_HOSTILE_WIDE = (*_HOSTILE, -(2**63), -(2**32), 2**31, 2**32 + 1, 2**63 - 1)


def _with_hostile(indices: Tensor, dtype: torch.dtype, ends: Sequence[int]) -> Tensor:
    """Some are far out, and some are one of the `ends`: just past a tensor, where a frame shows a write."""
    for values in (_HOSTILE if dtype == torch.int32 else _HOSTILE_WIDE), ends:
        chosen = torch.tensor(values)[torch.randint(len(values), indices.shape)].to(indices.device)
        indices = chosen.where((torch.rand(indices.shape) < 0.4).to(indices.device), indices)
    return indices.to(dtype)


def hostile_trials(trial: Trial, rounds: int, dtypes: Sequence[torch.dtype] = (torch.int32,)) -> list[Trial]:
    """With pages, lengths, slots, boundaries or experts out of range: in each argument alone, and then in all."""
    names = [name for name, each in trial.arguments.items() if getattr(each, "dtype", None) in INDICES]
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    ends = [each.shape[:axes].numel() for each in trial.tensors() for axes in (1, 2)]
    return [
        trial.mapped(lambda indices: _with_hostile(indices, dtype, ends), *group)  # noqa: B023
        for dtype in dtypes
        for group in (groups if dtype == torch.int32 else groups[-1:])
        for _ in range(rounds)
    ]


def hostile_indices(make: Maker, device: torch.device, rounds: int = 8) -> int:
    """Bad indices write nothing around the arguments, and leave nothing behind that changes a later call."""
    trial = seeded(make, device)
    hostile = hostile_trials(trial, rounds, INDICES)
    if not hostile:
        return 0
    run, margins = trial.runner(), []
    before = run()

    def frame(tensor: Tensor) -> Tensor:
        inside, around = framed(tensor)
        margins.append((around, around.clone()))
        return inside

    for each in hostile:
        each.mapped(frame).runner()()
        if not all(same_bits(*pair) for pair in margins):
            raise Fault("a bad index wrote outside a tensor")
        margins.clear()
    hold_bits(run(), before, "after calls with bad indices")
    return len(hostile)


def repeats(make: Maker, device: torch.device, count: int = 1000) -> int:
    """Two streams take turns on their own inputs, while large products on a third compete for the SMs."""
    trials = [seeded(make, device, seed) for seed in range(2)]
    runs, streams = [each.runner() for each in trials], [torch.cuda.Stream(device) for _ in range(3)]
    firsts = [run() for run in runs]
    trials[0].hold(firsts[0], trials[0].expected())
    wanted = [[bits(each) for each in results] for results in firsts]
    differed = torch.zeros(2, dtype=torch.bool, device=device)
    load = torch.randn(4096, 4096, dtype=torch.bfloat16, device=device)
    torch.cuda.synchronize(device)
    for turn in range(count):
        if turn % 4 == 0:
            with torch.cuda.stream(streams[2]):
                load[: 128 << turn // 4 % 6] @ load
        with torch.cuda.stream(streams[turn % 2]):
            for result, first in zip(runs[turn % 2](), wanted[turn % 2], strict=True):
                differed[turn % 2].logical_or_((bits(result) != first).any())
    torch.cuda.synchronize(device)
    if differed.any():
        raise Fault("a repeated call gave other bits")
    return count


def _captured(run: Callable[[], list[Tensor]], pool: object) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):  # type: ignore[arg-type]
        results = run()
    return graph, results


def graphs(makers: Sequence[Maker], device: torch.device, rounds: int = 10) -> int:
    """Graphs that share a pool replay in any order on new inputs and lengths. Those that do not, replay at once."""
    trials = [seeded(make, device) for make in makers]
    runs, pool = [each.runner() for each in trials], torch.cuda.graph_pool_handle()
    for run in runs:
        run()
    shared, apart = [_captured(run, pool) for run in runs], [_captured(run, None) for run in runs]
    for make, trial in zip(makers, trials, strict=True):
        fresh = seeded(make, device, 1).arguments
        for name, value in trial.arguments.items():
            if isinstance(value, Tensor) and name not in trial.written:
                value.copy_(fresh[name])
    eager, streams = [run() for run in runs], [torch.cuda.Stream(device) for _ in range(2)]
    for _ in range(rounds):
        for number in torch.randperm(len(runs)).tolist():
            shared[number][0].replay()
            hold_bits(shared[number][1], eager[number], f"in graph {number} of a shared pool")
        for place, number in enumerate(torch.randperm(len(runs)).tolist()):
            with torch.cuda.stream(streams[place % 2]):
                apart[number][0].replay()
        torch.cuda.synchronize(device)
        for number, (_, results) in enumerate(apart):
            hold_bits(results, eager[number], f"in graph {number}, beside others")
    return 2 * rounds * len(runs)


def hold_bits(results: Sequence[Tensor], wanted: Sequence[Tensor], when: str) -> None:
    if not all(same_bits(*pair) for pair in zip(results, wanted, strict=True)):
        raise Fault(f"a result has other bits {when}")
