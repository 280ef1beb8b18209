"""The connection to a node's store."""

from __future__ import annotations

import ctypes
import enum
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvferry import _abi, _convert
from kvferry._convert import text, unsigned
from kvferry._errors import InvalidError, Status
from kvferry._handle import Handle, Resource
from kvferry._identity import Namespace, Prompt
from kvferry._library import check, library
from kvferry._log import logger

_Value: TypeAlias = "str | int | os.PathLike[str]"
StoreOption: TypeAlias = "_Value | Sequence[_Value] | None"


def _take_text(pointer: ctypes.c_void_p) -> str:
    """Text that the library has left for us to free."""
    try:
        return ctypes.string_at(pointer).decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(pointer)


@dataclass(frozen=True, kw_only=True)
class Match:
    """The result of a lookup. It is true for a hit; otherwise `status` says why not."""

    tokens: int  #: the longest prefix that every layer and head can serve
    stored_tokens: int  #: where the chunk that holds its last token ends; pass it to a load
    ram_tokens: int  #: how many of `tokens` are in this node's RAM
    status: Status
    peer_tokens: int = 0  #: how many must come from another node; the rest are on disk
    peers_unasked: bool = False  #: a lookup that is not `local` might find more
    ram_prefix_tokens: int = 0  #: how many of the first are all in RAM
    fetch_ms: int = 0  #: to bring the others there, at the rates last measured; 0 if unknown

    def __bool__(self) -> bool:
        return self.tokens > 0


class Tier(enum.Enum):
    """The slowest place that a load of a chunk needs. NONE says that it is gone."""

    NONE = 0
    RAM = 1
    DISK = 2


@dataclass(frozen=True)
class Change:
    """A chunk has moved or gone. Without a `key`, changes went unheard and any may be gone."""

    key: bytes | None
    tier: Tier


def _store_flags(options: Mapping[str, StoreOption]) -> Iterator[bytes]:
    for name, option in options.items():
        flag = b"--" + name.replace("_", "-").encode()
        many = isinstance(option, Sequence) and not isinstance(option, str)
        values: Any = option if many else [option]
        for value in values:
            if value is True:
                yield flag
            elif value is not None and value is not False:
                yield flag
                yield _convert.path(name, value if isinstance(value, os.PathLike) else str(value))


