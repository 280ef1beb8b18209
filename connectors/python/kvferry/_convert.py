"""Python values to C values. ctypes would wrap integers and cut strings short without a word."""

from __future__ import annotations

import array
import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from kvferry import _abi
from kvferry._errors import InvalidError

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Integers: TypeAlias = "Sequence[int] | NDArray[Any] | torch.Tensor"


def unsigned(name: str, value: int | None, bits: int = 32) -> int:
    """None becomes 0, which the library reads as its default."""
    try:
        number = 0 if value is None else operator.index(value)
    except TypeError:
        raise InvalidError(f"{name} must be an integer, not {value!r}") from None
    if not 0 <= number < 1 << bits:
        raise InvalidError(f"{name} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def text(name: str, value: str | None) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise InvalidError(f"{name} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidError(f"{name} must not contain a NUL character")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidError(f"{name} is not valid Unicode: {error.reason}") from None


def path(name: str, value: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise InvalidError(f"{name} must not contain a NUL character")
    return encoded


def binary(name: str, value: bytes) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidError(f"{name} must be bytes, not {type(value).__name__}")
    return bytes(value)


def digest(name: str, value: bytes) -> _abi.kvf_digest:
    value = binary(name, value)
    if len(value) != _abi.KVF_DIGEST_BYTES:
        raise InvalidError(f"{name} must be {_abi.KVF_DIGEST_BYTES} bytes, not {len(value)}")
    return _abi.kvf_digest.from_buffer_copy(value)


def integers(name: str, values: Integers, *, signed: bool) -> array.array[int]:
    """An array of 32-bit integers, made without a loop in Python."""
    code = "i" if signed else "I"
    if isinstance(values, array.array) and values.typecode == code:
        return values
    low, high = (-(1 << 31), (1 << 31) - 1) if signed else (0, (1 << 32) - 1)
    wanted = f"{name} must be a flat run of integers from {low} to {high}"
    if isinstance(values, list | tuple):
        try:
            return array.array(code, values)
        except (TypeError, OverflowError) as error:
            raise InvalidError(f"{wanted}: {error}") from None
    import numpy  # here, so that the `kvferry` command starts without it

    if isinstance(values, range):
        found = numpy.arange(values.start, values.stop, values.step)
    else:
        found = numpy.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise InvalidError(f"{wanted}, not {found.dtype} of shape {found.shape}")
    if (
        found.size
        and found.dtype != code
        and not low <= int(found.min()) <= int(found.max()) <= high
    ):
        raise InvalidError(f"{wanted}, not from {found.min()} to {found.max()}")
    return array.array(code, found.astype(code, copy=False).tobytes())
