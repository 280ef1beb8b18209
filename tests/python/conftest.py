import os
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch

import kvferry
from store_fixtures import folder as folder
from store_fixtures import store as store

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
    if not isinstance(hub.try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        try:  # once, where a download would retry for minutes
            hub.get_hf_file_metadata(hub.hf_hub_url(SMOLLM2, "config.json"), timeout=10)
        except Exception as error:  # its type depends on the hub client's HTTP library
            pytest.skip(f"cannot reach {SMOLLM2}: {error}")
    return SMOLLM2


@pytest.fixture
def client(store):
    with kvferry.Client(store.socket, require_store=True) as client:
        yield client
