"""Finds what decides a request's KV besides its token ids: salt, LoRA, media and embeddings."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

import torch

from kvferry.vllm._adapters import adapter_digest
from kvferry.vllm._messages import Traits

# Settings of the whole server that change what an image or a sound becomes.
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)


class TraitReader:
    def __init__(self, config: Any, checkpoint: Path | None, chunk_tokens: int) -> None:
        self._lora_config = config.lora_config
        self._chunk_tokens = chunk_tokens
        media = config.model_config.multimodal_config
        files = sorted(checkpoint.glob("*processor_config.json")) if checkpoint else []
        settings = [getattr(media, name, None) for name in _MEDIA_SETTINGS]
        settings += [file.read_bytes() for file in files]
        self._media_settings = hashlib.sha256(repr(settings).encode()).digest()
        # With both its caches off, vLLM numbers media, and may then tag a number as content.
        self._hashes_media = config.cache_config.enable_prefix_caching or bool(
            media and media.mm_processor_cache_gb
        )
        self._this_engine = os.urandom(16)

    def read(self, request: Any) -> Traits | None:
        """None for a request whose KV no key of ours would describe."""
        if request.resumable:  # a streaming session takes tokens back
            return None
        adapter = source = None
        if (lora := request.lora_request) is not None:
            adapter = adapter_digest(lora, self._lora_config)
            source = (lora.lora_int_id, lora.lora_path)
            if adapter is None:
                return None
        extras = (*map(self._media, request.mm_features), *_embeddings(request, self._chunk_tokens))
        return Traits(request.cache_salt or None, adapter, source, extras)

    def _media(self, item: Any) -> tuple[int, int, bytes]:
        """A client's name for it, or vLLM's own number, means something in this engine alone."""
        is_content = self._hashes_media and (item.mm_hash or "").startswith("content:")
        scope = None if is_content else self._this_engine
        content = ("media", item.modality, item.identifier, self._media_settings, scope)
        return item.mm_position.offset, item.mm_position.length, repr(content).encode()


def _embeddings(request: Any, chunk_tokens: int) -> list[tuple[int, int, bytes]]:
    """A hash for each chunk, so that prompts which begin alike share their beginning."""
    embeddings = request.prompt_embeds
    extras = []
    for first in range(0, 0 if embeddings is None else len(embeddings), chunk_tokens):
        part = embeddings[first : first + chunk_tokens].detach().cpu().contiguous()
        is_token = (request.prompt_is_token_ids or [])[first : first + chunk_tokens]
        hasher = hashlib.sha256(repr(("embeddings", part.dtype, list(is_token))).encode())
        hasher.update(part.view(torch.uint8).numpy().data)
        extras.append((first, len(part), hasher.digest()))
    return extras
