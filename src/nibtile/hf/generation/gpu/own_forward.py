"""A step for the families that have no fused one: the model's own forward, over a cache that counts on the GPU.

In a graph that takes the host out of the way, but keeps transformers' many small kernels. Attention runs under a mask
over a span of the buffers, which grows in steps of a half or a third, each with its own graph.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Cache, GenerationMixin

from nibtile.hf.generation import eligible
from nibtile.hf.generation.caches import is_recurrent, tensors_of
from nibtile.hf.generation.eligible import CACHE_NAMES, Unsupported, require
from nibtile.hf.generation.gpu.arena import Arena
from nibtile.hf.generation.gpu.cache import Buffers
from nibtile.hf.generation.gpu.fusing import with_fused_parts
from nibtile.hf.generation.gpu.held_layers import HeldKeys, HeldRing
from nibtile.hf.layers import compressed, sparse
from nibtile.runtime.torch_internals import ThreadMode

_PARTS = "torch.nn.", "transformers.", "nibtile.nn", "peft.tuners.lora."
_TENSORS = Tensor, torch.nn.Parameter
_ON_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default
_LEAST_SPAN = 256


def span_for(length: int) -> int:
    """The next power of two, or three quarters of it."""
    power = max(_LEAST_SPAN, 1 << (length - 1).bit_length())
    return power * 3 // 4 if _LEAST_SPAN < power * 3 // 4 >= length else power


class _NoHost(ThreadMode):
    """Refuses what a graph would freeze, before it can spoil a capture."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _INDEXING:
            reads = any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            reads = bool(_ON_THE_HOST.intersection(op.tags))
        require(not reads, f"its forward reads a tensor on the host, in {op}")
        return op(*args, **(kwargs or {}))


class ForwardStep(NamedTuple):
    model: Any
    states: list[Any]  # the cache's recurrent layers as the prompt left them, and None for the others
    held: Buffers
    span: int
    has_rings: bool

    def launch(self) -> None:
        held, length, layers = self.held, self.held.lengths[0].long(), []
        for state, (first, second), extras in zip(self.states, held.layers, held.extras, strict=True):
            if state is None:
                layers.append((HeldRing if self.has_rings else HeldKeys)(first, second, extras, length, self.span))
                continue
            layers.append(layer := copy.copy(state))
            layer.conv_states, layer.recurrent_states = {0: first}, {0: second}
            layer.cumulative_length_linear = length.clone()
        shown = (held.slots[:, : self.span] >= 0) | (torch.arange(self.span, device=length.device) >= length)
        accepted = inspect.signature(self.model.forward).parameters
        options = {next(each for each in CACHE_NAMES if each in accepted): Cache(layers=layers), "use_cache": True}
        options |= {"attention_mask": shown, "position_ids": held.positions[:, None] + 1, "return_dict": True}
        held.logits.copy_(self.model(input_ids=held.tokens[:, None], **options).logits[:, -1])
        held.slots.index_fill_(1, length[None], 0)
        held.positions.add_(1)
        held.lengths.add_(1)

    def capture(self) -> None:
        _NoHost().around(self.launch)


class OwnForward:
    """The same methods as `step.Fused`."""

    is_fused = False

    def __init__(self, model: Any) -> None:
        eligible.check_model(model, eligible.CAPTURED)
        self.weight = model.get_input_embeddings().weight
        device, config = self.weight.device, model.config.get_text_config()
        require(not config._attn_implementation.startswith("flash"), "its attention takes no mask")
        for name in "prepare_inputs_for_generation", "_update_model_kwargs_for_generation":
            is_usual = getattr(type(model), name) is getattr(GenerationMixin, name)
            require(is_usual or model.config.model_type in eligible.PREPARE_ALIKE, f"it has its own {name}")
        # Graphs share cuBLAS's workspace, so they must run in turn.
        is_default = device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
        require(is_default, "it is not on the default stream")
        _check_modules(model, device)
        self.has_rings = config._attn_implementation == compressed.IMPLEMENTATION
        self._model = with_fused_parts(model)

    def for_prompts(self) -> Any:
        return self._model

    def check_cache(self, cache: Any, batch: int) -> None:
        for layer in cache.layers:
            is_single = not is_recurrent(layer) or len(layer.conv_states) == 1
            is_usable = all(
                isinstance(each, Tensor) and each.device == self.weight.device for each in tensors_of(layer)
            )
            require(is_single and is_usable, "its cache holds other states")

    def steps(self, cache: Any, batch: int, arena: Arena) -> Callable[[Buffers, int], ForwardStep]:
        states = [each if is_recurrent(each) else None for each in cache.layers]
        return lambda held, span: ForwardStep(self._model, states, held, span, self.has_rings)


def _check_modules(model: Module, device: torch.device) -> None:
    """The first token waits for this, so each class is checked once. `model.modules()` would make each one's name."""
    modules, kinds = [model], set()
    for module in modules:
        own = vars(module)
        if parts := own["_modules"]:
            modules += [each for each in parts.values() if each is not None]
        if type(module) not in kinds:
            kinds.add(type(module))
            _check_class(module)
        eligible.check_unhooked(module)
        if own["training"]:
            chance = module.p if isinstance(module, torch.nn.Dropout) else own.get("attention_dropout")
            require(not chance, "it has dropout")
        if sparse.matches(module) or compressed.matches(module):
            require(sparse.is_on(module) or compressed.is_on(module), "its sparse attention is transformers' own")
        if "rope_type" in own:
            eligible.check_rotary(module)
        for tensor in *own["_parameters"].values(), *own["_buffers"].values():
            if tensor is not None and (type(tensor) not in _TENSORS or tensor.device != device):
                raise Unsupported("a weight has another kind or device")


def _check_class(module: Module) -> None:
    kind = type(module)
    require(kind.__module__.startswith(_PARTS), f"it has a {kind.__name__}")
    if kind.__module__.startswith("transformers.") and not hasattr(kind, "stock_class"):
        eligible.check_unpatched(module)
