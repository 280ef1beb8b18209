"""Learns the shape of a model's cache by running it, and refuses what it does not understand."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from kvferry._errors import InvalidError, UnsupportedError
from kvferry._identity import Attention, LayerSpec

_PROBE_TOKENS = 1
_FIXED_ROPE_KINDS = ("default", "linear", "yarn", "llama3", "proportional")


@dataclass(frozen=True)
class LayerShape:
    head_count: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window_tokens: int  # 0 for full attention

    def spec(self) -> LayerSpec:
        return LayerSpec(
            self.head_count,
            (self.key_width + self.value_width) * self.dtype.itemsize,
            attention=Attention.SLIDING if self.window_tokens else Attention.FULL,
            window_tokens=self.window_tokens,
        )

    def first_needed(self, tokens: int) -> int:
        """The first token that the one after `tokens` tokens attends to."""
        return max(tokens - self.window_tokens + 1, 0) if self.window_tokens else 0


def cache_keyword(function: Callable[..., Any]) -> str:
    """transformers renamed this argument during version 5."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


GENERATE_CACHE_KEYWORD = cache_keyword(GenerationMixin.prepare_inputs_for_generation)


def unwrap(model: Any) -> Any:
    """The transformers model inside the wrappers of torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_mode(model: Any, device: torch.device) -> None:
    """Refuses the states, entered at any time, in which KV is not a function of the prefix."""
    if unwrap(model).training:
        raise InvalidError("the model is in training mode, where dropout changes KV: call eval()")
    if torch.is_autocast_enabled(device.type):
        raise UnsupportedError("autocast changes KV: load the model in that dtype instead")
    for name, adapter in getattr(model, "peft_config", {}).items():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise UnsupportedError(f"adapter {name!r} uses prompt learning or activated LoRA")


def find_device(model: Any) -> torch.device:
    weights = list(model.parameters())
    devices: set[torch.device] = {weight.device for weight in weights}
    if len(devices) > 1 or any(hasattr(weight, "device_mesh") for weight in weights):
        raise UnsupportedError(f"the model is spread over devices: {sorted(map(str, devices))}")
    device = devices.pop()
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the model must be on the CPU or a CUDA device, not on {device}")
    return device


def _check_architecture(model: Any) -> None:
    config, name = model.config, type(model).__name__
    if config.is_encoder_decoder:
        raise UnsupportedError(f"{name} is an encoder-decoder model")
    if config.get_text_config(decoder=True) is not config:
        raise UnsupportedError(f"{name} is multimodal, so token ids do not determine its KV")
    if getattr(config, "use_bidirectional_attention", False) or not all(
        getattr(part, "is_causal", True) for part in (config, *model.modules())
    ):
        raise UnsupportedError(f"{name} has attention that is not causal")


def probe_layers(model: Any, device: torch.device) -> list[LayerShape]:
    _check_architecture(model)
    name = type(model).__name__
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise UnsupportedError(
                f"layer {index} of {name} keeps a {type(layer).__name__}; only full and "
                "sliding-window attention are supported"
            )
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        raise UnsupportedError(f"{name} keeps state outside a DynamicCache")
    ids = torch.zeros((1, _PROBE_TOKENS), dtype=torch.long, device=device)
    with torch.no_grad():
        model(input_ids=ids, use_cache=True, **{cache_keyword(model.forward): cache})
    shapes = [_layer_shape(f"layer {n} of {name}", layer) for n, layer in enumerate(cache.layers)]
    if len({shape.dtype for shape in shapes}) != 1:
        raise UnsupportedError(f"the layers of {name} do not cache one dtype")
    return shapes


def _layer_shape(name: str, layer: Any) -> LayerShape:
    keys, values = layer.keys, layer.values
    if keys is None or values is None:
        raise UnsupportedError(f"{name} puts no keys and values in the cache")
    if not (
        keys.ndim == values.ndim == 4
        and keys.shape[:3] == values.shape[:3] == (1, keys.shape[1], _PROBE_TOKENS)
        and keys.dtype == values.dtype
    ):
        raise UnsupportedError(
            f"for {_PROBE_TOKENS} token {name} caches keys of {keys.dtype} {tuple(keys.shape)} "
            f"and values of {values.dtype} {tuple(values.shape)}"
        )
    window_tokens = layer.sliding_window if layer.is_sliding else 0
    return LayerShape(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype, window_tokens)


def rope_limit(config: Any) -> int | None:
    """The sequence length from which RoPE, and so every key, depends on that length."""
    settings = getattr(config, "rope_parameters", None) or {}
    limits: list[int] = []
    for rope in [each for each in settings.values() if isinstance(each, dict)] or [settings]:
        kind = rope.get("rope_type", "default")
        if kind == "dynamic":
            limits.append(config.max_position_embeddings)
        elif kind == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif kind not in _FIXED_ROPE_KINDS:
            raise UnsupportedError(f"RoPE of type {kind!r} may depend on the sequence length")
    return min(limits, default=None)


def hidden_settings(model: Any) -> dict[str, Any]:
    """What sets this model's KV apart from that of another engine with the same config."""
    settings: dict[str, Any] = {}
    if (limit := rope_limit(model.config)) is not None:
        settings["kvferry_rope_unscaled_below"] = limit
    # model.to(torch.bfloat16) rounds the frequencies too, which loading in that dtype does not.
    dtypes = {buffer.dtype for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    if dtypes - {torch.float32}:
        settings["kvferry_rope_dtypes"] = sorted(map(str, dtypes))
    # Engines order the dimensions of MLA's RoPE part differently.
    if getattr(model.config, "kv_lora_rank", None):
        settings["kvferry_mla_layout"] = "transformers"
    return settings
