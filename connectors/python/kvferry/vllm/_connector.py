"""vLLM's connector interface, mapped onto the scheduler's half and the worker's."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import vllm

from kvferry._engines import Options, check_version
from kvferry._errors import UnsupportedError
from kvferry._identity import Attention
from kvferry._log import logger
from kvferry.vllm._layout import TESTED_VERSION, RankLayout

try:
    from vllm.distributed import get_pp_group, get_tp_group
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorRole,
        KVConnectorTransferResults,
        KVConnectorWorkerMetadata,
        SupportsHMA,
    )
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    from kvferry.vllm import _hooks, _specs
    from kvferry.vllm._blocks import Groups
    from kvferry.vllm._identity import identify
    from kvferry.vllm._messages import RankReport, Report, Step
    from kvferry.vllm._scheduler import Scheduler
    from kvferry.vllm._stats import Metrics, Stats
    from kvferry.vllm._worker import Worker
except ImportError as error:
    raise UnsupportedError(
        f"kvferry's connector was written for vLLM {TESTED_VERSION}, and cannot run in "
        f"{vllm.__version__}: {error}"
    ) from error

KVConnectorHandshakeMetadata.register(RankReport)
KVConnectorMetadata.register(Step)
KVConnectorWorkerMetadata.register(Report)


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _log_as_vllm_does() -> None:
    theirs = logging.getLogger("vllm")
    if not logger.hasHandlers():
        logger.handlers = theirs.handlers
        logger.setLevel(theirs.level)


def _recompute_failed_loads() -> None:
    """vLLM reads this policy once its connector exists, and by default fails the request.

    A MultiConnector gives its children copies of the config, so only the stack leads to its own.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(connector := frame.f_locals.get("self"), KVConnectorBase_V1):
            connector._kv_transfer_config.kv_load_failure_policy = "recompute"
        frame = frame.f_back


class KVFerryConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in its scheduler and one in each worker. Neither ever waits for a transfer."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        self._options = Options.parse(self._kv_transfer_config.kv_connector_extra_config)
        _specs.check_engine(vllm_config)
        self._kinds = [_specs.attention_of(group) for group in kv_cache_config.kv_cache_groups]
        self._half: Scheduler | Worker | None = None  # once it has started
        self._invalid_blocks: set[int] = set()
        if role is KVConnectorRole.SCHEDULER:
            check_version("vLLM", vllm.__version__, TESTED_VERSION)
            _recompute_failed_loads()
        else:
            self._weights = _hooks.watch_weights()

    def shutdown(self) -> None:
        half, self._half = self._half, None
        if half is not None:
            half.close()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: dict[type, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # ---- In a worker ----

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        caches = _specs.layer_caches(self._vllm_config, self._kv_cache_config, kv_caches)
        ranks = get_tp_group()
        self._layout = RankLayout(caches, ranks.rank_in_group, ranks.world_size)

    def on_kv_cache_ready(self) -> None:
        stage = get_pp_group().rank_in_group
        self._half = self._worker = Worker(self._options, self._layout, stage, self._weights)

    def wait_ready(self) -> None:
        """For benchmarks: vLLM has no such call."""
        self._worker.wait_ready()

    def get_handshake_metadata(self) -> RankReport:
        return RankReport(_boot_id(), self._layout.reports)

    def unregister_kv_caches(self) -> None:
        # Sleep keeps the addresses, so the pages stay registered.
        self._worker.drain()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        # With no metadata bound, vLLM spares each layer its two calls to the connector.
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """No hook inside the forward pass is used, so full CUDA graphs stay usable."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, *arguments: Any, **keywords: Any) -> None:
        """Stores take all layers at once, in a later step."""

    def wait_for_save(self) -> None:
        """The scheduler's half keeps the blocks of a store from reuse."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.poll(finished_req_ids)
        results = KVConnectorTransferResults(finished_recving=ended.requests)
        for job, sound_tokens in ended.failed:
            # vLLM can keep what arrived before the failure, but only with one plain group.
            if self._kinds == [Attention.FULL]:
                first_index, blocks = job.tables[0]
                sound = sound_tokens // self._kv_cache_config.kv_cache_groups[0].block_size
                self._invalid_blocks.update(blocks[sound - first_index :])
            else:
                results.failed_recving.add(job.request_id)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    # ---- In the scheduler ----

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], RankReport]
    ) -> None:
        if self._half is not None:  # vLLM repeats the handshake when it wakes from sleep
            return
        config, manager = self._vllm_config, self._kv_cache_manager
        sizes = [group.block_size for group in self._kv_cache_config.kv_cache_groups]
        self._half = self._scheduler = Scheduler(
            config,
            self._options,
            identify(config, self._options, metadata, _boot_id()),
            manager,
            Groups(self._kinds, sizes),
            rank_count=len(metadata),
            block_tokens=resolve_kv_cache_block_sizes(self._kv_cache_config, config)[0],
        )
        manager.reset_prefix_cache = functools.partial(
            self._scheduler.reset_prefix_cache, manager.reset_prefix_cache
        )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.meet(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.lookup(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks.blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        match = self._scheduler.match_of(request)
        elsewhere = min(match.tokens - match.ram_tokens, num_external_tokens)
        at_peers = min(match.peer_tokens, elsewhere)
        sources = {
            CacheHitSource.HOST: num_external_tokens - elsewhere,
            CacheHitSource.P2P: at_peers,
            CacheHitSource.DISK: elsewhere - at_peers,
        }
        return {source: tokens for source, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.take_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.take_output(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return self.request_finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks

    def take_events(self) -> Iterable[Any]:
        return self._scheduler.take_events()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._scheduler.take_stats() if self._role is KVConnectorRole.SCHEDULER else None

    def reset_cache(self) -> bool:
        self._scheduler.forget_all()
        return True