class Client(Resource):
    """A connection to one store, by default at $KVFERRY_SOCKET. It reconnects by itself.

    While no store answers, lookups miss and transfers fail; `require_store` makes opening fail
    instead. A `lookup_only` client maps no memory. With `embed`, this process hosts the store
    whenever no other serves the socket, and further keywords are the flags of `kvferry store`:

        Client("kv.sock", embed=True, ram="8GiB", disk=["/nvme0/kv"], disk_size="100GiB")

    Closing it closes its pages and their transfers, and flushes an embedded store.
    """

    def __init__(
        self,
        socket_path: str | os.PathLike[str] | None = None,
        *,
        embed: bool = False,
        lookup_only: bool = False,
        require_store: bool = False,
        watch: bool = False,
        host_threads: int | None = None,
        staging_bytes: int | None = None,
        **store_options: StoreOption,
    ) -> None:
        flags = list(_store_flags(store_options))
        if flags and not embed:
            raise InvalidError(f"the store options {sorted(store_options)} need embed=True")
        params = _abi.kvf_client_params(
            socket_path=None if socket_path is None else _convert.path("socket_path", socket_path),
            store_flags=(ctypes.c_char_p * (len(flags) + 1))(*flags) if embed else None,
            flags=(_abi.KVF_CLIENT_EMBED if embed else 0)
            | (_abi.KVF_CLIENT_LOOKUP_ONLY if lookup_only else 0)
            | (_abi.KVF_CLIENT_REQUIRE_STORE if require_store else 0)
            | (_abi.KVF_CLIENT_WATCH if watch else 0),
            host_threads=unsigned("host_threads", host_threads),
            staging_bytes=unsigned("staging_bytes", staging_bytes, bits=64),
        )
        pointer = ctypes.c_void_p()
        check(library().kvf_client_open(params, pointer))
        self._handle = Handle("Client", pointer.value, library().kvf_client_close)

    @property
    def connected(self) -> bool:
        with self._handle as client:
            return bool(library().kvf_client_connected(client))

    @property
    def purge_mark(self) -> int:
        """Rises with every purge of the store, by anyone. It is 0 if the client only looks up."""
        with self._handle as client:
            return int(library().kvf_client_purge_mark(client))

    def wait_ready(self, *, timeout_ms: int = 60_000) -> None:
        """Waits until a store is connected and its RAM is pinned for the pages registered so far.

        Transfers work before that, more slowly.
        """
        with self._handle as client:
            check(library().kvf_client_wait_ready(client, unsigned("timeout_ms", timeout_ms)))

    def lookup(
        self,
        prompt: Prompt,
        *,
        spare_tokens: int = 0,
        token_multiple: int = 1,
        local: bool = False,
        timeout_ms: int | None = None,
    ) -> Match:
        """Finds the longest prefix held, without holding it. Only a wrong argument raises.

        The match leaves at least `spare_tokens` of the prompt's end unmatched, and is a multiple
        of `token_multiple`. A `local` lookup asks no other node.
        """
        params = _abi.kvf_lookup_params(
            spare_tokens=unsigned("spare_tokens", spare_tokens),
            token_multiple=unsigned("token_multiple", token_multiple),
            timeout_ms=unsigned("timeout_ms", timeout_ms),
            flags=_abi.KVF_LOOKUP_LOCAL if local else 0,
        )
        match = _abi.kvf_match()
        with self._handle as client, prompt._handle as chain:
            status = Status(library().kvf_lookup(client, chain, params, match))
            if status is Status.INVALID:
                check(status.value)
        return Match(
            status=status,
            tokens=match.tokens,
            stored_tokens=match.stored_tokens,
            ram_tokens=match.ram_tokens,
            peer_tokens=match.peer_tokens,
            peers_unasked=match.peers_unasked,
            ram_prefix_tokens=match.ram_prefix_tokens,
            fetch_ms=match.fetch_ms,
        )

    def prefetch(
        self, prompt: Prompt, *, first_token: int = 0, end_token: int | None = None
    ) -> None:
        """Has the store bring chunks from its disk or peers into RAM, and returns at once.

        `end_token` is a match's `stored_tokens`, and by default the end of the last full chunk.
        """
        params = _abi.kvf_prefetch_params(
            first_token=unsigned("first_token", first_token),
            end_token=unsigned("end_token", end_token),
        )
        with self._handle as client, prompt._handle as chain:
            check(library().kvf_prefetch(client, chain, params))

    def hold(
        self,
        prompt: Prompt,
        hold_id: int,
        *,
        end_token: int | None = None,
        timeout_ms: int | None = None,
    ) -> None:
        """Keeps the chunks up to `end_token`, stored already or later, from eviction.

        It ends with the client. `hold_id` is not 0, and holding it again replaces that hold.
        """
        params = _abi.kvf_hold_params(
            id=unsigned("hold_id", hold_id, bits=64),
            end_token=len(prompt) if end_token is None else unsigned("end_token", end_token),
            timeout_ms=unsigned("timeout_ms", timeout_ms),
        )
        with self._handle as client, prompt._handle as chain:
            check(library().kvf_hold(client, chain, params))

    def unhold(self, hold_id: int) -> None:
        """Ends this client's hold of that id. It does not wait for the store."""
        with self._handle as client:
            library().kvf_unhold(client, unsigned("hold_id", hold_id, bits=64))

    def flush(self, *, timeout_ms: int = 60_000) -> None:
        """Waits until what was stored before the call is on disk, if there is a disk tier."""
        with self._handle as client:
            check(library().kvf_client_flush(client, unsigned("timeout_ms", timeout_ms)))

    def stat(self, *, timeout_ms: int = 5_000) -> dict[str, Any]:
        """The store's state, as `kvferry stat --json` prints it."""
        reply = ctypes.c_void_p()
        with self._handle as client:
            check(library().kvf_client_stat(client, unsigned("timeout_ms", timeout_ms), reply))
        state: dict[str, Any] = json.loads(_take_text(reply))
        return state

    def take_changes(self) -> list[Change]:
        """What has happened to chunks since the last call, oldest first. It needs `watch=True`."""
        changes: list[Change] = []
        change = _abi.kvf_change()
        next_change = library().kvf_client_next_change
        with self._handle as client:
            while (status := next_change(client, change)) != Status.PENDING.value:
                if status == Status.MISS.value:
                    changes.append(Change(None, Tier.NONE))
                else:
                    check(status)
                    changes.append(Change(bytes(change.key), Tier(change.tier)))
        return changes

    def purge(
        self,
        *,
        namespace: Namespace | bytes | None = None,
        tenant: str | None = None,
        salt: str | None = None,
        all: bool = False,
        local: bool = False,
        timeout_ms: int | None = None,
    ) -> int:
        """Removes chunks from every tier and node for good, and returns how many.

        Give `all`, or a namespace or its id, or one or both of `tenant` and `salt`. `local` leaves
        the other nodes alone. Nodes that were missed are logged, and catch up when next reached.
        """
        missed = ctypes.c_void_p()
        params = _abi.kvf_purge_params(
            tenant=text("tenant", tenant),
            salt=text("salt", salt),
            all=all,
            local=local,
            missed_nodes=ctypes.pointer(missed),
            timeout_ms=unsigned("timeout_ms", timeout_ms),
        )
        if namespace is not None:
            identity = namespace.id if isinstance(namespace, Namespace) else namespace
            params.namespace_id = ctypes.pointer(_convert.digest("namespace", identity))
        count = ctypes.c_uint64()
        with self._handle as client:
            check(library().kvf_client_purge(client, params, count))
        if missed:
            logger.warning("the purge missed %s", _take_text(missed))
        return count.value
