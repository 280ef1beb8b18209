"""What one pool stores, another reads, whatever the layouts and ranks. Pools start as noise."""

import checkpoints
import pools
import pytest
import torch
from checkpoints import HEADS, LAYERS
from rig import make_keys
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPoolMXFP8
from sglang.srt.mem_cache.pool_host import mha_mxfp8

import kvferry

FROM, TO = [7, 2, 30, 11, 3], [4, 19, 0, 31, 8]
KEYS = make_keys(len(FROM))
ALL = [True] * len(FROM)
MLA_LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
MHA_LAYOUTS = [*MLA_LAYOUTS, "page_head"]


def assert_loads(reader, keys, entries):
    """Also checks that no other byte of the pool changes."""
    expected = reader.entries()
    expected[TO] = entries
    assert reader.backend.batch_exists(keys) == len(keys)
    assert reader.load(keys, TO) == ALL
    assert torch.equal(reader.entries(), expected)


@pytest.mark.parametrize(
    ("pool", "layouts", "dtype"),
    [
        (pools.mha(), MHA_LAYOUTS, torch.bfloat16),
        (pools.mha(dtype=torch.float8_e4m3fn), MHA_LAYOUTS, torch.float8_e4m3fn),
        (pools.mha(page_tokens=1), MHA_LAYOUTS, torch.bfloat16),
        (pools.mha(v_head_dim=8), ["page_first", "page_first_direct"], torch.bfloat16),
        (pools.mla(), MLA_LAYOUTS, torch.bfloat16),
        (pools.mla(dtype=torch.float8_e5m2), MLA_LAYOUTS, torch.float8_e5m2),
    ],
    ids=["mha", "mha-fp8", "one-token-pages", "narrow-v", "mla", "mla-fp8"],
)
def test_every_layout_reads_every_other(make_rank, pool, layouts, dtype):
    ranks = [make_rank(pool, layout=layout, kv_dtype=dtype) for layout in layouts]
    assert [rank.pool.layout for rank in ranks] == layouts
    for seed, writer in enumerate(ranks):
        keys = make_keys(len(FROM), seed)
        assert writer.backend.batch_exists(keys) == 0
        assert writer.store(keys, FROM) == ALL
        for reader in ranks:
            assert_loads(reader, keys, writer.entries()[FROM])


