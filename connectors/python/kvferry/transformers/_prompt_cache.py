"""Restores a prompt's cache before `generate`, and saves it afterwards."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from kvferry._checkpoints import describe_config
from kvferry._client import Client, Match
from kvferry._errors import Error, InvalidError, Status
from kvferry._identity import Namespace, Prompt
from kvferry._log import logger
from kvferry._pages import Pages
from kvferry.transformers import _checkpoint, _inputs, _model
from kvferry.transformers._cache import Request, RestoredCache, as_pages
from kvferry.transformers._loading import LoadFailedError, Loading, allocate
from kvferry.transformers._weights import WeightWatch

# `generate` loads in this many ranges of layers, so that its first pass overlaps all but the first.
_OVERLAPPED_STAGES = 4


class PromptCache:
    """Connects one decoder-only model, in eval mode and on one device, to a store.

    The weights are identified by the checkpoint that they were loaded from: `checkpoint`, or by
    default the model's own folder or hub cache entry. Weights that differ from their files need
    a `fingerprint`, such as `hash_weights(model.state_dict())`. `timeout_ms` bounds each transfer.

    A missing store or a failed transfer only costs time. A model or a call whose KV might not
    follow from its identity raises UnsupportedError or InvalidError.
    """

    def __init__(
        self,
        model: Any,
        client: Client,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        fingerprint: bytes | None = None,
        chunk_tokens: int | None = None,
        timeout_ms: int | None = None,
    ) -> None:
        base = _model.unwrap(model)
        self._model = model
        self._client = client
        self._timeout_ms = timeout_ms
        self._device = _model.find_device(base)
        _model.check_mode(model, self._device)
        self._rope_limit = _model.rope_limit(base.config)
        self._shapes = _model.probe_layers(base, self._device)

        folders = _checkpoint.candidate_folders(base, checkpoint)
        folder = folders[0] if folders else None
        if fingerprint is None:
            fingerprint, folder = _checkpoint.identify(base, folders)
        #: The identity of this model's KV, for `Client.purge` and the like.
        self.namespace = Namespace(
            name=str(base.name_or_path or type(base).__name__),
            fingerprint=fingerprint,
            config=describe_config(base.config, folder) | _model.hidden_settings(base),
            dtype=self._shapes[0].dtype,
            layers=[shape.spec() for shape in self._shapes],
            chunk_tokens=chunk_tokens,
        )
        #: How many tokens have come from the store, over all prompts so far.
        self.restored_tokens = 0
        self._watch = WeightWatch(base)
        # Registering shows now whether the library can serve this device, and starts the pinning
        # of the store's RAM ahead of the first prompt.
        views, _ = as_pages(allocate(self._shapes, 1, self._device), 1)
        Pages(client, self.namespace, views).close()

    def generate(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        tenant: str | None = None,
        salt: str | None = None,
        adapter: bytes | None = None,
        save: bool = True,
        **arguments: Any,
    ) -> Any:
        """`model.generate` between `restore` and, unless `save` is false, `save`.

        It is faster than calling the three, since the model starts on its first layers while the
        others load. No token is chosen until every layer is verified.
        """
        arguments = {"use_cache": True} | arguments
        _inputs.check_generate_arguments(self._model, arguments)
        request = self._request(input_ids, attention_mask, arguments, tenant, salt, adapter)
        arguments |= {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        loading = self._start_loading(request, _OVERLAPPED_STAGES)
        if loading is None:
            cache = RestoredCache(request, self._shapes)
            output = self._generate_on(cache, arguments)
        else:
            cache, output = self._generate_while(loading, request, arguments)
        self.restored_tokens += cache.restored_tokens
        if save:
            self.save(cache, output)
        return output

    def restore(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        tenant: str | None = None,
        salt: str | None = None,
        adapter: bytes | None = None,
    ) -> RestoredCache:
        """A cache of the longest stored prefix that leaves a token to compute; it may be empty.

        Give it to `generate` with exactly these `input_ids` and no other input. Prompts share KV
        only if `tenant`, `salt` and `adapter` are equal. An active PEFT adapter requires
        `adapter`, such as `hash_adapter(model)`.
        """
        request = self._request(input_ids, attention_mask, {}, tenant, salt, adapter)
        loading = self._start_loading(request, stage_count=1)
        cache = RestoredCache(request, self._shapes, loading.finish() if loading else ())
        self.restored_tokens += cache.restored_tokens
        return cache

    def save(self, cache: RestoredCache, output: Any = None) -> int:
        """Stores the prompt's KV, and given what `generate` returned, that of the answer too.

        Returns how many tokens the store then holds: fewer, or 0, if it is full or away.
        """
        if not isinstance(cache, RestoredCache) or cache._request.namespace_id != self.namespace.id:
            raise InvalidError("save takes a cache from restore, of the same model")
        request = cache._request
        _model.check_mode(self._model, self._device)
        self._watch.check(request.adapter)
        cached = min(layer.get_seq_length() for layer in cache.layers)
        tokens = request.tokens if output is None else _sequence(output, request, cached)
        end_token = min(cached, len(tokens))
        if end_token == 0 or not self._within_rope_limit(cached):
            return 0
        # The prompt's own tail is what a repeat of it can match.
        ends = sorted({end_token, min(end_token, len(request.tokens))}, reverse=True)
        try:
            with request.prompt(self.namespace, tokens) as prompt:
                return self._store(cache, prompt, ends)
        except InvalidError:
            raise
        except Error as error:
            logger.warning("saved nothing: %s", error)
            return 0

    def _request(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None,
        arguments: Mapping[str, Any],
        tenant: str | None,
        salt: str | None,
        adapter: bytes | None,
    ) -> Request:
        tokens = _inputs.one_sequence("input_ids", input_ids)
        _inputs.check_no_padding(self._model, tokens, attention_mask, arguments)
        _model.check_mode(self._model, self._device)
        return Request(self.namespace.id, tokens, tenant, salt, adapter)

    def _within_rope_limit(self, tokens: int) -> bool:
        if self._rope_limit is None or tokens < self._rope_limit:
            return True
        logger.info("not caching: from %d tokens RoPE depends on the length", self._rope_limit)
        return False

    def _lookup(self, prompt: Prompt) -> Match:
        match = self._client.lookup(prompt, spare_tokens=1)
        # Saving stores the match's last chunk again, so every window must reach back to its start.
        chunk_tokens = self.namespace.chunk_tokens
        chunk_start = match.tokens - match.tokens % chunk_tokens
        if any(shape.first_needed(match.tokens) > chunk_start for shape in self._shapes):
            return self._client.lookup(prompt, spare_tokens=1, token_multiple=chunk_tokens)
        return match

    def _start_loading(self, request: Request, stage_count: int) -> Loading | None:
        """Checks the weights too, while the first layers are on their way."""
        loading = self._submit_loads(request, stage_count)
        try:
            self._watch.check(request.adapter)
        except BaseException:
            if loading:
                loading.close()
            raise
        return loading

    def _submit_loads(self, request: Request, stage_count: int) -> Loading | None:
        with request.prompt(self.namespace, request.tokens) as prompt:
            if not self._within_rope_limit(len(prompt)) or not (match := self._lookup(prompt)):
                return None
            layers = allocate(self._shapes, match.tokens, self._device)
            try:
                return Loading(
                    self._client,
                    self.namespace,
                    prompt,
                    match,
                    layers,
                    stage_count,
                    self._timeout_ms,
                )
            except InvalidError:
                raise
            except Error as error:
                logger.warning("restored nothing: %s", error)
                return None

    def _generate_on(self, cache: RestoredCache, arguments: Mapping[str, Any]) -> Any:
        return self._model.generate(**arguments, **{_model.GENERATE_CACHE_KEYWORD: cache})

    def _generate_while(
        self, loading: Loading, request: Request, arguments: dict[str, Any]
    ) -> tuple[RestoredCache, Any]:
        """Starts on the layers that have come. If a load fails, starts over on what is verified."""
        cache = RestoredCache(request, self._shapes, loading.layers, loading.await_layer)
        try:
            return cache, self._generate_on(cache, arguments)
        except LoadFailedError:
            verified = loading.finish()
        finally:
            cache._await_layer = None
            loading.close()
        cache = RestoredCache(request, self._shapes, verified)
        del verified  # so that its tensors are freed as the cache replaces them
        if arguments.get("streamer") is not None:
            arguments = arguments | {"streamer": _ResumedStreamer(arguments["streamer"])}
        return cache, self._generate_on(cache, arguments)

    def _store(self, cache: RestoredCache, prompt: Prompt, ends: list[int]) -> int:
        views, tables = as_pages(cache._layer_kv(), ends[0])
        saved = 0
        with Pages(self._client, self.namespace, views) as pages:
            for end_token in ends:
                op = pages.store(prompt, *tables, end_token=end_token, timeout_ms=self._timeout_ms)
                status = op.wait(check=False)
                if status is Status.UNAVAILABLE:  # the library has said so, once
                    break
                saved = max(saved, op.done_token)
                if status is not Status.OK:
                    logger.warning(
                        "saved %d of %d tokens (%s)", saved, ends[0], status.name.lower()
                    )
                    break
        return saved


def _sequence(output: Any, request: Request, cached_tokens: int) -> torch.Tensor:
    tokens = _inputs.one_sequence("output", getattr(output, "sequences", output))
    if not tokens[: len(request.tokens)].equal(request.tokens):
        raise InvalidError("output does not begin with the prompt that this cache was restored for")
    if cached_tokens > len(tokens):
        raise InvalidError(f"the cache has {cached_tokens} tokens, but output only {len(tokens)}")
    return tokens


class _ResumedStreamer:
    """For a second attempt at `generate`: the streamer has been given the prompt already."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._past_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._past_prompt:
            self._streamer.put(tokens)
        self._past_prompt = True

    def end(self) -> None:
        self._streamer.end()
