"""Notices when SGLang changes its weights, which it neither tells its storage nor puts in keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kvferry._errors import UnsupportedError
from kvferry.sglang._model import setting

# Transports that write parameters themselves still pass through the first two.
_METHODS = (
    "begin_weight_update",
    "end_weight_update",
    "load_weights_from_distributed",
    "update_weights_from_disk",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)

_count = 0


def _count_calls(owner: Any, name: str, when: Callable[[], bool] = lambda: True) -> None:
    function = getattr(owner, name, None)
    if function is None:
        raise UnsupportedError(
            f"this SGLang has no {owner.__name__}.{name}, so kvferry cannot tell when its "
            "weights change"
        )

    @functools.wraps(function)
    def count_first(*arguments: Any, **keywords: Any) -> Any:
        global _count
        if when():
            _count += 1  # before the call: an update that fails may have changed some weights
        return function(*arguments, **keywords)

    setattr(owner, name, count_first)


def _release_loses_weights() -> bool:
    return bool(setting("enable_memory_saver")) and not setting("enable_weights_cpu_backup")


@functools.cache
def _watch() -> None:
    # SGLang's hook registry passes over a method that a plugin has hooked already.
    from sglang.srt.managers.scheduler_components import weight_updater as scheduler_updates
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.model_executor.weight_checker import WeightChecker

    for name in _METHODS:
        _count_calls(WeightUpdater, name)
    _count_calls(WeightChecker, "_reset_tensors")
    # The scheduler calls this just before it releases the weights' memory, and at no other time.
    _count_calls(scheduler_updates, "_export_static_state", when=_release_loses_weights)


class WeightWatch:
    """Whether this process has begun to update its weights since the watch was made."""

    def __init__(self) -> None:
        _watch()
        self._count = _count

    @property
    def changed(self) -> bool:
        return _count != self._count
