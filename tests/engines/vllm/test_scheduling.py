"""vLLM's real scheduler with a tiny block pool: preemption, aborts, resets and failing loads."""

import random

import checkpoints
import pytest
import torch
from checkpoints import make_prompt
from engines import CHUNK, HIT, PROMPT, greedy, reference
from vllm.v1.request import RequestStatus

import kvferry
from kvferry.transformers import PromptCache
from support import eventually

TINY = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 8}
TINY_POOLS = {"llama": 24, "sliding": 20, "hybrid": 44, "mamba": 36}


def assert_store_is_idle(store):
    eventually(lambda: store.stat()["transfers"] == 0)
    assert [store.stat()[name] for name in ("pins", "leases", "quarantined_bytes")] == [0, 0, 0]


def assert_stored_kv_is_right(path, store, texts):
    """Against what transformers computes for the same tokens."""
    model = checkpoints.load(path)
    with kvferry.Client(store.socket) as client:
        prompts = PromptCache(model, client, chunk_tokens=CHUNK)
        for text in texts:
            ids = torch.tensor([text])
            restored = prompts.restore(ids)
            assert restored.restored_tokens > len(text) - CHUNK
            computed = model(ids[:, : restored.restored_tokens], use_cache=True).cache
            for ours, theirs in zip(restored.layers, computed.layers, strict=True):
                torch.testing.assert_close(ours.keys, theirs.keys, atol=2e-3, rtol=0)
                torch.testing.assert_close(ours.values, theirs.values, atol=2e-3, rtol=0)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", TINY_POOLS)
def test_preempted_requests_resume_from_the_store_and_no_stale_page_gets_there(
    start, store, checkpoint, kind, is_async
):
    path = checkpoint(kind)
    pool = {"num_gpu_blocks_override": TINY_POOLS[kind], "async_scheduling": is_async}
    engine = start(path, store, **TINY, **pool)
    prompts = [make_prompt(40 + 3 * seed, seed) for seed in range(8)]
    names = [engine.add(prompt, greedy(80)) for prompt in prompts]
    requests = [engine.request(name) for name in names]
    engine.settle()
    expected = [reference(path, prompt, 80) for prompt in prompts]
    assert [engine.results[name].tokens for name in names] == expected
    assert sum(request.num_preemptions for request in requests) > 0
    assert set(engine.results_of("load")) == set(engine.results_of("store")) == {"ok"}

    texts = [prompt + tokens for prompt, tokens in zip(prompts, expected, strict=True)]
    if kind == "llama":
        assert_stored_kv_is_right(path, store, texts)
    answers = engine.answer_all(texts)
    assert [each.tokens for each in answers] == [reference(path, text) for text in texts]
    assert all(each.cached for each in answers)
    assert_store_is_idle(store)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_nothing_is_stored_of_a_step_that_is_only_queued(start, store, checkpoint, kind):
    """The scheduler runs ahead of the model, as it does on a GPU or in a pipeline."""
    path = checkpoint(kind)
    engine = start(path, store, async_scheduling=True, max_num_batched_tokens=64)
    names = [engine.add(PROMPT[:64] + make_prompt(200, seed), greedy(1)) for seed in (2, 3)]
    scheduler, executor = engine.scheduler, engine.core.model_executor
    written = dict.fromkeys((engine.request(name).request_id for name in names), 0)
    ours = scheduler.connector._scheduler
    queued = [scheduler.schedule() for _ in range(6)]  # the second begins on the first's blocks
    checked = 0
    while scheduler.has_requests():
        step = queued.pop(0)
        output = executor.execute_model(step) or executor.sample_tokens(None)
        for new in step.scheduled_new_reqs:
            written[new.req_id] = new.num_computed_tokens
        for request_id, tokens in step.num_scheduled_tokens.items():
            written[request_id] += tokens
        scheduler.update_from_output(step, output)
        for pending in ours._pending.values():
            assert pending.job.end_token <= written[pending.sequence.request.request_id]
            checked += 1
        queued.append(scheduler.schedule())
    assert checked > 0


