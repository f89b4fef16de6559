import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibtile import mla
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.audit.inputs.caches import fp8_views
from nibtile.audit.inputs.views import scattered
from nibtile.mla import reference
from tests.support.helpers import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [(512, 64), (256, 0), (7, 3), (1032, 520)])
def test_tokens_land_in_their_slots_and_nowhere_else(device, dtype, widths):
    room, tokens = torch.randn(7, 5, sum(widths)).to(device, dtype), torch.randn(2, 5, sum(widths)).to(device, dtype)
    slots = torch.tensor([[24, -1, 0, 25, 7], [-6, 2**32 + 1, 13, -(2**40), 2**31]], device=device)
    expected, valid = room.clone(), (slots >= 0) & (slots < 25)
    expected[1:6].view(25, -1)[slots[valid]] = tokens[valid]
    assert mla.append(*tokens.split(widths, -1), *room[1:6].split(widths, -1), slots) is None
    assert same_bits(room, expected)


@given(slots=st.lists(st.integers(-3, 14), max_size=9, unique=True), pages=st.sampled_from([0, 3]))
def test_any_slots_and_strides(device, slots, pages):
    latent, rope = (scattered(torch.randn(len(slots), width, device=device)) for width in (8, 4))
    caches = [scattered(torch.randn(pages, 4, width, device=device)) for width in (8, 4)]
    expected = [cache.flatten(0, 1).clone() for cache in caches]
    for token, slot in enumerate(slots):
        if 0 <= slot < 4 * pages:
            expected[0][slot], expected[1][slot] = latent[token], rope[token]
    mla.append(latent, rope, *caches, scattered(torch.tensor(slots, dtype=torch.int32, device=device)))
    assert all(map(same_bits, caches, expected))


@pytest.mark.parametrize("dtype", FLOATS)
def test_fp8_bytes(device, dtype):
    """Groups of every size that the dtype has, one of zeros, one of ties, and two that are not finite."""
    exponents = torch.linspace(*((-22, 13) if dtype == torch.float16 else (-133, 125)), 40).view(10, 4, 1)
    groups = (torch.randn(10, 4, 128).clamp(-3, 3).double() * 2 ** exponents.double()).to(dtype)
    groups[3, 0], groups[4, 1, 5], groups[5, 2, 0] = 0, torch.nan, -torch.inf
    groups[6, 3] = torch.cat([torch.arange(-63, 64), torch.tensor([448])])
    rope, buffer = torch.randn(10, 64).to(dtype), torch.full((3, 4, 528 + 64 * dtype.itemsize), 77, dtype=torch.uint8)
    expected, slots = buffer.clone(), torch.tensor([3, 1, -1, 0, 4, 5, 6, 7, 11, 9])
    codes, scales = reference.quantize(groups.flatten(1))
    rows = torch.cat([each.view(torch.uint8) for each in (codes, scales, rope)], 1)
    expected.view(12, -1)[slots[slots >= 0]] = rows[slots >= 0]

    caches, wanted = fp8_views(buffer.to(device), 512, dtype), fp8_views(expected, 512, dtype)
    mla.append(groups.flatten(1).to(device), rope.to(device), slots=slots.to(device), **caches)
    assert same_bits(caches["latent_cache"], wanted["latent_cache"])
    assert same_bits(caches["rope_cache"], wanted["rope_cache"])
    torch.testing.assert_close(caches["latent_scales"].cpu(), wanted["latent_scales"], rtol=0, atol=0, equal_nan=True)


