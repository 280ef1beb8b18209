"""Prefill for another engine, and decode after one, as `kv_transfer_params` asks."""

from __future__ import annotations

import re
import secrets
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvferry._client import Client
from kvferry._engines import Options
from kvferry._errors import Error, InvalidError, Status
from kvferry._handoff import Handoff, HandoffState
from kvferry._log import logger
from kvferry.vllm._sequence import Sequence

_ID_FIELD = "kvferry_handoff"
_COMPLAINT_GAP_SECONDS = 10
_NO_LEASE = HandoffState(Status.MISS, "", 0, 0, "the request names no lease")


@dataclass(slots=True)
class _Entry:
    gives: bool
    id: int = 0
    handoff: Handoff | None = None
    state: HandoffState = _NO_LEASE
    lacking_tokens: int = 0  # of a take, by its last lookup

    def is_pending(self) -> bool:
        if self.handoff and self.state.status is Status.PENDING:
            self.state = self.handoff.poll()
        return self.handoff is not None and self.state.status is Status.PENDING

    def close(self) -> None:
        if self.handoff:
            self.handoff.close()
            self.handoff = None


def _read_id(params: dict[str, Any]) -> int:
    text = params.get(_ID_FIELD)
    if text is not None and not (isinstance(text, str) and re.fullmatch("[0-9a-f]{16}", text)):
        raise InvalidError(f"{_ID_FIELD} must be 16 lower-case hexadecimal digits")
    return int(text or "0", 16)


class Handoffs:
    """A request waits here, with no blocks, for its lease or until its chunks are on this node."""

    def __init__(
        self,
        client: Client,
        options: Options,
        block_tokens: int,
        *,
        is_opaque: bool,
        has_state: bool,
    ) -> None:
        self.token_multiple = block_tokens if is_opaque else 1  # of what is handed over
        self._spare_tokens = int(has_state)  # a state cannot be taken back by a token
        self._client = client
        self._options = options
        self._block_tokens = block_tokens
        self._entries: dict[str, _Entry] = {}
        self._storing: dict[Sequence, _Entry] = {}  # gives whose requests have ended
        self._recomputing: dict[str, Any] = {}
        self._next_complaint = 0.0
        self._node = ""

    def begin(self, request: Any, sequence: Sequence | None, *, stores: bool, loads: bool) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        gives = bool(params.get("do_remote_decode"))
        if gives or params.get("do_remote_prefill"):
            entry = self._entries[request.request_id] = _Entry(gives)
            try:
                if sequence and (stores if gives else loads):
                    self._start(entry, sequence, params)
            except Error as error:
                entry.state = HandoffState(error.status, "", 0, 0, str(error))

    def _start(self, entry: _Entry, sequence: Sequence, params: dict[str, Any]) -> None:
        entry.id = _read_id(params) or (secrets.randbits(64) | 1 if entry.gives else 0)
        end_token = sequence.request.num_prompt_tokens - self._spare_tokens
        end_token -= end_token % self.token_multiple
        if entry.id and end_token:
            node = f"{params.get('remote_host')}:{params.get('remote_port')}"
            take = partial(Handoff.take, node=node, early=params.get("kvferry_early") is True)
            entry.handoff = (Handoff.give if entry.gives else take)(
                self._client,
                sequence.full_prompt(),
                entry.id,
                end_token=end_token,
                timeout_ms=self._options.handoff_timeout_ms,
            )
            entry.state = entry.handoff.poll()

    def gives(self, request: Any) -> bool:
        entry = self._entries.get(request.request_id)
        return entry is not None and entry.gives

    def taken(self, request: Any) -> HandoffState | None:
        """How its take has gone, until it first runs."""
        entry = self._entries.get(request.request_id)
        return entry.state if entry and not entry.gives else None

    def must_wait(self, request: Any, local_tokens: int) -> bool:
        entry = self._entries.get(request.request_id)
        if entry is None:
            return False
        has_all_blocks = request.num_tokens - local_tokens <= self._block_tokens
        if not entry.gives and local_tokens and has_all_blocks:
            entry.close()
        return entry.is_pending()

    # ---- Takes ----

    def may_compute(self, request: Any, token_count: int) -> bool:
        """Lost prompts slow down an engine that is meant to decode, and they come in crowds."""
        self._entries[request.request_id].lacking_tokens = token_count
        self._recomputing = {
            name: other
            for name, other in self._recomputing.items()
            if other.num_computed_tokens < other.num_prompt_tokens and other is not request
        }
        has_place = len(self._recomputing) < self._options.max_recomputes
        return has_place or token_count <= self._block_tokens

    def note_admission(self, request: Any) -> None:
        entry = self._entries.get(request.request_id)
        if entry and entry.lacking_tokens > self._block_tokens:
            self._recomputing[request.request_id] = request
            cause = entry.state.cause or "its KV did not load"
            self._complain(
                "computing %d tokens of a hand-off, since %s", entry.lacking_tokens, cause
            )

    def note_load(self, request_id: str) -> None:
        if (entry := self._entries.get(request_id)) and not entry.gives:
            entry.close()

    def note_run(self, request_id: str) -> None:
        if (entry := self._entries.get(request_id)) and not entry.gives:
            self._entries.pop(request_id).close()

    # ---- Ends ----

    def finish(self, request: Any, sequence: Sequence | None) -> dict[str, Any] | None:
        """What the proxy is to pass on, if this request was a prefill."""
        self._recomputing.pop(request.request_id, None)
        entry = self._entries.pop(request.request_id, None)
        if entry is None:
            return None
        params: dict[str, Any] = {"do_remote_decode": False, "do_remote_prefill": True}
        has_prefilled = entry.gives and request.num_output_tokens > 0
        self._node = entry.state.node or self._node
        if has_prefilled and sequence and entry.state.status is Status.OK:
            self._storing[sequence] = entry
            self.note_job(sequence)
        else:
            entry.close()
            if not has_prefilled:
                return None
            if entry.state.status is not Status.MISS:  # which says that the taker needs no lease
                self._complain("prefilled without a lease, since %s", entry.state.cause)
                return params
        if not (entry.id and self._node):
            return params
        host, _, port = self._node.rpartition(":")
        return params | {
            _ID_FIELD: f"{entry.id:016x}",
            "remote_engine_id": "kvferry",
            "remote_block_ids": [],
            "remote_host": host,
            "remote_port": int(port),
        }

    def note_job(self, sequence: Sequence) -> None:
        """One of its jobs has ended."""
        if sequence.job_count == 0 and (entry := self._storing.pop(sequence, None)):
            assert entry.handoff is not None
            entry.handoff.finish()
            entry.close()

    def _complain(self, message: str, *values: object) -> None:
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_GAP_SECONDS
            logger.warning(message, *values)
