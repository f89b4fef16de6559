import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import mla
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.caches import in_fp8, problem, with_indices
from nibtile.audit.inputs.views import scattered
from nibtile.mla import reference
from nibtile.mla.tiers.torch import attend
from nibtile.runtime.tiers import best_tier
from tests.support.caches import check
from tests.support.helpers import FLOATS

pytestmark = pytest.mark.gluon_too


def test_the_definition_agrees_with_pytorchs_attention():
    q, cache = torch.randn(2, 5, 3, 24).double(), torch.randn(2, 9, 24).double()
    out, _ = reference.attention(*q.split([16, 8], -1), *cache.split([16, 8], -1), torch.tensor([9, 9]), scale=0.3)
    mask, keys = torch.ones(5, 9, dtype=torch.bool).tril(4), cache[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), keys, keys[..., :16], mask, scale=0.3
    )
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [8, 16, 20, 40, 128])
def test_decode(device, heads, dtype):
    check(problem(device, [300, 65], heads=heads, widths=(512, 64), page_size=64, dtype=dtype))


@pytest.mark.parametrize("widths", [(512, 0), (256, 32), (256, 64), (128, 32), (40, 8), (7, 3), (520, 8), (64, 136)])
@pytest.mark.parametrize("heads", [3, 32])
def test_widths(device, widths, heads):
    check(problem(device, [150, 31], 2, heads, widths, dtype=torch.float16))


@pytest.mark.parametrize("page_size", [None, 1, 7, 16, 48, 64, 256])
def test_page_sizes(device, page_size):
    check(problem(device, [700, 1, 64], 2, page_size=page_size))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("queries", [37, [37, 0, 1, 70]], ids=["dense", "packed"])
@pytest.mark.parametrize("page_size", [None, 64])
def test_prefill(device, queries, causal, page_size):
    check(problem(device, [37, 50, 200, 129], queries, 5, page_size=page_size), causal=causal)


def test_prefill_at_full_width(device):
    check(problem(device, [200, 12], [9, 12], 16, (512, 64), 64))


@pytest.mark.parametrize("page_size", [None, 1, 64])
@pytest.mark.parametrize("queries", [1, 70, [3, 0, 70, 1, 2]], ids=["decode", "prefill", "packed"])
def test_left_padding(device, queries, page_size):
    """The third request's first queries lie in its padding, and the last has nothing else."""
    lengths, first_key = [300, 200, 100, 640, 50], [0, 128, 67, 555, 50]
    check(problem(device, lengths, queries, 3, page_size=page_size, first_key=first_key))


@pytest.mark.parametrize("heads", [4, 40])
def test_nan_in_a_query_that_sees_no_key(device, heads):
    arguments = problem(device, [200, 0, 100], 3, heads, first_key=[199, 0, 0])
    coded = in_fp8(problem(device, [200, 0, 100], 3, heads, (256, 32), first_key=[199, 0, 0]), one_buffer=False)
    for each in arguments, coded, with_indices(problem(device, [100], 3, heads), 70):
        expected = reference.attention(**each)
        each["q_latent"][expected[1].isinf()] = torch.nan
        check(each, expected)


def test_first_keys_are_clamped(device):
    arguments = problem(device, [90, 90, 90], first_key=[0, 90, 90])
    hostile = torch.tensor([-(2**40), 91, 2**40], device=device)
    check(arguments | {"first_key": hostile}, reference.attention(**arguments))


@pytest.mark.parametrize(("heads", "queries"), [(16, 8), (20, 3), (40, 5), (128, 2), (128, 8)])
def test_speculative_decode(device, heads, queries):
    check(problem(device, [130, 8, 67], queries, heads, page_size=64))


@pytest.mark.parametrize(
    ("heads", "widths", "page_size", "dtype"),
    [
        (16, (512, 64), 64, torch.bfloat16),
        (8, (512, 64), 64, torch.float16),
        (128, (512, 64), 16, torch.float16),
        (12, (256, 64), 128, torch.bfloat16),
        (3, (512, 0), 64, torch.bfloat16),
        (5, (256, 32), None, torch.bfloat16),
        (40, (256, 0), 64, torch.bfloat16),
        (5, (384, 8), 1, torch.bfloat16),
        (3, (640, 16), 16, torch.float32),
    ],
)
def test_an_fp8_cache(device, heads, widths, page_size, dtype):
    arguments = problem(device, [200, 3, 65], 2, heads, widths, page_size, dtype)
    check(in_fp8(arguments, one_buffer=widths == (512, 64)))


