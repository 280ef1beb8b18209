"""The pools beside the KV: windows, state, indexers and drafts."""

import random

import checkpoints
import pools
import pytest
import torch
from rig import make_keys
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer

FROM, TO = [7, 2, 30], [4, 19, 0]


def trailing(name, pages):
    return PoolTransfer(name, keys=["?"] * pages, hit_policy=PoolHitPolicy.TRAILING_PAGES)


@pytest.mark.parametrize(
    ("anchor", "pool"),
    [
        (pools.mha(), pools.mha("swa", head_num=2)),
        (pools.mha(), pools.mamba()),
        (pools.mha(), pools.mamba(temporal_width=0)),
        (pools.mla(), pools.indexer()),
        (pools.logical(), pools.deepseek_v4("deepseek_v4_c4", 600_000, "page_first")),
        (pools.logical(), pools.deepseek_v4("deepseek_v4_c4_state", 70_001, "layer_first")),
    ],
    ids=["swa", "mamba", "conv-only", "indexer", "large-pages", "odd-pages"],
)
def test_an_extra_pool_gets_its_pages_back_and_no_others(make_rank, anchor, pool):
    keys = make_keys(len(FROM))
    writer, reader = make_rank(anchor, pool), make_rank(anchor, pool)
    name = list(writer.pools)[1]
    assert writer.store(keys) == [True] * 3
    assert reader.load(keys, TO, name) == [False] * 3
    assert writer.store(keys, FROM, name) == [True] * 3

    expected = reader.page_bytes(range(pools.PAGES), name)
    expected[TO] = writer.page_bytes(FROM, name)
    assert reader.load(keys, TO, name) == [True] * 3
    assert torch.equal(reader.page_bytes(range(pools.PAGES), name), expected)


def test_hits_are_those_of_sglangs_own_file_backend(make_rank, folder, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(folder / "files"))
    builders = [pools.mla(), pools.mla("swa"), pools.mamba(temporal_width=1), pools.indexer()]
    ours, theirs = make_rank(*builders), make_rank(*builders, backend="file")
    choices = random.Random(1)
    answers = set()
    for seed in range(40):
        keys = make_keys(12, seed)
        for name, chance in {"kv": 0.97, "indexer": 0.97, "swa": 0.75, "mamba": 0.5}.items():
            for key in (key for key in keys if choices.random() < chance):
                for rank in (ours, theirs):
                    transfer = PoolTransfer(name, rank.indices([0], name), keys=[key])
                    assert rank.backend.batch_set_v2([transfer]) == {name: [True]}
        window = trailing("swa", choices.randint(1, 5))
        for transfers in (
            [window],
            [trailing("mamba", 1)],
            [PoolTransfer("indexer")],
            [window, trailing("mamba", 1), PoolTransfer("indexer")],
            [PoolTransfer("swa"), trailing("mamba", 2)],
        ):
            found, wanted = (r.backend.batch_exists_v2(keys, transfers) for r in (ours, theirs))
            assert found.kv_hit_pages == wanted.kv_hit_pages
            assert found.extra_pool_hit_pages.get("kv") == wanted.extra_pool_hit_pages.get("kv")
            assert found.restorable_prefix_pages[-1:] == wanted.restorable_prefix_pages[-1:]
            assert set(found.restorable_prefix_pages) <= set(wanted.restorable_prefix_pages)
            answers.add(found.kv_hit_pages)
    assert answers == set(range(13))


@pytest.mark.parametrize("pool", [pools.mamba(), pools.mha("draft", head_num=1)])
def test_beside_mla_each_rank_keeps_its_own_state_and_draft(make_rank, pool):
    keys = make_keys(1)
    ranks = [make_rank(pools.mla(), pool, tp=(rank, 2)) for rank in (0, 1)]
    name = list(ranks[0].pools)[1]
    assert ranks[0].store(keys) == [True]
    for rank in ranks:
        assert rank.backend.batch_exists_v2(keys, [trailing(name, 1)]).kv_hit_pages == 0
        assert rank.store(keys, [3], name) == [True]
    for rank in ranks:
        assert rank.backend.batch_exists_v2(keys, [trailing(name, 1)]).kv_hit_pages == 1
        assert rank.load(keys, [5], name) == [True]
        assert torch.equal(rank.page_bytes([5], name), rank.page_bytes([3], name))


def test_pools_split_by_kind_each_find_replicas_by_their_own_head_count(
    make_rank, client, tmp_path
):
    kinds = ["sliding_attention", "full_attention"] * 2
    shape = {"num_key_value_heads": 1, "swa_num_key_value_heads": 2, "sliding_window": 40}
    model = checkpoints.save(tmp_path, "olmo3", layer_types=kinds, **shape)
    builders = [pools.mha(head_num=1), pools.mha("swa", head_num=1)]
    ranks = [make_rank(*builders, model_path=model, tp=(rank, 4)) for rank in range(4)]
    keys = make_keys(1)
    for name, writers in {"kv": [0, 0, 0, 0], "swa": [0, 0, 2, 2]}.items():
        for rank in ranks:
            assert rank.store(keys, name=name) == [True]
        for rank, writer in zip(ranks, writers, strict=True):
            assert rank.load(keys, [1], name) == [True]
            assert torch.equal(rank.page_bytes([1], name), ranks[writer].page_bytes([0], name))
    assert client.stat()["shards"] == 3


def test_one_call_moves_several_pools_and_each_fails_alone(make_rank):
    keys = make_keys(2)
    rank = make_rank(pools.mha(), pools.mha("swa"), pools.mamba())
    assert rank.store(keys, name="swa") == [True, True]
    transfers = [
        PoolTransfer("mamba", rank.indices([9], "mamba"), keys=keys[1:]),
        PoolTransfer("swa", rank.indices([8], "swa"), keys=keys[:1]),
        PoolTransfer("swa", rank.indices([9], "swa"), keys=keys[1:]),
    ]
    assert rank.backend.batch_get_v2(transfers) == {"mamba": [False], "swa": [True, True]}
    assert torch.equal(rank.page_bytes([8, 9], "swa"), rank.page_bytes([0, 1], "swa"))
