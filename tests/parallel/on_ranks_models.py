"""A model that is split across the ranks, against the same in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh

from nibtile import hf
from nibtile.audit.comparing import relative_error, same_bits
from nibtile.checkpoint.shards import Entry
from tests.support import producers
from tests.support.helpers import ROOT
from tests.support.models import DELTA_MODELS, LATENT_MODELS, edit_tensors, logits_of, saved, tiny, tokens
from tests.support.ranks import DEVICE, FOLDER, MESH, RANK, RANKS, several_ranks, traffic, whole

LIMIT = 5e-5
# Every inner width holds four blocks of MXFP4.
WIDER = {"intermediate_size": 128, "head_dim": 32}
LATENT = {"v_head_dim": 32, "n_shared_experts": 4, "intermediate_size": 128}
DELTA = WIDER | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "shared_expert_intermediate_size": 128}
CHANGES = dict.fromkeys(LATENT_MODELS, LATENT) | dict.fromkeys(DELTA_MODELS, DELTA) | {"gpt_oss": {"head_dim": 32}}
CHANGES |= {"qwen4_exp_text": DELTA | {"head_dim": 16}, "olmo_hybrid": DELTA | {"linear_value_head_dim": 8}}
LEFT_WHOLE = {
    "kimi_linear": "layers.0.self_attn",
    "qwen4_exp_text": "layers.1.self_attn",
    "olmo_hybrid": "layers.1.self_attn",
}


def folder_of(kind, name=None, edit=None, **changes):
    folder = FOLDER / (name or kind)
    if RANK == 0 and not folder.exists():
        with pytest.MonkeyPatch.context() as patch:  # or saving would wait for the other ranks
            patch.setattr(dist, "is_initialized", lambda: False)
            saved(tiny(kind, **CHANGES.get(kind, WIDER) | changes), folder)
        if edit is not None:
            edit_tensors(folder, edit)
    dist.barrier()
    return folder


def unsplit(folder, **options):
    """transformers takes the name "cuda" for the local rank's own GPU, which ranks that share one do not have."""
    return hf.from_pretrained(folder, device_map=torch.empty(0, device=DEVICE).device, **options)


def pair(folder, **options):
    return unsplit(folder, **options), hf.from_pretrained(folder, tp_plan="auto", **options)


def held_bytes(model):
    return sum(
        each.nbytes for each in (*model.get_decoder().layers.parameters(), *model.get_decoder().layers.buffers())
    )


@pytest.mark.parametrize("kind", [*LATENT_MODELS, *DELTA_MODELS, "llama", "mixtral", "gpt_oss", "gemma2"])
def test_logits_and_gradients_of_a_dense_model(kind, recwarn):
    (one, split), ids = pair(folder_of(kind)), tokens(2, 9, device=DEVICE)
    left = [
        line for each in recwarn if "holds the whole" in str(each.message) for line in str(each.message).split("\n")[1:]
    ]
    expected_left = [LEFT_WHOLE[kind]] if kind in LEFT_WHOLE else []
    if kind == "longcat_flash" and not hasattr(one.model.layers[0].mlp.experts, "is_concatenated"):
        expected_left = ["layers.0.mlp.experts"]  # they are of a kind of their own in transformers 5.17
    assert all(name in line for name, line in zip(expected_left, left, strict=True)), left
    assert relative_error(logits_of(split), logits_of(one)) <= LIMIT
    assert RANKS == 1 or held_bytes(split) < held_bytes(one)
    assert not hasattr(split.config, "quantization_config")
    for model in one, split:
        model.train()(ids, labels=ids).loss.backward()
        for each in model.parameters():  # so that `state_dict` joins them
            each.data = torch.zeros_like(each) if each.grad is None else each.grad
    expected = one.state_dict()
    for name, each in split.state_dict().items():
        if (found := whole(each)).shape == expected[name].shape and found.is_floating_point():
            assert relative_error(found, expected[name].double()) <= 4 * LIMIT, name


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("deepseek_v3", "nvfp4"),
        ("qwen3_next", "nvfp4"),
        ("qwen3_5_moe_text", "mxfp4"),
        ("gpt_oss", "mxfp4"),
        ("llama", "nvfp4"),
    ],
)
def test_an_fp4_model_generates_the_same_from_the_same_bytes(kind, format):
    one, split = pair(folder_of(kind), fp4=format)
    assert relative_error(logits_of(split), logits_of(one)) <= LIMIT
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    assert torch.equal(*(each.generate(tokens(2, 5, device=DEVICE), **options) for each in (one, split)))
    expected = one.state_dict()
    for name, each in split.state_dict().items():
        if each.shape == expected[name].shape:
            assert same_bits(whole(each.view(torch.uint8) if each.dtype.itemsize == 1 else each), expected[name]), name


