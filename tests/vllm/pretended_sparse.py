"""The plugin's sparse attention and indexers on vLLM's own caches and metadata, against float64."""

from unittest import mock

import pytest
import torch

from tests.vllm.pretending import as_rank, batch_of, config_for, load  # isort: skip, since it prepares the import of vLLM

from vllm import _custom_ops
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.mla import flashmla_sparse, index_group
from vllm.v1.attention.backends.mla import indexer as vllms_indexer

import nibtile.vllm
from nibtile import mla
from nibtile.mla import reference
from nibtile.mla.params import split_cache
from tests.vllm import checkpoints

PAGE, PAGES, TOPK = 64, 16, 512


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp("sparse") for name in ("v3.2", "glm", "hy")}
    for name, folder in made.items():
        checkpoints.write(name, folder)
    return made


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    """In place of vLLM's kernels that only move values, the peers' schedules, streams and pinned memory."""
    zeros = torch.zeros

    def concatenate(q_latent, q_rope, out):
        out[:, : q_latent.shape[1]] = torch.cat([q_latent, q_rope], 2)

    def gather(cache, rows, table, starts, requests, *others):
        for pages, start, end in zip(table, starts, [*starts[1:], len(rows)], strict=True):
            rows[start:end] = values_in(cache)[pages].flatten(0, 1)[: end - start]

    monkeypatch.setattr(_custom_ops, "concat_mla_q", concatenate)
    monkeypatch.setattr(_custom_ops, "cp_gather_and_upconvert_fp8_kv_cache", gather)
    monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda: (None, None))
    monkeypatch.setattr(vllms_indexer, "get_paged_mqa_logits_metadata", lambda *args, **options: zeros(133, 2))
    monkeypatch.setattr(_custom_ops, "indexer_k_quant_and_cache", mock.Mock())
    monkeypatch.setattr(index_group, "current_stream", mock.MagicMock())
    for name in "Stream", "Event":
        monkeypatch.setattr(torch, name, mock.MagicMock())
    monkeypatch.setattr("nibtile.vllm.warming.compile_together", lambda dry_runs: dry_runs())
    monkeypatch.setattr(torch, "zeros", lambda *sizes, pin_memory=False, **options: zeros(*sizes, **options))


def values_in(cache):
    latent, rope, scales = split_cache(cache, 512, cache.itemsize == 1)
    if scales is not None:
        latent = latent.view(torch.float8_e4m3fn).double() * scales.view(torch.float32).repeat_interleave(128, 2)
    return torch.cat([latent.double(), rope.view(torch.bfloat16).double()], 2)


class Step:
    """Filled caches and the metadata of one batch. The indexer's scores are whole numbers, and so exact."""

    def __init__(self, config, attention, indexer, queries, lengths):
        self.table = 1 + torch.randperm(PAGES * len(lengths), dtype=torch.int32).view(-1, PAGES)
        self.lengths, self.edges = torch.tensor(lengths), torch.tensor([0, *queries]).cumsum(0)
        pool, tokens = 1 + self.table.numel(), sum(queries)
        own = [(pages[:, None] * PAGE + torch.arange(PAGE)).flatten() for pages in self.table]
        slots = torch.cat([each[:length] for each, length in zip(own, lengths, strict=True)])

        is_fp8 = "fp8" in attention.kv_cache_dtype
        cache = torch.full((pool, PAGE, 656 if is_fp8 else 1152), 255, dtype=torch.uint8)
        attention.kv_cache = cache if is_fp8 else cache.view(torch.bfloat16)
        latent, rope, scales = split_cache(attention.kv_cache, 512, is_fp8)
        rows = torch.randn(len(slots), 576).bfloat16().split(512, 1)
        mla.append(*rows, latent, rope, slots, latent_scales=scales)

        self.keys, self.scales = torch.full((pool, PAGE, 128), torch.nan), torch.full((pool, PAGE), torch.nan)
        self.keys.view(-1, 128)[slots] = torch.randint(-3, 4, (len(slots), 128)).float()
        self.scales.view(-1)[slots] = 2.0 ** torch.randint(2, (len(slots),))
        parts = self.keys.to(torch.float8_e4m3fn).flatten(1), self.scales
        indexer.k_cache.kv_cache = torch.cat([each.view(torch.uint8) for each in parts], 1).view(pool, PAGE, 132)
        self.q = torch.randint(-3, 4, (tokens, 32, 128)).to(torch.float8_e4m3fn)
        self.weights = torch.randint(-2, 3, (tokens, 32)).float()

        batch, self.metadata = batch_of(queries, lengths, self.table), {}
        for name, layer in (attention.layer_name, attention), (indexer.k_cache.prefix, indexer.k_cache):
            spec = layer.get_kv_cache_config(config).spec
            width = {} if layer is attention else {"block_table_width": PAGES}
            builder = layer.get_attn_backend().get_builder_cls()(spec, [name], config, torch.device("cpu"), **width)
            self.metadata[name] = builder.build(0, batch)

    def check_choice(self, buffer):
        options = {"block_table": self.table, "cu_seqlens_q": self.edges, "key_scales": self.scales}
        inputs = self.q.float(), self.weights, self.keys, self.lengths, TOPK
        assert torch.equal(buffer[: len(self.q)], reference.index_topk(*inputs, return_positions=True, **options))
        self.slots = reference.index_topk(*inputs, **options)

    def attended(self, layer, q, sinks=None):
        inputs = *(each[None] for each in q), *values_in(layer.kv_cache).split(512, 2), self.lengths[:1]
        return reference.attention(*inputs, scale=layer.scale, indices=self.slots[None], sinks=sinks)[0][0]


