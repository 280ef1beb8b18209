"""Identifies a LoRA by its content, where vLLM goes by its name and path."""

from __future__ import annotations

import hashlib
from typing import Any

from kvferry._checkpoints import checkpoint_path
from kvferry._errors import Error
from kvferry._identity import fingerprint

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def adapter_digest(request: Any, lora_config: Any) -> bytes | None:
    """Of the files that a LoRARequest names, as they are now. None if they do not show it."""
    if getattr(request, "_lora_tensors", None) is not None:
        return None
    settings = (
        request.is_3d_lora_weight,
        lora_config.lora_dtype,
        lora_config.target_modules,
        lora_config.enable_embedding_modules,
        lora_config.enable_tower_connector_lora,
        lora_config.enable_mixed_moe_lora_format,
    )
    try:
        folder = checkpoint_path(request.lora_path)
        weights = [fingerprint(folder / name) for name in _WEIGHT_FILES if (folder / name).exists()]
        config = (folder / "adapter_config.json").read_bytes()
    except (Error, OSError, ValueError):
        return None
    return hashlib.sha256(repr((settings, weights, config)).encode()).digest() if weights else None
