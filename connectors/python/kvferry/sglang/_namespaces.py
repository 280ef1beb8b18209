"""Makes a namespace for each host pool, since SGLang stores and finds each on its own."""

from __future__ import annotations

from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName

from kvferry._errors import UnsupportedError
from kvferry._identity import (
    NAMESPACE_DTYPES,
    WIDE_DTYPES,
    Attention,
    LayerSpec,
    Namespace,
    dtype_name,
)
from kvferry.sglang._kernels import describe_kernels
from kvferry.sglang._layouts import PoolLayout
from kvferry.sglang._model import Model
from kvferry.sglang._ranks import Share

_NAME_CHARACTERS = 200

# Only a lookup learns how long SGLang's window is. With the least, each page stands alone.
_LEAST_WINDOW_TOKENS = 2


def _attention(name: str, layout: PoolLayout) -> Attention:
    """Decides eviction: whether a page is of use without those before it."""
    if layout.is_state:
        return Attention.STATE
    is_named_window = name not in {str(known) for known in PoolName}
    is_trailing = is_named_window or name.endswith(("swa", "_state", "mamba"))
    return Attention.SLIDING if is_trailing else Attention.FULL


def _kv_dtype(config: HiCacheStorageConfig) -> str:
    """Host pools hold all 8-bit types as uint8. SGLang ends the model's name with the real one."""
    _, found, dtype = (config.model_name or "").rpartition("dtype_")
    if not found:
        raise UnsupportedError("SGLang does not say which dtype its KV has")
    return dtype_name(dtype)


def make_namespace(
    name: str, layout: PoolLayout, share: Share, model: Model, config: HiCacheStorageConfig
) -> Namespace:
    kv_dtype, view_dtype = _kv_dtype(config), dtype_name(layout.layers[0][0].dtype)
    pool: dict[str, Any] = {"name": name, "kv_dtype": kv_dtype, **share.place}
    if layout.opaque or kv_dtype not in WIDE_DTYPES or view_dtype not in WIDE_DTYPES:
        pool["kernels"] = describe_kernels()
    # The library takes only dtypes that it knows. The true one is in the config above.
    dtype = next((each for each in (view_dtype, kv_dtype) if each in NAMESPACE_DTYPES), "fp8_e4m3")

    attention = _attention(name, layout)
    window_tokens = _LEAST_WINDOW_TOKENS if attention is Attention.SLIDING else 0
    entries = layout.entry_bytes
    if share.layer_count > len(entries):
        entries = entries[:1] * share.layer_count
    return Namespace(
        name=f"{model.name[-_NAME_CHARACTERS:]} (SGLang {name})",
        fingerprint=model.fingerprint,
        config=model.config | {"sglang": model.settings, "sglang_pool": pool},
        dtype=dtype,
        layers=[
            LayerSpec(share.head_count, size, attention=attention, window_tokens=window_tokens)
            for size in entries
        ],
        chunk_tokens=layout.page_tokens,
        opaque_layout=layout.opaque,
        opaque_block_tokens=layout.page_tokens if layout.opaque and not layout.is_state else None,
    )
