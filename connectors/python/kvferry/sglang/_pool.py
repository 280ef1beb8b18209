"""One host pool in the store: its lookups and transfers, by SGLang's keys. A page is a chunk."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy
import torch

from kvferry._client import Client
from kvferry._errors import Error, InvalidError, Status, error_for
from kvferry._identity import Attention, Namespace, Prompt
from kvferry._layout import LayerPages
from kvferry._pages import NO_BLOCK, Op, Pages
from kvferry.sglang._layouts import PoolLayout
from kvferry.sglang._ranks import Share

_KEY_DIGITS = 64


@dataclass(frozen=True)
class Access:
    """How all of a backend's pools reach the store."""

    client: Client
    tenant: str | None
    salt: str
    lookup_timeout_ms: int
    transfer_timeout_ms: int


@dataclass
class Transfer:
    """The pages of one pool on their way. Its first page has token `first_token`."""

    page_count: int
    page_tokens: int
    first_token: int
    ops: list[Op] = field(default_factory=list)

    def wait(self) -> tuple[list[bool], Error | None]:
        """Whether each page has arrived, and why the first that failed did."""
        done = 0
        for op in self.ops:
            try:
                op.wait()
            except Error as error:
                done += (op.done_token - self.first_token) // self.page_tokens
                return [True] * done + [False] * (self.page_count - done), error
            done += self.page_count // len(self.ops)
        return [True] * self.page_count, None


class StoredPool:
    """`span` is how many of SGLang's host indices make a page."""

    def __init__(
        self, access: Access, space: Namespace, layout: PoolLayout, share: Share, span: int
    ) -> None:
        self.page_bytes = layout.page_bytes
        self._access = access
        self._space = space
        self._span = span
        self._tokens = space.chunk_tokens
        self._attention = space.layers[0].attention
        layers = [LayerPages(views, first_head=share.first_head) for views in layout.layers]
        self._pages = Pages(access.client, space, layers, first_layer=share.first_layer)

    def _prompt(self, keys: Sequence[str]) -> Prompt:
        try:
            digests = bytes.fromhex("".join(keys))
        except ValueError:
            digests = b""
        if set(map(len, keys)) != {_KEY_DIGITS} or 2 * len(digests) != _KEY_DIGITS * len(keys):
            raise InvalidError(f"SGLang's keys must be {_KEY_DIGITS} hex digits each")
        prompt = Prompt(self._space, tenant=self._access.tenant, salt=self._access.salt)
        prompt.append_keys(digests)
        return prompt

    def _match(self, keys: Sequence[str], multiple: int = 1) -> int:
        """The end of the leading run of pages, or in a trailing pool of the last page held."""
        if not keys:
            return 0
        with self._prompt(keys) as prompt:
            match = self._access.client.lookup(
                prompt,
                token_multiple=multiple * self._tokens,
                timeout_ms=self._access.lookup_timeout_ms,
            )
        if match.status not in (Status.OK, Status.MISS):
            raise error_for(match.status, f"the lookup ended as '{match.status.name.lower()}'")
        return match.tokens // self._tokens

    def _runs(self, page_count: int) -> list[slice]:
        """A prompt has one snapshot of state, at its end."""
        step = 1 if self._attention is Attention.STATE else max(page_count, 1)
        return [slice(first, first + step) for first in range(0, page_count, step)]

    def _holds_all(self, keys: Sequence[str]) -> bool:
        # A match of a multiple of the whole length needs every page, even in a trailing pool.
        return all(self._match(keys[run], len(keys[run])) for run in self._runs(len(keys)))

    def leading_pages(self, keys: Sequence[str]) -> int:
        """How many pages from the first are held, by all ranks."""
        if self._attention is Attention.FULL:
            return self._match(keys)
        ends = range(1, len(keys) + 1)
        return bisect.bisect(ends, False, key=lambda end: not self._holds_all(keys[:end]))

    def trailing_bound(self, keys: Sequence[str], window_pages: int) -> int:
        """All of `keys` if their last window is held; else a length that no such prefix exceeds."""
        end = self._match(keys)
        window = keys[max(end - window_pages, 0) : end]
        if self._attention is Attention.FULL or len(window) <= 1 or self._holds_all(window):
            return end
        lengths = range(1, len(window))
        held = bisect.bisect(lengths, False, key=lambda n: not self._holds_all(window[-n:]))
        return end - held - 1

    def _blocks(self, host_indices: torch.Tensor, page_count: int) -> list[int]:
        indices = host_indices.cpu().numpy()
        if indices.shape == (page_count * self._span,):
            rows = indices.reshape(page_count, self._span)
            pages = rows[:, 0] // self._span
            if numpy.array_equal(rows, pages[:, None] * self._span + numpy.arange(self._span)):
                blocks: list[int] = pages.tolist()
                if min(blocks, default=0) >= 0:  # the library would pass over NO_BLOCK
                    return blocks
        raise InvalidError(f"the host indices are not {page_count} whole pages of {self._span}")

    def start(
        self,
        scope: ExitStack,
        keys: Sequence[str],
        host_indices: torch.Tensor,
        *,
        is_load: bool,
        parent: str | None = None,
    ) -> Transfer:
        """Once `scope` has closed, nothing touches the pages. `parent` is the key before these."""
        blocks = self._blocks(host_indices, len(keys))
        lead = [parent] if parent and not is_load and self._attention is Attention.FULL else []
        transfer = Transfer(len(keys), self._tokens, first_token=len(lead) * self._tokens)
        begin = self._pages.load if is_load else self._pages.store
        for run in self._runs(len(keys)):
            with self._prompt([*lead, *keys[run]]) as prompt:
                op = begin(
                    prompt,
                    [NO_BLOCK] * len(lead) + blocks[run],
                    first_token=transfer.first_token,
                    timeout_ms=self._access.transfer_timeout_ms,
                )
            transfer.ops.append(scope.enter_context(op))
        return transfer
