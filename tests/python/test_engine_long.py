"""Requests that are longer than the KV pool get the answers of a pool that holds them."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry
from handoffs import Cluster, prefill
from serving import (
    MODEL_NAME,
    Server,
    assert_same,
    cached,
    ids_of,
    make_prompt,
    running_store,
    save_model,
    settle,
    sources,
)
from support import eventually, frozen

PROMPT = make_prompt(1700)
SHORT = make_prompt(40, seed=2)
SMALL = ["--kv-blocks", 32]


def serve(checkpoint, *flags, device="cpu"):
    return Server(checkpoint, "--device", device, "--no-tokenizer", "--share-gpus", *flags)


def streamed(server):
    return server.metric("engine_streamed_tokens_total")


def losses(server):
    return server.metric("engine_lost_streams_total")


def rejection(server, prompt, **fields):
    status, text = server.request(
        "/v1/completions", {"model": MODEL_NAME, "prompt": prompt} | fields
    )
    return status, json.loads(text)["error"]["message"]


@contextlib.contextmanager
def answering(server, max_tokens):
    """A long answer that has begun, and is held up until the block ends by freezing the engine."""
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.complete, PROMPT, max_tokens=max_tokens)
        eventually(lambda: server.metric("engine_generated_tokens_total") > 0)
        with frozen(server.process):
            yield answer


@pytest.mark.parametrize(
    ("kind", "blocks", "flags"),
    [
        ("llama", 16, []),
        ("llama", 4, ["--max-model-len", 2048]),
        ("llama", 40, ["--tp", 2, "--steps-in-flight", 2, "--draft-tokens", 3]),
        ("llama", 8, ["--block-size", 64, "--kv-dtype", "fp8", "--dtype", "bfloat16"]),
        ("gemma", 24, ["--tp", 2]),
        ("deepseek-v3", 32, ["--tp", 2]),
        ("deepseek-v2", 32, ["--kv-dtype", "fp8"]),
    ],
)
def test_a_small_pool_answers_as_a_large_one(kind, blocks, flags, folder, device):
    save_model(folder, kind)
    with serve(folder, "--no-store", *flags, device=device) as server:
        expected = server.complete(PROMPT, max_tokens=20)
    with serve(folder, "--kv-blocks", blocks, *flags, device=device) as server:
        cold = server.complete(PROMPT, max_tokens=20)
        assert streamed(server) > len(PROMPT)
        settle(server)
        again = server.complete(PROMPT, max_tokens=20)
        assert losses(server) == 0
    assert sources(again) == (0, len(PROMPT) - 1, 0)
    for answer in cold, again:
        if "fp8" in flags and device.type == "cuda":  # a last bit may tip a rounding over
            assert ids_of(answer)[0] == ids_of(expected)[0]
        else:
            assert_same(answer, expected, device)


def test_smollm2_with_a_pool_an_eighth_of_the_prompt(smollm2, device):
    text = " ".join(f"The code of locker {n} is {n * 7919 % 1000}." for n in range(44))
    flags = ["--device", device, "--dtype", "float32", "--max-model-len", 2048]
    with Server(smollm2, "--no-store", *flags) as server:
        expected = server.complete(text, max_tokens=6)
    blocks = expected["usage"]["prompt_tokens"] // 8 // 16
    with Server(smollm2, "--kv-blocks", blocks, "--ram", "128M", *flags) as server:
        answer = server.complete(text, max_tokens=6)
        assert streamed(server) > 0
    assert_same(answer, expected, device)


def test_an_answer_outgrows_the_pool(checkpoint, alone, store):
    with serve(checkpoint, *SMALL, "--store", store.socket, "--steps-in-flight", 2) as server:
        answers = server.complete(PROMPT[:500], max_tokens=300, n=2)
        assert streamed(server) > 0
        settle(server)
        eventually(lambda: store.stat()["pins"] == 0)
    for choice in answers["choices"]:
        assert_same({"choices": [choice]}, alone.complete(PROMPT[:500], max_tokens=300), "cpu")
    assert store.stat()["hit_tokens"]["ram"] < 2 * 800  # streaming is no hit


def test_short_requests_end_while_a_long_one_runs(checkpoint, alone):
    with serve(checkpoint, *SMALL) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.complete, PROMPT, max_tokens=340)
        eventually(lambda: streamed(server) > 0)
        short = server.complete(SHORT)
        assert server.metric("engine_generated_tokens_total") < 340
        assert_same(long.result(), alone.complete(PROMPT, max_tokens=340), "cpu")
        assert server.metric("engine_preemptions_total") == 0
    assert_same(short, alone.complete(SHORT), "cpu")


def test_its_chunks_outlast_other_traffic_in_a_small_store(checkpoint, alone):
    with serve(checkpoint, *SMALL, "--ram", "4M") as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.complete, PROMPT, max_tokens=300)
        eventually(lambda: streamed(server) > 0)
        server.complete([make_prompt(100, seed=n) for n in range(60)], max_tokens=1)
        assert_same(long.result(), alone.complete(PROMPT, max_tokens=300), "cpu")
        assert losses(server) == 0


def test_a_disk_holds_what_ram_cannot(checkpoint, alone, folder):
    with serve(checkpoint, *SMALL, "--ram", "1M", "--disk", folder, "--disk-size", "8M") as server:
        answer = server.complete(PROMPT, max_tokens=4)
        assert losses(server) == 0
        assert "more than the store's RAM holds" in server.log()
    assert_same(answer, alone.complete(PROMPT, max_tokens=4), "cpu")


def test_what_the_tiers_cannot_hold_is_refused_with_the_sizes(checkpoint, alone):
    with serve(checkpoint, *SMALL, "--ram", "1M") as server:
        status, message = rejection(server, PROMPT, max_tokens=10)
        assert status == 400
        for size in ("1710 tokens", "1.7 MiB", "holds 512 tokens", "868 tokens"):
            assert size in message
        answer = server.complete(PROMPT[:862], max_tokens=None)
    assert_same(answer, alone.complete(PROMPT[:862], max_tokens=6), "cpu")


def restart(store):
    store.kill()
    store.start()


def purge(store):
    with kvferry.Client(store.socket, lookup_only=True) as client:
        client.purge(all=True)


@pytest.mark.parametrize(
    ("ranks", "lose"),
    [(1, restart), (1, purge), (2, lambda store: store.damage_in_ram(2, head=1, layer=2))],
    ids=["restart", "purge", "damage-on-one-rank"],
)
def test_lost_kv_is_recomputed(ranks, lose, checkpoint, folder, device):
    flags = ["--tp", ranks, "--max-num-seqs", 2]
    with serve(checkpoint, "--no-store", *flags, device=device) as server:
        expected = server.complete(PROMPT, max_tokens=340)
    with (
        running_store(folder, ram="64MiB") as store,
        serve(checkpoint, *SMALL, "--store", store.socket, *flags, device=device) as server,
    ):
        with answering(server, 340) as answer:
            lose(store)
        assert_same(answer.result(), expected, device)
        assert losses(server) > 0


def test_without_its_store_only_the_long_request_fails(checkpoint, alone, store):
    with serve(checkpoint, *SMALL, "--store", store.socket, "--store-timeout-ms", 1000) as server:
        with answering(server, 340) as answer:
            store.stop()
        assert "the store keeps failing" in str(answer.exception())
        assert_same(server.complete(SHORT), alone.complete(SHORT), "cpu")
        eventually(lambda: "does not answer" in rejection(server, PROMPT)[1])
        assert rejection(server, PROMPT)[0] == 503
        settle(server)
        store.start()


def test_a_long_prompt_is_handed_from_prefill_to_decode(checkpoint, alone, folder):
    with Cluster(folder) as cluster:
        giver = cluster.add_engine(checkpoint, *SMALL, "--tp", 2)
        taker = cluster.add_engine(checkpoint, *SMALL)
        answer = taker.complete(PROMPT, kv_transfer_params=prefill(giver, PROMPT))
        assert taker.metric("engine_computed_tokens_total") == len(ids_of(answer))
    assert cached(answer, "peer") == len(PROMPT) - 1
    assert ids_of(answer) == ids_of(alone.complete(PROMPT))


def test_hand_offs_that_wait_leave_the_long_request_its_room(checkpoint, alone, folder):
    prompts = [make_prompt(2000, seed=seed) for seed in range(3)]
    with Cluster(folder) as cluster, ThreadPoolExecutor(3) as pool:
        giver = cluster.add_engine(checkpoint)
        taker = cluster.add_engine(checkpoint, *SMALL, store=cluster.add_store(ram="3M"))
        leases = [prefill(giver, each) for each in prompts]
        answers = list(
            pool.map(
                lambda ids, lease: taker.complete(ids, kv_transfer_params=lease), prompts, leases
            )
        )
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, alone.complete(prompt), "cpu")