def make_ranks(make_rank, tp_size, pp_size, **changes):
    """Each rank with the layers and heads that it holds."""
    for stage in range(pp_size):
        layers = range(stage * LAYERS // pp_size, (stage + 1) * LAYERS // pp_size)
        for rank in range(tp_size):
            first, count = rank * HEADS // tp_size, max(HEADS // tp_size, 1)
            pool = pools.mha(layers=layers, head_num=count)
            made = make_rank(pool, tp=(rank, tp_size), pp=(stage, pp_size), **changes)
            yield made, slice(layers.start, layers.stop), slice(first, first + count)


def test_other_parallel_sizes_read_what_all_ranks_have_stored(make_rank):
    whole = make_rank().entries()[FROM]
    for writer, layers, heads in make_ranks(make_rank, tp_size=2, pp_size=2):
        assert writer.backend.batch_exists(KEYS) == 0
        assert writer.store(KEYS, FROM) == ALL
        whole[:, layers, :, heads] = writer.entries()[FROM]
    for tp_size, pp_size in [(1, 1), (8, 1), (1, 4)]:
        for reader, layers, heads in make_ranks(make_rank, tp_size, pp_size, layout="page_head"):
            assert_loads(reader, KEYS, whole[:, layers, :, heads])


def test_a_replicated_head_is_stored_once(make_rank, client):
    ranks = [rank for rank, _, _ in make_ranks(make_rank, tp_size=8, pp_size=1)]
    for rank in ranks:
        assert rank.store(KEYS, FROM) == ALL
    assert client.stat()["shards"] == len(KEYS) * HEADS
    assert_loads(make_rank(), KEYS, torch.cat([rank.entries()[FROM] for rank in ranks[::2]], dim=3))


def assert_each_rank_gets_its_own(make_rank, pool, tp_size, **changes):
    ranks = [make_rank(pool, tp=(rank, tp_size), **changes) for rank in range(tp_size)]
    for rank in ranks:
        assert rank.store(KEYS, FROM) == ALL
    for rank in ranks:
        assert_loads(rank, KEYS, rank.entries()[FROM])


def test_sliding_layers_with_more_heads_in_the_same_pool_are_no_replicas(make_rank, tmp_path):
    model = checkpoints.save(tmp_path, swa_num_key_value_heads=2 * HEADS)
    assert_each_rank_gets_its_own(make_rank, pools.mha(head_num=1), tp_size=8, model_path=model)


def test_a_drafts_layers_in_the_same_pool_are_no_replicas(make_rank):
    assert_each_rank_gets_its_own(make_rank, pools.mha(head_num=1, draft_layers=1), tp_size=8)


def test_mla_from_one_rank_serves_all_at_any_size(make_rank, client):
    writer = make_rank(pools.mla(), tp=(0, 2))
    assert writer.store(KEYS, FROM) == ALL
    assert client.stat()["shards"] == len(KEYS)
    assert_loads(make_rank(pools.mla(), tp=(3, 4)), KEYS, writer.entries()[FROM])


def test_mla_that_differs_by_rank_is_kept_by_rank(make_rank):
    config = {"rank_replicated": False}
    assert_each_rank_gets_its_own(make_rank, pools.mla(), tp_size=2, config=config)


def test_stages_that_number_their_own_layers_stay_apart(make_rank):
    stages = [make_rank(pools.mha(layers=range(1)), pp=(stage, 2)) for stage in (0, 1)]
    for stage in stages:
        assert stage.backend.batch_exists(KEYS) == 0
        assert stage.store(KEYS, FROM) == ALL
        assert_loads(stage, KEYS, stage.entries()[FROM])


def test_ranks_on_several_nodes_do_not_wait_for_each_other(make_rank):
    for rank, _, _ in make_ranks(make_rank, tp_size=2, pp_size=2, later={"nnodes": 4}):
        assert rank.backend.requires_rank_local_backup
        assert rank.backend.batch_exists(KEYS) == 0
        assert rank.store(KEYS, FROM) == ALL
        assert_loads(rank, KEYS, rank.entries()[FROM])


@pytest.mark.parametrize("layout", MLA_LAYOUTS)
def test_pages_in_a_kernels_own_order_serve_only_their_like(make_rank, layout):
    pool = pools.mha(kv_cache_layout="hnd")
    writer, reader = make_rank(pool, layout=layout), make_rank(pool, layout=layout)
    assert writer.pool.storage_format_tag == "hnd"
    assert writer.store(KEYS, FROM) == ALL
    assert_loads(reader, KEYS, writer.entries()[FROM])
    assert make_rank(layout=layout).backend.batch_exists(KEYS) == 0
    other_layout = MLA_LAYOUTS[MLA_LAYOUTS.index(layout) - 1]
    assert make_rank(pool, layout=other_layout).backend.batch_exists(KEYS) == 0


def test_block_scales_travel_with_their_pages(make_rank, monkeypatch):
    # This pool insists on a CUDA kernel for its copies from the device, and the test makes none.
    monkeypatch.setattr(mha_mxfp8, "can_use_write_back_jit_kernel", lambda element_size: True)
    always = property(lambda pool: True, lambda pool, value: None)
    kind = mha_mxfp8.MHATokenToKVPoolMXFP8Host
    monkeypatch.setattr(kind, "can_use_write_back_jit", always, raising=False)
    dtype = torch.float8_e4m3fn
    pool = pools.mha(kind=MHATokenToKVPoolMXFP8, dtype=dtype, head_dim=128, page_tokens=128)
    writer, reader = (make_rank(pool, kv_dtype=dtype) for _ in "wr")
    assert writer.store(KEYS, FROM) == ALL
    assert_loads(reader, KEYS, writer.entries()[FROM])
    for scales in ("k_scale_host", "v_scale_host"):
        stored, loaded = (getattr(rank.pool, scales).view(torch.uint8) for rank in (writer, reader))
        assert torch.equal(loaded[TO], stored[FROM])


def test_a_pool_whose_pages_cannot_be_found_is_refused_by_name(make_rank):
    with pytest.raises(kvferry.UnsupportedError, match=r"'indexer' pool \(DSAIndexerPoolHost\)"):
        make_rank(pools.mla(), pools.indexer("layer_first"))
    with pytest.raises(kvferry.UnsupportedError, match="lower --page-size to 256"):
        make_rank(pools.mha(page_tokens=512, pages=2))


def test_a_changed_layout_is_never_read_by_the_old_strides(make_rank):
    def build():
        name, pool = pools.mha()()
        pool.kv_buffer = pool.kv_buffer[:, : pool.size // 2].clone()
        return name, pool

    with pytest.raises(kvferry.UnsupportedError, match="outside its buffers"):
        make_rank(build)


@pytest.mark.parametrize(
    ("changes", "flag"),
    [
        ({"config": {"attn_cp_size": 2}}, "--attn-cp-size"),
        ({"later": {"enable_kv_cache_sharding": True}}, "--enable-kv-cache-sharding"),
    ],
)
def test_pages_dealt_out_among_ranks_are_refused(make_rank, changes, flag):
    with pytest.raises(kvferry.UnsupportedError, match=flag):
        make_rank(**changes)
