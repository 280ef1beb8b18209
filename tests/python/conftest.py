import os
from pathlib import Path

import pytest
import torch

import kvferry
from models import SMOLLM2, hub_file
from serving import Server, save_model
from store_fixtures import folder as folder
from store_fixtures import store as store
from store_fixtures import two_nodes as two_nodes

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("KVFERRY_SOCKET", None)


@pytest.fixture(autouse=True)
def private_fingerprint_cache(tmp_path, monkeypatch):
    # The hub's cache follows the same variable, and should stay where it is.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def smollm2():
    hub_file(SMOLLM2, "model.safetensors")
    return SMOLLM2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    save_model(model)
    return model


@pytest.fixture(scope="module")
def alone(checkpoint):
    """One rank with no store, whose pool holds any request: the answers that others must give."""
    with Server(checkpoint, "--no-tokenizer", "--no-store") as server:
        yield server


@pytest.fixture
def client(store):
    with kvferry.Client(store.socket, require_store=True) as client:
        yield client
