"""The lifetime of C objects: children are freed before parents, and nothing while in use."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from kvferry import _log
from kvferry._errors import InvalidError
from kvferry._worker import Worker

if TYPE_CHECKING:
    from typing_extensions import Self

_Function = Callable[[int], object]


class _Process:
    """The handles of one process. A forked child starts another, which disowns the inherited."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # guards every handle's users, closing and children
        self.idle = threading.Condition(self.lock)
        self.roots: set[Handle] = set()


def _start_process() -> None:
    global _process
    _process = _Process()


_process = _Process()
os.register_at_fork(after_in_child=_start_process)

# The garbage collector can interrupt any code, the library's log callback included, where freeing
# would deadlock. So dropped objects are freed on this thread.
_reaper = Worker("kvferry-reaper")


class Handle:
    """One C object. `with handle as pointer` keeps it from being freed meanwhile.

    Create a child inside its parent's `with`. `keep` is referenced until the object is freed.
    `cancel` makes blocked users return, and `finish` waits for the object's work to end.
    """

    def __init__(
        self,
        kind: str,
        pointer: int | None,
        free: _Function,
        *,
        parent: Handle | None = None,
        keep: object = None,
        cancel: _Function | None = None,
        finish: _Function | None = None,
    ) -> None:
        assert pointer is not None
        self._kind = kind
        self._pointer = pointer
        self._free = free
        self._keep = keep
        self._cancel = cancel
        self._finish = finish
        self._process = _process
        self._users = 0
        self._closing = False
        self._freed = False
        self._close_lock = threading.Lock()
        self._children: set[Handle] = set()
        self._siblings = parent._children if parent else _process.roots
        with _process.lock:
            self._siblings.add(self)
        _reaper.start()
        _log.resume()

    def __enter__(self) -> int:
        if self._process is not _process:
            raise InvalidError(f"this {self._kind} was made before fork(): make one in the child")
        with _process.lock:
            if self._closing:
                raise InvalidError(f"this {self._kind} is closed")
            self._users += 1
        return self._pointer

    def __exit__(self, *_: object) -> None:
        with _process.lock:
            self._users -= 1
            if self._closing:
                _process.idle.notify_all()

    def close(self) -> None:
        if self._process is not _process:
            return
        with self._close_lock:
            if self._freed:
                return
            with _process.lock:
                self._closing = True
            if self._cancel:
                self._cancel(self._pointer)
            with _process.lock:
                while self._users:
                    _process.idle.wait()
                children = list(self._children)
            for child in children:
                child.close()
            self._freed = True
            self._free(self._pointer)
            self._keep = None
            with _process.lock:
                self._siblings.discard(self)

    def abandon(self) -> None:
        """Frees the object soon, once its work and its children's has ended."""
        if not self._freed and self._process is _process:
            _reaper.submit(self._retire)

    def _retire(self) -> None:
        try:
            with self as pointer:
                if self._finish:
                    self._finish(pointer)
        except InvalidError:  # closed in the meantime, with its parent
            return
        with _process.lock:
            children = list(self._children)
        for child in children:
            child._retire()
        self.close()


class ExclusiveHandle(Handle):
    """For a C object that belongs to one thread at a time, since calls release the GIL."""

    def __init__(self, kind: str, pointer: int | None, free: _Function) -> None:
        self._turn = threading.Lock()
        super().__init__(kind, pointer, free)

    def __enter__(self) -> int:
        pointer = super().__enter__()
        try:
            self._turn.acquire()
        except BaseException:  # an interrupt
            super().__exit__()
            raise
        return pointer

    def __exit__(self, *_: object) -> None:
        self._turn.release()
        super().__exit__()


def close_all() -> None:
    """Lets the work of dropped objects end, which its deadlines bound, and closes the rest."""
    try:
        _reaper.stop()
    finally:  # an interrupt cuts the wait short, but embedded stores still flush
        with _process.lock:
            roots = list(_process.roots)
        for root in roots:
            root.close()
        _reaper.stop()


class Resource:
    """The public face of a handle: close it, use it in `with`, or just drop it."""

    _handle: Handle

    def close(self) -> None:
        """Frees the object now, after those that depend on it. Closing twice is harmless."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_handle"):  # absent if the constructor raised
            self._handle.abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a kvferry.{type(self).__name__} cannot be copied or pickled")