@pytest.mark.filterwarnings("ignore:some layers")
@pytest.mark.skipif(RANKS > 2, reason="their widths are too small")
@pytest.mark.parametrize("name", ["compressed_nvfp4", "modelopt", "quark_mixed"])
def test_checkpoints_that_others_wrote(name):
    one, split = pair(ROOT / "tests" / "hf" / "checkpoints" / name, dtype=torch.float32)
    ids = torch.arange(3, 12, device=DEVICE)[None]
    assert relative_error(logits_of(split, input_ids=ids), logits_of(one, input_ids=ids)) <= LIMIT


@pytest.mark.parametrize("write", [producers.modelopt_fp8, producers.block_fp8])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fp8_layers_are_split_and_stay_fp8(kind, write):
    folder = folder_of(kind, f"{kind} {write.__name__}")
    if RANK == 0:
        scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        scaled = {r"_proj\.weight|\.w[123]\.": lambda name, dense: write(name, dense / 16)}
        producers.rewrite(folder, scaled, quantization_config=scheme)
    dist.barrier()
    one, split = pair(folder)
    assert set(split.fp4_report.changed.values()) == {"fp8"}
    assert held_bytes(split) < 0.7 * held_bytes(one) if RANKS > 1 else held_bytes(split) == held_bytes(one)
    assert relative_error(logits_of(split), logits_of(one)) <= LIMIT
    split.load_state_dict(split.state_dict())
    with pytest.raises(NotImplementedError, match="a share of this layer"):
        split.dequantize()


@pytest.mark.parametrize("stored_in_fp4", [False, True])
def test_a_rank_reads_only_its_share(stored_in_fp4, monkeypatch):
    folder, counts = folder_of("deepseek_v3"), {}
    if stored_in_fp4:
        if RANK == 0:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(dist, "is_initialized", lambda: False)
                hf.from_pretrained(folder, fp4="nvfp4").save_pretrained(FOLDER / "fp4")
        dist.barrier()
        folder = FOLDER / "fp4"

    def counted(entry, *index, read=Entry.read):
        counts[entry.name] = counts.get(entry.name, 0) + (data := read(entry, *index)).nbytes
        return data

    monkeypatch.setattr(Entry, "read", counted)
    one, everything = unsplit(folder), dict(counts)
    counts.clear()
    assert relative_error(logits_of(hf.from_pretrained(folder, device_mesh=MESH)), logits_of(one)) <= LIMIT
    for part in "q_b_proj", "kv_b_proj", "o_proj", "layers.0.mlp", "mlp.experts", "shared_experts":
        names = [name for name in everything if part in name and "global_scale" not in name]
        assert 0 < RANKS * sum(counts.get(name, 0) for name in names) == sum(everything[name] for name in names)


@several_ranks
def test_a_layer_takes_one_sum_for_each_block():
    split = hf.from_pretrained(folder_of("deepseek_v3"), fp4="nvfp4", tp_plan="auto")
    with traffic() as calls:
        logits_of(split)
    assert calls == [("all_reduce", 2 * 9 * 64 * 4)] * 5  # the second layer has shared experts too


