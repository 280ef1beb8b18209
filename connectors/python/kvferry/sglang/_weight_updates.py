"""Notices when SGLang changes its weights, which it neither tells its storage nor puts in keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kvferry._errors import UnsupportedError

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


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def count_first(*arguments: Any, **keywords: Any) -> Any:
        global _count
        _count += 1  # before the call: an update that fails may have changed some weights
        return method(*arguments, **keywords)

    return count_first


@functools.cache
def _watch() -> None:
    # SGLang's hook registry passes over a method that a plugin has hooked already.
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

    if missing := [name for name in _METHODS if not hasattr(WeightUpdater, name)]:
        raise UnsupportedError(
            f"this SGLang has no WeightUpdater.{missing[0]}, so kvferry cannot tell when its "
            "weights change"
        )
    for name in _METHODS:
        setattr(WeightUpdater, name, _counted(getattr(WeightUpdater, name)))


class WeightWatch:
    """Whether this process has begun to update its weights since the watch was made."""

    def __init__(self) -> None:
        _watch()
        self._count = _count

    @property
    def changed(self) -> bool:
        return _count != self._count
