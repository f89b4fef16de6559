"""Problems for the gated delta rule, and holding a result against the definition."""

import itertools

import torch

from nibtile import gdn
from nibtile.gdn import reference
from tests.support.helpers import relative_error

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
