import importlib.util

import pytest
import torch

from nibtile.audit.comparing import relative_error
from nibtile.audit.inputs.caches import FULL, in_fp8, problem, v4_cache, with_indices
from nibtile.audit.trials import mla_adapters
from nibtile.bench.peers import mla as peers
from nibtile.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from nibtile.compat.flash_mla_v4 import ARGUMENTS
from nibtile.mla import reference

pytestmark = pytest.mark.gluon_too


def flash_arguments(arguments):
    q = torch.cat([arguments["q_latent"], arguments["q_rope"]], -1)
    names = [name for name in ("latent_cache", "latent_scales", "rope_cache") if name in arguments]
    cache = torch.cat([arguments[name].view(torch.uint8) if len(names) == 3 else arguments[name] for name in names], -1)
    return q, cache[:, :, None], arguments["block_table"], arguments["lengths"], 512


def check(result, expected):
    (out, lse), (expected_out, expected_lse) = result, expected
    assert relative_error(out, expected_out) <= 4e-3
    assert lse.is_contiguous()
    expected_lse = expected_lse.mT.where(expected_lse.mT.isfinite(), torch.inf)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("causal", [None, True])
def test_a_program_for_flashmla(device, causal):
    """Its defaults are the scale 576^-0.5 and no mask. The last two requests have empty rows."""
    arguments = problem(device, [200, 64, 1, 0], 2, 16, FULL, 64) | {"scale": 576**-0.5}
    metadata = get_mla_metadata(arguments["lengths"], 2 * 16, 1)
    result = flash_mla_with_kvcache(*flash_arguments(arguments), *metadata, **({"causal": True} if causal else {}))
    check(result, reference.attention(**arguments, causal=bool(causal)))


def test_two_key_heads(device):
    first = problem(device, [100, 7], 2, 3, FULL, 64)
    second = first | {name: -2 * first[name].flip(-1) for name in ("q_latent", "latent_cache", "rope_cache")}
    (q, cache, *others), (other_q, other_cache, *_) = flash_arguments(first), flash_arguments(second)
    q, cache = torch.cat([q, other_q], 2), torch.cat([cache, other_cache], 2)
    result = flash_mla_with_kvcache(q, cache, *others, None, None, first["scale"], True)
    check(
        result,
        [torch.cat(pair, 2) for pair in zip(reference.attention(**first), reference.attention(**second), strict=True)],
    )


@pytest.mark.parametrize(("sparse", "dtype"), [(False, torch.uint8), (True, torch.float8_e4m3fn), (True, torch.int8)])
def test_the_cache_of_656_bytes(device, sparse, dtype):
    arguments = problem(device, [200, 70], 2, 8, FULL, 64)
    arguments = in_fp8(with_indices(arguments, 128) if sparse else arguments)
    q, cache, table, lengths, width = flash_arguments(arguments)
    assert cache.shape[3] == 656
    options = {"softmax_scale": arguments["scale"], "is_fp8_kvcache": True, "indices": arguments.get("indices")}
    result = flash_mla_with_kvcache(q, cache.view(dtype), None if sparse else table, lengths, width, None, **options)
    check(result, reference.attention(**arguments, causal=False))


def test_the_metadata_can_be_copied_into_buffers():
    lengths = torch.ones(5, dtype=torch.int32, device="meta")
    for metadata, splits in get_mla_metadata(lengths, 16, 1), get_mla_metadata(cache_seqlens=lengths, topk=2048):
        assert (metadata.device, metadata.dtype, splits.shape) == (lengths.device, torch.int32, (6,))
    assert all(map(torch.is_tensor, get_mla_metadata()))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (1, lambda cache: cache.expand(-1, -1, 3, -1), "k_cache has 3 heads, but that must divide the 4 of q"),
        (1, lambda cache: cache.half(), "k_cache has dtype torch.float16, but must have torch.bfloat16"),
        (2, lambda _: None, "block_table is a NoneType, but must be a tensor"),
        (3, lambda lengths: lengths[:0], r"cache_seqlens has shape \[0\], but must have \[1\]"),
        (4, lambda _: 640, "head_dim_v is 640, but must be a whole number from 1 to 576"),
    ],
)
def test_bad_arguments(place, change, message):
    arguments = list(flash_arguments(problem("cpu", [9], widths=FULL)))
    arguments[place] = change(arguments[place])
    with pytest.raises((TypeError, ValueError), match=message):
        flash_mla_with_kvcache(*arguments, None)


@pytest.fixture
def flashmla():
    """The real one, as vLLM builds it."""
    try:
        return peers.vllm_ops("_flashmla_C")
    except ModuleNotFoundError:
        pytest.skip("needs vLLM, for its FlashMLA")


def check_alike(ours, theirs):
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs[:2]]
    assert relative_error(ours[0], theirs[0].double()) <= 4e-3
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-5, atol=1e-4)
    assert (ours[1] == torch.inf).any()


@pytest.mark.gpu(tier="hopper")
@pytest.mark.parametrize(("queries", "heads", "key_heads"), [(1, 16, 1), (1, 128, 1), (3, 128, 1), (2, 32, 2)])
@pytest.mark.parametrize("causal", [False, True])
def test_dense_decode_beside_flashmla(flashmla, queries, heads, key_heads, causal):
    arguments = problem("cuda", [5000, 64, 777, 1, 0], queries, heads, FULL, 64)
    q, cache, table, lengths, width = flash_arguments(arguments)
    cache, table = torch.cat([cache, cache.flip(3)][:key_heads], 2), table.clamp(0, len(cache) - 1)
    theirs = flashmla.dense_decode_fwd(q, cache, width, lengths, table, 0.1, causal, None, None, None)
    check_alike(flash_mla_with_kvcache(q, cache, table, lengths, width, None, None, 0.1, causal), theirs)


