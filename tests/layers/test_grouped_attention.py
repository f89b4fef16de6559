"""A step's ordinary attention, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile.audit.comparing import relative_error
from nibtile.layers import reference
from nibtile.layers.params import Heads, History, Norm
from nibtile.layers.triton.attention import attend


def turned(x, norm, turns):
    return reference.turned(reference.normalised(x, norm), turns)


def check(where, lengths, key_heads, group, width, dtype, window=None, has_extras=False):
    """All that the kernel must not read is NaN. A third of the keys are hidden, and in the last row most are."""
    batch, capacity = len(lengths), max(lengths) + 70
    held, q_width = window or capacity, width * (1 + has_extras)

    def normal(*shape):
        return torch.randn(shape, device=where).to(dtype)

    q, k, v = normal(batch, key_heads * (group * q_width + 2 * width)).split(
        [key_heads * each for each in (group * q_width, width, width)], 1
    )
    angles = torch.rand(batch, width // (4 if has_extras else 2), device=where) * 6
    turns, heads = torch.stack([angles.cos(), angles.sin()], 1), Heads(2 * width**-0.5, window=window)
    if has_extras:
        norms = Norm(normal(width), 0.1, 1), Norm(normal(width), 0.3, 0)
        heads = heads._replace(q_norm=norms[0], k_norm=norms[1], sinks=3 * normal(key_heads * group))
    past, caches = normal(2, batch, key_heads, capacity, width), normal(2, batch, key_heads, held, width) * torch.nan
    slots = torch.randint(-1, 2, (batch, capacity), device=where, dtype=torch.int32)
    slots[-1, : lengths[-1] * 3 // 4] = -1
    seen = [torch.arange(max(0, each - held), each - 1, device=where) for each in lengths]
    for row, keys in enumerate(seen):
        caches[:, row, :, keys % held] = past[:, row, :, keys]
    out = attend(q, k, v, turns, heads, has_extras, History(*caches, slots, slots.new_tensor(lengths)))

    q = q.double().view(batch, -1, q_width)
    queries = turned(q[..., :width], heads.q_norm, turns).view(batch, key_heads, group, width)
    new = torch.stack([turned(k.double().view(batch, -1, width), heads.k_norm, turns), v.view(batch, -1, width)])
    limit = max(3 * torch.finfo(dtype).eps, 3e-6)
    for row, keys in enumerate(seen):
        keys, values = torch.cat([past[:, row, :, keys[slots[row, keys] >= 0]], new[:, row, :, None]], 2)
        sinks = heads.sinks if has_extras else torch.full((key_heads * group,), -torch.inf, device=where)
        scores = torch.cat([queries[row] @ keys.mT * heads.scale, sinks.view(key_heads, group, 1)], 2)
        expected = (scores.softmax(2)[..., :-1] @ values).flatten(0, 1)
        expected = expected * q[row, :, width:].sigmoid() if has_extras else expected
        assert relative_error(out[row], expected.flatten()) <= limit
        assert relative_error(caches[:, row, :, (lengths[row] - 1) % held], new[:, row]) <= limit


@given(st.lists(st.integers(1, 300), min_size=1, max_size=2), st.sampled_from([None, 130]), st.booleans())
def test_any_lengths(where, lengths, window, has_extras):
    check(where, lengths, 1, 3, 24, torch.float32, window, has_extras)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1], [66], [20001], [700, 3, 65, 4000], [129] * 70])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((8, 4, 128, torch.bfloat16), {}),
        ((3, 3, 64, torch.float16), {}),
        ((8, 8, 64, torch.bfloat16), {"window": 128, "has_extras": True}),
        ((4, 4, 256, torch.bfloat16), {"has_extras": True}),
        ((1, 48, 128, torch.bfloat16), {}),
    ],
)
def test_real_sizes(where, lengths, sizes, options):
    check(where, lengths, *sizes, **options)
