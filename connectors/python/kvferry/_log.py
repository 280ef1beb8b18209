"""Routes the library's log to the `kvferry` logger.

The library calls back on its own threads, perhaps under its own locks. Handlers of `logging` take
locks too and run arbitrary code, so the callback only queues a line for a Python thread to emit.
"""

import ctypes
import logging

from kvferry import _abi
from kvferry._worker import Worker

logger = logging.getLogger("kvferry")

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
_worker = Worker("kvferry-log")
_attached: ctypes.CDLL | None = None


def _enqueue(_context: int | None, level: int, line: bytes) -> None:
    _worker.submit(logger.log, _LEVELS[level], "%s", line.decode(errors="replace").rstrip("\n"))


_callback = _abi.kvf_log_handler(_enqueue)


def attach(library: ctypes.CDLL) -> None:
    global _attached
    _worker.start()
    library.kvf_log_set_handler(_callback, None)
    _attached = library


def resume() -> None:
    """Restarts the thread in a forked child that goes on to make objects of its own."""
    _worker.start()


def detach() -> None:
    """Emits what is queued, and keeps the library out of an interpreter that is ending."""
    # A forked child that never used the library must not take a lock that its parent held.
    if _attached is not None and _worker.running:
        _attached.kvf_log_set_handler(_abi.kvf_log_handler(), None)
        _worker.stop()
