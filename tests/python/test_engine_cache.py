"""The engine and its tiers: wherever KV comes from, the answer is the same."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import kvferry
from kvferry.transformers import PromptCache
from models import generate_counting, make_ids
from serving import (
    Server,
    assert_same,
    failures,
    ids_of,
    logprobs_of,
    make_prompt,
    save_model,
    settle,
    sources,
)
from support import DEADLINE_S, eventually

BLOCKS = 48
# One token more than whole blocks, so that a hit in any tier leaves the same work to do.
PROMPT = make_prompt(37 * 16 + 1)
HIT = len(PROMPT) - 1


def serve(checkpoint, device, *flags):
    return Server(checkpoint, "--device", device, "--no-tokenizer", "--kv-blocks", BLOCKS, *flags)


def empty_the_device(server):
    server.complete(make_prompt(BLOCKS * 16 - 1, seed=99), max_tokens=1)
    settle(server)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_tier_gives_the_same_bits(dtype, checkpoint, folder, device):
    socket = folder / "sock"
    flags = ["--dtype", dtype, "--socket", socket, "--disk", folder / "disk", "--disk-size", "32M"]
    with serve(checkpoint, device, *flags) as server:
        cold = server.complete(PROMPT)
        from_device = server.complete(PROMPT)
        empty_the_device(server)
        from_ram = server.complete(PROMPT)
        with kvferry.Client(socket, lookup_only=True) as client:
            client.flush()
        server.kill()
    with serve(checkpoint, device, *flags) as server:
        from_disk = server.complete(PROMPT)
        assert server.metric('engine_cached_tokens_total{tier="disk"}') == HIT
        assert server.metric("engine_computed_tokens_total") == len(ids_of(from_disk))
    answers = [cold, from_device, from_ram, from_disk]
    assert list(map(sources, answers)) == [(0, 0, 0), (HIT, 0, 0), (0, HIT, 0), (0, 0, HIT)]
    assert logprobs_of(from_device) == logprobs_of(from_ram) == logprobs_of(from_disk)
    if dtype == "float32" or device.type == "cpu":
        assert_same(from_disk, cold, device)


@pytest.mark.parametrize("steps", [1, 2])
def test_preempted_answers_resume_from_the_store(steps, checkpoint, device):
    prompts = [make_prompt(100, seed=seed) for seed in range(4)]
    with serve(checkpoint, device, "--steps-in-flight", steps) as server:
        alone = [server.complete(each, max_tokens=300, cache_salt="alone") for each in prompts]
        assert server.metric("engine_preemptions_total") == 0
        together = server.complete(prompts, max_tokens=300)
        assert server.metric("engine_preemptions_total") > 0
        assert server.metric("engine_resumed_tokens_total") > 100
        settle(server)
    for choice, expected in zip(together["choices"], alone, strict=True):
        assert_same({"choices": [choice]}, expected, device)


def test_a_next_turn_hits_the_answer_too_after_sigterm_and_in_other_blocks(checkpoint, folder):
    disk = ["--disk", folder, "--disk-size", "32M"]
    with serve(checkpoint, "cpu", *disk) as server:
        turn = PROMPT + ids_of(server.complete(PROMPT, max_tokens=30))
    with serve(checkpoint, "cpu", "--block-size", 64, *disk) as server:
        answer = server.complete([*turn, 1, 2, 3])
        salted = server.complete([*turn, 1, 2, 3], cache_salt="another")
    assert (sources(answer), sources(salted)) == ((0, 0, len(turn) - 1), (0, 0, 0))
    assert_same(answer, salted, "cpu")


def test_conversations_that_spill_get_only_their_own_kv(checkpoint, folder, device):
    def converse(server, seed):
        ids = PROMPT[:70] + make_prompt(130, seed=seed)
        for turn in range(4):
            ids += [*ids_of(server.complete(ids, max_tokens=25)), turn]
        return ids

    with serve(checkpoint, device, "--no-store") as server:
        expected = [converse(server, seed) for seed in range(8)]
    tiers = ["--ram", "2M", "--disk", folder, "--disk-size", "8M", "--steps-in-flight", 2]
    with serve(checkpoint, device, *tiers) as server, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda seed: converse(server, seed), range(8))) == expected
        hits = [server.metric(f'engine_cached_tokens_total{{tier="{t}"}}') for t in ("ram", "disk")]
    assert sum(hits) > 0


def test_transformers_and_the_engine_share_their_kv(checkpoint, store, client):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    prompts = PromptCache(model, client)
    theirs = make_ids(300, seed=5)
    their_output, _ = generate_counting(prompts, theirs)
    client.flush()
    with serve(checkpoint, "cpu", "--store", store.socket) as server:
        from_theirs = server.complete(theirs[0].tolist(), max_tokens=8)
        ours = server.complete(PROMPT, max_tokens=8)
    assert sources(from_theirs) == (0, 299, 0)
    assert ids_of(from_theirs) == their_output[0, 300:].tolist()
    from_ours, restored = generate_counting(prompts, torch.tensor([PROMPT]))
    assert (restored, from_ours[0, len(PROMPT) :].tolist()) == (HIT, ids_of(ours))


def test_a_frozen_or_restarted_store_costs_only_time(checkpoint, store):
    with serve(checkpoint, "cpu", "--store", store.socket) as server:
        cold = server.complete(PROMPT)
        empty_the_device(server)
        with store.frozen():
            frozen = server.complete(PROMPT)
            server.complete(make_prompt(700, seed=2))  # needs the blocks being saved
        assert failures(server, "lookup") > 0
        assert failures(server, "save") > 0
        store.stop()
        empty_the_device(server)
        absent = server.complete(PROMPT)
        store.start()

        def hits_again():
            empty_the_device(server)
            return sum(sources(server.complete(PROMPT))) == HIT

        eventually(hits_again)
    for answer in frozen, absent:
        assert sources(answer) == (0, 0, 0)
        assert_same(answer, cold, "cpu")
    assert store.stat()["pins"] == 0


def test_damaged_kv_is_computed_again_and_stored_again(checkpoint, folder, device):
    disk = ["--disk", folder, "--disk-size", "8M"]
    with serve(checkpoint, device, *disk) as server:
        cold = server.complete(PROMPT)
    data = bytearray((folder / "data").read_bytes())
    data[2000::4096] = bytes(byte ^ 1 for byte in data[2000::4096])
    with open(folder / "data", "r+b") as file:
        file.write(data)
    with serve(checkpoint, device, *disk) as server:
        answer = server.complete(PROMPT)
        assert failures(server, "load") == 1
        assert "corrupt" in server.log()

        def hits_again():
            empty_the_device(server)
            again = server.complete(PROMPT)
            assert_same(again, cold, device)
            return sum(sources(again)) == HIT

        eventually(hits_again)
    assert sources(answer) == (0, 0, 0)
    assert_same(answer, cold, device)


def test_other_weights_or_another_dtype_under_one_path_miss(folder, store):
    def cached(*flags):
        with serve(folder / "model", "cpu", "--store", store.socket, *flags) as server:
            return sum(sources(server.complete(PROMPT)))

    save_model(folder / "model")
    assert (cached(), cached(), cached("--dtype", "float16")) == (0, HIT, 0)
    save_model(folder / "model", seed=1)
    assert cached() == 0


def test_weights_overwritten_while_serving_end_the_engine_and_store_nothing(
    checkpoint, folder, store
):
    model = shutil.copytree(checkpoint, folder / "model")
    with serve(model, "cpu", "--store", store.socket) as server:
        with open(model / "model.safetensors", "r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(bytes(8))
        status, _ = server.request("/v1/completions", {"model": "tiny", "prompt": PROMPT})
        assert status >= 500
        assert server.process.wait(DEADLINE_S) == 1
        assert "model.safetensors changed while it was in use" in server.log()
    assert store.stat()["chunks"] == 0
