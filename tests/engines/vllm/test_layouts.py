"""The table of GPU layouts that the worker is tested on is what vLLM's own code allocates."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    DS_MLA_STATE_CONTENT_BYTES,
    AttentionSpec,
    KVCacheGroup,
    KVCacheLayout,
    MLAAttentionSpec,
    get_kv_quant_mode,
)
from vllm.v1.worker.utils import allocate_kv_cache, select_common_block_size

import vllm_layouts
from kvferry.vllm._specs import _model_heads, layer_caches

FIELDS = ("name", "block_count", "block_tokens", "backend", "dtype", "model_heads")


def make_spec(row, backend):
    common = {
        "block_size": row.block_tokens,
        "dtype": torch.bfloat16 if row.dtype == "bfloat16" else torch.uint8,
        "kv_quant_mode": get_kv_quant_mode(row.dtype),
    }
    if not backend.is_mla():
        return backend.customize_spec(AttentionSpec(num_kv_heads=8, head_size=128, **common))
    content = DS_MLA_STATE_CONTENT_BYTES.get(row.dtype)
    spec = MLAAttentionSpec(num_kv_heads=1, head_size=576, state_content_bytes=content, **common)
    return backend.customize_spec(spec)


@pytest.mark.parametrize("row", vllm_layouts.ALLOCATIONS, ids=lambda row: "-".join(row[:3]))
def test_a_row_has_the_shape_and_strides_that_vllm_allocates(row):
    backend = AttentionBackendEnum[row.backend].get_class()
    layout = KVCacheLayout[row.axes]
    assert layout in (backend.supported_kv_cache_layouts() or KVCacheLayout)
    expected = vllm_layouts.allocate(row, "cpu")
    module = SimpleNamespace(get_attn_backend=lambda: backend)
    config = SimpleNamespace(
        attention_config=SimpleNamespace(hisparse_config=None),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: layout,
            prefix_cache_retention_interval=None,
            cache_dtype=row.dtype,
        ),
        compilation_config=SimpleNamespace(
            static_forward_context={cache.name: module for cache in expected}
        ),
        model_config=None,
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
    )
    layer = FullAttentionManager.layer_config(make_spec(row, backend))
    group = KVCacheGroup.from_layers({cache.name: layer for cache in expected})
    cache_config = get_kv_cache_config_from_groups(config, [group], vllm_layouts.BLOCKS)
    kernel_tokens = select_common_block_size(row.block_tokens, [backend])
    tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout, [kernel_tokens])

    for found, wanted in zip(layer_caches(config, cache_config, tensors), expected, strict=True):
        tensor = found.tensor.view(torch.uint8)
        assert (tensor.shape, tensor.stride()) == (wanted.tensor.shape, wanted.tensor.stride())
        assert tensor.storage_offset() == wanted.tensor.storage_offset()
        assert found.plain_entry_bytes == wanted.plain_entry_bytes
        assert [getattr(found, name) for name in FIELDS] == [
            getattr(wanted, name) for name in FIELDS
        ]


@pytest.mark.parametrize(
    ("model_type", "drafts", "heads"), [("llama", 0, 4), ("llama", 3, 8), ("mimo_v2", 0, 8)]
)
def test_a_lone_head_is_a_replica_only_where_all_layers_have_the_configs(model_type, drafts, heads):
    model = SimpleNamespace(
        hf_text_config=SimpleNamespace(model_type=model_type),
        get_total_num_kv_heads=lambda: 4,
        model_class_overrides={},
        trust_remote_code=False,
    )
    ranks = SimpleNamespace(tensor_parallel_size=8)
    config = SimpleNamespace(model_config=model, parallel_config=ranks, num_lookahead_tokens=drafts)
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=128, dtype=torch.bfloat16)
    assert _model_heads(config, spec) == heads
