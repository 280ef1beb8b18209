"""Wraps the few functions through which vLLM changes what KV means without telling a connector."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from kvferry._errors import InvalidError
from kvferry.vllm._adapters import adapter_digest
from kvferry.vllm._weights import WeightLog

_WORKER_LOADERS = (
    "reload_weights",
    "reset_weights",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
)

_logs: weakref.WeakSet[WeightLog] = weakref.WeakSet()


def watch_weights() -> WeightLog:
    """A log of every weight update and adapter load in this process from now on."""
    _wrap_loaders()
    log = WeightLog()
    _logs.add(log)
    return log


@functools.cache
def _wrap_loaders() -> None:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.models.utils import AutoWeightsLoader
    from vllm.v1.worker.gpu_worker import Worker

    for name in _WORKER_LOADERS:
        setattr(Worker, name, _noting_change(getattr(Worker, name)))
    # Trainers that share the process call the model's load_weights, which mostly ends up here.
    AutoWeightsLoader.load_weights = _noting_change(AutoWeightsLoader.load_weights)
    WorkerLoRAManager._load_adapter = _noting_adapter(WorkerLoRAManager._load_adapter)
    Worker.kvferry_name_weights = _name_weights


def _noting_change(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        for log in _logs:
            log.note_change()
        return load(*arguments, **keywords)

    return wrapper


def _noting_adapter(load: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(load)
    def wrapper(manager: Any, request: Any) -> Any:
        before = adapter_digest(request, manager.lora_config)
        adapter = load(manager, request)
        after = adapter_digest(request, manager.lora_config)
        source = (request.lora_int_id, request.lora_path)
        for log in _logs:
            log.note_adapter(source, before or after)  # loading may have downloaded it
            log.note_adapter(source, after)
        return adapter

    return wrapper


def _name_weights(_worker: Any, name: str) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidError(f"kvferry_name_weights takes a name as text, not {name!r}")
    for log in _logs:
        log.note_change(name)
