"""KV events: tells routers which of vLLM's blocks the store can load, and takes them back."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import (
    maybe_convert_block_hash,
    resolve_block_hashes,
    to_event_extra_keys,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kvferry._client import Client, Match, Tier
from kvferry._identity import Namespace
from kvferry.vllm._sequence import Sequence

_MEDIUMS = {Tier.RAM: MEDIUM_CPU, Tier.DISK: MEDIUM_STORAGE}


@dataclass(eq=False, slots=True)
class _Chunk:
    """One of the store's chunks, with the blocks that end in it."""

    key: bytes
    parent: _Chunk | None
    tier: Tier
    event: Any  # their BlockStored without its tokens; None if no block ends here
    tokens: array[int]
    children: set[_Chunk] = field(default_factory=set)
    ends_a_match: bool = False


class Advertiser:
    """Speaks of the blocks of one group, the first with full attention, which routers match on."""

    def __init__(
        self,
        client: Client,
        manager: Any,
        namespace: Namespace,
        find: Callable[[Sequence], Match],
    ) -> None:
        groups = manager.kv_cache_config.kv_cache_groups
        full = [i for i, group in enumerate(groups) if group.manager_cls is FullAttentionManager]
        self._group = full[0] if full else 0
        self._every_prefix_loads = len(full) == len(groups)
        self._block_tokens: int = groups[self._group].block_size
        self._kind, self._window = manager.kv_cache_event_metadata[self._group]
        self._pool = manager.block_pool
        self._client = client
        self._chunk_tokens = namespace.chunk_tokens
        self._find = find
        self._chunks: dict[bytes, _Chunk] = {}
        # A block can be in several chunks: a tail and the chunk it grew into, or two that fork.
        self._copies: Counter[tuple[Any, Tier]] = Counter()
        self._noted: dict[int, Sequence] = {}
        self._events: list[Any] = []

    def note(self, sequence: Sequence) -> None:
        """The store may hold more of this sequence than has been advertised."""
        self._noted[sequence.id] = sequence

    def retract_all(self) -> None:
        self._noted.clear()
        self._remove_all()

    def take_events(self) -> list[Any]:
        # Changes are read before the lookups, so one that follows a lookup is never passed over.
        for change in self._client.take_changes():
            if change.key is None:
                self._remove_all()
            elif (chunk := self._chunks.get(change.key)) is None:
                continue
            elif change.tier is Tier.NONE:
                self._remove([self._first_in_vain(chunk)])
            elif change.tier is not chunk.tier:
                self._retract(chunk)
                chunk.tier = change.tier
                self._announce(chunk)
        while self._noted:
            self._add(self._noted.pop(next(iter(self._noted))))
        events, self._events = self._events, []
        return events

    def _add(self, sequence: Sequence) -> None:
        match = self._find(sequence)
        request = sequence.request
        hashes = resolve_block_hashes(
            request.block_hashes, self._pool.hash_block_size, self._block_tokens
        )
        block_count = min(match.tokens // self._block_tokens, len(hashes))
        missing = []
        end = match.stored_tokens
        while end > 0 and (key := sequence.prompt.key(end)) not in self._chunks:
            start = (end - 1) // self._chunk_tokens * self._chunk_tokens
            missing.append((key, start, end))
            end = start
        parent = self._chunks[key] if end > 0 else None
        for key, start, end in reversed(missing):
            blocks = range(start // self._block_tokens, min(end // self._block_tokens, block_count))
            # RAM gives up the ends of prefixes first.
            tier = Tier.RAM if start < match.ram_tokens else Tier.DISK
            tokens = request.all_token_ids[
                blocks.start * self._block_tokens : blocks.stop * self._block_tokens
            ]
            event = self._describe(request, hashes, blocks) if blocks else None
            chunk = self._chunks[key] = _Chunk(key, parent, tier, event, array("i", tokens))
            if parent is not None:
                parent.children.add(chunk)
            self._announce(chunk)
            parent = chunk
        if parent is not None:
            parent.ends_a_match = True

    def _describe(self, request: Any, hashes: Any, blocks: range) -> Any:
        size, pool, lora = self._block_tokens, self._pool, request.lora_request
        ends = [(block + 1) * size for block in blocks]
        extras = [pool.generate_event_extra_keys(request, end - size, end, 0)[0] for end in ends]
        lookahead = [pool.get_lookahead_token_ids(request, end) for end in ends]
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(hashes[block]) for block in blocks],
            parent_block_hash=maybe_convert_block_hash(hashes[blocks.start - 1])
            if blocks.start
            else None,
            token_ids=[],
            block_size=size,
            lora_id=lora and lora.adapter_id,
            lora_name=lora and lora.name,
            medium=None,
            extra_keys=to_event_extra_keys(extras),
            group_idx=self._group,
            kv_cache_spec_kind=self._kind,
            kv_cache_spec_sliding_window=self._window,
            locality="LOCAL",
            lookahead_token_ids=lookahead if pool.num_hash_lookahead_tokens else None,
        )

    def _announce(self, chunk: _Chunk) -> None:
        """Routers count copies, so a block is announced once. Known ones come first in a chunk."""
        event = chunk.event
        hashes = event.block_hashes if event else []
        first = sum(1 for each in hashes if self._copies[each, chunk.tier])
        self._copies.update((each, chunk.tier) for each in hashes)
        if first < len(hashes):
            self._events.append(
                msgspec.structs.replace(
                    event,
                    block_hashes=hashes[first:],
                    parent_block_hash=hashes[first - 1] if first else event.parent_block_hash,
                    token_ids=chunk.tokens[first * self._block_tokens :].tolist(),
                    medium=_MEDIUMS[chunk.tier],
                    extra_keys=event.extra_keys[first:],
                    lookahead_token_ids=event.lookahead_token_ids
                    and event.lookahead_token_ids[first:],
                )
            )

    def _retract(self, chunk: _Chunk) -> None:
        gone = []
        for each in chunk.event.block_hashes if chunk.event else ():
            self._copies[each, chunk.tier] -= 1
            if not self._copies[each, chunk.tier]:
                del self._copies[each, chunk.tier]
                gone.append(each)
        if gone:
            medium = _MEDIUMS[chunk.tier]
            self._events.append(BlockRemoved(gone, medium, self._group, locality="LOCAL"))

    def _first_in_vain(self, lost: _Chunk) -> _Chunk:
        """With windows or states, a chunk is known to be of use only on the way to a match."""
        while not self._every_prefix_loads and (parent := lost.parent) is not None:
            if parent.ends_a_match or len(parent.children) > 1:
                break
            lost = parent
        return lost

    def _remove_all(self) -> None:
        self._remove([chunk for chunk in self._chunks.values() if chunk.parent is None])

    def _remove(self, chunks: list[_Chunk]) -> None:
        """With all that follows them, which no lookup can reach any more."""
        for chunk in chunks:  # the list grows
            chunks += chunk.children
        for chunk in reversed(chunks):
            self._retract(chunk)
            del self._chunks[chunk.key]
            if chunk.parent is not None:
                chunk.parent.children.remove(chunk)
