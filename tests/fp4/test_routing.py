"""The GPU tiers' sorting of pairs by expert."""

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("tokens", "choices", "experts", "block_m", "slack"),
    [(1, 1, 1, 8, 0), (40, 3, 5, 8, 0), (150, 3, 70, 4, 1), (700, 2, 3, 128, 32), (1100, 8, 300, 16, 8)],
)
def test_rows_are_sorted_and_tiles_cover_them(tokens, choices, experts, block_m, slack):
    pytest.importorskip("triton")
    from nibtile.fp4.common.routing import route

    ids = (torch.rand(tokens, choices) ** 2 * (experts + 2)).long() - 1
    ids[0, 0] = experts - 1
    table, sources, rows, counts = (
        each.cpu() for each in route(ids.to("cuda" if torch.cuda.is_available() else "cpu"), experts, block_m, slack)
    )
    chosen = ids.flatten()
    pairs = [pair for pair in chosen.argsort(stable=True).tolist() if 0 <= chosen[pair] < experts]
    assert rows[pairs].tolist() == list(range(len(pairs)))
    assert rows.eq(-1).sum() == len(chosen) - len(pairs)
    assert sources[: len(pairs)].tolist() == [pair // choices for pair in pairs]
    assert counts.tolist() == chosen[pairs].bincount(minlength=experts).tolist()

    expected, first = [], 0
    for expert, left in enumerate(counts.tolist()):
        for tiles in range(-(-left // (block_m + slack)), 0, -1):
            size = min(left, block_m + slack * (left > tiles * block_m))
            expected.append([expert, first, first + size])
            first, left = first + size, left - size
    assert table[1 : 1 + 3 * table[0]].view(-1, 3).tolist() == expected
