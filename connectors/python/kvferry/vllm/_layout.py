"""Turns the tensors that vLLM has allocated into pages: read by head where that is proven right.

vLLM shapes every layer's cache (blocks, heads, tokens, content), but a backend may fill a page in
any order. So only the backends below are read by head and token. The pages of any other move
whole, and are shared only with an engine that has the same backend, block size and TP size.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvferry._errors import UnsupportedError
from kvferry._identity import Attention, LayerSpec
from kvferry._layout import LayerPages, rank_heads
from kvferry._pages import NO_BLOCK
from kvferry.vllm._messages import LayerReport, Table

TESTED_VERSION = "0.35.0"
# In that release they split the content into K and then V, or MLA's latent and then its RoPE part.
PLAIN_BACKENDS = {
    "FLASH_ATTN",
    "FLASH_ATTN_DIFFKV",
    "FLASHINFER",
    "FLASHINFER_TS",
    "FLEX_ATTENTION",
    "TRITON_ATTN",
    "TRITON_ATTN_DIFFKV",
    "CUTLASS_MLA",
    "FLASH_ATTN_MLA",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "TRITON_MLA",
}
_NULL_BLOCK = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerCache:
    """One layer's cache on one rank, with what vLLM's spec says of it."""

    name: str
    group: int  # vLLM's, which has one block table
    tensor: torch.Tensor
    block_count: int
    block_tokens: int
    backend: str
    dtype: str
    model_heads: int | None  # KV heads over all ranks, if the spec proves how they are dealt
    plain_entry_bytes: int | None  # of K and V alone, unless the spec packs them its own way
    attention: Attention = Attention.FULL
    window_tokens: int = 0
    scales: tuple[float, float] = (1.0, 1.0)
    form: str = ""  # whatever else may decide the order of its bytes


class RankLayout:
    """The pages of one tensor-parallel rank of one pipeline stage."""

    def __init__(self, caches: Sequence[LayerCache], rank: int, rank_count: int) -> None:
        self._rank = rank
        self._rank_count = rank_count
        self._splits: dict[int, int] = {}  # by group: how many kernel blocks make one of vLLM's
        described = [self._describe(cache) for cache in caches]
        self.reports = tuple(report for report, _ in described)
        self.pages = [pages for _, pages in described]
        # How many ranks in a row hold the very same bytes.
        self._replicas = math.gcd(
            *(
                pages.parts[0].shape[2] * rank_count // report.spec.head_count
                for report, pages in described
            )
        )

    def stores(self, sequence: int) -> bool:
        """Replicas take the sequences in turn, so that each shard crosses the bus once."""
        return sequence % self._replicas == self._rank % self._replicas

    def block_tables(self, tables: Sequence[Table]) -> list[array[int]]:
        """The scheduler's tables as the library takes them."""
        converted = []
        for group, (first_index, blocks) in enumerate(tables):
            split = self._splits.get(group, 1)
            if split > 1 or _NULL_BLOCK in blocks:
                blocks = [
                    NO_BLOCK if block == _NULL_BLOCK else block * split + piece
                    for block in blocks
                    for piece in range(split)
                ]
            converted.append(array("i", [NO_BLOCK]) * (first_index * split) + array("i", blocks))
        return converted

    def _describe(self, cache: LayerCache) -> tuple[LayerReport, LayerPages]:
        view = self._view(cache)
        _, block_tokens, head_count, entry_bytes = view.shape
        heads = self._heads(cache, head_count)
        is_plain = (
            cache.backend in PLAIN_BACKENDS
            and cache.plain_entry_bytes == entry_bytes
            and heads is not None
        )
        form = None
        if not is_plain:
            order = sorted(range(3), key=view.stride, reverse=True)
            form = f"{cache.backend} {cache.form}, pages {tuple(view.shape[1:])} in order {order}"
            if cache.model_heads != 1 or head_count != 1:  # else every rank has the same page
                form += f", TP {self._rank_count}"
                heads = None
        if heads is None:
            heads = (self._rank * head_count, self._rank_count * head_count)
        spec = LayerSpec(
            heads[1],
            entry_bytes,
            attention=cache.attention,
            window_tokens=cache.window_tokens,
            key_scale=cache.scales[0],
            value_scale=cache.scales[1],
        )
        report = LayerReport(cache.name, spec, cache.dtype, block_tokens, form)
        return report, LayerPages([view], table=cache.group, first_head=heads[0])

    def _view(self, cache: LayerCache) -> torch.Tensor:
        """As bytes, shaped (blocks, tokens, heads, entry)."""
        tensor = cache.tensor
        is_state = cache.attention is Attention.STATE
        split = len(tensor) // cache.block_count
        if (
            tensor.ndim != 4
            or tensor.stride(3) != 1
            or len(tensor) != split * cache.block_count
            or split * tensor.shape[2] != (1 if is_state else cache.block_tokens)
        ):
            raise UnsupportedError(
                f"kvferry does not understand the cache of {cache.name} ({cache.backend}): "
                f"{tuple(tensor.shape)} with strides {tensor.stride()} is not (blocks, heads, "
                f"tokens, content) for {cache.block_count} blocks of {cache.block_tokens} tokens"
            )
        if self._splits.setdefault(cache.group, split) != split:
            raise UnsupportedError(f"{cache.name} splits its blocks unlike the rest of its group")
        return tensor.view(torch.uint8).transpose(1, 2)

    def _heads(self, cache: LayerCache, head_count: int) -> tuple[int, int] | None:
        """This rank's first head and the model's head count, if they agree with the tensor."""
        total, ranks = cache.model_heads, self._rank_count
        if total is None or (total % ranks and ranks % total):
            return None
        own = rank_heads(total, ranks, self._rank)
        return (own.start, total) if len(own) == head_count else None
