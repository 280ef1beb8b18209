"""A daemon thread that runs calls on behalf of code that may not block or take a lock."""

import os
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

_Call = tuple[Callable[..., object], tuple[Any, ...]]


class Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def running(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        if self._thread is None:
            with self._lock:
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                    thread.start()
                    self._thread = thread

    def submit(self, function: Callable[..., object], *arguments: Any) -> None:
        """Safe in `__del__` and in callbacks, since SimpleQueue.put is reentrant."""
        self._calls.put((function, arguments))

    def stop(self) -> None:
        """Runs the calls submitted so far, and ends the thread."""
        with self._lock:
            if self._thread is not None:
                self._calls.put(None)
                self._thread.join()
                self._thread = None

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                call[0](*call[1])
            except Exception:
                traceback.print_exc()
            del call