@pytest.mark.parametrize("heads", [4, 20, 40])
def test_every_fp8_code(device, heads):
    arguments = in_fp8(problem(device, [1, 1], heads=heads, widths=(256, 32), page_size=None), one_buffer=False)
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    arguments["latent_cache"].view(torch.uint8)[:, 0] = torch.stack([codes.where(codes & 127 != 127, 0), codes])
    out, (expected, _) = mla.attention(**arguments), reference.attention(**arguments)
    assert torch.equal(out[0].double(), expected[0])
    assert out[1].isnan().all()


def test_an_fp8_cache_with_left_padding_and_a_bad_page(device):
    arguments = in_fp8(problem(device, [320, 250], 1, 4, (256, 32), 64, first_key=[64, 70]), one_buffer=False)
    expected = reference.attention(**arguments)
    arguments["first_key"][0], arguments["block_table"][0, 0] = 0, 2**30
    check(arguments, expected)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("queries", "page_size"), [(1, 64), (3, None), ([2, 0, 3], 7)])
def test_sparse_attention(device, queries, page_size, fp8):
    arguments = with_indices(problem(device, [300, 9, 150], queries, 8, (512, 64), page_size), 150)
    check(in_fp8(arguments) if fp8 else arguments)


def test_sparse_attention_needs_no_lengths_and_leaves_out_bad_slots(device):
    arguments = with_indices(problem(device, [100, 40], 2), 70)
    expected, indices = reference.attention(**arguments), arguments["indices"].long()
    slots = arguments["rope_cache"][..., 0].numel()
    hostile = torch.tensor([slots, -2, 2**31, 2**32 + 5, -(2**40)], device=device).repeat(14)
    out = torch.empty_like(arguments["q_latent"].transpose(0, 1), memory_format=torch.contiguous_format).transpose(0, 1)
    changes = {"lengths": None, "block_table": None, "indices": indices.where(indices >= 0, hostile)}
    assert check(arguments | changes, expected, out=out)[0] is out


def test_sparse_attention_refuses_a_first_key():
    with pytest.raises(ValueError, match="first_key is given, but must be None with indices"):
        mla.attention(**with_indices(problem("cpu", [9], first_key=[2]), 4))


def test_sparse_attention_with_no_slots(device):
    arguments = problem(device, [9, 5])
    check(arguments | {"indices": torch.empty(2, 1, 0, dtype=torch.int32, device=device)})


def test_strided_tensors_and_64_bit_indices(device):
    for queries, lengths in ((3, [40, 9]), ([2, 5], [400, 9])):
        arguments = problem(device, lengths, queries)
        for name, value in arguments.items():
            if torch.is_tensor(value):
                arguments[name] = scattered(value if value.is_floating_point() else value.long())
        out = scattered(torch.full_like(arguments["q_latent"], torch.nan))
        assert check(arguments, out=out)[0] is out


def test_without_lse_the_output_is_the_same(device):
    for lengths in ([20], [500]):
        arguments = problem(device, lengths)
        assert same_bits(mla.attention(**arguments), check(arguments)[0])


@pytest.mark.parametrize("capacity", [None, 600])
def test_a_request_with_no_keys(device, capacity):
    arguments = problem(device, [5, 9, 3, 0], capacity=capacity)
    _, lse = check(arguments, out=torch.full_like(arguments["q_latent"], torch.nan))
    assert (lse[3] == -torch.inf).all()


@pytest.mark.parametrize(("pages", "entries"), [(16, 0), (0, 0), (0, 1)])
def test_no_keys_at_all(device, pages, entries):
    arguments = problem(device, [0] * 16)
    arguments["block_table"] = arguments["block_table"][:, :entries]
    arguments |= {name: arguments[name][:pages] for name in ("latent_cache", "rope_cache")}
    check(arguments)


@pytest.mark.parametrize(
    ("lengths", "queries", "heads"), [([], 1, 4), ([5], 0, 4), ([5], 1, 0), ([], [], 4), ([5], [0], 4)]
)
def test_empty_batches(device, lengths, queries, heads):
    check(problem(device, lengths, queries, heads))


