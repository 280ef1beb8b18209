"""Lookups that ask other nodes. They run on threads, so that vLLM's step goes on without them."""

from __future__ import annotations

import time
from array import array
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from kvferry._client import Client, Match
from kvferry._identity import Namespace, Prompt
from kvferry.vllm._sequence import Sequence

_GRACE_SECONDS = 0.002  # in one step, for all its searches: less than to be put off to the next
_FRESH_SECONDS = 1.0  # vLLM asks in every step about a request that waits for blocks
_THREADS = 8


@dataclass(slots=True)
class _Search:
    answer: Future[Match]
    ended: float | None = None


class Searches:
    def __init__(self, client: Client, tenant: str | None) -> None:
        self._client = client
        self._tenant = tenant
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-search")
        self._searches: dict[int, _Search] = {}
        self._grace_seconds = _GRACE_SECONDS

    def find(self, sequence: Sequence, namespace: Namespace, multiple: int) -> Match | None:
        """What the whole cluster has, or None until that is known."""
        now = time.monotonic()
        search = self._searches.get(sequence.id)
        if search is None or (search.ended is not None and now > search.ended + _FRESH_SECONDS):
            # A prompt belongs to one thread at a time.
            prompt = sequence.traits.prompt(namespace, self._tenant)
            tokens = sequence.tokens(0, sequence.request.num_tokens)
            search = _Search(self._threads.submit(self._look_up, prompt, tokens, multiple))
            self._searches[sequence.id] = search
            wait([search.answer], max(self._grace_seconds, 0))
            self._grace_seconds -= time.monotonic() - now
        if not search.answer.done():
            return None
        search.ended = search.ended or now
        return search.answer.result()

    def forget(self, sequence: Sequence) -> None:
        if search := self._searches.pop(sequence.id, None):
            search.answer.cancel()

    def end_step(self) -> None:
        self._grace_seconds = _GRACE_SECONDS

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _look_up(self, prompt: Prompt, tokens: array[int], multiple: int) -> Match:
        with prompt:
            prompt.append(tokens)
            return self._client.lookup(prompt, spare_tokens=1, token_multiple=multiple)
