"""Finds the bytes of a pool's pages from SGLang's own list of them, whatever they mean."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from kvferry._errors import UnsupportedError

_MAX_ENTRY_BYTES = 64 << 10
_FAST_ALIGNMENT = 16
_CHECKED_PAGES = 64


def _flatten(values: list[Any]) -> Iterator[int]:
    for value in values:
        yield from _flatten(value) if isinstance(value, list) else [int(value)]


def page_ranges(pool: Any, page: int) -> list[tuple[int, int]]:
    """The address and size of each piece of a page."""
    span = l3_page_span(pool)
    try:
        addresses, sizes = pool.get_page_buffer_meta(torch.arange(page * span, (page + 1) * span))
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise UnsupportedError(
            f"SGLang does not say where its pages lie ({error}): try another --hicache-mem-layout"
        ) from None
    ranges = zip(_flatten(addresses), _flatten(sizes), strict=True)
    return [(address, size) for address, size in ranges if size > 0]


def _view(pool: Any, address: int, size: int, stride: int, page_count: int) -> torch.Tensor:
    for buffer in pool.get_hybrid_pool_buffer():
        memory = buffer.untyped_storage()
        offset = address - memory.data_ptr()
        if offset >= 0 and offset + (page_count - 1) * stride + size <= memory.nbytes():
            whole = torch.empty(0, dtype=torch.uint8).set_(memory)
            return whole.as_strided((page_count, size), (stride, 1), offset)
    raise UnsupportedError("its pages lie outside its buffers")


def find_segments(pool: Any) -> list[torch.Tensor]:
    """Views shaped (pages, bytes), whose rows of one index make up a page."""
    page_count = pool.size // l3_page_span(pool)
    if page_count < 2:
        raise UnsupportedError("it has fewer than two pages")
    first, second = page_ranges(pool, 0), page_ranges(pool, 1)
    strides = [later - address for (address, _), (later, _) in zip(first, second, strict=False)]
    pieces = [(*piece, stride) for piece, stride in zip(first, strides, strict=False)]
    is_even = bool(pieces) and all(stride >= size for _, size, stride in pieces)
    for page in {0, 1, *range(page_count - 1, 0, -max(page_count // _CHECKED_PAGES, 1))}:
        expected = [(address + page * stride, size) for address, size, stride in pieces]
        is_even = is_even and page_ranges(pool, page) == expected
    if not is_even:
        raise UnsupportedError("its pages are not evenly spaced")
    return [_view(pool, *piece, page_count) for piece in pieces]


def as_layers(segments: list[torch.Tensor], page_tokens: int) -> list[list[torch.Tensor]]:
    """Cuts segments into layers with equal entries: one for each token, if the sizes allow."""
    common_bytes = math.gcd(*(segment.shape[1] for segment in segments))
    tokens = math.gcd(page_tokens, common_bytes // math.gcd(common_bytes, _FAST_ALIGNMENT))
    return [
        [torch.unflatten(piece, 1, (tokens, 1, -1))]
        for segment in segments
        for piece in torch.split(segment, tokens * _MAX_ENTRY_BYTES, dim=1)
    ]