@pytest.mark.parametrize("edges", [[3, 4, 9], [5]])
@pytest.mark.parametrize("capacity", [None, 600])
def test_packed_queries_in_no_request(device, edges, capacity):
    arguments = problem(device, [30, 40], [10, 10], capacity=capacity)
    arguments |= {name: arguments[name][: len(edges) - 1] for name in ("lengths", "block_table")}
    arguments["cu_seqlens_q"] = torch.tensor(edges, device=device)
    arguments["q_latent"][edges[-1] :] = torch.nan
    check(arguments)


def test_more_queries_than_keys(device):
    _, lse = check(problem(device, [3, 70], 40))
    assert (lse[0, :37] == -torch.inf).all()
    assert lse[0, 37:].isfinite().all()


@pytest.mark.parametrize("lead", [50, 500])
def test_a_future_key_with_a_far_higher_score(device, lead):
    arguments = problem(device, [20], 4, page_size=None)
    arguments["q_rope"][..., 0], arguments["rope_cache"][0, 19, 0] = 1, lead / arguments["scale"]
    check(arguments)


@pytest.mark.parametrize("scale", [0, -0.3])
def test_any_scale(device, scale):
    check(problem(device, [100, 3], 2) | {"scale": scale})


@pytest.mark.parametrize("page_size", [None, 16])
def test_lengths_are_clamped(device, page_size):
    arguments = problem(device, [64, 64, 0], page_size=page_size, capacity=64)
    check(arguments | {"lengths": torch.tensor([65, 2**40, -(2**40)], device=device)}, reference.attention(**arguments))


