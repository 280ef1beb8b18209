"""The fixtures that each suite's conftest.py imports once it has prepared the environment."""

import tempfile
from pathlib import Path

import pytest

from support import Store


@pytest.fixture
def folder():
    """Short enough for a socket's path, which pytest's own folders may not be."""
    with tempfile.TemporaryDirectory(prefix="kvf-") as path:
        yield Path(path)


@pytest.fixture
def store(folder):
    store = Store(folder)
    store.start()
    yield store
    store.stop()