def test_a_mesh_with_an_axis_for_data():
    mesh = init_device_mesh(DEVICE, (max(RANKS // 2, 1), min(RANKS, 2)), mesh_dim_names=("dp", "tp"))
    folder, ids = folder_of("llama"), tokens(2, 9, device=DEVICE)[RANK // 2, None]
    one, split = unsplit(folder), hf.from_pretrained(folder, device_mesh=mesh)
    assert relative_error(logits_of(split, input_ids=ids), logits_of(one, input_ids=ids)) <= LIMIT


def test_a_trained_share_is_saved_and_loaded():
    folder, ids = folder_of("qwen3_5_text"), tokens(2, 9, device=DEVICE)
    models = pair(folder)
    for model in models:
        model.gradient_checkpointing_enable()
        model.train()(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(NotImplementedError, match="only a share"):
        models[1].save_pretrained(FOLDER / "refused")
    checkpoint.save(models[1].state_dict(), checkpoint_id=FOLDER / "trained")
    again = hf.from_pretrained(folder, tp_plan="auto")
    checkpoint.load(state := again.state_dict(), checkpoint_id=FOLDER / "trained")
    again.load_state_dict(state)
    assert relative_error(logits_of(again), logits_of(models[0].eval())) <= LIMIT


def test_each_rank_trains_an_adapter_of_its_own():
    peft = pytest.importorskip("peft")
    model, ids = hf.from_pretrained(folder_of("youtu"), fp4="nvfp4", tp_plan="auto"), tokens(2, 9, device=DEVICE)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(4):
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    dist.all_gather_object(everyones := [None] * RANKS, losses)
    assert everyones == [losses] * RANKS
    assert losses[-1] < 0.9 * losses[0]

    model.save_pretrained(FOLDER / f"adapter{RANK}")
    dist.barrier()
    for other in {(RANK + 1) % RANKS} - {RANK}:
        with pytest.raises(FileExistsError, match="is for another rank's adapter"):
            model.save_pretrained(FOLDER / f"adapter{other}")
        base = hf.from_pretrained(folder_of("youtu"), fp4="nvfp4", tp_plan="auto")
        with pytest.warns(UserWarning, match=f"adapter_needs_nvfp4_weights_and_rank_{other}_of_{RANKS}"):
            peft.PeftModel.from_pretrained(base, FOLDER / f"adapter{other}")


def test_ranks_with_seeds_of_their_own_draw_the_same_tokens():
    (one, split), ids = pair(folder_of("llama")), tokens(2, 5, device=DEVICE)
    options = {"max_new_tokens": 6, "do_sample": True, "eos_token_id": None}
    torch.manual_seed(0)
    expected = one.generate(ids, **options)
    torch.manual_seed(RANK)
    assert torch.equal(split.generate(ids, **options), expected)


@several_ranks
@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("youtu", {"num_attention_heads": 3, "num_key_value_heads": 3}, "3 heads of model.layers.0.self_attn"),
        ("qwen3_5_text", {"linear_num_key_heads": 1}, "1 key heads of model.layers.0.linear_attn"),
        ("mixtral", {"num_local_experts": 5}, "5 experts of model.layers.0.mlp.experts"),
        ("llama", {"intermediate_size": 112}, "7 blocks of 16 input features of model.layers.0.mlp.down_proj"),
    ],
)
def test_a_size_that_does_not_divide_raises_on_every_rank(kind, changes, message):
    with pytest.raises(ValueError, match=f"{message} cannot be split evenly among {RANKS} ranks"):
        hf.from_pretrained(folder_of(kind, f"odd_{kind}", **changes), fp4="nvfp4", tp_plan="auto")


@several_ranks
@pytest.mark.parametrize("name", ["self_attn.q_proj", "block_sparse_moe.experts.0.w2"])
def test_a_fault_in_one_ranks_share_raises_on_every_rank(name):
    def spoil(tensors):
        tensors[f"model.layers.1.{name}.weight"][0, 0] = torch.nan

    with pytest.raises(RuntimeError if RANK else hf.CheckpointError, match="holds NaN"):
        hf.from_pretrained(folder_of("mixtral", name, spoil), fp4="nvfp4", tp_plan="auto")
