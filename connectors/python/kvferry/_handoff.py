"""A prompt's KV on its way from the engine that prefills to the one that decodes."""

from __future__ import annotations

import ctypes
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


class Handoff(Resource):
    """Without a `node` it gives the prompt: wait for its lease, store the KV, and `finish`.

    With the giver's `node` it takes the prompt, bringing the chunks here as they are stored; look
    up and load as usual. `handoff_id` is random and never used again. An `early` take may come
    before the give, and a give with `no_wait` is BUSY if the store has no room at once. Closing
    either ends the lease, unless it is a finished give.
    """

    def __init__(
        self,
        client: Client,
        prompt: Prompt,
        handoff_id: int,
        *,
        node: str | None = None,
        early: bool = False,
        no_wait: bool = False,
        end_token: int | None = None,
        timeout_ms: int | None = None,
    ) -> None:
        self._client = client  # dropping it would close this
        pointer = ctypes.c_void_p()
        start = library().kvf_give if node is None else library().kvf_take
        with client._handle as connection, prompt._handle as chain:
            params = _abi.kvf_handoff_params(
                id=unsigned("handoff_id", handoff_id, bits=64),
                prompt=chain,
                end_token=unsigned("end_token", end_token),
                timeout_ms=unsigned("timeout_ms", timeout_ms),
                node=text("node", node),
                flags=_abi.KVF_HANDOFF_EARLY * early | _abi.KVF_HANDOFF_NO_WAIT * no_wait,
            )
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
