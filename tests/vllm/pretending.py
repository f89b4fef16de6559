"""vLLM's real loaders and layers on a CPU that passes for an H100 with Humming. nibtile's cpu tier computes."""
# ruff: noqa: E402

import contextlib
import tempfile
from unittest import mock

import torch

from tests.support.in_vllm import pretend

pretend(interprets=True)

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.nvfp4 import cutlass, humming
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe, gpt_oss_triton_kernels_moe
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.model_executor.model_loader import get_model
from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent as kdas_step
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import flashattn_mla

from nibtile.vllm import settings
from tests.support import interpreter

interpreter.repair()  # for vLLM's own Triton kernels
_ROOM = tempfile.TemporaryDirectory()


class _WithCopiedGrid:
    """This kernel's grid function changes its arguments, which the interpreter would go on to use."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(dict(arguments))]


def _backend(selected_backend, attn_selector_config, **others):
    """As on an H100."""
    wanted, name = attn_selector_config, "triton_attn.TritonAttentionBackend"
    if wanted.use_sparse and (wanted.has_sink or "fp8" in (wanted.kv_cache_dtype or "")):
        name = "mla.flashmla_sparse.FlashMLASparseBackend"
    elif wanted.use_sparse:
        name = "mla.flashattn_mla_sparse.FlashAttnMLASparseBackend"
    elif wanted.use_mla:
        name = "mla.flashattn_mla.FlashAttnMLABackend"
    return f"vllm.v1.attention.backends.{name}"


type(current_platform).get_attn_backend_cls = staticmethod(_backend)
flashattn_mla.flash_attn_supports_mla = humming.has_humming = lambda: True
gpt_oss_triton_kernels_moe.has_triton_kernels = lambda: True
fused_humming_moe.HummingIndexedExperts.is_supported_config = staticmethod(lambda *args, **options: (True, None))
humming.HummingNvFp4LinearKernel.executed_activation_key = staticmethod(lambda key: None)
cutlass.CutlassNvFp4LinearKernel.is_supported = staticmethod(lambda *args: (False, "it needs sm_100"))
causal_conv1d._causal_conv1d_fwd_kernel = _WithCopiedGrid(causal_conv1d._causal_conv1d_fwd_kernel)
fused_recurrent.exp = kdas_step.exp = lambda x: fused_recurrent.tl.exp(x)  # The interpreter does not see an alias.
kdas_step.log = lambda x: kdas_step.tl.log(x)
IS_MEASURED, settings.is_measured = settings.is_measured, lambda device: True
torch.accelerator.max_memory_allocated = lambda: 0


def config_for(folder, **options):
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 1024, "dtype": "bfloat16"} | options
    return EngineArgs(model=str(folder), **options).create_engine_config()


@contextlib.contextmanager
def as_rank(config, rank=0):
    """Of the config's tensor parallel ranks. An all-reduce gives the rank's own part."""
    ranks = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config_of_one_rank(config)):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{_ROOM.name}/store", 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(1, 1, backend="gloo")
    share = {"world_size": ranks, "rank_in_group": rank, "all_reduce": lambda part: part}
    with set_current_vllm_config(config), torch.no_grad(), contextlib.ExitStack() as stack:
        for group in distributed.get_tp_group, *[distributed.get_ep_group] * config.model_config.is_moe:
            stack.enter_context(mock.patch.multiple(group(), **share))
        yield


def config_of_one_rank(config):
    return config_for(config.model_config.model) if config.parallel_config.world_size > 1 else config


def load(config):
    return get_model(vllm_config=config)


def batch_of(queries, lengths, table, padding=0):
    """With `padding` more tokens, and as many requests that have none."""
    edges = torch.tensor([0, *queries, *[0] * padding]).cumsum(0, dtype=torch.int32)
    lengths = torch.tensor([*lengths, *[0] * padding], dtype=torch.int32)
    tokens = sum(queries) + padding
    return CommonAttentionMetadata(
        *(edges, edges, lengths, len(lengths), tokens, max(queries), int(lengths.max())),
        block_table_tensor=torch.cat([table, table.new_zeros(padding, table.shape[1])]),
        slot_mapping=torch.full((tokens,), -1),
        seq_lens_cpu_upper_bound=lengths,
        is_prefilling=edges.diff() > 1,
    )
