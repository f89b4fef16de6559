"""Reading a `Decoder` from a model. The step's kernels check no size, so all are checked here."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Identity, Linear, Parameter, SiLU
from transformers.activations import SiLUActivation

from nibtile.fp4.experts import MAX_EXPERTS, SILU, SWIGLU_LIMIT, SWIGLU_SLOPE, check_activation
from nibtile.hf.generation.decoder import Adapter, Decoder, Delta, Experts, Grouped, Latent, Layer, Mlp, Projection
from nibtile.hf.generation.eligible import Unsupported, check_model, check_part, check_stock, check_unhooked, require
from nibtile.hf.layers import delta, latent
from nibtile.hf.layers.plain import is_plain_lora
from nibtile.layers.params import Heads, Norm, Recurrence, Router, Routing
from nibtile.nn import FP4Experts, FP4Linear
from nibtile.nn.fp8 import FP8Experts, FP8Linear
from nibtile.runtime.checks import FLOATS

_QWEN_HYBRIDS = "Qwen3_5", "Qwen3Next"  # Their norms' weights are stored less one, and their attention has a gate.
_WINDOW_IN_ALL = "Mistral", "Mixtral", "Qwen3Moe"
_WINDOW_BY_TYPE = "Qwen2", "Qwen3Model", "SmolLM3", "GptOss"


def stack_of(model: Any) -> Any:
    """The module that has the layers."""
    stack = model.model
    if "language_model" in stack._modules:
        check_part(stack, "Model")
        stack = stack.language_model
    check_part(stack, "Model")
    return stack


def describe(model: Any) -> Decoder:
    """Raises `Unsupported` for a model that computes anything else."""
    check_model(model)
    stack = stack_of(model)
    embedding, layers = stack.embed_tokens, stack.layers
    require(type(embedding) is Embedding and embedding.max_norm is None, "its embedding is of another kind")
    check_stock(embedding)
    frequencies, amplitude = _rotary_of(stack)
    require(len(layers) == stack.config.num_hidden_layers, "its layers are not its config's")
    reader = _Reader(embedding.weight.device, embedding.weight.shape[1], len(frequencies))
    is_scaled = hasattr(stack, "embedding_multiplier")
    scales = {each.residual_multiplier for each in layers} if is_scaled else {1.0}
    require(len(scales) == 1, "its layers scale their branches differently")
    return Decoder(
        reader.dense(embedding.weight, len(embedding.weight), reader.hidden),
        reader.dense(frequencies, reader.angles),
        amplitude,
        tuple(map(reader.layer, layers, range(len(layers)), _windows(stack))),
        reader.norm(stack.norm, reader.hidden),
        reader.projection(model.lm_head, None, reader.hidden),
        stack.embedding_multiplier if is_scaled else 1.0,
        scales.pop(),
        1 / model.config.logits_scaling if is_scaled else 1.0,
    )


def _rotary_of(stack: Any) -> tuple[Tensor, float]:
    if type(stack).__name__ == "KimiLinearModel":
        require(stack.config.qk_rope_head_dim > 0, "its keys have no shared part")
        return _zeros(stack.config.qk_rope_head_dim // 2, stack.embed_tokens.weight.device), 1.0
    check_part(stack.rotary_emb, "RotaryEmbedding")
    return stack.rotary_emb.inv_freq, float(stack.rotary_emb.attention_scaling)


@functools.cache
def _zeros(count: int, device: torch.device) -> Tensor:
    """The same at every call, or each would capture its graph anew. A copy from the host is done for all streams."""
    return torch.zeros(count, dtype=torch.float32, device="cpu").to(device)


def _windows(stack: Any) -> list[int | None]:
    """As the masks have them."""
    name, config = type(stack).__name__, stack.config
    if name.startswith(_WINDOW_BY_TYPE):
        return [config.sliding_window if each == "sliding_attention" else None for each in config.layer_types]
    return [config.sliding_window if name.startswith(_WINDOW_IN_ALL) else None] * len(stack.layers)


def _check_silu(module: Any) -> None:
    require(type(module) in (SiLU, SiLUActivation), "its activation is not SiLU")
    check_stock(module)


class _Reader:
    def __init__(self, device: torch.device, hidden: int, angles: int) -> None:
        self.device, self.hidden, self.angles = device, hidden, angles

    def dense(self, tensor: Any, *shape: int) -> Any:
        is_plain = type(tensor) in (Parameter, Tensor) and not tensor.is_sparse and tensor.device == self.device
        if not (is_plain and tensor.dtype in FLOATS and tensor.shape == shape and tensor.is_contiguous()):
            raise Unsupported("a weight has another kind, size or device")
        return tensor

    def optional(self, tensor: Any, *shape: int) -> Tensor | None:
        return None if tensor is None else self.dense(tensor, *shape)

    def packed(self, weight: Any, bias: Any, *shape: int) -> Projection:
        require(weight.shape == shape and weight.device == self.device, "a weight has another size or device")
        return Projection(weight, self.optional(bias, *shape[:-1]))

    def projection(self, layer: Any, n: int | None, k: int) -> Projection:
        """With no `n`, any will do."""
        if is_plain_lora(layer):
            base = self.projection(layer.base_layer, n, k)
            return base._replace(adapters=base.adapters + self.adapters(layer, base.n, k))
        if type(layer) not in (Linear, FP4Linear, FP8Linear):
            raise Unsupported(f"a {type(layer).__name__} is in a linear layer's place")
        weight, bias = layer.weight, layer.bias
        n = weight.shape[0] if n is None else n
        require(n > 0, "a layer has no features")
        if type(layer) is not Linear:
            check_unhooked(layer)
            return Projection(*self.packed(weight, bias, n, k)[:2], getattr(layer, "activations", None))
        check_stock(layer)
        return Projection(self.dense(weight, n, k), self.optional(bias, n))

    def adapters(self, layer: Any, n: int, k: int) -> tuple[Adapter, ...]:
        check_unhooked(layer)
        require(not (layer.merged and layer.disable_adapters), "an adapter is merged and disabled")
        found = []
        for name in [] if layer.disable_adapters or layer.merged else layer.active_adapters:
            if name in layer.lora_A:
                check_unhooked(dropout := layer.lora_dropout[name])
                require(type(dropout) is Identity or not dropout.training, "an adapter has dropout")
                down = self.projection(layer.lora_A[name], None, k)
                up = self.projection(layer.lora_B[name], n, down.n)
                require(isinstance(down.weight, Tensor) and isinstance(up.weight, Tensor), "an adapter is in FP4")
                found.append(Adapter(down, up, float(layer.scaling[name])))
        return tuple(found)

    def norm(self, norm: Any, width: int) -> Norm:
        check_part(norm, "RMSNorm")
        is_centred = type(norm).__name__.startswith(_QWEN_HYBRIDS)
        return Norm(self.dense(norm.weight, width), norm.eps if is_centred else norm.variance_epsilon, int(is_centred))

    def layer(self, layer: Any, index: int, window: int | None) -> Layer:
        check_part(layer, "DecoderLayer")
        parts = layer._modules
        mixer, block = parts.get("linear_attn", parts.get("self_attn")), parts.get("block_sparse_moe", parts.get("mlp"))
        require(getattr(mixer, "layer_idx", None) == index, "a layer has another's attention")
        return Layer(
            self.norm(parts["input_layernorm"], self.hidden),
            self.delta(mixer) if delta.matches(mixer) else self.attention(mixer, window),
            self.norm(parts["post_attention_layernorm"], self.hidden),
            self.experts(block) if "experts" in block._modules else self.mlp(block),
        )

    def attention(self, layer: Any, window: int | None) -> Grouped | Latent:
        check_part(layer, "Attention")
        require(not (layer.training and layer.attention_dropout), "its attention has dropout")
        parts = layer._modules
        if "kv_b_proj" in parts:
            return self.latent(layer)
        width, is_gated = layer.head_dim, type(layer).__name__.startswith(_QWEN_HYBRIDS)
        k = self.projection(parts["k_proj"], None, self.hidden)
        require(k.n % width == 0 and 2 * self.angles <= width, "its heads have another size")
        both = k.n * layer.num_key_value_groups
        q_norm, k_norm = (self.norm(parts[each], width) if each in parts else None for each in ("q_norm", "k_norm"))
        sinks = self.optional(layer._parameters.get("sinks"), both // width)
        return Grouped(
            self.projection(parts["q_proj"], both * (1 + is_gated), self.hidden),
            k,
            self.projection(parts["v_proj"], k.n, self.hidden),
            self.projection(parts["o_proj"], self.hidden, both),
            width,
            is_gated,
            Heads(layer.scaling, q_norm, k_norm, bool(vars(layer).get("use_rope", True)), window, sinks),
        )

    def latent(self, layer: Any) -> Latent:
        heads, nope, rope, rank = layer.num_heads, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.kv_lora_rank
        require(latent.is_changed(layer) and rope == 2 * self.angles, "its keys are expanded in another way")
        kv_up = self.projection(layer.kv_b_proj, heads * (nope + layer.v_head_dim), rank)
        parts = kv_up, *(each for adapter in kv_up.adapters for each in adapter[:2])
        require(all(each.bias is None and not each.activations for each in parts), "its keys are no linear map")
        low = layer.q_lora_rank
        stays_in_pairs = type(layer).__name__.startswith(("DeepseekV2", "KimiLinear"))
        return Latent(
            None if low is None else self.projection(layer.q_a_proj, low, self.hidden),
            None if low is None else self.norm(layer.q_a_layernorm, low),
            self.projection(layer.q_proj if low is None else layer.q_b_proj, heads * (nope + rope), low or self.hidden),
            self.projection(layer.kv_a_proj_with_mqa, rank + rope, self.hidden),
            self.norm(layer.kv_a_layernorm, rank),
            kv_up,
            self.projection(layer.o_proj, self.hidden, heads * layer.v_head_dim),
            heads,
            nope,
            layer.scaling,
            "pairs" if stays_in_pairs else "pairs to halves" if layer.config.rope_interleave else "halves",
        )

    def delta(self, layer: Any) -> Delta:
        names = set(layer._modules)
        is_known = names in (*delta.LAYOUTS[:2], delta.KDA_LAYOUTS[0])
        require(delta.is_changed(layer) and is_known, "its recurrent layer is of another kind")
        check_unhooked(layer)
        if delta.is_kda(layer):
            return self.kda(layer)
        heads, key_heads = layer.num_v_heads, layer.key_dim // layer.head_k_dim
        require(heads % key_heads == 0, "its heads have another size")
        values = heads * layer.head_v_dim
        channels = 2 * layer.key_dim + values
        sizes = {"qkv": channels, "z": values, "b": heads, "a": heads}
        sizes = sizes if "in_proj_z" in names else {"qkvz": channels + values, "ba": 2 * heads}
        gate = self.dense(layer.A_log, heads), self.dense(layer.dt_bias, heads)
        return Delta(
            tuple(self.projection(layer._modules[f"in_proj_{name}"], n, self.hidden) for name, n in sizes.items()),
            self.recurrence(layer, channels, *gate, layer.norm, layer.head_v_dim),
            self.projection(layer.out_proj, self.hidden, values),
            key_heads,
            layer.head_k_dim,
        )

    def kda(self, layer: Any) -> Delta:
        check_part(gate := layer.forget_gate, "ForgetGate")
        heads, width, both = layer.num_heads, layer.head_dim, layer.num_heads * layer.head_dim
        inputs = layer.q_proj, layer.k_proj, layer.v_proj, layer.g_a_proj, layer.b_proj, gate.f_a_proj
        sizes = both, both, both, width, heads, width
        A_log, dt_bias = self.dense(gate.A_log, 1, 1, heads, 1).view(heads), self.dense(gate.dt_bias, both)
        return Delta(
            tuple(self.projection(each, n, self.hidden) for each, n in zip(inputs, sizes, strict=True)),
            self.recurrence(layer, 3 * both, A_log, dt_bias.view(heads, width), layer.o_norm, width),
            self.projection(layer.o_proj, self.hidden, both),
            heads,
            width,
            tuple(self.projection(each, both, width) for each in (layer.g_b_proj, gate.f_b_proj)),
        )

    def recurrence(
        self, layer: Any, channels: int, A_log: Tensor, dt_bias: Tensor, norm: Any, width: int
    ) -> Recurrence:
        check_part(norm, "RMSNormGated")
        return Recurrence(
            self.dense(layer.conv1d.weight, channels, 1, layer.conv_kernel_size)[:, 0],
            self.optional(layer.conv1d.bias, channels),
            *(A_log, dt_bias),
            Norm(self.dense(norm.weight, width), norm.variance_epsilon),
            "sigmoid" if norm.activation == "sigmoid" else "silu",
        )

    def mlp(self, mlp: Any) -> Mlp:
        check_part(mlp, "MLP")
        parts = mlp._modules
        _check_silu(parts.get("act_fn"))
        gate = self.projection(parts["gate_proj"], None, self.hidden)
        up = self.projection(parts["up_proj"], gate.n, self.hidden)
        return Mlp(gate, up, self.projection(parts["down_proj"], self.hidden, gate.n))

    def experts(self, block: Any) -> Experts:
        check_part(block, "MoeBlock", "MoE", "Moe", "GptOssMLP")
        require(not (block.training and getattr(block, "jitter_noise", 0)), "its router adds noise")
        parts, layer = block._modules, block.experts
        logits, router = self.router(parts.get("router", parts.get("gate")))
        is_gpt_oss = type(layer).__name__.startswith("GptOss")
        if type(layer) in (FP4Experts, FP8Experts):
            check_unhooked(layer)
            width, activation = layer.down.shape[2], check_activation(layer.activation, layer.gated, layer.limit)
            require(activation.gated and not layer.weigh_inputs, "its experts are of another kind")
            gate_up = self.packed(layer.gate_up, layer.gate_up_bias, logits.n, 2 * width, self.hidden)
            down = self.packed(layer.down, layer.down_bias, logits.n, self.hidden, width)
            gate_up = gate_up._replace(activations=getattr(layer, "activations", None))
        else:
            check_part(layer, "Experts")
            if is_gpt_oss:
                require((layer.alpha, layer.limit) == (SWIGLU_SLOPE, SWIGLU_LIMIT), "its activation is another")
            else:
                _check_silu(layer.act_fn)
            width = layer.down_proj.shape[2 - is_gpt_oss]
            activation = check_activation("clamped_swiglu") if is_gpt_oss else SILU
            gate_up = self.stacked(layer, "gate_up_proj", is_gpt_oss, logits.n, 2 * width, self.hidden)
            down = self.stacked(layer, "down_proj", is_gpt_oss, logits.n, self.hidden, width)
        shared, gate = parts.get("shared_experts", parts.get("shared_expert")), parts.get("shared_expert_gate")
        return Experts(
            *(logits, router, gate_up, down, activation, is_gpt_oss),
            shared=None if shared is None else self.mlp(shared),
            shared_gate=None if gate is None else self.projection(gate, 1, self.hidden),
        )

    def stacked(self, layer: Any, name: str, is_transposed: bool, experts: int, n: int, k: int) -> Projection:
        stored, bias = getattr(layer, name), self.optional(layer._parameters.get(f"{name}_bias"), experts, n)
        weight = self.dense(stored, experts, k, n).mT if is_transposed else self.dense(stored, experts, n, k)
        return Projection(weight, bias)

    def router(self, router: Any) -> tuple[Projection, Router]:
        check_part(router, "Router")
        require("weight" in router._parameters, "its router is quantised")
        experts, choices, score_bias = (
            len(router.weight),
            router.top_k,
            getattr(router, "e_score_correction_bias", None),
        )
        routing = Routing(normalises=getattr(router, "norm_topk_prob", True))
        if score_bias is not None:
            routing = routing._replace(
                sigmoid=True, groups=router.num_group, kept_groups=router.topk_group, group_best=2
            )
        elif type(router).__name__.startswith("DeepseekV2"):
            require(router.topk_method in ("greedy", "group_limited_greedy"), f"its router is {router.topk_method}")
            is_greedy = router.topk_method == "greedy"
            routing = Routing() if is_greedy else Routing(groups=router.num_group, kept_groups=router.topk_group)
        size = experts // routing.groups
        is_possible = routing.kept_groups <= routing.groups and 0 < choices <= routing.kept_groups * size
        require(is_possible and size * routing.groups == experts <= MAX_EXPERTS, "its router has other sizes")
        weight, bias = self.dense(router.weight, experts, self.hidden), router._parameters.get("bias")
        scale = getattr(router, "routed_scaling_factor", 1)
        logits = Projection(weight, self.optional(bias, experts))
        return logits, Router(routing, choices, scale, self.optional(score_bias, experts))
