"""All that vLLM has no public hook for: giving one built layer another kernel, and the private names that this needs.

vLLM's registries replace a kernel for a whole process, and before a layer's settings are known. Here a layer's object
changes its class to a subclass instead, so it keeps its state and its weight loaders. Only exact classes are taken,
since a model's own subclass may read the packed weights.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear.nvfp4.humming import HummingNvFp4LinearKernel
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as compressed_moe,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsW4A4Fp4
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.utils import move_parameter

from nibtile.vllm import delta_layers, indexer, mla, sparse
from nibtile.vllm.experts import NibtileExperts, options_of
from nibtile.vllm.linear import LinearKernel
from nibtile.vllm.warming import DryRuns


class NibtileCompressedTensorsLinear(CompressedTensorsW4A4Fp4):
    def process_weights_after_loading(self, layer: Any) -> None:
        self.kernel.take_tensor_scales(layer, layer.weight_global_scale.data, divides=True)
        super().process_weights_after_loading(layer)


class NibtileModelOptLinear(modelopt.ModelOptLinearMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        self.kernel.take_tensor_scales(layer, layer.weight_scale_2.data, divides=False)
        super().process_weights_after_loading(layer)


_LINEAR = {each.__base__: each for each in (NibtileCompressedTensorsLinear, NibtileModelOptLinear)}


_PLAIN_MLPS = "LlamaMLP", "DeepseekV2MLP", "Qwen3MoeMLP"
_PLAIN_METHODS = "CompressedTensorsLinearMethod", "ModelOptLinearMethod"  # Others rotate the result.


def _swiglu_after(layer: Any, parent: Any) -> tuple[torch.nn.Module, str] | None:
    """The owner and the name of a SwiGLU that alone reads the layer's result. LoRA would come between them."""
    activation: Any = getattr(parent, "act_fn", None)
    if layer is not getattr(parent, "gate_up_proj", parent) or get_current_vllm_config().lora_config is not None:
        return None
    if type(layer.quant_method).__name__ not in _PLAIN_METHODS or layer.gather_output or layer.skip_bias_add:
        return None
    if type(activation).__name__ == "ActAndMulQuant":  # which vLLM puts in a transformers MLP of just this form
        return (activation, "act") if type(activation.act) is SiluAndMul else None
    return (parent, "act_fn") if type(parent).__name__ in _PLAIN_MLPS and type(activation) is SiluAndMul else None


def _take_linear(layer: Any, parent: Any) -> DryRuns | None:
    method: Any = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    if type(method) not in _LINEAR or type(method.kernel) is not HummingNvFp4LinearKernel:
        return None
    if getattr(layer, "_retain_weight_for_gather", False) or getattr(layer, "is_bmm", False):
        return None
    owner = _swiglu_after(layer, parent)
    if owner is not None:
        setattr(*owner, torch.nn.Identity())
    method.__class__, method.kernel = _LINEAR[type(method)], LinearKernel(gated=owner is not None)
    return functools.partial(method.kernel.dry_runs, layer)


class _Experts(FusedMoEMethodBase):
    """With no `moe_kernel`, vLLM routes, runs the shared experts and reduces across ranks by itself."""

    experts: NibtileExperts
    is_monolithic = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        return self.experts(layer, x, topk_ids, topk_weights)


