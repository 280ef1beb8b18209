"""One engine prefills and another decodes, directly and behind the router."""

import itertools
import json
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry
from handoffs import PREFILL_PARAMS, Cluster, is_idle, prefill
from routing import Router
from serving import (
    Server,
    assert_alike,
    cached,
    ids_of,
    make_prompt,
    save_model,
    settle,
)
from support import DEADLINE_S, eventually

LENGTHS = (5, 255, 256, 257, 700)
PROMPTS = [make_prompt(count, seed=count) for count in LENGTHS]
LONG = PROMPTS[-1]
HANDOFF = "0123456789abcdef"


@pytest.fixture
def cluster(folder):
    with Cluster(folder) as cluster:
        yield cluster


@pytest.fixture
def pair(cluster, checkpoint):
    return cluster.add_engine(checkpoint), cluster.add_engine(checkpoint)


def handoffs(engine, result):
    return engine.metric(f'engine_handoffs_total{{result="{result}"}}')


def prefills(router, result):
    return router.metric(f'route_prefills_total{{result="{result}"}}')


def early(store):
    host, port = store.address.split(":")
    return {
        "do_remote_prefill": True,
        "remote_host": host,
        "remote_port": int(port),
        "kvferry_handoff": HANDOFF,
        "kvferry_early": True,
    }


def check_pair(folder, heads, sides, transport, device="cpu"):
    shape = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": 16}
    save_model(folder, hidden_size=96, **shape)
    with Server(folder, "--no-tokenizer", "--no-store") as server:
        expected = [server.complete(prompt, max_tokens=8) for prompt in PROMPTS]
    with Cluster(folder, "--transport", transport) as cluster:
        common = ["--device", device, "--max-num-batched-tokens", 300]
        giver, taker = (
            cluster.add_engine(folder, "--tp", tp, "--block-size", block, *common)
            for tp, block in sides
        )
        flags = ["--min-prefill-tokens", 1]
        router = cluster.enter_context(Router([taker.url], *flags, prefill=[giver.url]))
        for prompt, single in zip(PROMPTS, expected, strict=True):
            answer = router.complete(prompt, max_tokens=8)
            assert_alike(answer, single)
            assert cached(answer) == cached(answer, "peer") == len(prompt) - 1
        assert taker.metric("engine_computed_tokens_total") == 8 * len(PROMPTS)
        assert (prefills(router, "in_turn"), prefills(router, "failed")) == (1, 0)
        eventually(lambda: is_idle(giver.store) and is_idle(taker.store))
        assert giver.store.stat()["ended_leases"]["released"] == len(PROMPTS)


@pytest.mark.parametrize(
    ("heads", "sides", "transport"),
    [
        ((8, 1), [(1, 16), (4, 64)], "ucx"),
        ((8, 2), [(8, 64), (2, 16)], "libfabric"),
        ((8, 8), [(4, 1), (8, 256)], "ucx"),
        ((6, 6), [(2, 16), (3, 8)], "libfabric"),
        ((6, 6), [(3, 32), (2, 32)], "ucx"),
    ],
)
def test_any_two_layouts_answer_as_one_engine_does(heads, sides, transport, folder):
    check_pair(folder, heads, sides, transport)


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_two_ranks_and_one_hand_over_on_each_device(sizes, folder, device):
    check_pair(folder, (4, 2), [(tp, 16) for tp in sizes], "ucx", device)


def test_a_proxy_passes_the_object_on_for_batches_and_several_answers(pair, alone):
    giver, taker = pair
    params = prefill(giver, PROMPTS[1:3])
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    assert f"{params['remote_host']}:{params['remote_port']}" == giver.store.address
    assert giver.store.stat()["leases"] == 2
    settle(giver)
    fields = {"n": 2, "temperature": 1, "seed": 1}
    answer = taker.complete(PROMPTS[1:3], kv_transfer_params=params, **fields)
    assert answer["choices"] == alone.complete(PROMPTS[1:3], **fields)["choices"]
    assert cached(answer) == 254 + 255
    assert taker.store.stat()["handoff_tokens"] <= 255 + 256
    eventually(lambda: is_idle(giver.store) and is_idle(taker.store))


def test_engines_that_share_a_store_hand_over_without_a_cluster(checkpoint, store, alone):
    flags = ["--no-tokenizer", "--store", store.socket]
    with Server(checkpoint, *flags) as giver, Server(checkpoint, *flags, "--tp", 2) as taker:
        answer = taker.complete(LONG, kv_transfer_params=prefill(giver, LONG))
    assert cached(answer, "ram") == len(LONG) - 1
    assert_alike(answer, alone.complete(LONG))
    assert store.stat()["ended_leases"]["released"] == 1


