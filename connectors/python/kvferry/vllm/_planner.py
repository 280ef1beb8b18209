"""Decides which KV of the running requests to store, and when.

Only steps whose output vLLM has processed count. Their tokens are final, rejected drafts are
accounted for, and their KV is written, whatever the scheduler has queued since.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvferry.vllm._blocks import Block, GroupBlocks, Groups, Pins
from kvferry.vllm._messages import Table
from kvferry.vllm._sequence import Sequence

_NEVER = sys.maxsize

# Takes the sequence, the first and end token, their tables, and the pins that it must release.
StartStore = Callable[[Sequence, int, int, list[Table], list[int]], None]


@dataclass(eq=False, slots=True)
class Run:
    """A sequence from its admission until it ends or is preempted."""

    sequence: Sequence
    request: Any
    first_step: int
    given_tokens: int  # by vLLM's prefix cache or a load
    most_tokens: int  # to store
    prompt_end: int  # where the store of its prompt's tail ends
    stored_tokens: int = 0  # as far as we know; a failure takes it back
    planned_tokens: int = 0
    due_tokens: int = _NEVER  # look again when this many are processed
    states: dict[int, tuple[dict[int, Block], int]] = field(default_factory=dict)  # and their pin


class Planner:
    def __init__(
        self,
        manager: Any,
        groups: Groups,
        pins: Pins,
        start_store: StartStore,
        *,
        chunk_tokens: int,
        block_tokens: int,
    ) -> None:
        self._manager = manager
        self._groups = groups
        self._pins = pins
        self._start_store = start_store
        self._chunk_tokens = chunk_tokens
        self._block_tokens = block_tokens
        self._last_seen_blocks: dict[str, GroupBlocks] = {}
        self.runs: dict[str, Run] = {}

    def begin(
        self, sequence: Sequence, step: int, given_tokens: int, limit: int | None, multiple: int
    ) -> None:
        request = sequence.request
        most_tokens = _NEVER if limit is None else limit
        prompt_end = min(request.num_prompt_tokens, most_tokens) // multiple * multiple
        run = Run(sequence, request, step, given_tokens, most_tokens, prompt_end)
        self.runs[request.request_id] = run
        self.take_as_stored(run, sequence.match.stored_tokens)

    def take_as_stored(self, run: Run, tokens: int) -> None:
        run.stored_tokens = run.planned_tokens = tokens
        self._set_due(run)

    def drop(self, request_id: str) -> None:
        self._last_seen_blocks.pop(request_id, None)
        if (run := self.runs.pop(request_id, None)) is not None:
            for _, pin in run.states.values():
                self._pins.release(pin)

    def finish(self, request_id: str) -> None:
        if (run := self.runs.get(request_id)) is not None:
            self._plan(run, is_last=True)
            self.drop(request_id)

    def note_failure(self, request_id: str, first_token: int) -> None:
        """The next store of this request starts there again."""
        if (run := self.runs.get(request_id)) is not None:
            run.stored_tokens = min(run.stored_tokens, first_token)

    def take_states(self, request_id: str, offers: Iterable[tuple[int, int, int]]) -> None:
        """vLLM offers the blocks of the Mamba states that it caches, perhaps before they exist."""
        run = self.runs.get(request_id)
        if run is None:
            return
        offered: dict[int, dict[int, Block]] = {}
        for group, block_id, tokens in offers:
            offered.setdefault(tokens, {})[group] = self._manager.block_pool.blocks[block_id]
        for tokens, blocks in offered.items():
            is_whole = len(blocks) == len(self._groups.state_groups)
            is_new = tokens not in run.states and tokens != run.sequence.match.tokens
            if (
                is_whole
                and is_new
                and tokens % self._block_tokens == 0
                and tokens <= run.most_tokens
            ):
                run.states[tokens] = (blocks, self._pins.hold(list(blocks.values())))
        self._set_due(run)

    def note_schedule(self, scheduled_tokens: dict[str, int]) -> None:
        """vLLM frees the blocks behind a window just before it tells us that a request has ended.

        It allocates only while it schedules, so those seen here are intact until the next call.
        """
        if self._groups.has_windows:
            self._last_seen_blocks = {
                request_id: [list(group) for group in self._manager.get_blocks(request_id).blocks]
                for request_id, run in self.runs.items()
                if run.request.num_computed_tokens + scheduled_tokens.get(request_id, 0)
                >= run.due_tokens
            }

    def note_output(self) -> None:
        for run in self.runs.values():
            request = run.request
            if request.num_computed_tokens - request.num_in_flight_tokens >= run.due_tokens:
                self._plan(run, is_last=False)

    def _plan(self, run: Run, *, is_last: bool) -> None:
        request = run.request
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        # The blocks that it was given may be another request's work in its own first step.
        if processed <= run.given_tokens:
            return
        processed = min(processed, request.num_tokens, run.most_tokens)
        if self._groups.state_groups:  # attention's KV is of use only up to a state
            for end_token in sorted(tokens for tokens in run.states if tokens <= processed):
                states, pin = run.states.pop(end_token)
                self._store(run, end_token, states, [pin])
        else:
            end = processed - processed % self._chunk_tokens
            if is_last:
                end = max(end, processed - processed % self._block_tokens)
            # The prompt's own tail comes first, since that is what a repeat of it can match.
            for end_token in run.prompt_end, end:
                if run.planned_tokens < end_token <= processed:
                    self._store(run, end_token, {}, [])
        self._set_due(run)

    def _store(self, run: Run, end_token: int, states: dict[int, Block], pins: list[int]) -> None:
        request_id = run.request.request_id
        first_token = min(run.stored_tokens, end_token - 1)
        first_token -= first_token % self._chunk_tokens
        blocks = (
            self._last_seen_blocks.get(request_id) or self._manager.get_blocks(request_id).blocks
        )
        tables, used = self._groups.cut(blocks, first_token, end_token, states)
        run.stored_tokens = run.planned_tokens = end_token
        self._start_store(
            run.sequence, first_token, end_token, tables, [*pins, self._pins.hold(used)]
        )

    def _set_due(self, run: Run) -> None:
        if self._groups.state_groups:
            due = min(run.states, default=_NEVER)
        else:
            due = (run.planned_tokens // self._chunk_tokens + 1) * self._chunk_tokens
            if run.planned_tokens < run.prompt_end < due:
                due = run.prompt_end
        run.due_tokens = max(due, run.given_tokens + 1) if due <= run.most_tokens else _NEVER
