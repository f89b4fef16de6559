"""vLLM's gated delta layers with nibtile's kernels, by the means of `internals.py`."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn as kimi
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen

from nibtile.vllm import gdn, kda
from nibtile.vllm.warming import DryRuns


def _windows_of(layer: Any) -> Tensor:
    return layer.kv_cache[0] if qwen.is_conv_state_dim_first() else layer.kv_cache[0].mT


def _shifted_slots(layer: Any, metadata: Any) -> Tensor:
    """Less one, since padding has slot 0, which must stay as it is.

    The first layer to meet them shifts them for the others. It does so at each pass, since vLLM may capture a
    graph with the metadata that it warmed up with.
    """
    slots = metadata.non_spec_state_indices_tensor
    first, source, _ = getattr(metadata, "nibtile_slots", (layer, None, None))
    if first is layer or source is not slots:
        metadata.nibtile_slots = layer, slots, slots - 1
    return metadata.nibtile_slots[2][: metadata.num_actual_tokens]


class NibtileGatedDeltaNet(qwen.QwenGatedDeltaNetAttention):
    """In a step with a prompt, vLLM keeps the convolution and the requests that decode."""

    def _forward_core_decode_non_spec(
        self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, attn_metadata: Any
    ) -> None:
        rows, pool = slice(attn_metadata.num_actual_tokens), self.kv_cache[1]
        if attn_metadata.num_actual_tokens * pool.shape[1] > gdn.MOST_STATES:
            return super()._forward_core_decode_non_spec(mixed_qkv, b, a, core_attn_out, attn_metadata)
        weights = self.conv1d.weight.data, self.A_log.data, self.dt_bias.data
        states = _windows_of(self), pool, _shifted_slots(self, attn_metadata)
        return gdn.step(mixed_qkv[rows], a[rows], b[rows], *weights, *states, core_attn_out[rows])

    def _forward_flashinfer_prefill(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, attn_metadata: Any, **others: Any
    ) -> Tensor:
        batch, pool, out = attn_metadata, others["ssm_state"], others["output"][None]
        if not gdn.suits_prompts(batch.num_prefills, q.shape[1], v.shape[2]):
            return super()._forward_flashinfer_prefill(q, k, v, g, beta, attn_metadata, **others)
        rows = q, k, v, g.clamp_min(torch.finfo(g.dtype).tiny).log_(), beta, out  # FlashInfer's gate is no logarithm
        slot, plan = batch.prefill_state_indices, batch.flashinfer_checkpoint_plan
        state = pool[slot].float().where(batch.prefill_has_initial_state, 0)
        offset = 0 if plan is None else batch.checkpoint.offsets[-1]  # at which the prefix cache keeps a state
        state = gdn.advance(state, rows, 0, offset)
        if plan is not None:
            self._checkpoint_exporter.export(
                batch.checkpoint,
                raw_qkv=others["conv_input"],
                conv_state=others["conv_state"],
                cu_seqlens=batch.non_spec_query_start_loc,
                recurrent_checkpoint=state.to(pool.dtype),
                recurrent_state=pool,
                recurrent_rows=plan.rows,
            )
        pool[slot] = gdn.advance(state, rows, offset, q.shape[1]).to(pool.dtype)
        return out


class NibtileKda(kimi.KimiGatedDeltaNetAttention):
    """In a step with a prompt, vLLM keeps the convolution, and moves the states out of their pool and back."""

    @eager_break_during_capture
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        batch: Any = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if batch is None or not (batch.num_prefills or batch.num_actual_tokens * g2.shape[1] <= kda.MOST_STATES):
            own = kimi.KimiGatedDeltaNetAttention._forward.__wrapped__  # this call has broken the graph already
            return own(self, mixed_qkv, g1, g2, beta, core_attn_out)
        x, g, beta, gate, out = (
            each[: batch.num_actual_tokens] for each in (mixed_qkv, g1[0], beta[0], g2, core_attn_out[0])
        )
        answers = torch.empty_like(out)
        if batch.num_prefills:
            self._with_prompts(batch, x, g, beta, answers)
        else:
            weights = self.conv1d.weight.data, self.A_log.data, self.dt_bias.data
            states = _windows_of(self), self.kv_cache[1], _shifted_slots(self, batch)
            gdn.step(x, g, beta, *weights, *states, answers, self.gate_lower_bound)
        return gdn.normalise(answers, gate, self.o_norm.weight.data, self.o_norm.eps, out)

    def _with_prompts(self, batch: Any, x: Tensor, g: Tensor, beta: Tensor, out: Tensor) -> None:
        windows, pool, checkpoint = _windows_of(self), self.kv_cache[1], batch.checkpoint
        slots, boundaries = batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc
        places = {"conv_states": windows, "cache_indices": slots, "query_start_loc": boundaries, "metadata": batch}
        taps = self.conv1d.weight.flatten(1)
        mixed = kimi.causal_conv1d_fn(x.T, taps, None, has_initial_state=batch.has_initial_state, **places).T
        step = kda.Step(batch.num_decodes, batch.prefill_query_start_loc)
        if checkpoint is not None:
            step = step._replace(lengths=checkpoint.query_lens, offsets=checkpoint.offsets)
        gate = kda.Gate(self.A_log.data, self.dt_bias.data, self.gate_lower_bound)
        states = kimi.gather_initial_states(pool, slots, batch.has_initial_state, torch.float32)
        final, kept = kda.run(step, (mixed, g, beta.float(), out), gate, states)  # a copy of beta is aligned
        if kept is not None:
            states = {"conv_state": windows, "recurrent_checkpoint": kept.to(pool.dtype), "recurrent_state": pool}
            self._checkpoint_exporter.export(checkpoint, raw_qkv=x, cu_seqlens=boundaries, **states)
        kimi.scatter_states(pool, final.to(pool.dtype), slots)


def take(layer: Any, parent: Any) -> DryRuns | None:
    return _take_kda(layer) if type(layer) is kimi.KimiGatedDeltaNetAttention else _take_qwens(layer)


def _take_kda(layer: Any) -> DryRuns | None:
    if layer.head_dim != 128 or layer.local_num_heads % 4:  # as measured, and with rows of beta that stay aligned
        return None
    layer.__class__ = NibtileKda
    sizes = layer.local_num_heads, layer.head_dim
    return functools.partial(kda.dry_runs, *sizes, layer.gate_lower_bound, layer.A_log.device)


def _take_qwens(layer: Any) -> DryRuns | None:
    if type(layer) is not qwen.QwenGatedDeltaNetAttention or not layer.enable_packed_recurrent_decode:
        return None
    if layer.gdn_prefill_backend != "flashinfer":  # which vLLM takes for heads of 128 features, the measured ones
        return None
    if layer.conv1d.bias is not None or layer.activation not in ("silu", "swish"):
        return None
    layer.__class__ = NibtileGatedDeltaNet
    heads = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
    return functools.partial(gdn.dry_runs, *heads, layer.head_k_dim, layer.A_log.device)
