"""What one engine stores, another loads: whatever its layout, its ranks or its kind."""

import threading

import checkpoints
import pytest
import torch
import worker_probes
from checkpoints import make_prompt
from engines import CHUNK, HIT, NEW_TOKENS, PROMPT, greedy, reference

import kvferry
from kvferry.transformers import PromptCache
from kvferry.vllm import _layout
from kvferry.vllm._identity import PORTABLE_MODEL_TYPES
from serving import Server

KINDS_BY_TYPE = {"llama": "llama", "mistral": "sliding", "gemma3_text": "hybrid"}


@pytest.mark.parametrize("kind", ["llama", "sliding", "hybrid", "mla"])
def test_another_block_size_and_axis_order_read_the_same_kv(
    start, store, checkpoint, monkeypatch, kind
):
    path = checkpoint(kind)
    expected = reference(path, PROMPT)
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBNHC")
    assert start(path, store, max_num_batched_tokens=64).answer(PROMPT) == (expected, 0)
    for layout, block_size in ("LBHNC", 8), ("BLHNC", 48):
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
        assert start(path, store, block_size=block_size).answer(PROMPT) == (expected, HIT)


@pytest.mark.parametrize("kind", ["llama", "sliding", "hybrid"])
@pytest.mark.parametrize("is_async", [False, True])
def test_any_shared_prefix_hits_though_the_writer_ended_with_its_prefill(
    start, store, checkpoint, kind, is_async
):
    path = checkpoint(kind)
    engine = start(path, store, async_scheduling=is_async)
    engine.answer(PROMPT, greedy(1))
    assert engine.answer(PROMPT) == (reference(path, PROMPT), HIT)
    fork = PROMPT[:70] + make_prompt(30, seed=2)
    assert engine.answer(fork) == (reference(path, fork), 64)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_the_next_turn_finds_the_generated_tokens(start, store, checkpoint, kind):
    path = checkpoint(kind)
    engine = start(path, store, async_scheduling=True)
    turn = PROMPT
    for number in range(3):
        answer = engine.answer(turn, greedy(60))
        assert answer == (reference(path, turn, 60), number and (len(turn) - 6) // 16 * 16)
        turn = turn + answer.tokens + make_prompt(5, seed=number)


def test_an_engine_on_another_node_hits(start, two_nodes, checkpoint):
    path = checkpoint("hybrid")
    start(path, two_nodes[0]).answer(PROMPT)
    engine = start(path, two_nodes[1], block_size=8, disable_log_stats=False)
    connector = engine.scheduler.connector
    get_sources, sources = connector.get_external_cache_hit_sources, {}

    def record_sources(*arguments):
        sources.update(get_sources(*arguments))
        return sources

    connector.get_external_cache_hit_sources = record_sources
    assert engine.answer(PROMPT) == (reference(path, PROMPT), HIT)
    assert sources == {"p2p": HIT}


def test_others_run_while_a_request_waits_for_a_frozen_peer(start, two_nodes, checkpoint):
    path = checkpoint()
    engine = start(path, two_nodes[1])
    running = engine.add(PROMPT, greedy(40))
    engine.step_until(lambda: engine.request(running).num_output_tokens)
    thawed = threading.Event()
    client = engine.scheduler.connector._scheduler._client
    lookup = client.lookup

    def look_up_at_a_frozen_peer(prompt, *, local=False, **options):
        assert local or thawed.wait(timeout=120)
        return lookup(prompt, local=local, **options)

    client.lookup = look_up_at_a_frozen_peer
    other = make_prompt(100, seed=2)
    waiting = engine.add(other)
    engine.step_until(lambda: running in engine.results)
    assert engine.request(waiting).num_computed_tokens == 0
    thawed.set()
    engine.settle()
    assert engine.results[waiting] == (reference(path, other), 0)


def test_vllm_reads_what_our_own_engine_stored(start, store, checkpoint):
    path, prompt = checkpoint(), make_prompt(300)
    with Server(path, "--no-tokenizer", "--store", store.socket) as server:
        server.complete(prompt)
    engine = start(path, store, {"chunk_tokens": kvferry.MAX_CHUNK_TOKENS})
    assert engine.answer(prompt) == (reference(path, prompt), 288)


def test_a_load_adds_to_what_vllm_has_itself(start, store, checkpoint):
    path = checkpoint()
    engine = start(path, store)
    engine.answer(PROMPT)
    engine.answer(PROMPT[:50])
    del engine.transfers[:]
    name = engine.add(PROMPT)
    engine.settle()
    assert engine.results[name] == (reference(path, PROMPT), HIT)
    assert ("load", "ok", HIT - 48) in engine.transfers


@pytest.mark.parametrize("is_async", [False, True])
def test_mamba_states_come_back_with_the_attention_before_them(start, store, checkpoint, is_async):
    path = checkpoint("mamba")
    engine = start(path, store, async_scheduling=is_async, max_num_batched_tokens=64)
    assert engine.answer(PROMPT) == (reference(path, PROMPT), 0)
    block_size = engine.scheduler.block_size
    hit = (len(PROMPT) - 1) // block_size * block_size
    longer = PROMPT + make_prompt(100, seed=2)
    engine = start(path, store, async_scheduling=is_async)
    assert engine.answer(PROMPT) == (reference(path, PROMPT), hit)
    assert engine.answer(longer) == (reference(path, longer), hit)
    assert engine.answer(longer).cached > hit > 0


def test_mamba_states_of_generated_tokens_are_kept_when_vllm_retains_them(start, store, checkpoint):
    path = checkpoint("mamba")
    engine = start(path, store, prefix_cache_retention_interval=None)
    turn = PROMPT + engine.answer(PROMPT, greedy(120)).tokens
    answer = engine.answer(turn)
    assert answer.tokens == reference(path, turn)
    assert answer.cached > len(PROMPT)


def test_an_unknown_backend_moves_whole_pages_and_shares_only_with_its_like(
    start, store, checkpoint, monkeypatch
):
    path = checkpoint()
    expected = reference(path, PROMPT)
    start(path, store).answer(PROMPT)
    known = _layout.PLAIN_BACKENDS - worker_probes.PLAIN_BACKENDS
    monkeypatch.setattr(_layout, "PLAIN_BACKENDS", known)
    assert start(path, store).answer(PROMPT) == (expected, 0)
    assert start(path, store, block_size=8).answer(PROMPT) == (expected, 0)
    assert start(path, store).answer(PROMPT) == (expected, HIT)


def test_an_fp8_cache_gives_the_same_answer_in_another_block_size(start, store, checkpoint):
    # In steps of 16, the tokens after the hit are computed alike both times.
    settings = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 16, "max_num_seqs": 4}
    cold = start(checkpoint(), store, **settings).answer(PROMPT)
    assert cold.cached == 0
    warm = start(checkpoint(), store, block_size=8, **settings).answer(PROMPT)
    assert warm == (cold.tokens, HIT)
    assert store.stat()["namespaces"][0]["description"]["dtype"] == "fp8_e4m3"


