"""Describes the memory of a host pool: by head where its axes are known, and else opaquely."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from kvferry._errors import UnsupportedError
from kvferry._identity import MAX_CHUNK_TOKENS
from kvferry.sglang._segments import as_layers, find_segments, page_ranges

# The axes of a K, V or latent buffer before its last: layer, page, token in the page, head.
# A tensor may have page and token as one axis.
_AXES = {
    "layer_first": ("l", "pt", "h"),
    "page_first": ("pt", "l", "h"),
    "page_first_direct": ("p", "l", "t", "h"),
    "page_head": ("p", "h", "t", "l"),
}
_TOKEN_MAJOR_DEVICE_LAYOUTS = ("nhd", "paged_nhd")
_MARKER_BYTES = 16


@dataclass(frozen=True)
class PoolLayout:
    """A pool's pages as layers of views, each shaped (pages, tokens, heads, width)."""

    layers: list[list[torch.Tensor]]
    opaque: str | None = None  #: names the order of the bytes, unless they can be read by head
    is_state: bool = False  #: a page is one snapshot

    @property
    def page_count(self) -> int:
        return self.layers[0][0].shape[0]

    @property
    def page_tokens(self) -> int:
        return self.layers[0][0].shape[1]

    @property
    def head_count(self) -> int:
        return self.layers[0][0].shape[2]

    @property
    def entry_bytes(self) -> list[int]:
        return [sum(view[0, 0, 0].nbytes for view in layer) for layer in self.layers]

    @property
    def page_bytes(self) -> int:
        return sum(self.entry_bytes) * self.page_tokens * self.head_count


def _layer_views(pool: Any, buffer: torch.Tensor, heads: int) -> tuple[torch.Tensor, ...] | None:
    sizes = {"l": pool.layer_num, "p": pool.page_num, "t": pool.page_size, "h": heads}
    sizes["pt"] = pool.page_num * pool.page_size
    axes = _AXES[pool.layout]
    if tuple(buffer.shape[:-1]) != tuple(sizes[axis] for axis in axes):
        return None
    order = "".join(axes)
    parted = buffer.view(*(sizes[axis] for axis in order), buffer.shape[-1])
    return parted.permute(*(order.index(axis) for axis in "lpth"), 4).unbind()


def _by_head(pool: Any) -> PoolLayout | None:
    """Only for these very classes: a subclass may add scales or reorder a page."""
    if pool.layout not in _AXES or pool.storage_format_tag is not None:
        return None
    if type(pool) is MLATokenToKVPoolHost:
        parts = [_layer_views(pool, pool.kv_buffer, 1)]
    elif type(pool) in (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost):
        if not set(_device_layouts(pool)) <= set(_TOKEN_MAJOR_DEVICE_LAYOUTS):
            return None
        parts = [_layer_views(pool, half, pool.head_num) for half in pool.kv_buffer]
    else:
        return None
    if None in parts:
        return None
    layout = PoolLayout([list(views) for views in zip(*parts, strict=True)])
    return layout if layout.page_bytes == sum(size for _, size in page_ranges(pool, 0)) else None


def _device_layouts(pool: Any) -> list[str]:
    """A host page keeps the byte order that the attention kernel gave it on the device."""
    if not isinstance(pool, MHATokenToKVPoolHost):
        return []
    return [info.buffers.layout.value for info in pool._buffer_infos]


def _of_state(pool: Any) -> PoolLayout:
    """SGLang's own list of a slot's ranges leaves side states out, so the buffers are taken."""
    buffers = [buffer for buffer in pool.get_hybrid_pool_buffer() if buffer.numel() > 0]
    if any(len(buffer) != pool.size or not buffer.is_contiguous() for buffer in buffers):
        raise UnsupportedError(f"its layout {pool.layout} does not keep each slot together")
    layers = []
    for buffer in buffers:
        is_layered = buffer.ndim > 2 and buffer.shape[1] == pool.num_mamba_layers
        rows = buffer.view(pool.size, pool.num_mamba_layers if is_layered else 1, -1)
        layers += [[row[:, None, None]] for row in rows.view(torch.uint8).unbind(1)]
    shapes = [(buffer.dtype, *buffer.shape[1:]) for buffer in buffers]
    digest = hashlib.sha256(str(shapes).encode()).hexdigest()  # the list may outgrow a name
    return PoolLayout(layers, opaque=f"MambaPoolHost {digest}", is_state=True)


def _of_markers(pool: Any) -> PoolLayout:
    """Where a pool has no bytes, SGLang still expects its keys to miss until they are stored."""
    page_count = pool.size // l3_page_span(pool)
    return PoolLayout([[torch.zeros(page_count, 1, 1, _MARKER_BYTES, dtype=torch.uint8)]], "marker")


def _opaque(pool: Any) -> PoolLayout:
    segments = find_segments(pool)
    facts = [type(pool).__qualname__, pool.layout, pool.storage_format_tag, *_device_layouts(pool)]
    facts += [getattr(pool, name, None) for name in ("dtype", "layer_num", "head_num", "head_dim")]
    name = " ".join(str(fact) for fact in facts if fact is not None)
    return PoolLayout(as_layers(segments, l3_page_span(pool)), opaque=name)


def describe(pool: Any) -> PoolLayout:
    """Raises UnsupportedError for a pool whose pages cannot be found."""
    if getattr(pool, "stores_page_envelope", False) or hasattr(pool, "owned_storage_pages"):
        raise UnsupportedError("its pages move, or are dealt out among the ranks")
    if getattr(pool, "_is_dummy", False):
        raise UnsupportedError("its bytes are on another rank")
    if l3_page_span(pool) > MAX_CHUNK_TOKENS:
        raise UnsupportedError(
            f"its pages have {l3_page_span(pool)} tokens: lower --page-size to {MAX_CHUNK_TOKENS}"
        )
    if type(pool) is LogicalHostPool or getattr(pool, "layer_num", None) == 0:
        return _of_markers(pool)
    if type(pool) is MambaPoolHost:
        return _of_state(pool) if pool.num_mamba_layers else _of_markers(pool)
    return _by_head(pool) or _opaque(pool)
