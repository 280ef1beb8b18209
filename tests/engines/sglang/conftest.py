import on_cpu  # noqa: F401
import pytest

# isort: split
import checkpoints
from rig import Rank

import kvferry
from store_fixtures import folder as folder
from store_fixtures import store as store
from store_fixtures import two_nodes as two_nodes


@pytest.fixture
def client(store):
    with kvferry.Client(store.socket, lookup_only=True, require_store=True) as client:
        yield client


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def make_rank(store, model):
    """Makes ranks of servers that share `store`."""
    ranks = []

    def make(*pools, options=None, **changes):
        options = {"socket": str(store.socket)} | (options or {})
        ranks.append(Rank(*pools, options=options, **{"model_path": model} | changes))
        return ranks[-1]

    yield make
    for rank in ranks:
        rank.backend.close()
