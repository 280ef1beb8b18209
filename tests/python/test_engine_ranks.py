"""Tensor parallelism: the answers of one rank, and a clean end when any rank dies."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from serving import (
    Server,
    assert_alike,
    cached,
    failures,
    ids_of,
    logprobs_of,
    make_prompt,
    save_model,
    serve_command,
    settle,
)
from support import DEADLINE_S, eventually, run

PROMPT = make_prompt(300)
HIT = len(PROMPT) - 1
BIASES = {"attention_bias": True, "mlp_bias": True}
EIGHT_HEADS = {"num_attention_heads": 8, "head_dim": 64}


def serve(folder, tp, *flags, device="cpu"):
    ranks = ["--tp", tp, "--share-gpus", "--max-num-seqs", 8, "--kv-blocks", 128]
    return Server(folder, "--device", device, "--no-tokenizer", *ranks, *flags)


def followers(server):
    pid = server.process.pid
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(
    ("tp", "kind", "changes", "flags"),
    [
        (2, "llama", BIASES | {"vocab_size": 301}, ("--steps-in-flight", 2)),
        (
            3,
            "hybrid",
            {
                "hidden_size": 96,
                "num_attention_heads": 6,
                "intermediate_size": 104,
                "num_key_value_heads": 3,
            },
            ("--draft-tokens", 3),
        ),
        (4, "qwen3", EIGHT_HEADS | {"tie_word_embeddings": True}, ("--seeded-weights",)),
    ],
)
def test_ranks_answer_as_one_does(tp, kind, changes, flags, folder, device):
    save_model(folder, kind, **changes)
    prompts = [PROMPT[:count] for count in (1, 17, 300)]

    def ask(prompt):
        return server.complete(prompt, max_tokens=12, temperature=0.5, seed=3)

    answers = []
    for count in 1, tp:
        with (
            serve(folder, count, "--no-store", *flags, device=device) as server,
            ThreadPoolExecutor(len(prompts)) as pool,
        ):
            assert len(followers(server)) == count - 1
            answers.append(list(pool.map(ask, prompts)))
    for alone, together in zip(*answers, strict=True):
        assert_alike(together, alone)


def test_16_bit_ranks_stay_close_to_one(folder, device):
    save_model(folder, dtype=torch.bfloat16, initializer_range=0.05, **EIGHT_HEADS)
    tops = []
    for tp in 1, 2:
        with serve(folder, tp, "--no-store", device=device) as server:
            tops.append(
                [logprobs_of(server.complete(PROMPT[:n], max_tokens=1))[0] for n in (9, 300)]
            )
    assert tops[1] == pytest.approx(tops[0], abs=0.05)


def test_replicated_heads_are_stored_once_and_hit_at_any_size(checkpoint, store):
    with serve(checkpoint, 4, "--store", store.socket) as server:
        cold = server.complete(PROMPT, max_tokens=1)
    assert (store.stat()["chunks"], store.stat()["shards"]) == (2, 2 * 2)
    for tp in 1, 2, 4:
        with serve(checkpoint, tp, "--store", store.socket) as server:
            answer = server.complete(PROMPT, max_tokens=1)
        assert cached(answer) == HIT
        assert_alike(answer, cold)


def test_a_load_that_fails_on_one_rank_is_recomputed_on_all(checkpoint, folder):
    disk = ["--disk", folder, "--disk-size", "8M"]
    with serve(checkpoint, 2, *disk) as server:
        cold = server.complete(PROMPT)
    data = bytearray((folder / "data").read_bytes())
    # In a shard's header: the key, group 0, head 1, all 4 layers, and the tail's 44 tokens.
    (tail,) = re.finditer(rb"KVFS.{34}\0\0\x01\0\0\0\x04\0\x2c\0", data, re.DOTALL)
    data[tail.start() + 1000] ^= 1
    with open(folder / "data", "r+b") as file:
        file.write(data)
    with serve(checkpoint, 2, *disk) as server:
        answer = server.complete(PROMPT)
        assert failures(server, "load") == 1
    assert cached(answer) == 256
    assert logprobs_of(answer) == logprobs_of(cold)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_load_waits_for_the_slowest_rank_even_after_an_abort(tier, checkpoint, store):
    flags = ["--store", store.socket, "--rank-timeout-ms", DEADLINE_S * 1000]
    with serve(checkpoint, 1, *flags) as server:
        cold = server.complete(PROMPT)
    if tier == "disk":
        store.stop()
        store.start()
    with serve(checkpoint, 2, *flags) as server:
        (rank,) = followers(server)
        os.kill(rank, signal.SIGSTOP)
        with server.connect() as connection:
            connection.request("POST", "/v1/completions", json.dumps({"prompt": PROMPT}))
            eventually(lambda: store.stat()["hit_tokens"][tier] > 0)
        if tier == "disk":  # from RAM, a step may have begun beside the load, and it waits too
            eventually(lambda: server.metric('engine_jobs{state="running"}') == 0)
            assert server.metric("engine_steps_total") == 0
            assert server.metric('engine_kv_blocks{state="used"}') > 0
        os.kill(rank, signal.SIGCONT)
        settle(server)
        assert_alike(server.complete(PROMPT), cold)


def test_ranks_outlast_a_frozen_store_and_preemption(checkpoint, store):
    prompts = [make_prompt(400, seed=seed) for seed in range(4)]
    with serve(checkpoint, 2, "--store", store.socket, "--store-timeout-ms", 1000) as server:
        with store.frozen():
            frozen = server.complete(prompts, max_tokens=200, cache_salt="frozen")
            settle(server)
        eventually(lambda: cached(server.complete(PROMPT[:10], max_tokens=1)) == 9)
        thawed = server.complete(prompts, max_tokens=200)
        assert server.metric("engine_resumed_tokens_total") > 0
    assert thawed["choices"] == frozen["choices"]


@pytest.mark.parametrize(
    ("fate", "is_busy", "words"),
    [
        (signal.SIGKILL, False, "was ended by signal 9"),
        (signal.SIGKILL, True, "was ended by signal 9"),
        (signal.SIGSTOP, True, "was frozen for 3000 ms"),
    ],
)
def test_a_dead_rank_ends_the_engine(fate, is_busy, words, checkpoint, device):
    timeout_ms = 3000 if fate == signal.SIGSTOP else DEADLINE_S * 1000
    with (
        serve(checkpoint, 2, "--rank-timeout-ms", timeout_ms, device=device) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        (rank,) = followers(server)
        if is_busy:
            os.kill(rank, signal.SIGSTOP)
            asked = pool.submit(server.request, "/v1/completions", {"prompt": PROMPT})
        if fate == signal.SIGKILL:
            eventually(lambda: not is_busy or server.metric("engine_steps_total") > 0)
            os.kill(rank, fate)
        if is_busy:
            assert asked.result()[0] == 500
        assert server.process.wait(DEADLINE_S) == 1
        assert f"rank 1 (process {rank}) {words}" in server.log()
    assert is_gone(rank)


def test_followers_outlast_a_signal_to_the_group_but_not_their_leader(checkpoint):
    with serve(checkpoint, 4) as server:
        ranks = followers(server)
        for rank, number in zip(ranks, (signal.SIGTERM, signal.SIGINT), strict=False):
            os.kill(rank, number)
        assert len(ids_of(server.complete(PROMPT))) == 16
        server.kill()
    eventually(lambda: all(map(is_gone, ranks)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--tp", 3), "--tp 3 cannot divide 4 heads and 2 KV heads: this model takes 1, 2, 4"),
        (("--tp", 0), "--tp must be from 1 to 64"),
        (("--tp", 2, "--kv-blocks", 2**30), "--kv-blocks asks for"),
    ],
)
def test_a_wrong_size_is_refused_once(flags, words, checkpoint):
    log = run(*serve_command(checkpoint, "--no-tokenizer", *flags)[1:], status=2).stderr
    assert log.count(words) == 1, log


def test_more_ranks_than_gpus_need_a_flag(folder):
    if not 0 < torch.cuda.device_count() < 8:
        pytest.skip("needs from 1 to 7 CUDA devices")
    save_model(folder, **EIGHT_HEADS)
    command = serve_command(folder, "--no-tokenizer", "--device", "cuda", "--tp", 8)
    assert "see --share-gpus" in run(*command[1:], status=2).stderr
