"""SGLang's storage interface. It raises only while it starts: later, any fault is a miss."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import sglang
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.observability.metrics_collector import StorageMetrics

from kvferry._engines import check_version
from kvferry._errors import Error, InvalidError, Status, UnsupportedError, error_for
from kvferry._log import logger
from kvferry.sglang._layouts import describe
from kvferry.sglang._model import Model
from kvferry.sglang._namespaces import make_namespace
from kvferry.sglang._options import LOOKUP_TIMEOUT_MS, read_options
from kvferry.sglang._pool import Access, StoredPool
from kvferry.sglang._ranks import check_parallelism, find_share, spans_nodes
from kvferry.sglang._reports import Reports
from kvferry.sglang._weight_updates import WeightWatch

TESTED_VERSION = "1.0.1"

_SEARCH_ROUNDS = 16
_SMALL_PAGE_TOKENS = 16


class KVFerryStorage(HiCacheStorage):
    """Keeps the pages of SGLang's host pools in the node's store."""

    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _factory_keywords: object = None) -> None:
        check_version("SGLang", sglang.__version__, TESTED_VERSION)
        options = read_options(config.extra_config)
        check_parallelism(config)
        self.requires_rank_local_backup = spans_nodes()
        self._config = config
        self._weights = WeightWatch()
        self._model = Model.of_this_server(options.fingerprint)
        self._pools: dict[str, StoredPool] = {}
        self._reports = Reports(keeps_metrics=config.enable_storage_metrics)
        self._purge_lock = threading.Lock()
        self._owes_purge = False
        self._has_stored = False
        self._access = Access(
            options.connect(),
            options.tenant,
            # One purge then takes every pool and stage, and spares other tenants and engines.
            salt=f"sglang {self._model.fingerprint.hex()}",
            lookup_timeout_ms=min(options.timeout_ms, LOOKUP_TIMEOUT_MS),
            transfer_timeout_ms=options.timeout_ms,
        )

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._register(PoolName.KV.value, mem_pool_host)
        if l3_page_span(mem_pool_host) < _SMALL_PAGE_TOKENS:
            logger.warning("kvferry keeps a record for each page: --page-size 64 is much faster")

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV or host_pool is not getattr(self, "mem_pool_host", None):
            self._register(str(host_pool_name), host_pool)

    def _register(self, name: str, pool: Any) -> None:
        try:
            layout = describe(pool)
            share = find_share(name, pool, layout, self._config)
            space = make_namespace(name, layout, share, self._model, self._config)
            self._pools[name] = StoredPool(self._access, space, layout, share, l3_page_span(pool))
        except Error as error:
            raise UnsupportedError(
                f"kvferry cannot store SGLang's {name!r} pool ({type(pool).__name__}): {error}"
            ) from None
        form = "opaquely" if layout.opaque else "by head"
        logger.info("kvferry stores the %s pool %s in namespace %s", name, form, space.id.hex())

    def _check_ready(self, timeout_ms: int) -> None:
        """Raises while what the store holds must not be used. Each call starts with this."""
        if self._weights.changed:
            raise UnsupportedError(
                "the weights have been updated, so nothing is loaded or stored: flush the cache, "
                'and attach the backend again with a new "fingerprint"'
            )
        if self._owes_purge:
            self._purge(timeout_ms)

    def _pool(self, name: str) -> StoredPool:
        if name not in self._pools:
            raise InvalidError(f"SGLang has registered no pool named {name!r}")
        return self._pools[name]

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        with self._reports.catching():
            self._check_ready(self._access.lookup_timeout_ms)
            return self._pool(PoolName.KV.value).leading_pages(keys)
        return 0

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        with self._reports.catching():
            self._check_ready(self._access.lookup_timeout_ms)
            leading = {PoolName.KV.value: self._pool(PoolName.KV.value).leading_pages(keys)}
            keys = keys[: leading[PoolName.KV.value]]
            windows: dict[str, int] = {}
            for transfer in pool_transfers or ():
                if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                    leading[transfer.name] = self._pool(transfer.name).leading_pages(keys)
                elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                    windows[transfer.name] = max(len(transfer.keys or ()), 1)
                else:
                    raise UnsupportedError(f"the hit policy {transfer.hit_policy} is not supported")
            end = self._longest_with_windows(keys[: min(leading.values())], windows)
            hits = leading | dict.fromkeys(windows, end)
            restorable = [end] if windows else range(1, end + 1)
            return PoolTransferResult(
                end, {name: n for name, n in hits.items() if n}, [n for n in restorable if n]
            )
        return PoolTransferResult(0, {}, [])

    def _longest_with_windows(self, keys: list[str], windows: dict[str, int]) -> int:
        """Shortens the prefix until every trailing pool holds the pages at its end."""
        for _ in range(_SEARCH_ROUNDS):
            ends = [self._pool(name).trailing_bound(keys, n) for name, n in windows.items()]
            if min(ends, default=len(keys)) == len(keys):
                return len(keys)
            keys = keys[: min(ends)]
        return 0

    def _move(
        self, transfers: Sequence[PoolTransfer], *, is_load: bool, parent: str | None = None
    ) -> dict[str, list[bool]]:
        """All pools move at once, so one timeout bounds the call. A name may come twice."""
        started_at = time.perf_counter()
        moved_bytes = 0
        with self._reports.catching(), ExitStack() as scope:
            self._check_ready(self._access.transfer_timeout_ms)
            started = [
                self._pool(each.name).start(
                    scope, each.keys or [], each.host_indices, is_load=is_load, parent=parent
                )
                for each in transfers
            ]
            results: dict[str, list[bool]] = {}
            for each, transfer in zip(transfers, started, strict=True):
                arrived, error = transfer.wait()
                results.setdefault(each.name, []).extend(arrived)
                moved_bytes += sum(arrived) * self._pools[each.name].page_bytes
                if error and error.status is not Status.MISS:
                    self._reports.fault(error)
            page_count = sum(results.get(PoolName.KV.value, ()))
            self._reports.measure(
                is_load, page_count, moved_bytes / (time.perf_counter() - started_at)
            )
            return results
        failed: dict[str, list[bool]] = {}
        for each in transfers:
            failed.setdefault(each.name, []).extend([False] * len(each.keys or ()))
        return failed

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return self._move(transfers, is_load=True)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        prefix_keys = extra_info.prefix_keys if extra_info else None
        if not self._has_stored and prefix_keys is None:
            logger.warning(
                'kvferry: without "hicache_storage_pass_prefix_keys": true, the start of a prefix '
                "may be evicted before its end"
            )
        self._has_stored = True
        return self._move(transfers, is_load=False, parent=prefix_keys[-1] if prefix_keys else None)

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices=host_indices, keys=keys)
        return self.batch_get_v2([transfer], extra_info)[transfer.name]

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices=host_indices, keys=keys)
        return self.batch_set_v2([transfer], extra_info)[transfer.name]

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    # SGLang requires the copying interface to be there, and never calls it with interface_v1.

    def _refuse_copy(self) -> None:
        self._reports.fault(InvalidError("SGLang called the copying interface, which misses"))

    def get(self, key: str, *_: Any, **__: Any) -> None:
        self._refuse_copy()

    def batch_get(self, keys: list[str], *_: Any, **__: Any) -> list[None]:
        self._refuse_copy()
        return [None] * len(keys)

    def set(self, key: str, *_: Any, **__: Any) -> bool:
        self._refuse_copy()
        return False

    def batch_set(self, keys: list[str], *_: Any, **__: Any) -> bool:
        self._refuse_copy()
        return False

    def _purge(self, timeout_ms: int) -> None:
        access = self._access
        if not self._purge_lock.acquire(blocking=False):
            raise error_for(Status.BUSY, "the store is being cleared")
        try:
            if self._owes_purge:
                access.client.purge(tenant=access.tenant, salt=access.salt, timeout_ms=timeout_ms)
                self._owes_purge = False
        finally:
            self._purge_lock.release()

    def clear(self) -> None:
        """Purges what SGLang has stored for these weights and this tenant, from every tier."""
        with self._purge_lock:
            self._owes_purge = True
        with self._reports.catching():
            self._purge(self._access.transfer_timeout_ms)
        if self._owes_purge:
            logger.error("kvferry has not cleared the store yet: all calls miss until it has")

    def get_stats(self) -> StorageMetrics:
        return self._reports.take_metrics()

    def close(self) -> None:
        with self._reports.catching():
            self._access.client.close()