@pytest.mark.gpu(tier="hopper")
@pytest.mark.parametrize("heads", [64, 128])
def test_sparse_fp8_decode_beside_flashmla(flashmla, heads):
    arguments = in_fp8(with_indices(problem("cuda", [5000, 777], 2, heads, FULL, 64), 2048))
    arguments["latent_scales"].log2_().round_().exp2_()  # FlashMLA rounds other scales to bf16
    (q, cache, *_), indices = flash_arguments(arguments), arguments["indices"]
    theirs = flashmla.sparse_decode_fwd(q, cache, indices, *[None] * 7, 512, 0.1)
    ours = flash_mla_with_kvcache(q, cache, None, None, 512, None, None, 0.1, is_fp8_kvcache=True, indices=indices)
    check_alike(ours, theirs)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_out_and_none_for_the_newer_arguments(device, key_heads):
    q, cache, *others = flash_arguments(problem(device, [100, 7], 2, 4, FULL, 64))
    cache = torch.cat([cache, -cache][:key_heads], 2)
    for _ in range(3):  # the last is a plan's
        out, expected = torch.full_like(q[..., :512], torch.nan), flash_mla_with_kvcache(q := -q, cache, *others)
        found = flash_mla_with_kvcache(q, cache, *others, None, None, None, False, False, *[None] * 6, out, False)
        assert found[0] is out
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("name", ["extra_k_cache", "extra_topk_length", "enable_batch_invariant"])
def test_an_argument_that_would_change_the_result_is_refused(name):
    with pytest.raises(NotImplementedError, match=r"not supported|only beside"):
        flash_mla_with_kvcache(*flash_arguments(problem("cpu", [9], 1, 4, FULL, 64)), **{name: torch.ones(1)})


def test_sinks_and_topk_length_on_the_cache_of_v32(device):
    arguments = with_indices(in_fp8(problem(device, [90, 70], 2, 8, FULL, 64)), 80)
    sinks, lengths = torch.linspace(0, 9, 8, device=device), torch.tensor([80, 33], device=device)
    options = {"softmax_scale": arguments["scale"], "is_fp8_kvcache": True, "indices": arguments["indices"]}
    result = flash_mla_with_kvcache(*flash_arguments(arguments), **options, attn_sink=sinks, topk_length=lengths)
    check(result, reference.attention(**arguments, sinks=sinks, topk_length=lengths[:, None].expand(2, 2)))


@pytest.mark.parametrize("sizes", [(584, 584), (528, 528)])
def test_the_caches_of_v4_share_one_softmax(monkeypatch, device, sizes):
    monkeypatch.setattr("nibtile.compat.flash_mla_v4._WORKSPACE_ROWS", 300)
    trial = mla_adapters.flash_mla_v4(device, sizes, queries=2)
    trial.hold(trial.runner()(), trial.expected())


def test_a_v4_cache_of_another_size_is_refused():
    q, cache, slots = torch.ones(1, 1, 4, 512).bfloat16(), torch.ones(1, 64, 1, 288).byte(), torch.zeros(1, 1, 4).int()
    with pytest.raises(ValueError, match="288 bytes"):
        flash_mla_with_kvcache(q, cache, None, None, 512, is_fp8_kvcache=True, indices=slots)


@pytest.mark.parametrize(("heads", "widths"), [(8, FULL), (32, FULL), (128, FULL), (64, (512, 0))])
def test_sparse_prefill(device, heads, widths):
    trial = mla_adapters.flash_mla_sparse(device, heads, 200, widths)
    expected, indices = trial.expected(), trial.arguments["indices"]
    indices[..., ::2].masked_fill_(indices[..., ::2] < 0, len(trial.arguments["kv"]))
    trial.hold(results := trial.runner()(), expected)
    assert [each[0].unique().tolist() for each in results] == [[0], [-torch.inf], [torch.inf]]
    torch.testing.assert_close(results[1].double(), expected[1], rtol=1e-5, atol=1e-4)


@pytest.mark.gpu(tier="hopper")
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="it needs vLLM's build of FlashMLA")
def test_flashmla_itself_agrees_on_v4_and_on_sparse_prefill():
    ops, given = (
        peers.vllm_ops("_flashmla_C"),
        mla_adapters.flash_mla_sparse(torch.device("cuda"), 64, 128, FULL).arguments,
    )
    given["kv"].nan_to_num_()
    torch.testing.assert_close(
        flash_mla_sparse_fwd(**given), ops.sparse_prefill_fwd(*given.values(), None), atol=3e-2, rtol=0
    )

    q, sinks = torch.randn(3, 2, 64, 512).cuda().bfloat16(), torch.randn(64).cuda()
    caches, indices = (
        [v4_cache(9, 64, 584).cuda() for _ in range(2)],
        torch.randint(-1, 576, (2, 3, 2, 128)).int().cuda(),
    )
    lengths = torch.randint(1, 129, (2, 3)).int().cuda()
    main, extra = zip(caches, indices, lengths, strict=True)
    expected = ops.sparse_decode_fwd(q, *main, sinks, None, None, *extra, 512, 512**-0.5)[:2]
    options = dict(zip(ARGUMENTS[1], extra, strict=True)) | {"indices": main[1], "topk_length": main[2]}
    found = flash_mla_with_kvcache(q, main[0], None, None, 512, is_fp8_kvcache=True, attn_sink=sinks, **options)
    torch.testing.assert_close(found, expected, atol=3e-2, rtol=0)
