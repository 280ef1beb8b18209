"""One rank of a server without its model: SGLang's settings, host pools and backend factory."""

import time
from unittest import mock

import pools
import torch
from sglang.srt import runtime_context
from sglang.srt.managers.cache_controller import storage_model_name
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.server_args import ServerArgs

from kvferry.sglang import _model

LOADER = {
    "backend_name": "kvferry",
    "module_path": "kvferry.sglang",
    "class_name": "KVFerryStorage",
}


def make_keys(count, seed=0):
    tokens = [seed, *range(1, count * pools.PAGE_TOKENS)]
    return get_hash_str(tokens, page_size=pools.PAGE_TOKENS)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


class Rank:
    """`arguments` are the server's. `later` ones are set after SGLang has checked those."""

    def __init__(
        self,
        *builders,
        options,
        backend="dynamic",
        layout="page_first",
        tp=(0, 1),
        pp=(0, 1),
        kv_dtype=torch.bfloat16,
        config=None,
        later=None,
        started_ns=None,
        **arguments,
    ):
        defaults = {"device": "cpu", "attention_backend": "torch_native", "hicache_ratio": 1}
        context = runtime_context.publish(ServerArgs(**defaults | arguments), role="test")
        context.override(
            "test",
            **{"hicache_mem_layout": layout, "hicache_storage_backend": backend} | (later or {}),
        )
        self.pools = dict(build() for build in builders or [pools.mha()])
        self.pool = self.pools["kv"]
        settings = {
            "tp_rank": tp[0],
            "tp_size": tp[1],
            "pp_rank": pp[0],
            "pp_size": pp[1],
            "attn_cp_rank": 0,
            "attn_cp_size": 1,
            "is_mla_model": isinstance(self.pool, MLATokenToKVPoolHost),
            "enable_storage_metrics": True,
            "is_page_first_layout": layout == "page_first",
            "model_name": storage_model_name("model", self.pool, kv_dtype),
            "extra_config": LOADER | options,
        }
        config = HiCacheStorageConfig(**settings | (config or {}))
        started_ns = started_ns or time.time_ns()  # a real server is younger than its files
        with mock.patch.object(_model, "_process_start_ns", return_value=started_ns):
            self.backend = StorageBackendFactory.create_backend(backend, config, self.pool)
        try:
            self.backend.register_mem_pool_host(self.pool)
            for name, pool in self.pools.items():
                self.backend.register_mem_host_pool_v2(pool, name)
            self.backend.on_host_pools_registered()
        except Exception:
            self.backend.close()
            raise
        for buffer in self.buffers():
            buffer.view(torch.uint8).random_()

    def buffers(self):
        found = [getattr(pool, "get_hybrid_pool_buffer", list)() for pool in self.pools.values()]
        return [buffer for buffers in found for buffer in buffers if buffer.numel()]

    def indices(self, pages, name="kv"):
        span = self.pools[name].page_size
        return (torch.tensor(list(pages))[:, None] * span + torch.arange(span)).flatten()

    def store(self, keys, pages=None, name="kv", before=()):
        indices = self.indices(range(len(keys)) if pages is None else pages, name)
        extra = HiCacheStorageExtraInfo(prefix_keys=list(before))
        if name == "kv":
            return self.backend.batch_set_v1(keys, indices, extra)
        return self.backend.batch_set_v2([PoolTransfer(name, indices, keys=keys)], extra)[name]

    def load(self, keys, pages=None, name="kv"):
        indices = self.indices(range(len(keys)) if pages is None else pages, name)
        if name == "kv":
            return self.backend.batch_get_v1(keys, indices)
        return self.backend.batch_get_v2([PoolTransfer(name, indices, keys=keys)])[name]

    def page_bytes(self, pages, name="kv"):
        """The pages as SGLang itself reads them."""
        pool = self.pools[name]
        return torch.stack([as_bytes(pool.get_data_page(page * pool.page_size)) for page in pages])

    def entries(self, name="kv"):
        """A copy of a whole pool, as bytes shaped (pages, layers, tokens, heads, entry)."""
        pool = self.pools[name]
        is_mla = isinstance(pool, MLATokenToKVPoolHost)
        halves = [pool.kv_buffer] if is_mla else [pool.k_buffer, pool.v_buffer]
        return torch.cat([as_bytes(_in_page_order(pool, half)) for half in halves], dim=-1)


def _in_page_order(pool, half):
    if pool.layout == "layer_first":
        return torch.stack(half.split(pool.page_size, dim=1))
    if pool.layout == "page_first":
        return torch.stack(half.split(pool.page_size)).transpose(1, 2)
    return half.transpose(1, 3) if pool.layout == "page_head" else half