# The experts' weight loader goes by its method's name, so these keep vLLM's.
class CompressedTensorsW4A4Nvfp4MoEMethod(_Experts, compressed_moe.CompressedTensorsW4A4Nvfp4MoEMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        move_parameter(layer, "w13_weight_packed", "w13_weight")
        move_parameter(layer, "w2_weight_packed", "w2_weight")
        self.experts.pack_nvfp4(layer, 1 / layer.w13_weight_global_scale.data, 1 / layer.w2_weight_global_scale.data)


class ModelOptNvFp4FusedMoE(_Experts, modelopt.ModelOptNvFp4FusedMoE):
    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts.pack_nvfp4(layer, layer.w13_weight_scale_2.data, layer.w2_weight_scale_2.data)


class GptOssMxfp4MoEMethod(_Experts, mxfp4.GptOssMxfp4MoEMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts.pack_gpt_oss(layer)


_EXPERTS = {
    each.__bases__[1]: each
    for each in (CompressedTensorsW4A4Nvfp4MoEMethod, ModelOptNvFp4FusedMoE, GptOssMxfp4MoEMethod)
}
_MEASURED_EXPERTS = (
    "HummingIndexedExperts",
    "HummingGroupedExperts",
    "OAITritonExperts",
    "OAITritonMxfp4ExpertsMonolithic",
)
_PLAIN_EXPERTS = {
    ("MoERunner", "RoutedExperts"),
    ("MoERunner", "GptOssRoutedExperts"),
    ("TransformersMoERunner", "TransformersRoutedExperts"),
}


def _take_experts(layer: Any, parent: Any) -> DryRuns | None:
    method: Any = getattr(layer, "quant_method", None)
    if type(method) not in _EXPERTS or (type(parent).__name__, type(layer).__name__) not in _PLAIN_EXPERTS:
        return None
    config, is_gpt_oss = layer.moe_config, type(method) is mxfp4.GptOssMxfp4MoEMethod
    if method.experts_cls.__name__ not in _MEASURED_EXPERTS or config.is_sequence_parallel:
        return None
    if config.require_partial_expert_execution or layer.expert_map_manager.num_fused_shared_experts:
        return None
    if not is_gpt_oss == config.has_bias == (layer.activation.value == "swigluoai"):
        return None
    if (options := options_of(layer)) is None:
        return None
    for name in "w13_weight_scale_2", "w13_weight_global_scale":  # vLLM reads the gate's alone, so it needs no other.
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(torch.nan)
    method.__class__, method.experts_cls = _EXPERTS[type(method)], NibtileExperts
    method.experts = NibtileExperts(layer, options)
    return functools.partial(method.experts.dry_runs, layer)


def _compiled_later() -> tuple[str, Callable[[int], None]]:
    """For kernels that depend on the cache, and are compiled with it."""
    return "later", lambda tokens: None


def _take_mla(layer: Any, parent: Any) -> DryRuns | None:
    if (type(parent), type(layer)) != (MultiHeadLatentAttentionWrapper, MLAAttention):
        return None
    if layer.attn_backend.get_name() != "FLASH_ATTN_MLA" or not mla.is_measured(layer):
        return None
    layer.attn_backend, layer.impl.__class__ = mla.Backend, mla.Impl
    layer.impl.bind(layer, layer._vllm_config)
    return _compiled_later


# By name, since importing one model's code costs all others time.
_SPARSE_KERNELS = {
    "vllm.v1.attention.backends.mla.flashattn_mla_sparse.FlashAttnMLASparseImpl": sparse.ForFlashAttention,
    "vllm.v1.attention.backends.mla.flashmla_sparse.FlashMLASparseImpl": sparse.ForFlashMla,
    "vllm.models.hy_v4.nvidia.flashmla_sparse.HYV4FlashMLASparseImpl": sparse.ForFlashMla,
}
_V32_ATTENTION = "vllm.models.deepseek_v32.attention.DeepseekV32Attention"
_HY_INDEXER = "vllm.models.hy_v4.nvidia.attention.Indexer"


def _name_of(each: object) -> str:
    return f"{type(each).__module__}.{type(each).__name__}"


@functools.cache
def _in_front(own: type, base: Any) -> type:
    return type(base.__name__, (own, base), {"__module__": own.__module__})


def _take_sparse(layer: Any, parent: Any) -> DryRuns | None:
    own = _SPARSE_KERNELS.get(_name_of(layer.impl)) if isinstance(layer, MLAAttention) else None
    if own is None or not sparse.is_measured(layer.impl):
        return None
    layer.impl.__class__ = _in_front(own, layer.impl.__class__)
    sparse.bind(layer, get_current_vllm_config())
    return _compiled_later


def _take_indexer(layer: Any, parent: Any) -> DryRuns | None:
    op: Any = getattr(layer, "indexer_op", None)
    is_v32 = _name_of(parent) == _V32_ATTENTION
    if (
        not (is_v32 or _name_of(layer) == _HY_INDEXER)
        or type(op) is not SparseAttnIndexer
        or not indexer.is_measured(op)
    ):
        return None
    changed, own = (parent, indexer.ForDeepseekV32) if is_v32 else (op, indexer.ForOp)
    changed.__class__ = _in_front(own, changed.__class__)
    indexer.bind(op, get_current_vllm_config())
    return _compiled_later


class Taken(NamedTuple):
    kind: str
    dry_runs: DryRuns


_TAKERS: dict[str, Callable[[Any, Any], DryRuns | None]] = {
    "linear": _take_linear,
    "experts": _take_experts,
    "mla": _take_mla,
    "sparse": _take_sparse,
    "indexer": _take_indexer,
    "gdn": delta_layers.take,
}


def take_layers(model: torch.nn.Module, kinds: Collection[str]) -> list[Taken]:
    """Of a model that is built, but not loaded. A layer with two parents is taken once, since its class changes."""
    pairs = [(layer, parent) for parent in model.modules() for layer in parent.children()]
    return [Taken(kind, runs) for kind in kinds for pair in pairs if (runs := _TAKERS[kind](*pair))]