@pytest.mark.parametrize("blocks", [128, 48])
def test_a_decode_loads_what_has_come_while_others_run(blocks, cluster, checkpoint, alone):
    giver = cluster.add_engine(checkpoint)
    taker = cluster.add_engine(checkpoint, "--kv-blocks", blocks)
    giver.complete(LONG[:512], max_tokens=1)
    space = kvferry.Namespace(
        fingerprint=kvferry.fingerprint(checkpoint),
        config=json.loads((checkpoint / "config.json").read_text()),
        dtype="float32",
        layers=[kvferry.LayerSpec(2, 2 * 16 * 4)] * 4,
    )
    with kvferry.Client(giver.store.socket) as client, ThreadPoolExecutor(1) as pool:
        give = kvferry.Handoff.give(client, kvferry.Prompt(space, LONG), int(HANDOFF, 16))
        asked = pool.submit(taker.complete, LONG, kv_transfer_params=early(giver.store))
        eventually(lambda: taker.store.stat()["hit_tokens"]["ram"] == 512)
        assert taker.metric("engine_steps_total") == 0
        assert len(ids_of(taker.complete([1, 2, 3], max_tokens=100, ignore_eos=True))) == 100
        assert taker.metric("engine_preemptions_total") == (blocks == 48)
        giver.complete(LONG, max_tokens=1)
        assert cached(asked.result()) == len(LONG) - 1
        give.close()
    assert_alike(asked.result(), alone.complete(LONG))


def test_a_full_local_hit_a_bad_request_or_an_abort_ends_the_lease(pair):
    giver, taker = pair

    def released():
        return giver.store.stat()["ended_leases"]["released"]

    taker.complete(LONG)
    params = prefill(giver, LONG)
    sent_bytes = taker.store.stat()["peer_read_bytes"]
    assert cached(taker.complete(LONG, kv_transfer_params=params)) == len(LONG) - 1
    eventually(lambda: released() == 1)
    assert taker.store.stat()["peer_read_bytes"] == sent_bytes

    body = {
        "prompt": PROMPTS[:2],
        "temperature": "hot",
        "kv_transfer_params": prefill(giver, PROMPTS[:2]),
    }
    assert taker.request("/v1/completions", body)[0] == 400
    eventually(lambda: released() == 3)

    body = {"prompt": PROMPTS[2], "kv_transfer_params": prefill(giver, PROMPTS[2])}
    taker.process.send_signal(signal.SIGSTOP)
    with taker.connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
    taker.process.send_signal(signal.SIGCONT)
    eventually(lambda: released() == 4)

    with taker.connect() as connection:
        body = {"prompt": PROMPTS[1], "kv_transfer_params": early(giver.store)}
        connection.request("POST", "/v1/completions", json.dumps(body))
        eventually(lambda: giver.store.stat()["leases"] == 1)
    eventually(lambda: is_idle(giver.store) and is_idle(taker.store))
    # The answer is what the decode was told, so that a proxy need not ask that one again.
    assert prefill(giver, PROMPTS[1], kvferry_handoff=HANDOFF)["kvferry_handoff"] == HANDOFF
    assert is_idle(giver.store)


def test_prefills_wait_for_the_budget_and_leases_expire(cluster, checkpoint, alone):
    store = cluster.add_store("--handoff-ram", "1K")
    giver, taker = cluster.add_engine(checkpoint, store=store), cluster.add_engine(checkpoint)
    first = prefill(giver, PROMPTS[1])
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(prefill, giver, PROMPTS[2])
        eventually(lambda: store.stat()["leases"] == 2)
        assert len(ids_of(giver.complete([1, 2, 3]))) == 16
        assert not second.done()
        taker.complete(PROMPTS[1], kv_transfer_params=first)
        taker.complete(PROMPTS[2], kv_transfer_params=second.result())

    batch = [make_prompt(300, seed=seed) for seed in range(3)]
    params = prefill(giver, batch)
    assert (store.stat()["leases"], store.stat()["ended_leases"]["abandoned"]) == (1, 0)
    assert cached(taker.complete(batch, kv_transfer_params=params)) >= 299

    hasty = cluster.add_engine(checkpoint, "--handoff-timeout-ms", 1000, store=store)
    params = prefill(hasty, LONG)
    eventually(lambda: store.stat()["ended_leases"]["expired"] == 1 and is_idle(store))
    answer = taker.complete(LONG, kv_transfer_params=params)
    assert cached(answer, "peer") == len(LONG) - 1  # an ordinary hit, while it lasts
    assert_alike(answer, alone.complete(LONG))