def test_a_request_waits_for_blocks_that_a_store_is_about_to_free(start, store, checkpoint):
    pool = {"max_model_len": 192, "num_gpu_blocks_override": 16}
    engine = start(checkpoint(), store, {"timeout_ms": 600_000}, **pool, async_scheduling=False)
    ending = engine.add(PROMPT[:HIT], greedy(1))
    growing = engine.add(make_prompt(90, 2), greedy(30))
    request = engine.request(growing)
    engine.step()
    assert ending in engine.results
    with store.frozen():
        for _ in range(20):
            engine.step()
    assert request.num_tokens == 97  # one more than its six blocks
    engine.settle()
    assert request.num_preemptions == 0


def test_lookups_of_a_request_that_cannot_be_admitted_hold_and_change_nothing(
    start, store, checkpoint
):
    engine = start(checkpoint(), store, **TINY, num_gpu_blocks_override=18)
    engine.answer(PROMPT)
    assert engine.llm.reset_prefix_cache()
    hog = engine.add(make_prompt(160, seed=2), greedy(30))
    engine.step_until(lambda: engine.request(hog).num_output_tokens > 0)
    before = store.stat()
    waiting = engine.add(PROMPT)
    for _ in range(10):
        engine.step()
    after = store.stat()
    assert after["lookups"] >= before["lookups"] + 9
    assert (after["pins"], after["hits"]) == (0, before["hits"])
    engine.settle()
    assert engine.results[waiting] == (reference(checkpoint(), PROMPT), HIT)


