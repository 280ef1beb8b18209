"""Prefill and decode, between two of vLLM and between vLLM and our own engine."""

import pytest
from checkpoints import make_prompt
from engines import greedy, reference, transfer_config
from vllm_serve import serve

import kvferry
from handoffs import PREFILL_PARAMS, Cluster, is_idle, prefill
from models import SMOLLM2
from routing import Router
from serving import ids_of
from support import eventually

OURS = {"chunk_tokens": kvferry.MAX_CHUNK_TOKENS}  # what our engine has
PROMPTS = [make_prompt(count, seed=count) for count in (5, 31, 32, 33, 150)]
LONG = make_prompt(600)


@pytest.fixture
def cluster(folder):
    with Cluster(folder) as cluster:
        yield cluster


def add(engine, prompt, params, new_tokens=12):
    return engine.add(prompt, greedy(new_tokens, extra_args={"kv_transfer_params": params}))


def prefill_all(engine, prompts):
    names = [add(engine, prompt, PREFILL_PARAMS, 1) for prompt in prompts]
    engine.settle()
    return [engine.handoffs[name] for name in names]


def decode_all(engine, prompts, handoffs):
    """With that one field, vLLM would report the prefill's cached tokens in place of its own."""
    own = {"remote_prefill_cached_tokens": None}
    names = [
        add(engine, each, params | own) for each, params in zip(prompts, handoffs, strict=True)
    ]
    engine.settle()
    return [engine.results[name] for name in names]


def told_early(store, handoff):
    host, port = store.address.split(":")
    node = {"remote_host": host, "remote_port": int(port)}
    return node | {"do_remote_prefill": True, "kvferry_handoff": handoff, "kvferry_early": True}


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("llama", {"pipeline_parallel_size": 2}), ("hybrid", {}), ("mla", {}), ("mamba", {})],
)
def test_vllm_decodes_what_another_has_prefilled(start, cluster, checkpoint, kind, ranks):
    path = checkpoint(kind)
    here, there = cluster.add_store(), cluster.add_store()
    ranks = ranks and ranks | {"distributed_executor_backend": "mp"}
    handoffs = prefill_all(start(path, here, role="kv_producer", **ranks), PROMPTS)
    blocks = {} if kind == "mamba" else {"block_size": 32}
    engine = start(path, there, role="kv_consumer", **blocks)
    answers = decode_all(engine, PROMPTS, handoffs)
    assert [each.tokens for each in answers] == [reference(path, each) for each in PROMPTS]
    if kind == "mamba":  # its state is kept only where a block ends
        assert 0 < len(PROMPTS[-1]) - answers[-1].cached <= engine.scheduler.block_size
    else:
        assert [each.cached for each in answers] == [len(each) - 1 for each in PROMPTS]
    assert there.stat()["hit_tokens"]["peer"] == 0  # all was there before it was loaded
    eventually(lambda: is_idle(here) and is_idle(there))
    assert here.stat()["ended_leases"]["expired"] == 0


def test_vllm_waits_for_our_engine_and_others_run_meanwhile(start, cluster, checkpoint):
    path = checkpoint()
    ours, store = cluster.add_engine(path, "--tp", 2), cluster.add_store()
    engine = start(path, store, OURS, async_scheduling=True)
    waiting = add(engine, LONG, told_early(ours.store, "a" * 16))
    aborted = add(engine, PROMPTS[-1], told_early(ours.store, "b" * 16))
    other = engine.add(PROMPTS[0])
    engine.step_until(lambda: other in engine.results)
    assert engine.request(waiting).num_computed_tokens == 0
    eventually(lambda: ours.store.stat()["leases"] == 2)
    engine.abort(aborted)
    eventually(lambda: ours.store.stat()["leases"] == 1)
    prefill(ours, LONG, kvferry_handoff="a" * 16)
    engine.settle()
    assert engine.results[waiting] == (reference(path, LONG), len(LONG) - 1)

    (again,) = decode_all(engine, [LONG], [prefill(ours, LONG)])
    assert again == engine.results[waiting]
    eventually(lambda: is_idle(ours.store) and is_idle(store))
    assert store.stat()["handoff_tokens"] == len(LONG)


def test_vllm_prefills_within_its_budget_for_our_engine(start, cluster, checkpoint):
    path = checkpoint()
    store, ours = cluster.add_store("--handoff-ram", "1K"), cluster.add_engine(path, "--tp", 4)
    engine = start(path, store, OURS)
    prompts = [LONG, PROMPTS[0]]
    names = [add(engine, prompt, PREFILL_PARAMS, 1) for prompt in prompts]
    for name, prompt in zip(names, prompts, strict=True):
        engine.step_until(lambda name=name: name in engine.results and not engine.core.batch_queue)
        engine.step_until(lambda: not engine.scheduler.connector.has_pending_push_work())
        assert list(engine.results)[-1] == name
        answer = ours.complete(prompt, max_tokens=12, kv_transfer_params=engine.handoffs[name])
        assert ids_of(answer) == reference(path, prompt)
        assert answer["usage"]["prompt_tokens_details"]["peer_tokens"] == len(prompt) - 1
    aborted = add(engine, make_prompt(200), PREFILL_PARAMS, 1)
    eventually(lambda: store.stat()["leases"] == 1)
    engine.abort(aborted)
    engine.settle()
    eventually(lambda: is_idle(store))


def test_vllm_recomputes_what_is_lost_a_few_at_a_time(start, store, checkpoint):
    path = checkpoint()
    engine = start(path, store, {"max_recomputes": 1})
    stranger = {"remote_host": "127.0.0.1", "remote_port": 1, "kvferry_handoff": "c" * 16}
    wrong = [{}, stranger, stranger | {"kvferry_handoff": 7}, stranger | {"remote_host": "\0"}]
    prompts = [make_prompt(40, seed) for seed in range(len(wrong))]
    names = [
        add(engine, prompt, params | {"do_remote_prefill": True}, 1)
        for prompt, params in zip(prompts, wrong, strict=True)
    ]
    while len(engine.results) < len(names):
        count = len(engine.results)
        engine.step()
        assert len(engine.results) <= count + 1
    assert [engine.results[name] for name in names] == [
        (reference(path, each, 1), 0) for each in prompts
    ]


def test_the_router_has_either_engine_prefill_for_the_other(cluster, checkpoint):
    path = checkpoint()
    store, ours = cluster.add_store(), cluster.add_engine(path)
    flags = ["--tokenizer", SMOLLM2, "--served-model-name", "tiny"]
    with serve(path, transfer_config(store.socket, OURS), *flags) as theirs:
        for side, (giver, taker) in enumerate([(theirs, ours), (ours, theirs)]):
            with Router([taker.url], prefill=[giver.url]) as router:
                for seed in range(2):
                    prompt = make_prompt(600, 2 * side + seed)
                    answer = router.complete(prompt, max_tokens=12)
                    assert ids_of(answer) == reference(path, prompt)
                    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 599
                assert router.metric('route_prefills_total{result="overlapped"}') == 1
        eventually(lambda: is_idle(store) and is_idle(ours.store))
