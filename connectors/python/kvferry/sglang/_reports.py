"""What the backend tells its operator: faults in the log, and rates in SGLang's metrics."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sglang.srt.observability.metrics_collector import StorageMetrics

from kvferry._errors import Error
from kvferry._log import logger

_LOG_INTERVAL_S = 60


class Reports:
    """SGLang's lookup, load, store and scheduler threads all use it."""

    def __init__(self, *, keeps_metrics: bool) -> None:
        self._keeps_metrics = keeps_metrics  # otherwise nobody would take them
        self._lock = threading.Lock()
        self._metrics = StorageMetrics()
        self._logged_at: dict[object, float] = {}

    def fault(self, error: Exception) -> None:
        """A store that is away fails every call, so each kind is logged once in a while."""
        kind = error.status if isinstance(error, Error) else type(error)
        now = time.monotonic()
        with self._lock:
            if now - self._logged_at.get(kind, -math.inf) < _LOG_INTERVAL_S:
                return
            self._logged_at[kind] = now
        logger.warning("kvferry: %s", error, exc_info=None if isinstance(error, Error) else error)

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Logs any exception, and goes on after the block."""
        try:
            yield
        except Exception as error:
            self.fault(error)

    def measure(self, is_load: bool, page_count: int, bytes_per_s: float) -> None:
        if self._keeps_metrics and bytes_per_s > 0:
            with self._lock:
                metrics = self._metrics
                pages = metrics.prefetch_pgs if is_load else metrics.backup_pgs
                rates = metrics.prefetch_bandwidth if is_load else metrics.backup_bandwidth
                if page_count > 0:
                    pages.append(page_count)
                rates.append(bytes_per_s / 1e9)

    def take_metrics(self) -> StorageMetrics:
        with self._lock:
            metrics, self._metrics = self._metrics, StorageMetrics()
        return metrics
