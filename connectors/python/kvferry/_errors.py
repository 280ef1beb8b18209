"""The status codes of kvferry.h, and the exceptions that carry them."""

import enum


class Status(enum.Enum):
    """How a call or a transfer ended. Compare with `is`: every member is truthy."""

    OK = 0
    PENDING = 1
    MISS = 2
    BUSY = 3
    CORRUPT = 4
    TIMEOUT = 5
    CANCELLED = 6
    UNAVAILABLE = 7
    PURGED = 8
    INVALID = 9
    UNSUPPORTED = 10
    NO_MEMORY = 11
    IO_ERROR = 12
    DEVICE_ERROR = 13


class Error(Exception):
    """Any failure of kvferry. The message names the cause and `status` classifies it."""

    status: Status = Status.IO_ERROR


class InvalidError(Error, ValueError):
    """A wrong argument, or an object used after it was closed."""

    status = Status.INVALID


class UnsupportedError(Error):
    """A model, device or version that kvferry does not handle."""

    status = Status.UNSUPPORTED


class UnavailableError(Error):
    """No store is connected."""

    status = Status.UNAVAILABLE


_CLASSES = {kind.status: kind for kind in (InvalidError, UnsupportedError, UnavailableError)}


def error_for(status: Status, message: str) -> Error:
    error = _CLASSES.get(status, Error)(message)
    error.status = status
    return error
