"""The Hopper kernel's schedule, and which calls it takes. Its results are otherwise tested with the other tiers'."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nibtile
from nibtile import mla
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.caches import FULL, in_fp8, problem, with_indices
from nibtile.mla import reference
from nibtile.mla.params import AttentionParams
from nibtile.mla.tiers.hopper import heuristics as hopper_heuristics
from tests.support.caches import check

on_hopper = pytest.mark.gpu(tier="hopper")


@given(num_sms=st.integers(16, 256), row_tiles=st.integers(1, 5000))
def test_teams_keep_most_processors_busy(num_sms, row_tiles):
    team = hopper_heuristics.team_size(num_sms, row_tiles)
    assert 1 <= team <= row_tiles
    assert row_tiles / (-(-row_tiles // team) * team) * (num_sms // team * team) >= 0.7 * num_sms


@pytest.mark.parametrize(
    ("heads", "tokens", "expected"),
    [(16, 8, (16, 1)), (16, 16, (32, 1)), (20, 8, (32, 1)), (16, 15, (64, 1)), (40, 8, (64, 1)), (128, 16, (64, 4))],
)
def test_the_tile_for_eight_packed_requests(heads, tokens, expected):
    q = torch.empty(1, tokens, heads, 512, device="meta")
    params = AttentionParams(q, q, q, q, None, None, None, None, torch.empty(9), 1.0, True, False, "pages", q, None)
    assert hopper_heuristics.hopper_tiles(params) == expected


@on_hopper
@pytest.mark.parametrize("heads", [8, 128])
@pytest.mark.parametrize("page_size", [None, 1, 64])
def test_serving_calls_take_the_tier(heads, page_size):
    arguments = problem("cuda", [100], 1, heads, FULL, page_size)
    for each in arguments, in_fp8(arguments), with_indices(arguments, 64):
        assert nibtile.tier_of(mla.attention, **each, return_lse=True) == "hopper"
    assert nibtile.tier_of(mla.attention, **arguments | {"scale": -1.0}, return_lse=True) == "triton"


@on_hopper
@pytest.mark.parametrize("heads", [16, 20, 40, 128])
def test_every_number_of_sharers(heads):
    """One request of n tiles is shared by n teams, until there are no more."""
    arguments = problem("cuda", [300 * 64], 1, heads, page_size=64)
    for tiles in [*range(1, 135), 263, 264, 300]:
        check(arguments | {"lengths": arguments["lengths"].new_tensor([64 * tiles - tiles % 3])})


@on_hopper
@pytest.mark.parametrize("heads", [5, 10, 70])
@pytest.mark.parametrize("packed", [False, True])
@given(
    seed=st.integers(0, 999),
    batch=st.sampled_from([2, 30, 31, 32, 33, 66, 126, 127, 128, 129, 300]),
    longest=st.sampled_from([70, 900]),
)
def test_any_schedule(heads, packed, seed, batch, longest):
    """Around the 32 or 128 requests of one scan, with one far longer than the rest."""
    torch.manual_seed(seed)
    lengths = torch.randint(longest, (batch,)) // torch.randint(1, 9, (batch,))
    lengths[seed % batch] = longest
    queries = torch.randint(4, (batch,)).tolist() if packed else 1 + seed % 3
    check(problem("cuda", lengths.tolist(), queries, heads, page_size=64))


@on_hopper
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (10, 3), (40, 1), (4, [1] * 69 + [40])])
@pytest.mark.parametrize("page_size", [None, 16, 64])
def test_many_long_jobs_on_an_fp8_cache(heads, queries, page_size):
    arguments = problem("cuda", torch.randint(1500, (70,)).tolist(), queries, heads, (256, 64), page_size)
    check(in_fp8(arguments, one_buffer=False))


@on_hopper
@pytest.mark.parametrize("heads", [16, 32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("slope", [0.01, 0.08, 2.0])
def test_scores_that_rise_or_fall_through_a_job(heads, dtype, slope):
    """The narrow consumer's maximum lags: by one tile, by several, or in a falling row not at all."""
    arguments = problem("cuda", [640] * 140, 1, heads, page_size=None, dtype=dtype)
    arguments["q_rope"][..., 0] = torch.linspace(-1, 1, heads) * slope / arguments["scale"]
    arguments["rope_cache"][:, :640, 0] = torch.arange(640) - 600
    check(arguments)


