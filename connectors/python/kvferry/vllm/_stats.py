"""The connector's figures in vLLM's log and among its Prometheus metrics."""

from __future__ import annotations

from typing import Any

from prometheus_client import Counter, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry._errors import Status

_DIRECTIONS = ("load", "store")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Stats(KVConnectorStats):
    """`data` maps a direction to the result, the tokens and the seconds of each transfer."""

    def add(self, direction: str, status: Status, tokens: int, seconds: float) -> None:
        self.data.setdefault(direction, []).append((status.name.lower(), tokens, seconds))

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Stats) -> Stats:
        for direction, transfers in other.data.items():
            self.data[direction] = [*self.data.get(direction, ()), *transfers]
        return self

    def reduce(self) -> dict[str, int | float]:
        figures: dict[str, int | float] = {}
        for direction in _DIRECTIONS:
            transfers = self.data.get(direction, ())
            sound = [tokens for result, tokens, _ in transfers if result == "ok"]
            figures[f"kvferry_{direction}_tokens"] = sum(sound)
            figures[f"kvferry_{direction}_failures"] = len(transfers) - len(sound)
        return figures


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self,
        config: Any,
        metric_types: dict[type, Any],
        labels: list[str],
        labels_by_engine: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labels, labels_by_engine)
        self._transfers = metric_types[Counter](
            name="vllm:kvferry_transfers",
            documentation="Loads and stores of kvferry, by how they ended.",
            labelnames=[*labels, "direction", "result"],
        )
        self._tokens = metric_types[Counter](
            name="vllm:kvferry_tokens",
            documentation="Tokens in the loads and stores that succeeded.",
            labelnames=[*labels, "direction"],
        )
        self._seconds = metric_types[Histogram](
            name="vllm:kvferry_transfer_seconds",
            documentation="From the start of a transfer until its slowest rank saw it succeed.",
            labelnames=[*labels, "direction"],
            buckets=_BUCKETS,
        )
        for engine in labels_by_engine.values():
            for direction in _DIRECTIONS:
                self._tokens.labels(*engine, direction)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for direction, transfers in transfer_stats_data.items():
            for result, tokens, seconds in transfers:
                self._transfers.labels(*engine, direction, result).inc()
                if result == "ok":
                    self._tokens.labels(*engine, direction).inc(tokens)
                    self._seconds.labels(*engine, direction).observe(seconds)