@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1, 2**32])
def test_keys_on_a_page_outside_the_pool_are_left_out(device, page_size, bad):
    arguments = problem(device, [4 * page_size], page_size=page_size, capacity=4 * page_size)
    table = arguments["block_table"].long()
    expected = reference.attention(**arguments | {"block_table": table[:, 1::2], "lengths": arguments["lengths"] // 2})
    table[:, 0::2] = bad
    check(arguments | {"block_table": table}, expected)


def test_disordered_boundaries_stay_inside_the_tensors(device):
    arguments = problem(device, [30, 40, 9, 20], [5, 5, 5, 5])
    arguments["cu_seqlens_q"] = torch.tensor([7, 2**31 + 5, -9, 12, 3], device=device)
    room = torch.full((60, 4, 128), 7.0, dtype=torch.bfloat16, device=device)
    mla.attention(**arguments, out=room[20:40])
    assert room.isfinite().all()
    assert (room[:20] == 7).all()
    assert (room[40:] == 7).all()


def test_nan_in_a_key_that_counts_reaches_only_its_request(device):
    arguments = problem(device, [400, 400], page_size=None)
    arguments["rope_cache"][0, 123, 0] = torch.nan
    out = mla.attention(**arguments)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize("queries", [9, [9, 2, 30]], ids=["dense", "packed"])
@pytest.mark.usefixtures("on_the_torch_tier")
def test_the_torch_tier_in_many_passes(monkeypatch, queries):
    for name, size in {"_PASS_ROWS": 16, "_PASS_KEYS": 32, "_LEAST_KEYS": 16}.items():
        monkeypatch.setattr(attend, name, size)
    check(problem("cpu", [100, 7, 45], queries))


@given(
    requests=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 12)), min_size=1, max_size=4),
    page_size=st.sampled_from([None, 16]),
    causal=st.booleans(),
)
def test_any_ragged_batch(device, requests, page_size, causal):
    lengths, queries = map(list, zip(*requests, strict=True))
    torch.manual_seed(sum(lengths))
    check(problem(device, lengths, queries, 3, page_size=page_size), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize("lengths", [[32768], [8000, 1, 4097, 64] * 4, [300] * 132])
def test_serving_sizes(heads, lengths):
    check(problem("cuda", lengths, 1, heads, (512, 64), 64))


def skip_if_interpreted(device):
    if best_tier(device, "mla") == "triton" and device.type == "cpu":
        pytest.skip("too large for Triton's interpreter")


@pytest.mark.parametrize("heads", [16, 32])
def test_pages_past_the_first_4_gib(device, heads):
    """A CPU's pool takes no memory where it is not touched."""
    skip_if_interpreted(device)
    arguments = problem(device, [200], 1, heads, (512, 64), 64)
    expected, skipped = reference.attention(**arguments), 2**32 // (64 * 576 * 2) + 1
    pool = torch.empty(skipped + 4, 64, 576, dtype=torch.bfloat16, device=device)
    pool[:4], pool[skipped:] = torch.nan, torch.cat([arguments["latent_cache"], arguments["rope_cache"]], -1)
    arguments["latent_cache"], arguments["rope_cache"] = pool.split([512, 64], -1)
    arguments["block_table"] += skipped
    check(arguments, expected)


@pytest.mark.slow
def test_a_batch_of_65536(device):
    skip_if_interpreted(device)
    few = problem(device, [5, 16, 1, 0], 1, *((16, (512, 64)) if device.type == "cuda" else (2,)))
    many = few | {
        name: few[name].repeat(16384, *[1] * (few[name].ndim - 1))
        for name in ("q_latent", "q_rope", "lengths", "block_table")
    }
    out = mla.attention(**many)
    assert relative_error(out[-4:], reference.attention(**few)[0]) <= 4e-3
    assert (out.unflatten(0, (-1, 4)) == out[:4]).all()


@pytest.mark.slow
def test_128_heads_with_4096_queries(device):
    if best_tier(device, "mla") == "cpu":
        pytest.skip("the cpu tier leaves so many queries to the torch tier")
    skip_if_interpreted(device)
    arguments = problem(device, [4096], 4096, 128, (512, 64) if device.type == "cuda" else (8, 0), 64)
    out = mla.attention(**arguments)
    sample = {name: arguments[name][:, :, ::43] for name in ("q_latent", "q_rope")}
    assert relative_error(out[:, :, ::43], reference.attention(**arguments | sample)[0]) <= 4e-3


@pytest.mark.parametrize("heads", [16, 128])
def test_a_graph_captured_at_length_1_replays_at_5000(device, heads):
    """The same bits mean the same schedule."""
    if device.type != "cuda":
        pytest.skip("needs a CUDA device")
    arguments = problem(device, [5000, 777], 1, heads, (512, 64), 64)
    lengths, graph = torch.ones_like(arguments["lengths"]), torch.cuda.CUDAGraph()
    fresh, _ = check(arguments)
    mla.attention(**arguments | {"lengths": lengths})
    with torch.cuda.graph(graph):
        out = mla.attention(**arguments | {"lengths": lengths})
    lengths.copy_(arguments["lengths"])
    graph.replay()
    assert same_bits(out, fresh)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q_latent", lambda q: q[0], r"q_latent has shape \[1, 4, 64\], but must have \[B, S, H, L\]"),
        ("q_latent", lambda q: q.double(), "q_latent has dtype torch.float64"),
        ("q_latent", lambda q: q[..., :0], "at least one feature"),
        ("q_rope", lambda q: q[:, :, :3], r"q_rope has shape \[2, 1, 3, 16\], but must have \[2, 1, 4, R\]"),
        ("latent_cache", lambda c: c.half(), "latent_cache has dtype torch.float16, but must have torch.bfloat16"),
        ("latent_cache", lambda c: c[:, :0], "a page must hold a token"),
        ("rope_cache", lambda c: c[..., :8], r"rope_cache has shape \[2, 16, 8\], but must have \[2, 16, 16\]"),
        ("lengths", lambda n: n.float(), "lengths has dtype torch.float32, but must have torch.int32 or torch.int64"),
        ("lengths", lambda n: n.to("meta"), "lengths is on meta, but must be on cpu"),
        ("block_table", lambda t: t[:1], r"block_table has shape \[1, 1\], but must have \[2, max_pages\]"),
        ("block_table", lambda t: t.expand(-1, 2**27), r"max_pages \* page_size is 2147483648, but must be at most"),
        ("first_key", lambda _: torch.zeros(3).int(), r"first_key has shape \[3\], but must have \[2\]"),
        ("indices", lambda _: torch.zeros(2, 9).int(), r"indices has shape \[2, 9\], but must have \[2, 1, topk\]"),
        ("lengths", lambda _: None, "lengths is a NoneType, but must be a tensor"),
        ("scale", lambda _: None, "scale is a NoneType, but must be a number"),
        ("out", lambda _: torch.empty(2, 1, 4, 64), "out has dtype torch.float32"),
        ("out", lambda _: torch.empty(64).bfloat16().expand(2, 1, 4, 64), "must not share memory"),
    ],
)
def test_bad_arguments(name, change, message):
    arguments = problem("cpu", [5, 9], widths=(64, 16))
    with pytest.raises((TypeError, ValueError), match=message):
        mla.attention(**arguments | {name: change(arguments.get(name))})
