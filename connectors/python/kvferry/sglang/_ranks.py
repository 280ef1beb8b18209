"""Which heads and layers of a pool this rank has, among those that its node's store will get."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.runtime_context import process_model_config

from kvferry._errors import UnsupportedError
from kvferry._layout import rank_heads
from kvferry.sglang._layouts import PoolLayout
from kvferry.sglang._model import setting


@dataclass(frozen=True)
class Share:
    """This rank's part of a namespace. A key hits once all parts have been stored."""

    first_head: int
    head_count: int  #: of all ranks
    first_layer: int
    layer_count: int  #: of all ranks
    place: dict[str, Any]  #: joins the identity where ranks have namespaces of their own


def check_parallelism(config: HiCacheStorageConfig) -> None:
    """These deal out a page's tokens, or whole pages, so that a key has no fixed owners."""
    for flag, is_on in [
        ("--attn-cp-size", config.attn_cp_size > 1),
        ("--dcp-size", config.dcp_size > 1),
        ("--enable-kv-cache-sharding", setting("enable_kv_cache_sharding")),
        ("--enable-dsa-cache-layer-split", setting("enable_dsa_cache_layer_split")),
    ]:
        if is_on:
            raise UnsupportedError(f"kvferry does not support SGLang's {flag}")


def spans_nodes() -> bool:
    """Then no store sees all ranks, so each rank must stand alone and store even replicas."""
    return int(setting("nnodes")) > 1


def _distinct_heads(name: str, pool: Any) -> int:
    """How many heads differ in some layer of the pool; 0 where the model's config does not say."""
    has_draft_layers = pool.layer_num != pool.target_layer_num
    if has_draft_layers or name not in (PoolName.KV, PoolName.SWA):
        return 0
    model = process_model_config()
    full, sliding = int(model.get_total_num_kv_heads()), int(model.get_swa_num_kv_heads(1))
    if name == PoolName.SWA:
        return sliding
    # Unless SGLang has split the layers by kind, both kinds are in this pool.
    return full if model.full_attention_layer_ids else math.lcm(full, sliding)


def _heads(
    name: str, pool: Any, layout: PoolLayout, config: HiCacheStorageConfig
) -> tuple[int, int, dict[str, Any]]:
    own = layout.head_count
    is_mha = isinstance(pool, MHATokenToKVPoolHost)
    # Beside MLA's replicated KV, state and an MHA draft's KV still differ by rank.
    if config.is_rank_replicated and not is_mha and name != PoolName.MAMBA:
        return 0, own, {}
    if spans_nodes():
        return 0, own, {"tp": [config.tp_rank, config.tp_size]}
    if is_mha and layout.opaque is None and own == 1:
        total = _distinct_heads(name, pool)
        if total > 0 and config.tp_size % total == 0:
            return rank_heads(total, config.tp_size, config.tp_rank).start, total, {}
    return own * config.tp_rank, own * config.tp_size, {}


def _layers(
    name: str, pool: Any, layout: PoolLayout, config: HiCacheStorageConfig
) -> tuple[int, int, dict[str, Any]]:
    own = len(layout.layers)
    if config.pp_size == 1:
        return 0, own, {}
    model = process_model_config()
    total = model.num_hidden_layers
    start, end = get_pp_indices(total, config.pp_rank, config.pp_size)
    claimed = [getattr(pool, "start_layer", None), getattr(pool, "end_layer", None)]
    # Other pools number their layers within the stage.
    is_plain = name == PoolName.KV and layout.opaque is None and not model.is_hybrid_swa
    is_plain &= model.num_attention_layers == total and not setting("speculative_algorithm")
    if is_plain and claimed == [start, end] and own == end - start and not spans_nodes():
        return start, total, {}
    return 0, own, {"pp": [config.pp_rank, config.pp_size, start, end, *claimed]}


def find_share(name: str, pool: Any, layout: PoolLayout, config: HiCacheStorageConfig) -> Share:
    first_head, head_count, tp_place = _heads(name, pool, layout, config)
    first_layer, layer_count, pp_place = _layers(name, pool, layout, config)
    return Share(first_head, head_count, first_layer, layer_count, tp_place | pp_place)
