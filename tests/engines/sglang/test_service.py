"""Options, eviction, metrics, and faults, none of which may raise once the backend has started."""

import tempfile

import pools
import pytest
import torch
from rig import make_keys
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.observability.metrics_collector import StorageMetrics

import kvferry
from support import eventually

KEYS = make_keys(4)
ALL, NONE = [True] * 4, [False] * 4


def assert_only_misses(rank):
    assert rank.backend.batch_exists(KEYS) == 0
    assert rank.backend.batch_exists_v2(KEYS, [PoolTransfer("kv")]).kv_hit_pages == 0
    assert rank.load(KEYS) == rank.store(make_keys(4, seed=1)) == NONE


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sokcet": "x"}, "no option 'sokcet'"),
        ({"ram": "1GiB"}, '"embed": true'),
        ({"timeout_ms": "5"}, "whole number"),
        ({"timeout_ms": 60_000}, "at most 50000"),
        ({"chunk_tokens": 64}, "--page-size"),
        ({"max_recomputes": 2}, "'max_recomputes' does not apply to SGLang"),
        ({"interface_v1": 0}, "zero-copy"),
    ],
)
def test_a_wrong_option_is_refused_by_name(make_rank, options, cause):
    with pytest.raises(kvferry.InvalidError, match=cause):
        make_rank(options=options)


