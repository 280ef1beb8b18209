"""A request as the scheduler's half sees it: its keys, and how much of it the store holds."""

from __future__ import annotations

import hashlib
import itertools
from array import array
from dataclasses import dataclass, field
from typing import Any

import torch

from kvferry._client import Match
from kvferry._errors import Status
from kvferry._identity import Prompt
from kvferry.vllm._adapters import adapter_digest
from kvferry.vllm._messages import Traits

NO_MATCH = Match(0, 0, 0, Status.MISS)

# Settings of the whole server that change what an image or a sound becomes.
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    request: Any
    traits: Traits
    prompt: Prompt
    id: int = field(default_factory=lambda: next(_ids))
    match: Match = NO_MATCH  # of the last lookup
    has_loaded: bool = False  # and has not run since
    hashed_tokens: int = 0  # in `prompt`
    sent_tokens: int = 0  # in the workers' prompts

    def full_prompt(self) -> Prompt:
        end = self.request.num_tokens
        if end > self.hashed_tokens:
            self.prompt.append(self._tokens(self.hashed_tokens, end))
            self.hashed_tokens = end
        return self.prompt

    def take_unsent_tokens(self, end_token: int) -> array[int]:
        tokens = self._tokens(self.sent_tokens, max(self.sent_tokens, end_token))
        self.sent_tokens += len(tokens)
        return tokens

    def start_over(self, prompt: Prompt) -> None:
        """In another namespace."""
        self.prompt = prompt
        self.match = NO_MATCH
        self.hashed_tokens = self.sent_tokens = 0

    def _tokens(self, first: int, end: int) -> array[int]:
        # The public view of vLLM's array would make a Python object of each.
        return array("I", memoryview(self.request._all_token_ids)[first:end].tobytes())


def traits_of(request: Any, config: Any, chunk_tokens: int) -> Traits | None:
    """None for a request whose KV no key of ours would describe."""
    if request.resumable:  # a streaming session takes tokens back
        return None
    adapter = source = None
    if (lora := request.lora_request) is not None:
        adapter = adapter_digest(lora, config.lora_config)
        source = (lora.lora_int_id, lora.lora_path)
        if adapter is None:
            return None
    extras = (*_media(request, config), *_embeddings(request, chunk_tokens))
    return Traits(request.cache_salt or None, adapter, source, extras)


def _media(request: Any, config: Any) -> list[tuple[int, int, bytes]]:
    if not request.mm_features:
        return []
    media_config = config.model_config.multimodal_config
    settings = [getattr(media_config, name, None) for name in _MEDIA_SETTINGS]
    return [
        (
            item.mm_position.offset,
            item.mm_position.length,
            repr(("media", item.modality, item.identifier, settings)).encode(),
        )
        for item in request.mm_features
    ]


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
