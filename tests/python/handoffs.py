"""Engines on nodes of their own, and what vLLM's proxies do with them."""

import contextlib

from serving import Server
from support import Store, eventually

PATIENT = ["--peer-timeout-ms", "10000", "--peer-stall-ms", "60000"]
PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class Cluster(contextlib.ExitStack):
    """Stops what it has started, unless a test has killed it."""

    def __init__(self, folder, *flags):
        super().__init__()
        self._folder = folder
        self._flags = ["--listen", "127.0.0.1:0", "--net-devices", "lo", *PATIENT, *flags]
        self._stores = []

    def add_store(self, *flags, ram="64MiB"):
        folder = self._folder / f"node{len(self._stores)}"
        folder.mkdir()
        others = [store for store in self._stores if store.process.poll() is None]
        peers = ["--peers", ",".join(store.address for store in others)] if others else []
        store = Store(folder, ram, disk_size=None, flags=[*self._flags, *peers, *flags])
        store.start()
        self.callback(store.kill)
        store.address = store.stat()["cluster"]["address"]
        self._stores.append(store)
        for each in [*others, store]:
            eventually(lambda each=each: each.stat()["cluster"]["peers_up"] == len(others))
        return store

    def add_engine(self, model, *flags, store=None):
        store = store or self.add_store()
        small = ["--no-tokenizer", "--share-gpus", "--max-num-seqs", 8]
        engine = self.enter_context(Server(model, "--store", store.socket, *small, *flags))
        engine.store = store
        return engine


def prefill(server, prompt, cache_salt=None, **params):
    """Returns what the proxy is to pass on."""
    answer = server.complete(
        prompt, max_tokens=1, cache_salt=cache_salt, kv_transfer_params=PREFILL_PARAMS | params
    )
    return answer["kv_transfer_params"]


def is_idle(store):
    stat = store.stat()
    return not any(stat[name] for name in ("leases", "takes", "pins", "transfers"))