@pytest.mark.gluon_too
@pytest.mark.parametrize("latent", [384, 512])
def test_attention_reads_what_append_wrote(device, latent):
    tokens, q = (
        torch.randn(1, 100, latent + 64).bfloat16().to(device),
        torch.randn(1, 1, 8, latent + 64).bfloat16().to(device),
    )
    caches = fp8_views(
        torch.full((2, 64, latent * 33 // 32 + 128), 255, dtype=torch.uint8, device=device), latent, q.dtype
    )
    mla.append(*tokens.split([latent, 64], -1), slots=(torch.arange(100, device=device)[None] + 64) % 128, **caches)
    queries, lengths, table = (
        q.split([latent, 64], -1),
        torch.tensor([100], device=device),
        torch.tensor([[1, 0]], device=device),
    )
    out = mla.attention(*queries, lengths=lengths, scale=0.04, block_table=table, **caches)
    expected, _ = reference.attention(*queries, *tokens.split([latent, 64], -1), lengths, scale=0.04)
    assert relative_error(out, expected) < 2**-4  # half a step of e4m3


@pytest.mark.gpu(gib=6)
def test_a_slot_past_the_first_4_gib():
    pool, token = (
        torch.zeros(60_000, 64, 576, dtype=torch.bfloat16, device="cuda"),
        torch.randn(1, 576).bfloat16().cuda(),
    )
    mla.append(*token.split([512, 64], -1), *pool.split([512, 64], -1), torch.tensor([60_000 * 64 - 1]).int().cuda())
    assert same_bits(pool[-1, -1], token)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("slots", lambda slots: slots[:1], r"latent has shape \[2, 128\], but must have \[1, L\]"),
        ("latent_scales", lambda _: None, "latent_scales is None, but must be a tensor when latent_cache is FP8"),
        ("latent_scales", lambda s: s.half(), "latent_scales has dtype torch.float16, but must have torch.float32"),
        ("latent_cache", lambda c: c.bfloat16(), "has dtype torch.bfloat16, but must have torch.float8_e4m3fn"),
        ("rope_cache", lambda c: c[:1].expand(2, -1, -1), "rope_cache has strides .* must not share memory"),
    ],
)
def test_bad_arguments_write_nothing(name, change, message):
    buffer, tokens = torch.zeros(2, 4, 148, dtype=torch.uint8), torch.ones(2, 136).bfloat16()
    arguments = fp8_views(buffer, 128, torch.bfloat16) | {"slots": torch.arange(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        mla.append(*tokens.split([128, 8], -1), **arguments | {name: change(arguments[name])})
    assert not buffer.any()


def step(tokens, slots, caches):
    mla.append(*tokens.split([512, 64], -1), slots=slots, **caches)
    return mla.attention(*tokens[:, None].split([512, 64], -1), lengths=slots[:, 2] + 1, scale=0.01, **caches)


@pytest.mark.gluon_too
def test_an_fp8_cache_as_bytes(device):
    tokens, slots = torch.randn(1, 3, 576, device=device).bfloat16(), torch.tensor([[0, 1, 2]], device=device)
    pools = torch.randint(256, (1, 1, 8, 656), dtype=torch.uint8, device=device).repeat(2, 1, 1, 1)
    expected = step(tokens, slots, fp8_views(pools[0], 512, torch.bfloat16))
    for _ in range(2):
        assert same_bits(step(tokens, slots, byte_views(pools[1])), expected)
    assert same_bits(*pools)
    with pytest.raises(ValueError, match=r"latent_scales has shape \[1, 8, 15\] .* whole items of 4 bytes"):
        step(tokens, slots, byte_views(pools[1]) | {"latent_scales": pools[1, ..., :15]})


def byte_views(pool):
    return dict(zip(["latent_cache", "latent_scales", "rope_cache"], pool.split([512, 16, 128], -1), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("views_inside", [False, True])
def test_a_compiled_step_changes_only_its_slots_of_the_callers_pool(device, fp8, views_inside):
    tokens, slots = torch.randn(1, 3, 576, device=device).bfloat16(), torch.tensor([[0, 1, 2]], device=device)
    first = torch.randint(256, (1, 8, 656), dtype=torch.uint8) if fp8 else torch.randn(1, 8, 576).bfloat16()
    pool, expected_pool = first.to(device, copy=True), first.to(device, copy=True)

    def views(pool):
        return byte_views(pool) if fp8 else {"latent_cache": pool[..., :512], "rope_cache": pool[..., 512:]}

    torch.compiler.reset()
    if views_inside:
        out = torch.compile(lambda pool: step(tokens, slots, views(pool)), fullgraph=True)(pool)
    else:
        out = torch.compile(step, fullgraph=True)(tokens, slots, views(pool))
    assert same_bits(out, step(tokens, slots, views(expected_pool)))
    assert same_bits(pool, expected_pool)


def test_typed_views_of_one_buffer_are_refused_when_compiling():
    inputs, pool = (torch.ones(1, 3, 576).bfloat16(), torch.tensor([[0, 1, 2]])), torch.zeros(1, 8, 656).byte()
    with pytest.raises(Exception, match="all three views must be uint8"):
        torch.compile(lambda: step(*inputs, fp8_views(pool, 512, torch.bfloat16)), fullgraph=True, backend="eager")()
    assert not pool.any()
