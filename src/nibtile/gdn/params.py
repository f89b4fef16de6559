"""The ops' arguments, as every tier takes them."""

from typing import Any, NamedTuple

from torch import Tensor

NORM_EPSILON = 1e-6  # under l2norm's root
LEAST_GATE = -100.0  # Its exponential is no normal float32. Clamping a lower one keeps sums of gates finite and small.
GATE_GRID = 64  # Multiples of its reciprocal add up exactly over a chunk, so a strong gate costs weak ones no digits.
# The backward divides v's gradient by beta, so it takes a smaller beta for this one. No sum feels the difference.
LEAST_BETA = 2.0**-40

BATCH_SCHEMA = "Tensor? cu_seqlens, Tensor? initial, Tensor? slots, Tensor? accepted, Tensor(a!) out, Tensor(b!)? final"
_RULE = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
    "float scale, bool l2norm, int beta_range, bool v_first"
)
RULE_SCHEMA = f"{_RULE}, {BATCH_SCHEMA}"
BACKWARD_SCHEMA = (
    f"{_RULE}, Tensor? cu_seqlens, Tensor? initial, Tensor d_out, Tensor? d_final, Tensor(a!) d_q, Tensor(b!) d_k, "
    "Tensor(c!) d_v, Tensor(d!) d_gate, Tensor(e!) d_beta, Tensor(f!)? d_initial"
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


class Gradients(NamedTuple):
    """The first two are given. All but the states' are contiguous."""

    out: Tensor
    final: Tensor | None
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor  # float32, of the log gate and not of its raw input
    beta: Tensor  # the same, of the write strength
    initial: Tensor | None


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


def rule_and_gradients(arguments: tuple) -> tuple[Rule, Batch, Gradients]:
    """Splits the arguments of `BACKWARD_SCHEMA`. The batch's result is v's gradient."""
    count = len(Rule._fields)
    v_first, cu_seqlens, initial = arguments[count : count + 3]
    grads = Gradients(*arguments[count + 3 :])
    initial, d_final, d_initial = (
        each.mT if v_first and each is not None else each for each in (initial, grads.final, grads.initial)
    )
    batch = Batch(cu_seqlens, initial, None, None, grads.v, None)
    return Rule(*arguments[:count]), batch, grads._replace(final=d_final, initial=d_initial)


def kind_of(*arguments: Any) -> tuple[object, ...]:
    """Calls of either schema with the same kind are likely to share their kernels."""
    q, v = arguments[0], arguments[2]
    sizes = q.shape[2:], v.shape[2:], v.shape[0].bit_length(), v.shape[1].bit_length()
    return q.device, q.dtype, sizes, *[each is None for each in arguments]
