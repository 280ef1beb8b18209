"""SGLang's own host pools. Each function returns one that builds it once a server is configured."""

import torch
from checkpoints import HEADS, LAYERS, WIDTH
from sglang.srt.mem_cache import device_pool_info, memory_pool, memory_pool_host
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

PAGE_TOKENS = 16
PAGES = 32
LATENT_WIDTH, ROPE_WIDTH = 32, 8


def _from_device_pool(kind, name, layers, page_tokens, pages, draft_layers=0, **shape):
    def on_device(layers):
        return kind(
            size=pages * page_tokens,
            page_size=page_tokens,
            layer_num=len(layers),
            start_layer=layers.start,
            end_layer=layers.stop,
            device="cpu",
            enable_memory_saver=False,
            **{"dtype": torch.bfloat16} | shape,
        )

    def build():
        drafts = tuple(on_device(range(1)) for _ in range(draft_layers))
        return name, build_kv_host_pool(
            kv_pool=on_device(layers), page_size=page_tokens, mtp_draft_device_pools=drafts
        )

    return build


def mha(name="kv", layers=range(LAYERS), page_tokens=PAGE_TOKENS, pages=PAGES, kind=None, **shape):
    shape = {"head_num": HEADS, "head_dim": WIDTH, "enable_alt_stream": False} | shape
    kind = kind or memory_pool.MHATokenToKVPool
    return _from_device_pool(kind, name, layers, page_tokens, pages, **shape)


def mla(name="kv", page_tokens=PAGE_TOKENS, pages=PAGES, layers=range(LAYERS), **shape):
    shape = {"kv_lora_rank": LATENT_WIDTH, "qk_rope_head_dim": ROPE_WIDTH} | shape
    kind = memory_pool.MLATokenToKVPool
    return _from_device_pool(kind, name, layers, page_tokens, pages, **shape)


def mamba(temporal_width=200):
    info = device_pool_info.MambaStateBufferInfo(
        temporal=torch.zeros(3, PAGES, 100, temporal_width),
        conv=(torch.zeros(3, PAGES, 5, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(PAGES, 7, dtype=torch.int32),),
    )
    return lambda: ("mamba", MambaPoolHost(info, 1, 0, device_capacity=PAGES, layout="page_first"))


def indexer(layout="page_first"):
    key_layout = next(iter(device_pool_info.IndexKeyLayout))
    page_bytes = key_layout.page_bytes(PAGE_TOKENS)
    info = device_pool_info.IndexKeyBufferInfo(
        page_size=PAGE_TOKENS,
        buffers=tuple(torch.zeros(LAYERS, PAGES, page_bytes, dtype=torch.uint8)),
        compress_ratio=1,
        key_layout=key_layout,
    )
    return lambda: (
        "indexer",
        DSAIndexerPoolHost(
            info,
            layer_mapping={layer: layer for layer in range(LAYERS)},
            target_device_layer_num=LAYERS,
            num_host_pages=PAGES,
            transfer_page_size=PAGE_TOKENS,
            layout=layout,
            buffer_device="cpu",
            dtype=torch.uint8,
        ),
    )


def logical():
    return lambda: ("kv", memory_pool_host.LogicalHostPool(PAGES * PAGE_TOKENS, PAGE_TOKENS))


def deepseek_v4(name, item_bytes, layout):
    buffers = list(torch.zeros(2, PAGES, item_bytes, dtype=torch.uint8))
    kind = memory_pool_host.DeepSeekV4PagedHostPool
    return lambda: (name, kind(name, buffers, item_bytes, PAGES, PAGE_TOKENS, layout))