def test_an_engine_with_its_own_store_serves_its_leases_after_sigterm(cluster, checkpoint):
    taker = cluster.add_engine(checkpoint)
    node = ["--listen", "127.0.0.1:0", "--net-devices", "lo", "--peers", taker.store.address]
    giver = cluster.enter_context(Server(checkpoint, "--no-tokenizer", "--tp", 2, *node))
    eventually(lambda: taker.store.stat()["cluster"]["peers_up"] == 1)
    params = prefill(giver, LONG)
    giver.process.send_signal(signal.SIGTERM)
    eventually(lambda: "waiting for 1 hand-offs" in giver.log())
    assert cached(taker.complete(LONG, kv_transfer_params=params), "peer") == len(LONG) - 1
    assert giver.process.wait(DEADLINE_S) == 0


def test_what_is_lost_is_recomputed_a_few_at_a_time(cluster, checkpoint, alone):
    giver = cluster.add_engine(checkpoint)
    taker = cluster.add_engine(checkpoint, "--max-recomputes", 1)
    prompts = [make_prompt(40, seed=seed) for seed in range(6)]
    params = prefill(giver, prompts)
    giver.store.kill()
    answer = taker.complete(prompts, max_tokens=1, kv_transfer_params=params)
    assert answer["choices"] == alone.complete(prompts, max_tokens=1)["choices"]
    assert (handoffs(taker, "lost"), taker.metric("engine_steps_total")) == (6, 6)
    assert "computing 40 tokens of a hand-off" in taker.log()
    assert "kvferry_handoff" not in prefill(giver, LONG)
    assert handoffs(giver, "not_given") == 1


def test_a_body_can_name_only_a_member(pair):
    _, taker = pair
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        params = early(taker.store) | {"remote_port": stranger.getsockname()[1]}
        assert cached(taker.complete(LONG, kv_transfer_params=params)) == 0
        assert select.select([stranger], [], [], 0)[0] == []
    assert "no member of this store's cluster" in taker.log()


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ([], "kv_transfer_params"),
        ({"do_remote_decode": "yes"}, "kv_transfer_params.do_remote_decode"),
        ({"do_remote_decode": True, "kvferry_handoff": "12"}, "kv_transfer_params.kvferry_handoff"),
        ({"do_remote_prefill": True, "kvferry_handoff": HANDOFF}, "kv_transfer_params.remote_host"),
        (PREFILL_PARAMS, "kv_transfer_params"),  # this server has no store
    ],
)
def test_a_wrong_object_is_refused_by_name(params, field, alone):
    status, text = alone.request("/v1/completions", {"prompt": [1], "kv_transfer_params": params})
    assert (status, json.loads(text)["error"]["param"]) == (400, field)


@pytest.mark.parametrize("stage", ["unheard", "waiting for its lease", "answered"])
def test_the_router_outlasts_a_prefill_node_that_is_killed(stage, cluster, checkpoint, alone):
    doomed = cluster.add_engine(checkpoint, store=cluster.add_store("--handoff-ram", "1K"))
    spare, taker = cluster.add_engine(checkpoint), cluster.add_engine(checkpoint)
    router = cluster.enter_context(Router([taker.url], prefill=[doomed.url, spare.url]))
    # The prompt goes on from one that only the doomed replica has seen, which teaches its node.
    for seed in itertools.count():
        prompt = make_prompt(900, seed=seed)
        router.complete(prompt[:300], max_tokens=1)
        if handoffs(doomed, "given"):
            break
    victim = taker if stage == "answered" else doomed
    if stage == "waiting for its lease":
        prefill(doomed, [1, 2, 3])
    else:
        victim.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(router.complete, prompt)
        if stage == "answered":
            eventually(lambda: prefills(router, "overlapped") == 1)
        else:
            eventually(lambda: taker.store.stat()["takes"] == 1)
            eventually(lambda: doomed.store.stat()["leases"] == 1 + (stage != "unheard"))
        taker.process.send_signal(signal.SIGSTOP)  # or it might be quicker than the router
        doomed.kill()
        doomed.store.kill()
        eventually(lambda: stage == "answered" or prefills(router, "in_turn") == 2)
        taker.process.send_signal(signal.SIGCONT)
        assert_alike(asked.result(), alone.complete(prompt))
    assert (cached(asked.result()) == 899) == (stage != "answered")
    eventually(lambda: is_idle(spare.store) and is_idle(taker.store))
