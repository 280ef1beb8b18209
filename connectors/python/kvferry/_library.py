"""Finds and loads libkvferry on first use, and turns its failures into exceptions."""

import atexit
import ctypes
import functools
import os
from pathlib import Path

from kvferry import _abi, _handle, _log
from kvferry._errors import Status, UnsupportedError, error_for


def library_path() -> Path:
    chosen = os.environ.get("KVFERRY_LIBRARY")
    return Path(chosen).absolute() if chosen else Path(__file__).parent / "lib" / "libkvferry.so"


def command_path() -> Path:
    """The `kvferry` executable that belongs to this package's library."""
    return library_path().resolve().with_name("kvferry")


@functools.cache
def library() -> ctypes.CDLL:
    path = library_path()
    try:
        loaded = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _abi.FUNCTIONS.items():
            function = getattr(loaded, name)
            function.restype = result
            function.argtypes = arguments
    except (OSError, AttributeError) as error:
        raise UnsupportedError(
            f"cannot load libkvferry: {error}. Install the package with pip, or set "
            "KVFERRY_LIBRARY to the path of libkvferry.so"
        ) from error
    _log.attach(loaded)
    return loaded


def library_version() -> str:
    """The version of the C library in use."""
    version: bytes = library().kvf_version()
    return version.decode()


def last_error() -> str:
    """Why this thread's last failed call failed. Ask before its next call to the library."""
    cause: bytes = library().kvf_last_error() or b""
    return cause.decode(errors="replace")


def check(code: int) -> None:
    """Raises for a failed call. It must come before this thread's next call to the library."""
    if code != Status.OK.value:
        raise error_for(Status(code), last_error() or library().kvf_status_name(code).decode())


@atexit.register
def _shut_down() -> None:
    # Closing flushes embedded stores and joins the library's threads, which may log as they go.
    _handle.close_all()
    _log.detach()
