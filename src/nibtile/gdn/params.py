"""The ops, each with the Params that every tier takes."""

from typing import NamedTuple

from torch import Tensor

from nibtile.gdn.tiers import load
from nibtile.runtime.dispatch import Op, OptionalOut, Out, flattened

NORM_EPSILON = 1e-6  # under l2norm's root
LEAST_GATE = -100.0  # Its exponential is no normal float32. Clamping a lower one keeps sums of gates finite and small.
GATE_GRID = 64  # Multiples of its reciprocal add up exactly over a chunk, so a strong gate costs weak ones no digits.
# The backward divides v's gradient by beta, so it takes a smaller beta for this one. No sum feels the difference.
LEAST_BETA = 2.0**-40


class Batch(NamedTuple):
    """A call's sequences, their states and their results. With `slots`, `final` is a pool, which is also read."""

    cu_seqlens: Tensor | None
    initial: Tensor | None
    slots: Tensor | None  # [N], or [N, drafts]
    accepted: Tensor | None
    out: Out  # contiguous [B, T, ...]
    final: OptionalOut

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
    g: Tensor | None  # [B, T, HV], or in KDA [B, T, HV, K]
    beta: Tensor | None
    A_log: Tensor | None  # [HV]
    dt_bias: Tensor | None  # g's last axis, or its last two
    scale: float
    l2norm: bool
    beta_range: int  # 0 takes beta as it is; 1 and 2 multiply its sigmoid
    lower_bound: float | None = None  # of a KDA gate that is a sigmoid, and not a softplus

    @property
    def has_channel_gates(self) -> bool:
        return self.g is not None and self.g.ndim == 4

    @property
    def has_raw_gate(self) -> bool:
        """Whether g is the input of the gate's activation."""
        return self.A_log is not None or self.lower_bound is not None


class Gradients(NamedTuple):
    """The first two are given. All but the states' are contiguous."""

    out: Tensor
    final: Tensor | None
    q: Out
    k: Out
    v: Out
    gate: Out  # float32, of the log gate. Channel gates are too large for a second pass, so theirs is g's own.
    beta: Out  # float32, of the write strength and not of its raw input
    initial: OptionalOut
    parameters: OptionalOut  # for raw channel gates, float32 [2, HV, K]: each channel's share of A_log's, and dt_bias's


def _keys_first(states: Tensor | None, v_first: bool) -> Tensor | None:
    return states.mT if v_first and states is not None else states


class RuleParams(NamedTuple):
    rule: Rule
    v_first: bool
    batch: Batch

    def keys_first(self) -> tuple[Rule, Batch]:
        """With the states as `[N, HV, K, V]` views."""
        initial, final = (_keys_first(each, self.v_first) for each in (self.batch.initial, self.batch.final))
        return self.rule, self.batch._replace(initial=initial, final=final)


class RuleBackwardParams(NamedTuple):
    rule: Rule
    v_first: bool
    cu_seqlens: Tensor | None
    initial: Tensor | None
    d: Gradients

    def keys_first(self) -> tuple[Rule, Batch, Gradients]:
        """The same. The batch's result is v's gradient."""
        states = self.initial, self.d.final, self.d.initial
        initial, d_final, d_initial = (_keys_first(each, self.v_first) for each in states)
        batch = Batch(self.cu_seqlens, initial, None, None, self.d.v, None)
        return self.rule, batch, self.d._replace(final=d_final, initial=d_initial)


def kind_of(params: RuleParams | RuleBackwardParams) -> tuple[object, ...]:
    """Calls of the same kind are likely to share their kernels."""
    q, v = params.rule.q, params.rule.v
    sizes = q.shape[2:], v.shape[2:], v.shape[0].bit_length(), v.shape[1].bit_length()
    gate = params.rule.has_channel_gates, params.rule.lower_bound
    return q.device, q.dtype, sizes, gate, *[each is None for each in flattened(params)]


class ConvParams(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool
    batch: Batch


class ConvBackwardParams(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool
    cu_seqlens: Tensor | None
    initial: Tensor | None
    d_out: Tensor
    d_x: Out
    d_parameters: Out  # [W + 1, D]: the weight's gradient above the bias's
    d_window: OptionalOut  # [N, L, D], which comes filled with zeros


class NormParams(NamedTuple):
    x: Tensor  # three axes
    gate: Tensor
    weight: Tensor | None
    eps: float
    silu: bool  # or else the sigmoid
    out: Out


class NormBackwardParams(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    eps: float
    silu: bool
    d_out: Tensor
    d_x: Out
    d_gate: Out
    d_weight: OptionalOut


class KktParams(NamedTuple):
    k: Tensor
    g: Tensor | None
    beta: Tensor | None
    cu_seqlens: Tensor | None
    solve: bool
    out: Out


class SolveTrilParams(NamedTuple):
    A: Tensor
    cu_seqlens: Tensor | None
    out: Out


class CumsumParams(NamedTuple):
    g: Tensor
    cu_seqlens: Tensor | None
    chunk_size: int
    reverse: bool
    scale: float
    out: Out


chunked_op = Op("gdn", "chunked_rule", RuleParams, load)
recurrent_op = Op("gdn", "recurrent_rule", RuleParams, load)
rule_backward_op = Op("gdn", "rule_backward", RuleBackwardParams, load)
conv_op = Op("gdn", "conv", ConvParams, load)
conv_backward_op = Op("gdn", "conv_backward", ConvBackwardParams, load)
norm_op = Op("gdn", "norm", NormParams, load)
norm_backward_op = Op("gdn", "norm_backward", NormBackwardParams, load)
kkt_op = Op("gdn", "kkt", KktParams, load)
solve_tril_op = Op("gdn", "solve_tril", SolveTrilParams, load)
cumsum_op = Op("gdn", "cumsum", CumsumParams, load)
