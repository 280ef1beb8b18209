"""Reads vLLM's cache specs and attention layers, and refuses the kinds that kvferry cannot keep."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
import vllm
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec

from kvferry._errors import UnsupportedError
from kvferry._identity import Attention, dtype_name
from kvferry.vllm._identity import PORTABLE_MODEL_TYPES
from kvferry.vllm._layout import TESTED_VERSION, LayerCache

# By exact type: a subclass keeps or frees blocks by rules of its own.
_KINDS = {
    FullAttentionManager: Attention.FULL,
    SlidingWindowManager: Attention.SLIDING,
    MambaManager: Attention.STATE,
}
# A token's KV in these depends on more than the tokens before it.
_NOT_CAUSAL = {"PrefillPrefixLMAttention", "RSWAAttention"}
# Their source gives every layer the config's number of KV heads.
_TYPES_WITH_ONE_HEAD_COUNT = {
    *PORTABLE_MODEL_TYPES,
    *("gemma2", "glm4_moe", "gpt_oss", "llama4_text", "mixtral", "qwen3_moe", "qwen3_next"),
}


def check_engine(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    refused = {
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "an external launcher, whose ranks would each look up on their own": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        "diffusion models": model.is_diffusion,
        "a model for which vLLM reuses no prefix, such as one that pools all tokens": (
            model.runner_type == "pooling" and not model.is_prefix_caching_supported
        ),
        "attention that is not causal": config.attention_config.use_non_causal,
    }
    for what, applies in refused.items():
        if applies:
            raise UnsupportedError(f"kvferry does not support {what}")


def attention_of(group: Any) -> Attention:
    manager = group.manager_cls
    if manager is MambaManager and not group.manager_config.params.enable_prefix_caching:
        raise UnsupportedError("kvferry needs --enable-prefix-caching to keep Mamba states")
    if manager not in _KINDS or not (group.prefix_cacheable and group.enable_kv_transfer):
        raise UnsupportedError(
            f"kvferry cannot keep the cache of vLLM's {manager.__name__} "
            f"({', '.join(group.layer_names[:1])}). With --disable-hybrid-kv-cache-manager, vLLM "
            "treats some such layers as full attention"
        )
    return _KINDS[manager]


def layer_caches(
    config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor]
) -> list[LayerCache]:
    """This rank's layers that have a cache of their own, in model order."""
    modules = config.compilation_config.static_forward_context
    caches = []
    for index, group in enumerate(cache_config.kv_cache_groups):
        attention = attention_of(group)
        for name, spec in group.kv_cache_specs.items():
            module = modules[name]
            if getattr(module, "kv_sharing_target_layer_name", None):
                continue
            if kinds := _NOT_CAUSAL.intersection(kind.__name__ for kind in type(module).__mro__):
                raise UnsupportedError(f"kvferry cannot share the KV of {name}, a {kinds.pop()}")
            caches.append(
                LayerCache(
                    name=name,
                    group=index,
                    tensor=tensors[name],
                    block_count=cache_config.num_blocks,
                    block_tokens=group.block_size,
                    backend=module.get_attn_backend().get_name(),
                    attention=attention,
                    window_tokens=group.sliding_window_reach + 1
                    if attention is Attention.SLIDING
                    else 0,
                    **_content(config, name, spec, module, tensors[name].device),
                )
            )
    return sorted(caches, key=lambda cache: (_numbers_in(cache.name), cache.name))


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def _content(
    config: Any, name: str, spec: Any, module: Any, device: torch.device
) -> dict[str, Any]:
    # A CPU backend packs its tiles for the instruction set in use.
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    form = f"of vLLM {vllm.__version__} on {processor} {getattr(module, 'isa', '')}".strip()
    if type(spec) is MambaSpec:
        return {
            "dtype": "state",
            "model_heads": 1 if spec.tp_replicated else None,
            "plain_entry_bytes": None,
            "form": f"{form}, {spec.shapes} {spec.dtypes} aligned to {spec.state_alignment}",
        }
    if type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.tokens_per_state != 1:
        raise UnsupportedError(f"kvferry cannot keep the cache of {name}, which is {spec}")
    is_scaled = spec.kv_quant_mode is KVQuantMode.FP8_PER_TENSOR
    is_plain = (
        vllm.__version__.partition("+")[0] == TESTED_VERSION
        and (is_scaled or spec.kv_quant_mode is KVQuantMode.NONE)
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
        # Some backends would apply a scale for each head, and others their maximum.
        and not (is_scaled and getattr(module, "_k_scale", torch.ones(1)).numel() > 1)
    )
    scales = (getattr(module, f"_{part}_scale_float", 1.0) for part in "kv")
    dtype = _dtype(spec, getattr(module, "kv_cache_dtype", config.cache_config.cache_dtype))
    return {
        "dtype": dtype,
        "model_heads": _model_heads(config, spec),
        "plain_entry_bytes": spec.state_content_size_bytes if is_plain else None,
        "scales": tuple(map(float, scales)) if is_scaled else (1.0, 1.0),
        "form": f"{form}, {dtype}",
    }


def _dtype(spec: Any, setting: str) -> str:
    if spec.kv_quant_mode is KVQuantMode.NONE:
        return dtype_name(spec.dtype)
    return "fp8_e4m3" if setting == "fp8" else setting


def _model_heads(config: Any, spec: Any) -> int:
    """A rank's lone head may be a replica. Unless that is certain, it counts as a head apart."""
    ranks, model = config.parallel_config.tensor_parallel_size, config.model_config
    if ranks == 1 or spec.max_tp_shards == 1:
        return int(spec.num_kv_heads)
    is_certain = model.hf_text_config.model_type in _TYPES_WITH_ONE_HEAD_COUNT and not (
        config.num_lookahead_tokens or model.model_class_overrides or model.trust_remote_code
    )
    return int(model.get_total_num_kv_heads() if is_certain else spec.num_kv_heads * ranks)
