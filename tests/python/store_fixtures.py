"""The fixtures that each suite's conftest.py imports once it has prepared the environment."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from support import Store, eventually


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


@pytest.fixture
def two_nodes(folder):
    """Two stores that are each other's peers."""
    flags = ["--listen", "127.0.0.1:0", "--net-devices", "lo", "--peer-timeout-ms", "10000"]
    with contextlib.ExitStack() as stack:
        stores = []
        for name in "ab":
            (folder / name).mkdir()
            peers = ["--peers", stores[0].stat()["cluster"]["address"]] if stores else []
            stores.append(Store(folder / name, disk_size=None, flags=flags + peers))
            stores[-1].start()
            stack.callback(stores[-1].stop)
        eventually(lambda: all(store.stat()["cluster"]["peers_up"] for store in stores))
        yield stores
