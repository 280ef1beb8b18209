"""What the connectors of serving engines share: their options and their store."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kvferry._client import Client, StoreOption
from kvferry._errors import InvalidError
from kvferry._log import logger

_STORE_FLAGS = (
    "ram",
    "disk",
    "disk_size",
    "disk_writes_per_day",
    "disk_read_limit",
    "compression",
    "eviction",
    "quota",
    "handoff_ram",
    "metrics",
    "socket_group",
    "flush_timeout_ms",
    "stall_timeout_ms",
    "discard_unknown_format",
    "no_io_uring",
    "log_level",
    "listen",
    "advertise",
    "peers",
    "etcd",
    "etcd_prefix",
    "etcd_ca",
    "etcd_cert",
    "etcd_key",
    "key_file",
    "transport",
    "net_devices",
    "no_tcp",
    "peer_timeout_ms",
    "peer_stall_ms",
)
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number above 0"}


def _option(kind: type, default: object = None) -> Any:
    return field(default=default, metadata={"kind": kind})


@dataclass(frozen=True)
class Options:
    """A connector's options, from the engine's JSON. docs/vllm.md describes them."""

    socket: str | None = _option(str)
    embed: bool | None = _option(bool)
    fingerprint: str | None = _option(str)
    tenant: str | None = _option(str)
    timeout_ms: int = _option(int, 10_000)
    handoff_timeout_ms: int = _option(int, 30_000)
    max_recomputes: int = _option(int, 2)
    chunk_tokens: int | None = _option(int)
    host_threads: int | None = _option(int)
    staging_bytes: int | None = _option(int)
    store_flags: Mapping[str, StoreOption] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        kinds = {each.name: each.metadata["kind"] for each in fields(cls) if each.metadata}
        if unknown := sorted(given.keys() - {*kinds, *_STORE_FLAGS}):
            raise InvalidError(
                f"kvferry has no option {unknown[0]!r}; it has {', '.join([*kinds, *_STORE_FLAGS])}"
            )
        own = {name: given[name] for name in kinds if given.get(name) is not None}
        for name, value in own.items():
            kind = kinds[name]
            if type(value) is not kind or value == "" or (kind is int and value < 1):
                raise InvalidError(
                    f"kvferry's option {name!r} must be {_TYPE_NAMES[kind]}, not {value!r}"
                )
        flags = {name: given[name] for name in _STORE_FLAGS if given.get(name) is not None}
        options = cls(**own, store_flags=flags)
        if flags and not options.embeds:
            raise InvalidError(
                f"{', '.join(flags)} would configure an embedded store, but kvferry is to join "
                f'the one at {options.socket_path()}: leave that out, or add "embed": true'
            )
        return options

    @property
    def embeds(self) -> bool:
        named = self.socket or os.environ.get("KVFERRY_SOCKET")
        return not named if self.embed is None else self.embed

    def socket_path(self) -> Path:
        named = self.socket or os.environ.get("KVFERRY_SOCKET")
        return Path(named).expanduser() if named else _private_folder() / "store.sock"

    def connect(self, *, lookup_only: bool = False, watch: bool = False) -> Client:
        """Only clients that move pages offer to host the store, so it starts beside them."""
        if lookup_only:
            return Client(self.socket_path(), lookup_only=True, watch=watch)
        flags: Mapping[str, Any] = self.store_flags
        return Client(
            self.socket_path(),
            embed=self.embeds,
            host_threads=self.host_threads,
            staging_bytes=self.staging_bytes,
            **flags,
        )


def _private_folder() -> Path:
    """Where one user's engines meet. Another user's folder could hold a store that lies."""
    folder = Path(tempfile.gettempdir(), f"kvferry-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise InvalidError(f"{folder} is not a folder that only you can write: name a socket")
    return folder


def check_version(engine: str, found: str, tested: str) -> None:
    if found.partition("+")[0] != tested:
        logger.warning(
            "kvferry is untested with %s %s: its connector was written for %s",
            engine,
            found,
            tested,
        )