STATES = {
    "queued": lambda request: True,
    "loading": lambda request: request.status is RequestStatus.WAITING_FOR_REMOTE_KVS,
    "in prefill": lambda request: request.status is RequestStatus.RUNNING,
    "storing": lambda request: request.num_output_tokens > 0,
    "decoding": lambda request: request.num_output_tokens > 20,
    "preempted": lambda request: request.status is RequestStatus.PREEMPTED,
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", ["llama", "hybrid", "mamba"])
def test_an_abort_in_any_state_leaves_no_block_or_pin(start, store, checkpoint, kind, is_async):
    path = checkpoint(kind)
    pool = {"num_gpu_blocks_override": TINY_POOLS[kind], "async_scheduling": is_async}
    engine = start(path, store, **TINY, **pool)
    engine.answer(PROMPT[:50])
    for seed, has_reached in enumerate(STATES.values()):
        assert engine.llm.reset_prefix_cache()
        prompt = PROMPT[:50] + make_prompt(70, seed)
        rivals = 2 if has_reached is STATES["preempted"] else 0
        for rival in range(rivals):
            engine.add(make_prompt(60, 10 + rival), greedy(190))
        name = engine.add(prompt, greedy(130))
        request = engine.request(name)
        engine.step_until(lambda: has_reached(request))  # noqa: B023
        engine.abort(name)
        engine.settle()
        assert_store_is_idle(store)
        assert engine.answer(prompt).tokens == reference(path, prompt)


def test_an_abort_ends_a_load_that_is_stuck(start, store, checkpoint):
    engine = start(checkpoint(), store, {"timeout_ms": 600_000})
    engine.answer(PROMPT)
    assert engine.llm.reset_prefix_cache()
    name = engine.add(PROMPT)
    step = engine.scheduler.schedule()
    with store.frozen():
        output = engine.core.model_executor.execute_model(step)
        engine.scheduler.update_from_output(step, output)
        engine.abort(name)
        engine.settle()
    assert engine.results_of("load") == ["cancelled"]
    assert_store_is_idle(store)


@pytest.mark.parametrize("kind", ["llama", "hybrid", "mamba"])
def test_a_hit_that_is_gone_by_its_load_fails_once_and_is_computed(
    start, store, checkpoint, kind, monkeypatch
):
    path = checkpoint(kind)
    engine = start(path, store, **TINY, num_gpu_blocks_override=TINY_POOLS[kind])
    engine.answer(PROMPT)
    # The lookups go on promising the hit, as they would if every load of it failed.
    client = engine.scheduler.connector._scheduler._client
    promised = []
    lookup = client.lookup

    def lookup_then_evict(*arguments, **options):
        if not promised:
            promised.append(lookup(*arguments, **options))
            client.purge(all=True)
        return promised[0]

    with monkeypatch.context() as patch:
        patch.setattr(client, "lookup", lookup_then_evict)
        assert engine.answer(PROMPT).tokens == reference(path, PROMPT)
    assert engine.results_of("load") == ["miss"]
    assert engine.answer(PROMPT) == (reference(path, PROMPT), promised[0].tokens)


def test_a_store_that_a_purge_overtook_is_not_tried_again(start, store, checkpoint):
    engine = start(checkpoint(), store)
    half = engine.scheduler.connector._scheduler
    take_outcome = half._take_outcome

    def overtake_the_first(outcome):
        half._take_outcome = take_outcome
        half._client.purge(all=True)
        take_outcome(outcome._replace(status=kvferry.Status.PURGED))

    half._take_outcome = overtake_the_first
    engine.answer(PROMPT, greedy(60))
    assert engine.results_of("store")[0] == "purged"
    assert engine.answer(PROMPT).cached == 0


def test_blocks_stay_untouched_while_a_stuck_store_may_read_them(start, store, checkpoint):
    path = checkpoint()
    engine = start(path, store, {"timeout_ms": 600_000}, **TINY, num_gpu_blocks_override=18)
    first = engine.add(PROMPT, greedy(1))
    others = [engine.add(make_prompt(20, seed), greedy(100)) for seed in (2, 3)]
    engine.step()
    with store.frozen():
        engine.step_until(lambda: first in engine.results)
        for _ in range(60):
            engine.step()
        assert engine.request(others[0]).num_output_tokens > 20  # the engine went on meanwhile
    engine.settle()
    assert engine.results[others[1]].tokens == reference(path, make_prompt(20, 3), 100)
    engine.answer(PROMPT)
    assert_stored_kv_is_right(path, store, [PROMPT])


@pytest.mark.parametrize(
    ("kind", "is_async"), [("llama", False), ("llama", True), ("hybrid", True), ("mamba", False)]
)
def test_a_reset_succeeds_with_stores_in_flight(start, store, checkpoint, kind, is_async):
    path = checkpoint(kind)
    engine = start(path, store, async_scheduling=is_async)
    name = engine.add(PROMPT, greedy(40))
    engine.step_until(engine.scheduler.connector.has_pending_push_work)
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    engine.settle()
    assert engine.results[name].tokens == reference(path, PROMPT, 40)
    assert engine.answer(PROMPT).cached > 0


@pytest.mark.parametrize("kind", TINY_POOLS)
def test_random_arrivals_aborts_resets_and_purges_never_change_an_answer(
    start, start_store, checkpoint, kind
):
    path = checkpoint(kind)
    store = start_store(ram="1MiB", disk_size=None)
    pool = {"num_gpu_blocks_override": TINY_POOLS[kind], "async_scheduling": True}
    engine = start(path, store, **TINY, **pool, scheduling_policy="priority")
    prompts = [PROMPT[: 30 * (seed % 4)] + make_prompt(37, seed) for seed in range(12)]
    chance = random.Random(0)
    asked = {}
    with kvferry.Client(store.socket, lookup_only=True) as client:
        for _ in range(500):
            roll = chance.random()
            if roll < 0.12:
                prompt = chance.choice(prompts)
                asked[engine.add(prompt, greedy(30), priority=chance.randrange(3))] = prompt
            elif roll < 0.14 and asked:
                engine.abort(chance.choice(list(asked)[-4:]))
            elif roll < 0.145:
                client.purge(all=True)
            elif roll < 0.2:
                engine.llm.reset_prefix_cache()
            engine.step()
    engine.settle()
    assert len(engine.results) > 30
    assert "ok" in engine.results_of("load")
    for name, answer in engine.results.items():
        assert answer.tokens == reference(path, asked[name], 30)
    assert_store_is_idle(store)
