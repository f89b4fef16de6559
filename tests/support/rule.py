"""Holding the gated delta rule against its definition."""

from functools import partial

import torch

from nibtile import gdn
from nibtile.audit.comparing import relative_error
from nibtile.audit.trials.gdn import CHUNKED, GRADIENTS, rule_definition
from tests.support.helpers import check_gradients

chunked, recurrent = gdn.chunk_gated_delta_rule, gdn.fused_recurrent_gated_delta_rule
# The recurrent form rounds only its result. The chunked one also rounds its products' operands, the state among them.
LIMITS = {recurrent: {torch.bfloat16: 2e-3, torch.float16: 3e-4, torch.float32: 1e-5}, chunked: CHUNKED}
LIMITS |= {gdn.fused_recurrent_kda: LIMITS[recurrent], gdn.chunk_kda: CHUNKED}


def wide(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def check(operator, arguments, expected=None, limit=None, **options):
    """`options` go to the operator alone. Each sequence's state is judged by itself, so that a short one counts."""
    out, state = operator(**arguments | options, output_final_state=True)
    expected_out, expected_state = expected or rule_definition(**{name: wide(each) for name, each in arguments.items()})
    limit = limit or LIMITS[operator][out.dtype]
    assert (out.dtype, state.dtype) == (arguments["v"].dtype, torch.float32)
    assert out.is_contiguous()
    assert state.is_contiguous()
    assert relative_error(out, expected_out) <= limit
    assert all(relative_error(*pair) <= limit for pair in zip(state, expected_state, strict=True))
    return out, state


def check_backward(arguments, operator=chunked, seeds=None):
    limit = GRADIENTS[arguments["v"].dtype]
    return check_gradients(partial(operator, output_final_state=True), rule_definition, arguments, limit, seeds)
