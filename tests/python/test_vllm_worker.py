"""The worker's half of the vLLM connector, on the layouts of vLLM's GPU backends."""

import contextlib
import dataclasses
import itertools
import json
import random
from array import array

import pytest
import torch

import kvferry
from kvferry._engines import Options
from kvferry.vllm._layout import RankLayout
from kvferry.vllm._messages import Identity, Job, Step, Table, Traits
from kvferry.vllm._weights import WeightLog
from kvferry.vllm._worker import Worker
from support import eventually, run_python
from vllm_layouts import ALLOCATIONS, BLOCKS, LAYERS, allocate

TOKENS = 384
OK = kvferry.Status.OK


class Rank:
    """A worker whose pages hold one request, in shuffled blocks."""

    def __init__(self, store, caches, rank=0, rank_count=1):
        self.caches = caches
        layout = RankLayout(caches, rank, rank_count)
        self.weights = WeightLog()
        self.worker = Worker(Options(str(store.socket)), layout, 0, self.weights)
        self.blocks = random.Random(rank).sample(range(1, BLOCKS), BLOCKS - 1)
        first = layout.reports[0]
        arguments = {
            "fingerprint": bytes(range(32)),
            "config": {},
            "dtype": first.dtype,
            "layers": [report.spec for report in layout.reports],
            "opaque_layout": first.opaque_form,
            "opaque_block_tokens": first.opaque_form and first.block_tokens,
        }
        self.worker.begin_step(Step(1, Identity(arguments, (0,))))
        self._numbers = itertools.count(2)

    def close(self):
        self.worker.close()

    def write(self, kv, tensors=None):
        """`kv` is shaped (layers, tokens, heads, bytes). This is how vLLM's kernels find a slot."""
        size, kernel_size = self.caches[0].block_tokens, self.caches[0].tensor.shape[2]
        tokens = torch.arange(kv.shape[1])
        slots = (torch.tensor(self.blocks)[tokens // size] * size + tokens % size).to(kv.device)
        for tensor, layer in zip(tensors or [c.tensor for c in self.caches], kv, strict=True):
            tensor[slots // kernel_size, :, slots % kernel_size] = layer

    def start(self, direction, sequence=0, traits=None):
        number = next(self._numbers)
        tokens = array("I", range(TOKENS))
        job = Job(number, sequence, traits or Traits(), tokens, 0, TOKENS, [Table(0, self.blocks)])
        if direction == "load":
            job.stored_tokens, job.request_id = TOKENS, "request"
        self.worker.begin_step(Step(number, jobs=[job], ended_sequences=[sequence]))

    def finish(self):
        self.worker.drain()
        self.ended = self.worker.poll(set())
        (outcome,) = self.worker.take_report().outcomes
        return outcome.status

    def run(self, direction, **options):
        self.start(direction, **options)
        return self.finish()

    def loads_exactly(self, kv):
        """Every other byte of the pages must stay as it was."""
        expected = [cache.tensor.clone() for cache in self.caches]
        self.write(kv, expected)
        assert self.run("load") is OK
        assert (self.ended.requests, self.ended.failed) == ({"request"}, [])
        return all(c.tensor.equal(each) for c, each in zip(self.caches, expected, strict=True))


@pytest.fixture
def make_rank(store):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Rank(store, *arguments)))


def make_kv(allocation, device):
    shape = (LAYERS, TOKENS, allocation.shape[1], allocation.shape[3])
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("written", ALLOCATIONS, ids=lambda row: "-".join(row[:3]))
def test_every_layout_of_one_model_reads_what_any_other_stored(make_rank, device, written):
    kv = make_kv(written, device)
    writer = make_rank(allocate(written, device))
    writer.write(kv)
    assert writer.run("store") is OK
    for read in ALLOCATIONS:
        if read.dtype == written.dtype and read.shape[1] == written.shape[1]:
            assert make_rank(allocate(read, device)).loads_exactly(kv)


def test_ranks_store_their_own_heads_and_replicas_take_turns(make_rank, store, device):
    allocation = ALLOCATIONS[0]
    kv = make_kv(allocation, device)[:, :, :2]

    def rank_with_heads(count, *place):
        caches = allocate(allocation, device)
        changes = [{"tensor": cache.tensor[:, :count], "model_heads": 2} for cache in caches]
        return make_rank(
            [dataclasses.replace(c, **x) for c, x in zip(caches, changes, strict=True)], *place
        )

    shard_counts = []
    for rank in range(4):
        writer = rank_with_heads(1, rank, 4)
        writer.write(kv[:, :, rank // 2, None])
        assert writer.run("store", sequence=1) is OK
        shard_counts.append(store.stat()["shards"])
    assert shard_counts == [0, 2, 2, 4]
    assert rank_with_heads(2).loads_exactly(kv)


def test_a_load_may_follow_a_store_of_its_request_in_one_step(make_rank):
    rank = make_rank(allocate(ALLOCATIONS[0], "cpu"))
    assert rank.run("store") is OK
    tables = [Table(0, rank.blocks)]
    store = Job(10, 1, Traits(), array("I", range(256)), 0, 256, tables)
    rest = array("I", range(256, TOKENS))
    load = Job(11, 1, Traits(), rest, 256, TOKENS, tables, TOKENS, "request", earlier_tokens=256)
    rank.worker.begin_step(Step(10, jobs=[store, load]))
    rank.worker.drain()
    rank.worker.poll(set())
    assert [each.status for each in rank.worker.take_report().outcomes] == [OK, OK]


def test_a_failed_load_is_reported_with_its_end(make_rank, device):
    rank = make_rank(allocate(ALLOCATIONS[0], device))
    assert rank.run("load") is kvferry.Status.MISS
    assert rank.ended.requests == {"request"}
    assert [sound_tokens for _, sound_tokens in rank.ended.failed] == [0]


def test_a_transfer_that_has_ended_is_not_reported_while_a_copy_may_go_on(make_rank, monkeypatch):
    rank = make_rank(allocate(ALLOCATIONS[0], "cpu"))
    rank.start("load")
    rank.worker.drain()
    with monkeypatch.context() as patch:
        patch.setattr(kvferry.Op, "released", False)
        assert not rank.worker.poll({"request"}).requests
        assert rank.worker.take_report() is None
    assert rank.worker.poll(set()).requests == {"request"}


def test_nothing_moves_under_the_keys_of_other_weights_or_another_adapter(make_rank, store):
    rank = make_rank(allocate(ALLOCATIONS[0], "cpu"))
    rank.weights.note_adapter((1, "/adapter"), b"loaded")
    named = Traits(adapter=b"on disk now", adapter_source=(1, "/adapter"))
    assert rank.run("store", traits=named) is kvferry.Status.CANCELLED
    rank.weights.note_change()
    assert rank.run("store") is kvferry.Status.CANCELLED
    assert store.stat()["chunks"] == 0


@pytest.mark.parametrize(
    "change",
    [lambda t: t[None], lambda t: t[:, :, :24], lambda t: t.transpose(2, 3), lambda t: t[1:]],
    ids=["five axes", "compressed tokens", "scattered content", "too few blocks"],
)
def test_a_tensor_that_is_not_what_the_spec_says_is_refused(change):
    cache = allocate(ALLOCATIONS[0], "cpu")[0]
    with pytest.raises(kvferry.UnsupportedError, match="does not understand the cache of model"):
        RankLayout([dataclasses.replace(cache, tensor=change(cache.tensor))], 0, 1)


@pytest.mark.parametrize(
    "change", [{"backend": "NEW"}, {"plain_entry_bytes": 256}, {"model_heads": 6}], ids=str
)
def test_pages_that_are_not_proven_plain_are_opaque(change):
    cache = dataclasses.replace(allocate(ALLOCATIONS[0], "cpu")[0], model_heads=16)
    assert RankLayout([cache], 1, 2).reports[0].opaque_form is None
    assert "TP 2" in RankLayout([dataclasses.replace(cache, **change)], 1, 2).reports[0].opaque_form


def test_transfers_follow_the_cuda_stream_and_leave_graphs_alone(make_rank):
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    kv = make_kv(ALLOCATIONS[0], "cuda")
    writer, reader = (make_rank(allocate(ALLOCATIONS[0], "cuda")) for _ in range(2))
    images = [cache.tensor.clone() for cache in writer.caches]
    writer.write(kv, images)
    step = torch.cuda.CUDAGraph()
    with torch.cuda.graph(step):
        torch.cuda._sleep(500_000_000)
        for cache, image in zip(writer.caches, images, strict=True):
            cache.tensor.copy_(image)
    step.replay()
    writer.start("store")
    assert not torch.cuda.current_stream().query()  # the step did not wait
    assert writer.finish() is OK

    reader.start("load")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # a capture forbids much in other threads too
        images[0].add_(1)
        eventually(lambda: all(op.released for _, op, _ in reader.worker._running))
    assert reader.finish() is OK
    assert reader.loads_exactly(kv)


def test_the_benchmark_loads_each_layout():
    code = "from kvferry.vllm.bench_worker import main; main()"
    results = map(json.loads, run_python(code, "--mib", 32).stdout.splitlines())
    assert [each["ratio"] > 0 for each in results] == [True] * 3