def test_with_no_socket_the_ranks_share_one_embedded_store(make_rank, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    options = {"socket": None, "ram": "16MiB", "disk": folder / "own", "disk_size": "16MiB"}
    first, second = (make_rank(pools.mha(head_num=2), tp=(n, 2), options=options) for n in (0, 1))
    assert first.store(KEYS) == second.store(KEYS) == ALL
    assert first.backend.batch_exists(KEYS) == 4
    first.backend.close()
    eventually(lambda: second.backend.batch_exists(KEYS) == 4)
    assert second.load(KEYS, range(4, 8)) == ALL
    assert torch.equal(second.page_bytes(range(4, 8)), second.page_bytes(range(4)))


def test_a_prefix_stored_in_pieces_is_evicted_from_its_end(make_rank, folder):
    rank = make_rank(options={"socket": str(folder / "small"), "embed": True, "ram": "1MiB"})
    keys = make_keys(12)
    for first in range(0, 12, 2):
        assert rank.store(keys[first : first + 2], before=keys[:first]) == [True, True]
    lengths = []
    for seed in range(1, 60):
        assert rank.store(make_keys(1, seed)) == [True]
        lengths.append(rank.backend.batch_exists(keys))
    assert sorted(set(lengths)) == list(range(13))


def test_a_missing_page_ends_the_hit_and_the_load(make_rank):
    rank = make_rank()
    keys = make_keys(40)
    assert rank.store(keys[:35] + keys[36:], [0] * 39) == [True] * 39
    assert rank.backend.batch_exists(keys) == 35
    assert [rank.backend.exists(key) for key in keys[34:37]] == [True, False, True]

    reader = make_rank(pools.mha(pages=40))
    arrived = reader.load(keys)
    count = arrived.index(False)
    assert 0 < count <= 35
    assert not any(arrived[count:])
    assert torch.equal(reader.page_bytes(range(count)), rank.page_bytes([0] * count))


def test_damage_fails_one_load_and_is_then_a_miss(make_rank, store, client):
    rank = make_rank()
    assert rank.store(KEYS) == ALL
    store.stop()
    store.damage(rank.entries()[2, 1, 3, 0].numpy().tobytes())
    store.start()
    eventually(lambda: rank.backend.batch_exists(KEYS) == 4)
    assert rank.load(KEYS, range(4, 8)) == [True, True, False, False]
    assert torch.equal(rank.page_bytes([4, 5]), rank.page_bytes([0, 1]))
    eventually(lambda: rank.backend.batch_exists(KEYS) == 2)


def test_a_store_that_is_absent_or_killed_is_a_miss_until_it_is_back(make_rank, store, caplog):
    store.stop()
    rank = make_rank()
    for _ in range(2):
        assert_only_misses(rank)
        store.start()
        eventually(lambda: rank.store(KEYS) == ALL)
        assert rank.load(KEYS) == ALL
        store.kill()
    store.start()
    assert caplog.text.count("'unavailable'") == 1


def test_a_frozen_store_is_a_miss_by_the_deadline(make_rank, store):
    rank = make_rank(options={"timeout_ms": 200})
    eventually(lambda: rank.store(KEYS) == ALL)
    with store.frozen():
        eventually(lambda: rank.backend.batch_exists(KEYS) == 0)
        assert_only_misses(rank)
    eventually(lambda: rank.load(KEYS) == ALL)


def test_a_load_that_timed_out_writes_nothing_once_the_store_answers(make_rank, store):
    rank = make_rank(options={"timeout_ms": 200})
    eventually(lambda: rank.store(KEYS) == ALL)
    before = rank.page_bytes(range(4, 8))
    with store.frozen():
        assert rank.load(KEYS, range(4, 8)) == NONE
    eventually(lambda: rank.load(KEYS, range(8, 12)) == ALL)
    assert torch.equal(rank.page_bytes(range(4, 8)), before)


def test_a_clear_that_the_store_missed_is_made_up_for_before_any_hit(make_rank, store):
    rank, witness = make_rank(), make_rank()
    assert rank.store(KEYS) == ALL
    store.stop()
    rank.backend.clear()
    store.start()
    eventually(lambda: witness.backend.batch_exists(KEYS) == 4)

    def is_purged():
        assert rank.backend.batch_exists(KEYS) == 0
        return witness.backend.batch_exists(KEYS) == 0

    eventually(is_purged)
    assert rank.store(KEYS) == ALL


def test_a_lookup_keeps_its_own_deadline_while_a_clear_is_owed(make_rank, store, monkeypatch):
    rank = make_rank(options={"timeout_ms": 4000})
    assert rank.store(KEYS) == ALL
    purge, deadlines_ms = kvferry.Client.purge, []

    def note_deadline(client, **arguments):
        deadlines_ms.append(arguments["timeout_ms"])
        return purge(client, **arguments)

    with store.frozen():
        rank.backend.clear()
        monkeypatch.setattr(kvferry.Client, "purge", note_deadline)
        assert rank.backend.batch_exists(KEYS) == 0
    assert deadlines_ms == [1000]
    eventually(lambda: rank.store(KEYS) == ALL)


def test_wrong_calls_are_misses_that_touch_no_page(make_rank):
    rank = make_rank()
    backend, indices = rank.backend, rank.indices(range(4, 8))
    assert rank.store(KEYS) == ALL
    before = rank.entries()
    for wrong in (indices[1:], indices + 1, indices.flip(0), indices + 10**6, indices - 80, None):
        assert backend.batch_get_v1(KEYS, wrong) == backend.batch_set_v1(KEYS, wrong) == NONE
    for keys in (["z" * 64] * 4, [key[:32] for key in KEYS], KEYS[:1] * 4, [None] * 4):
        assert backend.batch_exists(keys) == 0
        assert backend.batch_get_v1(keys, indices) == NONE
    assert backend.batch_get_v2([PoolTransfer("swa", indices, keys=KEYS)]) == {"swa": NONE}
    blocks = PoolTransfer("kv", hit_policy=PoolHitPolicy.BLOCK_GROUPS)
    assert backend.batch_exists_v2(KEYS, [blocks]).kv_hit_pages == 0
    assert backend.batch_get(KEYS) == [None] * 4
    assert backend.batch_get_v1([], indices[:0]) == []
    assert torch.equal(rank.entries(), before)
    assert rank.load(KEYS) == ALL

    backend.close()
    backend.clear()
    assert_only_misses(rank)


def test_sglangs_metrics_get_each_transfer_once(make_rank):
    rank = make_rank()
    rank.store(KEYS[:3])
    rank.load(KEYS[:2])
    rank.load(KEYS[3:])
    metrics = rank.backend.get_stats()
    assert (metrics.backup_pgs, metrics.prefetch_pgs) == ([3], [2])
    assert len(metrics.backup_bandwidth) == len(metrics.prefetch_bandwidth) == 1
    assert rank.backend.get_stats() == StorageMetrics()
