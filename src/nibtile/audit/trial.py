"""One call of an operator, with the definition that it must match."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nibtile.audit.comparing import Fault, relative_error
from nibtile.fp4 import FP4Tensor

Arguments = dict[str, Any]
Maker = Callable[[torch.device], "Trial"]


@dataclass(frozen=True)
class Trial:
    """`operator` and `definition` take `arguments` by name, and return tensors that pair up."""

    operator: Callable[..., Any]
    definition: Callable[..., Any]
    arguments: Arguments
    limit: float  # on each result's relative L2 error
    batched: Mapping[str, int] = field(default_factory=dict)  # arguments' axes that become the results' first
    written: tuple[str, ...] = ()  # arguments that the operator changes
    prepare: Callable[[Arguments], Arguments] = dict  # what is done once, before the operator's calls
    is_backward: bool = False

    def runner(self) -> Callable[[], list[Tensor]]:
        """Each call starts from the same state, and its results outlast the next."""
        arguments = self.prepare(self.arguments)
        saved = [(arguments[name], arguments[name].clone()) for name in self.written]

        def run() -> list[Tensor]:
            results = tensors_of(self.operator(**arguments))
            if saved:
                results = [each.clone() for each in results]
            for tensor, before in saved:
                tensor.copy_(before)
            return results

        return run

    def expected(self) -> list[Tensor]:
        return tensors_of(self.definition(**self.arguments))

    def hold(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        if not (error := worst_error(results, expected)) <= self.limit:
            raise Fault(f"the error is {error:.1e}, and the limit {self.limit:.0e}")

    def tensors(self) -> list[Tensor]:
        return tensors_of(list(self.arguments.values()))

    def mapped(self, change: Callable[[Tensor], Tensor], *names: str) -> "Trial":
        """With each tensor changed, or those of the named arguments."""

        def changed(value: Any) -> Any:
            if isinstance(value, FP4Tensor):
                scale = value.global_scale
                scale = scale if scale is None or (names and scale.ndim == 0) else change(scale)
                return FP4Tensor(change(value.codes), change(value.scales), value.format, scale)
            return change(value) if isinstance(value, Tensor) else value

        some = {name: changed(self.arguments[name]) for name in names or self.arguments}
        return replace(self, arguments=self.arguments | some)

    def with_batch(self, size: int) -> "Trial":
        """Its last entry, `size` times over. Only arguments that are written take memory for that."""
        trial = self
        for name in self.batched.keys() & self.arguments.keys():

            def repeated(tensor: Tensor, axis: int = self.batched[name], own: bool = name in self.written) -> Tensor:
                view = tensor.narrow(axis, -1, 1).expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
                return view.contiguous() if own else view

            trial = trial.mapped(repeated, name)
        return trial

    def backward(self, names: Sequence[str], limit: float, **seeds: Tensor) -> "Trial":
        """Of the gradients of those named arguments that it has. `seeds` are the gradients of its first results."""
        names = [name for name in names if name in self.arguments]

        def through(function: Callable[..., Any], widen: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
            def gradients(**arguments: Any) -> tuple[Tensor, ...]:
                given = [widen(arguments.pop(name)) for name in seeds]
                leaves = {name: widen(arguments[name]).detach().requires_grad_() for name in names}
                results = tensors_of(function(**arguments | leaves))[: len(given)]
                return torch.autograd.grad(results, list(leaves.values()), given, materialize_grads=True)

            return gradients

        return replace(
            self,
            operator=through(self.operator, Tensor.detach),
            definition=through(self.definition, Tensor.double),
            arguments=self.arguments | seeds,
            limit=limit,
            batched=self.batched and {**self.batched, **dict.fromkeys(seeds, 0)},
            is_backward=True,
        )


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, FP4Tensor):
        value = value.codes, value.scales, value.global_scale
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_of(each)]
    return [value] if isinstance(value, Tensor) else []


def worst_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """NaN if any is."""
    return torch.tensor([relative_error(*pair) for pair in zip(results, expected, strict=True)]).max().item()


def seeded(make: Maker, device: torch.device, seed: int = 0) -> Trial:
    torch.manual_seed(seed)
    return make(device)


def random_parts(total: int, count: int) -> list[int]:
    """That many lengths, some perhaps 0, with that sum."""
    cuts = torch.randint(0, total + 1, (count - 1,)).sort().values.tolist()
    return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]