@pytest.mark.parametrize("model_type", PORTABLE_MODEL_TYPES)
def test_vllm_and_transformers_read_each_others_kv(start, store, folder, monkeypatch, model_type):
    monkeypatch.setitem(checkpoints.KINDS, "plain", (model_type, {"head_dim": 16}))
    path = checkpoints.save(folder / "model", KINDS_BY_TYPE.get(model_type, "plain"))
    theirs = make_prompt(150, seed=2)
    engine = start(path, store)
    engine.answer(PROMPT)
    with kvferry.Client(store.socket) as client:
        prompts = PromptCache(checkpoints.load(path), client, chunk_tokens=CHUNK)
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        output = prompts.generate(torch.tensor([PROMPT]), **options)
        assert prompts.restored_tokens >= 128
        assert output[0, len(PROMPT) :].tolist() == reference(path, PROMPT)
        prompts.generate(torch.tensor([theirs]), **options)
    assert engine.answer(theirs) == (reference(path, theirs), HIT)


def test_a_producer_only_stores_and_a_consumer_only_loads(start, store, checkpoint):
    path = checkpoint()
    other = make_prompt(150, seed=2)
    producer = start(path, store, role="kv_producer")
    assert [producer.answer(PROMPT).cached for _ in range(2)] == [0, 0]
    consumer = start(path, store, role="kv_consumer")
    assert [consumer.answer(each).cached for each in (PROMPT, other, other)] == [HIT, 0, 0]


def test_a_request_can_limit_what_is_stored_or_ask_for_no_cache(start, store, checkpoint):
    engine = start(checkpoint(), store)
    engine.answer(PROMPT, greedy(extra_args={"kv_transfer_params": {"max_offload_tokens": 70}}))
    assert engine.answer(PROMPT).cached == 64
    assert engine.answer(PROMPT).cached == HIT
    assert engine.answer(PROMPT, greedy(skip_reading_prefix_cache=True)).cached == 0