@on_hopper
def test_a_late_key_that_outweighs_the_rest_is_not_scaled_by_its_rounded_weight():
    """Keys 0 and 100 have the same values, and the others count for nothing."""
    arguments = problem("cuda", [128] * 200, 1, 16, page_size=None)
    for name in ("q_latent", "q_rope", "rope_cache"):
        arguments[name].zero_()
    arguments["q_rope"][..., 0], arguments["rope_cache"][..., 0] = 1, -1000
    arguments["rope_cache"][:, 0, 0], arguments["rope_cache"][:, 100, 0] = 0, torch.linspace(1, 25, 200)
    values = arguments["latent_cache"][:, 100] = arguments["latent_cache"][:, 0].clone()
    assert torch.equal(check(arguments)[0], values[:, None, None].expand(200, 1, 16, -1))


@on_hopper
@pytest.mark.parametrize("heads", [16, 128])
def test_values_beyond_the_range_of_fp16(heads):
    arguments = problem("cuda", [3000], 1, heads, page_size=64)
    arguments["latent_cache"].mul_(2.0**60)
    arguments["q_latent"].mul_(2.0**-60)
    check(arguments)


@on_hopper
def test_boundaries_that_make_the_schedule_too_long_to_count():
    requests, arguments = 6000, problem("cuda", [64], [2**14], 5, page_size=64, capacity=64)
    hostile = {
        "cu_seqlens_q": torch.arange(requests + 1, device="cuda") % 2 * 2**14,
        "lengths": torch.full((requests,), 2**22, device="cuda"),
        "block_table": arguments["block_table"].expand(requests, 2**16),
    }
    room = torch.full((3, 2**14, 5, 128), 7.0, dtype=torch.bfloat16, device="cuda")
    assert nibtile.tier_of(mla.attention, **arguments | hostile, out=room[1]) == "hopper"
    assert (room[::2] == 7).all()


@on_hopper
@pytest.mark.unpoisoned
@pytest.mark.parametrize(("heads", "fp8"), [(16, False), (16, True), (32, True), (64, True), (128, False)])
def test_repeats_give_the_same_bits(heads, fp8):
    arguments = problem("cuda", torch.randint(2000, (40,)).tolist(), 1, heads, FULL, 64)
    arguments = in_fp8(arguments) if fp8 else arguments
    first, _ = check(arguments, reference.attention(**arguments))
    assert all(same_bits(each, first) for each in [mla.attention(**arguments, return_lse=True)[0] for _ in range(100)])


@on_hopper
@pytest.mark.unpoisoned
@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_codes_are_read_before_the_next_copy_replaces_them(heads, dtype):
    """All requests share their pages, so copies come from L2, and land soonest after a stage is freed."""
    arguments = in_fp8(problem("cuda", [4096], 1, heads, FULL, 64, dtype=dtype))
    expected, _ = reference.attention(**arguments)
    for name in ("q_latent", "q_rope", "lengths", "block_table"):
        arguments[name] = arguments[name].repeat_interleave(132, 0)
    first = mla.attention(**arguments)
    assert max(relative_error(each, expected[0]) for each in first) <= 4e-3
    assert all(same_bits(mla.attention(**arguments), first) for _ in range(100))


@on_hopper
@pytest.mark.unpoisoned
@pytest.mark.parametrize("heads", [16, 128])
def test_indices_and_tokens_written_by_the_kernel_just_before(heads):
    """`append` copies any bits, and lets the next kernel start early. Here it also writes the lengths and the table."""
    arguments = problem("cuda", [2000] * 4, 1, heads, FULL, 64, capacity=2048)
    caches, table = (arguments["latent_cache"], arguments["rope_cache"]), arguments["block_table"]
    indices, tokens = torch.zeros(1, 1, 132, dtype=torch.int32, device="cuda"), torch.randn(4, 576).bfloat16().cuda()
    new_indices, slots, zero = torch.zeros_like(indices[0]), table[:, 0] * 64, torch.zeros(1, dtype=torch.int32).cuda()
    arguments |= {"lengths": indices[0, 0, :4], "block_table": indices[0, 0, 4:].view(4, 32)}
    source, target, graph = new_indices.view(torch.float32), indices.view(torch.float32), torch.cuda.CUDAGraph()

    def step():
        mla.append(*tokens.split(FULL, -1), *caches, slots)
        mla.append(source, source[:, :0], target, target[..., :0], zero)
        return mla.attention(**arguments)

    step()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(20):
        new_indices[0] = torch.cat([torch.randint(1, 2000, (4,)).cuda(), table[torch.randperm(4)].flatten()])
        tokens.normal_()
        graph.replay()
        assert relative_error(out, reference.attention(**arguments)[0]) <= 4e-3
