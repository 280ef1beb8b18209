"""Multi-head latent attention on vLLM's [blocks, tokens, latent|rope] view of the cache."""

import torch
from vllm.v1.attention.backend import MLAAttentionImpl

from .attention import Batch, BatchBuilder, PagedBackend, attend, write_slots


class LatentBatch(Batch):
    """Presents every token as a decode, so that vLLM's layer calls only forward_mqa."""

    num_prefills = 0
    prefill = None
    decode = True

    def __init__(self, common):
        super().__init__(common)
        self.num_decodes = common.num_reqs
        self.num_actual_tokens = self.num_decode_tokens = common.num_actual_tokens


class LatentBatchBuilder(BatchBuilder):
    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return LatentBatch(common_attn_metadata)


class LatentAttention(MLAAttentionImpl):
    def __init__(self, *, scale, sliding_window, kv_cache_dtype, kv_lora_rank, **_shapes):
        if kv_cache_dtype != "auto":
            raise NotImplementedError("TORCH_PAGED_MLA keeps its cache in the model's dtype")
        self.scale = scale
        self.window = sliding_window
        self.latent_size = kv_lora_rank

    def do_kv_cache_update(self, kv_c_normed, k_pe, kv_cache, slot_mapping, *_quantization):
        write_slots(kv_cache, slot_mapping, torch.cat([kv_c_normed, k_pe.squeeze(1)], -1))

    def forward_mqa(self, query_parts, kv_cache, attn_metadata, layer):
        query = torch.cat(query_parts, -1)
        output = query.new_empty(*query.shape[:2], self.latent_size)
        for bucket in attn_metadata.buckets(kv_cache.shape[1], self.window):
            key = kv_cache[bucket.blocks, bucket.offsets].unsqueeze(2)
            value = key[..., : self.latent_size]
            queries = query[bucket.tokens]
            output[bucket.tokens] = attend(queries, key, value, bucket.visible, self.scale)
        return output, None


class LatentBackend(PagedBackend):
    @staticmethod
    def get_name():
        return "TORCH_PAGED_MLA"

    @staticmethod
    def get_impl_cls():
        return LatentAttention

    @staticmethod
    def get_builder_cls():
        return LatentBatchBuilder

    @classmethod
    def is_mla(cls):
        return True
