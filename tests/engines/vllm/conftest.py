import contextlib
import functools
import os

import pytest
import torch_platform

torch_platform.activate()
os.environ.pop("KVFERRY_SOCKET", None)

import checkpoints  # noqa: E402
from engines import Engine, engine_arguments  # noqa: E402

from store_fixtures import folder as folder  # noqa: E402
from store_fixtures import two_nodes as two_nodes  # noqa: E402
from support import Store  # noqa: E402


@pytest.fixture
def start_store(folder):
    with contextlib.ExitStack() as stack:

        def start(name="store", **sizes):
            (folder / name).mkdir()
            store = Store(folder / name, **sizes)
            store.start()
            stack.callback(store.stop)
            return store

        yield start


@pytest.fixture
def store(start_store):
    return start_store()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the path of a tiny model of some kind. Tests must not change its files."""
    return functools.cache(
        lambda kind="llama", seed=0: checkpoints.save(tmp_path_factory.mktemp(kind), kind, seed)
    )


@pytest.fixture
def start():
    """Starts an engine with the connector, after it has stopped the one before."""
    running = []

    def stop():
        while running:
            running.pop().close()

    def start(path, store, options=None, **changes):
        stop()
        running.append(Engine(engine_arguments(path, store and store.socket, options, **changes)))
        return running[0]

    start.stop = stop
    yield start
    stop()
