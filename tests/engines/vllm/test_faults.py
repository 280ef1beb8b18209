"""A fault of the store costs time, and never a token or a request."""

import random

import pytest
from checkpoints import make_prompt
from engines import CHUNK, HIT, PROMPT, greedy, reference

from support import eventually


def damage_chunk(store, engine, layer, token):
    """Flips a bit on disk in a token's KV, which it finds by the bytes that vLLM computed."""
    name = engine.add(PROMPT, greedy(2))
    engine.step()
    module = engine.core.vllm_config.compilation_config.static_forward_context[layer]
    groups = engine.scheduler.kv_cache_config.kv_cache_groups
    group = next(index for index, each in enumerate(groups) if layer in each.layer_names)
    blocks = engine.scheduler.kv_cache_manager.get_block_ids(engine.request(name).request_id)
    size = groups[group].block_size
    entry = module.kv_cache[blocks[group][token // size], 0, token % size].numpy().tobytes()
    engine.settle()
    store.stop()
    store.damage(entry)
    store.start()
    eventually(lambda: engine.is_connected)


def test_damaged_kv_is_computed_again_from_the_chunk_that_failed(start, store, checkpoint):
    engine = start(checkpoint(), store)
    damage_chunk(store, engine, "model.layers.2.self_attn.attn", token=2 * CHUNK + 5)
    assert engine.llm.reset_prefix_cache()
    name = engine.add(PROMPT)
    request = engine.request(name)
    engine.step_until(lambda: engine.results_of("load"))
    assert request.num_computed_tokens == 2 * CHUNK
    engine.settle()
    assert engine.results[name].tokens == reference(checkpoint(), PROMPT)
    assert engine.results_of("load") == ["corrupt"]
    assert store.stat()["checksum_failures"] > 0
    assert engine.answer(PROMPT) == (reference(checkpoint(), PROMPT), HIT)
    assert engine.results_of("load") == ["corrupt", "ok"]


@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("hybrid", "model.layers.2.self_attn.attn"),
        ("hybrid", "model.layers.3.self_attn.attn"),
        ("mamba", "model.layers.1.self_attn.attn"),
    ],
    ids=["sliding", "full", "beside a state"],
)
def test_damage_to_one_group_of_a_hybrid_has_all_computed_again(
    start, store, checkpoint, kind, layer
):
    path = checkpoint(kind)
    engine = start(path, store)
    damage_chunk(store, engine, layer, token=120)
    assert engine.answer(PROMPT).tokens == reference(path, PROMPT)
    assert engine.results_of("load") == ["corrupt"]
    answer = engine.answer(PROMPT)
    assert answer.tokens == reference(path, PROMPT)
    assert answer.cached >= 128


def test_the_store_is_killed_and_restarted_under_load_and_no_request_fails(
    start, store, checkpoint
):
    path = checkpoint()
    engine = start(path, store, async_scheduling=True, num_gpu_blocks_override=80)
    prompts = [make_prompt(100 + seed, seed) for seed in range(20)]
    chance = random.Random(0)
    asked = {}

    def serve(steps):
        for _ in range(steps):
            if chance.random() < 0.3:
                prompt = chance.choice(prompts)
                asked[engine.add(prompt)] = prompt
            engine.step()

    for _ in range(5):
        serve(40)
        asked[engine.add(prompts[0])] = prompts[0]
        engine.step_until(engine.scheduler.connector.has_pending_push_work)
        store.kill()
        serve(10)
        store.start()
        eventually(lambda: engine.is_connected)
    engine.settle()
    assert {name: engine.results[name].tokens for name in asked} == {
        name: reference(path, prompt) for name, prompt in asked.items()
    }
    assert "unavailable" in engine.results_of("load") + engine.results_of("store")
    engine.answer(PROMPT)
    assert engine.answer(PROMPT) == (reference(path, PROMPT), HIT)


def test_an_engine_starts_and_serves_before_its_store_does(start, store, checkpoint):
    store.stop()
    engine = start(checkpoint(), store)
    assert engine.answer(PROMPT) == (reference(checkpoint(), PROMPT), 0)
    store.start()
    eventually(lambda: engine.is_connected)
    assert [engine.answer(PROMPT).cached for _ in range(2)] == [0, HIT]


def test_a_frozen_store_is_given_no_blocks_to_keep(start, store, checkpoint):
    engine = start(checkpoint(), store, {"timeout_ms": 600_000})
    with store.frozen():
        assert engine.answer(PROMPT) == (reference(checkpoint(), PROMPT), 0)
    assert set(engine.results_of("store")) == {"timeout"}
    eventually(lambda: engine.answer(PROMPT).cached == HIT)
