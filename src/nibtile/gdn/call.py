"""The ops' arguments, as every tier takes them."""

from typing import NamedTuple

from torch import Tensor

NORM_EPSILON = 1e-6  # under l2norm's root
LEAST_GATE = -100.0  # Its exponential is no normal float32. Clamping a lower one keeps sums of gates finite and small.
GATE_GRID = 64  # Multiples of its reciprocal add up exactly over a chunk, so a strong gate costs weak ones no digits.

BATCH_SCHEMA = "Tensor? cu_seqlens, Tensor? initial, Tensor? slots, Tensor? accepted, Tensor(a!) out, Tensor(b!)? final"
RULE_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
    f"float scale, bool l2norm, int beta_range, bool v_first, {BATCH_SCHEMA}"
)


class Batch(NamedTuple):
    """A call's sequences, their states and their results. With `slots`, `final` is a pool, which is also read."""

    cu_seqlens: Tensor | None
    initial: Tensor | None
    slots: Tensor | None  # [N], or [N, drafts]
    accepted: Tensor | None
    out: Tensor  # contiguous [B, T, ...]
    final: Tensor | None

    @property
    def sequences(self) -> int:
        return self.out.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def drafts(self) -> int:
        """How many tokens of a sequence keep a state of their own. With 0, only the last state is kept."""
        return self.slots.shape[1] if self.slots is not None and self.slots.ndim == 2 else 0

    @property
    def source(self) -> Tensor | None:
        """Where the first states are."""
        return self.initial if self.slots is None else self.final


class Rule(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    A_log: Tensor | None  # given, g is the gate's raw input
    dt_bias: Tensor | None
    scale: float
    l2norm: bool
    beta_range: int  # 0 takes beta as it is; 1 and 2 multiply its sigmoid


def with_keys_first(batch: Batch, v_first: bool) -> Batch:
    """With its states as `[N, HV, K, V]` views."""
    if not v_first:
        return batch
    initial, final = (None if each is None else each.mT for each in (batch.initial, batch.final))
    return batch._replace(initial=initial, final=final)


def rule_and_batch(arguments: tuple) -> tuple[Rule, Batch]:
    """Splits the arguments of `RULE_SCHEMA`."""
    count = len(Rule._fields)
    return Rule(*arguments[:count]), with_keys_first(Batch(*arguments[count + 1 :]), arguments[count])