def assert_close(found, expected):
    found = found.double().view(expected.shape)
    assert ((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max() < 1e-2


BATCHES = {
    "decode": ([1, 1, 1], [1, 513, 1000]),
    "drafts": ([2, 2], [2, 900]),
    "mixed": ([1, 130, 129], [700, 1000, 129]),  # The second has a cached prefix.
}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def config_of(folder, cache, batch):
    options = {"kv_cache_dtype": cache, "block_size": PAGE, "max_num_batched_tokens": 1024, "max_num_seqs": 8}
    return config_for(folder, **options, speculative_config=DRAFTS if batch == "drafts" else None)


@pytest.mark.parametrize(
    ("name", "cache", "batch"),
    [
        *(("v3.2", "auto", each) for each in BATCHES),
        ("v3.2", "fp8", "decode"),
        ("glm", "fp8_ds_mla", "drafts"),
        ("glm", "fp8_ds_mla", "mixed"),  # With 32 heads, vLLM copies a prompt's keys into bf16.
    ],
)
def test_deepseeks_layer_chooses_and_attends(folders, name, cache, batch):
    config = config_of(folders[name], cache, batch)
    with as_rank(config):
        layer = load(config).model.layers[0].self_attn
        assert {type(each).__module__.partition(".")[0] for each in (layer, layer.impl)} == {"nibtile"}
        step = Step(config, layer, layer.indexer, *BATCHES[batch])
        q = (2 * torch.randn(len(step.q), layer.num_heads, 576)).bfloat16().split(512, 2)
        out, unread = q[0].new_full((len(step.q), layer.num_heads * 128), torch.nan), [None] * 4
        with set_forward_context(step.metadata, config, slot_mapping={}):
            inputs = *unread, step.q, None, step.weights, None, None, *q, out, layer.layer_name
            layer._sparse_indexer_and_attn(*inputs)
    assert not layer.skip_topk
    step.check_choice(layer.topk_indices_buffer)
    assert_close(out, torch.einsum("qhl,hlv->qhv", step.attended(layer, q), layer.W_UV.double()))


@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_hys_layer_chooses_and_attends_with_its_sinks(folders, cache):
    config = config_of(folders["hy"], cache, "decode")
    with as_rank(config):
        parent = load(config).model.layers[0].self_attn
        layer, op = parent.mla_attn, parent.indexer.indexer_op
        assert {type(each).__module__.partition(".")[0] for each in (op, layer.impl)} == {"nibtile"}
        sinks = layer.impl.sinks.normal_(5, 2)
        step = Step(config, layer, parent.indexer, *BATCHES["decode"])
        q = (2 * torch.randn(len(step.q), layer.num_heads, 576)).bfloat16().split(512, 2)
        with set_forward_context(step.metadata, config, slot_mapping={}):
            chosen = op(step.q, step.q, step.q[:, 0], step.weights)
            out, _ = layer.impl.forward_mqa(q, layer.kv_cache, step.metadata[layer.layer_name], layer)
    _custom_ops.indexer_k_quant_and_cache.assert_called_once()
    step.check_choice(chosen)
    assert_close(out, step.attended(layer, q, sinks))


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, "3 sparse MLA layers, 2 indexers"),
        ({"attention_backend": "FLASH_ATTN_MLA_SPARSE"}, "2 indexers"),
        ({"kernel_config": {"sparse_indexer_topk_backend": "persistent"}}, "3 sparse MLA layers"),
    ],
)
def test_what_the_user_chose_stays_vllms(folders, monkeypatch, options, runs):
    said = []
    monkeypatch.setattr(nibtile.vllm.logger, "info", lambda message, *values: said.append(message % values))
    config = config_for(folders["glm"], **options)
    with as_rank(config):
        load(config)
    assert [each.partition(" runs ")[2].partition(". ")[0] for each in said] == [runs]
