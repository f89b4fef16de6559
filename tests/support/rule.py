"""Problems for the gated delta rule, and holding a result against the definition."""

import itertools
from functools import partial

import torch

from nibtile import gdn
from nibtile.gdn import reference
from tests.support.helpers import check_gradients, relative_error

chunked, recurrent = gdn.chunk_gated_delta_rule, gdn.fused_recurrent_gated_delta_rule
# The recurrent form rounds only its result. The chunked one also rounds its products' operands, the state among them.
LIMITS = {
    recurrent: {torch.bfloat16: 2e-3, torch.float16: 3e-4, torch.float32: 1e-5},
    chunked: {torch.bfloat16: 1e-2, torch.float16: 3e-3, torch.float32: 1e-5},
}


def problem(device, lengths=(1, 70), heads=(1, 2), widths=(32, 40), dtype=torch.bfloat16, rate=0.002, state=True):
    """Keys and queries of cosine 0.9, beta near 0.835 and little decay. `lengths` is (B, T), or a list to pack."""
    packed = isinstance(lengths, list)
    shape, sequences = ((1, sum(lengths)), len(lengths)) if packed else (lengths, lengths[0])
    common = 3 * torch.randn(heads[0], widths[0])
    q, k = (torch.nn.functional.normalize(common + torch.randn(*shape, *common.shape), dim=-1) for _ in "qk")
    made = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": torch.randn(*shape, heads[1], widths[1]).to(dtype),
        "g": -rate * torch.rand(*shape, heads[1]),
        "beta": 0.825 + 0.02 * torch.rand(*shape, heads[1]),
    }
    if state:
        made["initial_state"] = torch.randn(sequences, heads[1], *widths)
    if packed:
        made["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    return {name: each.to(device) for name, each in made.items()}


def check(operator, arguments, expected=None, limit=None, **options):
    """`options` go to the operator alone. Each sequence's state is judged by itself, so that a short one counts."""
    out, state = operator(**arguments | options, output_final_state=True)
    expected_out, expected_state = expected or reference.rule(**arguments)
    limit = limit or LIMITS[operator][out.dtype]
    assert (out.dtype, state.dtype) == (arguments["v"].dtype, torch.float32)
    assert out.is_contiguous()
    assert state.is_contiguous()
    assert relative_error(out, expected_out) <= limit
    assert all(relative_error(*pair) <= limit for pair in zip(state, expected_state, strict=True))
    return out, state


GRADIENT_LIMITS = {torch.bfloat16: 2e-2, torch.float16: 1e-3, torch.float32: 2e-5}


def definition(
    g=None,
    beta=None,
    A_log=None,
    dt_bias=0,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    **others,
):
    """`reference.rule` with all the operators' options."""
    ones = torch.ones_like(others["v"][..., 0])
    g, beta = ones - 1 if g is None else g, ones if beta is None else beta
    if use_gate_in_kernel:
        g = -A_log.exp() * torch.nn.functional.softplus(g + dt_bias)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    if state_v_first and "initial_state" in others:
        others["initial_state"] = others["initial_state"].mT
    out, state = reference.rule(g=g, beta=beta, **others)
    return out, state.mT if state_v_first else state


def check_backward(arguments, operator=chunked, seeds=None):
    limit = GRADIENT_LIMITS[arguments["v"].dtype]
    return check_gradients(partial(operator, output_final_state=True), definition, arguments, limit, seeds)


def in_kernel(arguments, rate=1.0):
    """With every option that moves a layer's arithmetic into the kernel. Gates are about -`rate`."""
    like = arguments["g"]
    made = {name: torch.randn(like.shape).to(like) for name in ("g", "beta")}
    made |= {"A_log": (rate * (0.5 + torch.rand(like.shape[2]))).log().to(like), "dt_bias": like[0, 0] + 0.5}
    made |= {name: arguments[name] * (0.2 + 3 * torch.rand_like(arguments[name][..., :1])) for name in "qk"}
    flags = "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "use_qk_l2norm_in_kernel"
    return arguments | made | dict.fromkeys(flags, True)
