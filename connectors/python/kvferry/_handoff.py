"""A prompt's KV on its way from the engine that prefills to the one that decodes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from kvferry import _abi
from kvferry._client import Client
from kvferry._convert import text, unsigned
from kvferry._errors import Status
from kvferry._handle import Handle, Resource
from kvferry._identity import Prompt
from kvferry._library import check, last_error, library


@dataclass(frozen=True)
class HandoffState:
    status: Status  #: PENDING until a give has its lease, or a take has all its chunks
    node: str  #: this node's name, HOST:PORT; empty until the store has answered
    tokens: int  #: of a take: this node holds the prompt up to here
    peer_tokens: int  #: how many it has fetched for that
    cause: str  #: of a failure


def _params(
    handoff_id: int, end_token: int | None, timeout_ms: int | None, flags: int
) -> _abi.kvf_handoff_params:
    return _abi.kvf_handoff_params(
        id=unsigned("handoff_id", handoff_id, bits=64),
        end_token=unsigned("end_token", end_token),
        timeout_ms=unsigned("timeout_ms", timeout_ms),
        flags=flags,
    )


class Handoff(Resource):
    """One side of a hand-off, made by `give` or `take`.

    `handoff_id` is random and never used again. Closing either side ends the lease, unless it is
    a finished give.
    """

    @classmethod
    def give(
        cls,
        client: Client,
        prompt: Prompt,
        handoff_id: int,
        *,
        no_wait: bool = False,
        end_token: int | None = None,
        timeout_ms: int | None = None,
    ) -> Handoff:
        """Wait for its lease, store the KV, and `finish`.

        With `no_wait` it is BUSY if the store has no room at once.
        """
        params = _params(handoff_id, end_token, timeout_ms, _abi.KVF_HANDOFF_NO_WAIT * no_wait)
        return cls(library().kvf_give, client, prompt, params)

    @classmethod
    def take(
        cls,
        client: Client,
        prompt: Prompt,
        handoff_id: int,
        *,
        node: str,
        early: bool = False,
        end_token: int | None = None,
        timeout_ms: int | None = None,
    ) -> Handoff:
        """Brings the chunks here from the giver's `node` as they are stored; load them as usual.

        An `early` take may come before the give.
        """
        params = _params(handoff_id, end_token, timeout_ms, _abi.KVF_HANDOFF_EARLY * early)
        params.node = text("node", node)
        return cls(library().kvf_take, client, prompt, params)

    def __init__(
        self,
        start: Callable[..., int],
        client: Client,
        prompt: Prompt,
        params: _abi.kvf_handoff_params,
    ) -> None:
        self._client = client  # dropping it would close this
        pointer = ctypes.c_void_p()
        with client._handle as connection, prompt._handle as chain:
            params.prompt = chain
            check(start(connection, params, pointer))
            free = library().kvf_handoff_free
            self._handle = Handle("Handoff", pointer.value, free, parent=client._handle)

    def poll(self) -> HandoffState:
        state = _abi.kvf_handoff_state()
        with self._handle as handoff:
            status = Status(library().kvf_handoff_poll(handoff, state))
            cause = "" if status in (Status.OK, Status.PENDING) else last_error()
        node = state.node.decode(errors="replace")
        return HandoffState(status, node, state.tokens, state.peer_tokens, cause)

    def wait(self) -> HandoffState:
        """Waits for the end, which may be a failure."""
        with self._handle as handoff:
            library().kvf_handoff_wait(handoff)
        return self.poll()

    def finish(self) -> None:
        """A giver's stores have ended. Its lease now outlives this object and the client."""
        with self._handle as handoff:
            library().kvf_handoff_finish(handoff)
