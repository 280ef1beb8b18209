"""vLLM's block tables as jobs need them, and the references that keep blocks from reuse."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from kvferry._identity import Attention
from kvferry.vllm._messages import Table

Block: TypeAlias = Any  # vLLM's KVCacheBlock
GroupBlocks: TypeAlias = Sequence[Sequence[Block]]


class Groups:
    """The kinds and block sizes of vLLM's cache groups."""

    def __init__(self, kinds: Sequence[Attention], block_tokens: Sequence[int]) -> None:
        self._block_tokens = block_tokens
        self.state_groups = [group for group, kind in enumerate(kinds) if kind is Attention.STATE]
        self.has_windows = Attention.SLIDING in kinds

    def cut(
        self, blocks: GroupBlocks, first_token: int, end_token: int, states: Mapping[int, Block]
    ) -> tuple[list[Table], list[Block]]:
        """The tables of a range of tokens, and its attention blocks."""
        tables: list[Table] = []
        used: list[Block] = []
        for group, size in enumerate(self._block_tokens):
            if group in self.state_groups:
                tables.append(Table(0, [states[group].block_id]))
                continue
            part = blocks[group][first_token // size : -(-end_token // size)]
            tables.append(Table(first_token // size, [block.block_id for block in part]))
            used += part
        return tables, used

    def states_at(self, blocks: GroupBlocks, end_token: int) -> dict[int, Block]:
        """The blocks that vLLM has allocated for the state after a loaded prefix."""
        return {
            group: blocks[group][end_token // self._block_tokens[group] - 1]
            for group in self.state_groups
        }


class Pins:
    """Blocks that a store will read. Their request may end or be preempted meanwhile."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[int, list[Block]] = {}
        self._ids = itertools.count()

    def hold(self, blocks: list[Block]) -> int:
        self._pool.touch(blocks)
        pin = next(self._ids)
        self._held[pin] = blocks
        return pin

    def release(self, pin: int) -> None:
        self._pool.free_blocks(reversed(self._held.pop(pin)))

    def keep_any_from_the_pool(self) -> bool:
        blocks = itertools.chain.from_iterable(self._held.values())
        return any(block.ref_cnt == 1 and not block.is_null for block in blocks)

    def lifted_for(self, reset: Callable[[], bool], *, requests_have_blocks: bool) -> bool:
        """vLLM resets its prefix cache only if no block is in use, but writes to none.

        With a connector that loads, it also keeps a request's blocks until its last step has ended.
        """
        if requests_have_blocks:
            return reset()
        used = [block for block in self._pool.blocks if not block.is_null]
        references = [block for block in used for _ in range(block.ref_cnt)]
        for block in references:
            self._pool.free_blocks([block])
        try:
            return reset()
        finally:
            self._pool.touch(references)
