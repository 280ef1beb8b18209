"""Paged attention on the [blocks, heads, tokens, K|V] view of the cache, whatever its strides."""

from collections import defaultdict
from typing import NamedTuple

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

FP8 = torch.float8_e4m3fn
FP8_NAMES = ("fp8", "fp8_e4m3")


class Bucket(NamedTuple):
    """Requests with equally many queries and about as many keys, which attend in one call."""

    tokens: torch.Tensor  # [requests, queries], indices into the batch
    blocks: torch.Tensor  # [requests, keys]
    offsets: torch.Tensor  # [requests, keys], within those blocks
    visible: torch.Tensor  # [requests, 1, queries, keys]


class Batch:
    """One step's requests, as the layers of one KV cache group see them."""

    def __init__(self, common):
        self._common = common
        self._buckets = {}

    def buckets(self, block_size, window):
        # Without the hybrid allocator, layers of one group differ in their windows.
        if window not in self._buckets:
            members = defaultdict(list)
            query_lens = self._common.query_start_loc.diff().tolist()
            for request, seq_len in enumerate(self._common.seq_lens.tolist()):
                members[query_lens[request], seq_len.bit_length()].append(request)
            self._buckets[window] = [
                self._make_bucket(torch.tensor(requests), query_len, block_size, window)
                for (query_len, _), requests in members.items()
            ]
        return self._buckets[window]

    def _make_bucket(self, requests, query_len, block_size, window):
        common = self._common
        window = window or common.max_seq_len
        ends = common.seq_lens[requests, None].long()
        queries = ends - query_len + torch.arange(query_len)
        firsts = (queries[:, :1] - window + 1).clamp(min=0)
        keys = firsts + torch.arange(int((ends - firsts).max()))
        distances = queries[:, None, :, None] - keys[:, None, None, :]
        # Padding repeats a request's last key: a NaN in any other slot would survive the mask.
        keys = keys.minimum(ends - 1)
        return Bucket(
            tokens=common.query_start_loc[requests, None].long() + torch.arange(query_len),
            blocks=common.block_table_tensor[requests[:, None], keys // block_size].long(),
            offsets=keys % block_size,
            visible=(distances >= 0) & (distances < window),
        )


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return Batch(common_attn_metadata)


def write_slots(cache, slots, entries):
    """Put entries [tokens, ...] into cache [blocks, block tokens, ...]. Slot -1 is padding."""
    real = slots >= 0
    slots = slots[real]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = entries[: len(real)][real]


def attend(query, key, value, visible, scale):
    """The tensors and the result are [requests, tokens, heads, head size]."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def _quantize(values, scale):
    limit = torch.finfo(FP8).max
    return (values.float() / scale).clamp(-limit, limit).to(FP8).view(torch.uint8)


def _dequantize(stored, scale, dtype):
    return (stored.view(FP8).float() * scale).to(dtype)


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        logits_soft_cap,
        attn_type,
        kv_sharing_target_layer_name,
    ):
        if alibi_slopes or logits_soft_cap or attn_type != AttentionType.DECODER:
            raise NotImplementedError("TORCH_PAGED has only plain causal attention")
        if kv_cache_dtype not in ("auto", *FP8_NAMES):
            raise NotImplementedError(f"TORCH_PAGED has no {kv_cache_dtype} cache")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        if self.kv_cache_dtype in FP8_NAMES:
            key, value = _quantize(key, layer._k_scale), _quantize(value, layer._v_scale)
        write_slots(kv_cache.transpose(1, 2), slot_mapping, torch.cat([key, value], -1))

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_output_scales):
        if attn_metadata is None:  # A profiling run, which has no cache.
            return output.zero_()
        cache = kv_cache.transpose(1, 2)
        for bucket in attn_metadata.buckets(cache.shape[1], self.window):
            key, value = cache[bucket.blocks, bucket.offsets].split(self.head_size, -1)
            if self.kv_cache_dtype in FP8_NAMES:
                key = _dequantize(key, layer._k_scale, query.dtype)
                value = _dequantize(value, layer._v_scale, query.dtype)
            queries = query[bucket.tokens]
            output[bucket.tokens] = attend(queries, key, value, bucket.visible, self.scale)
        return output


class PagedBackend(AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name():
        return "TORCH_PAGED"

    @staticmethod
    def get_impl_cls():
        return PagedAttention

    @staticmethod
    def get_builder_cls():
        return BatchBuilder

    @classmethod
    def supports_sliding_window(cls):
        return True
