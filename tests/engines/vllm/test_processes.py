"""Engines in processes of their own: a real model behind `vllm serve`, and several ranks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import make_prompt
from engines import HIT, PROMPT, reference, transfer_config
from vllm_serve import serve

import kvferry
from kvferry.transformers import PromptCache
from models import SMOLLM2
from support import eventually

LICENCE = (Path(__file__).parents[3] / "LICENSE").read_text()


def test_smollm2_is_shared_by_two_servers_and_transformers_through_an_embedded_disk(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    from_vllm, from_transformers = (
        tokenizer(LICENCE[first:]).input_ids[:600] for first in (0, 4000)
    )
    store = {"ram": "256MiB", "disk": str(folder / "disk"), "disk_size": "256MiB"}
    options = {"embed": True, "chunk_tokens": None, **store}
    connector = transfer_config(folder / "store.sock", options)

    with serve(SMOLLM2, connector, "--block-size", "16") as server:
        tokens, cached = server.answer(from_vllm)
        assert cached == 0
        eventually(lambda: server.metric("vllm:kvferry_tokens_total", direction="store") >= 592)

    with kvferry.Client(folder / "store.sock", embed=True, **store) as client:
        prompts = PromptCache(model, client)
        answers = [
            prompts.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, 600:]
            for ids in (from_vllm, from_transformers)
        ]
        assert prompts.restored_tokens == 592
    assert answers[0].tolist() == tokens

    with serve(SMOLLM2, connector, "--block-size", "64") as server:
        assert server.answer(from_vllm) == (tokens, 576)
        assert server.answer(from_transformers) == (answers[1].tolist(), 576)
        transfers = "vllm:kvferry_transfers_total"
        eventually(lambda: server.metric(transfers, direction="load", result="ok") == 2)
        assert server.metric("vllm:kvferry_transfer_seconds_count", direction="load") == 2
        assert server.metric("vllm:external_prefix_cache_hits_total") == 2 * 576


def test_data_parallel_ranks_share_one_embedded_store(checkpoint, folder):
    connector = transfer_config(folder / "store.sock", {"embed": True, "ram": "32MiB"})
    flags = ["--data-parallel-size", "2", "--block-size", "16", "--tokenizer", SMOLLM2]
    with serve(checkpoint(), connector, *flags) as server:
        expected = reference(checkpoint(), PROMPT)
        assert server.answer(PROMPT, **{"X-data-parallel-rank": "0"}) == (expected, 0)
        eventually(lambda: server.metric("vllm:kvferry_tokens_total", direction="store") >= HIT)
        assert server.answer(PROMPT, **{"X-data-parallel-rank": "1"}) == (expected, HIT)
        prompts = [make_prompt(100, seed) for seed in range(8)] * 2
        with ThreadPoolExecutor(4) as threads:
            answers = [tokens for tokens, _ in threads.map(server.answer, prompts)]
        assert answers == [reference(checkpoint(), prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("hybrid", "pipeline_parallel_size"),
        ("one-kv-head", "tensor_parallel_size"),
        ("mla", "tensor_parallel_size"),
    ],
)
def test_two_ranks_and_one_read_each_others_kv_and_no_shard_is_written_twice(
    start, store, checkpoint, kind, ranks
):
    path = checkpoint(kind)
    others = [make_prompt(150, seed) for seed in (2, 3)]
    start(path, store).answer(PROMPT)
    prompt_bytes = store.stat()["written_bytes"]["ram"]
    engine = start(path, store, distributed_executor_backend="mp", **{ranks: 2})
    assert engine.answer(PROMPT) == (reference(path, PROMPT), HIT)
    engine.answer_all(others)
    assert store.stat()["written_bytes"]["ram"] < 4 * prompt_bytes
    engine = start(path, store)
    assert engine.answer_all(others) == [(reference(path, each), HIT) for each in others]


def test_a_load_that_fails_or_stalls_on_one_rank_is_computed_on_all(start, start_store, checkpoint):
    path = checkpoint()
    store, astray = start_store(), start_store("astray")
    other = make_prompt(150, seed=2)
    start(path, store).answer(PROMPT)
    ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    engine = start(path, store, {"timeout_ms": 3000}, async_scheduling=True, **ranks)
    assert engine.answer(PROMPT) == (reference(path, PROMPT), HIT)
    engine.answer(other)

    engine.llm.collective_rpc("move_to_store", args=(1, str(astray.socket)))
    assert engine.answer(PROMPT).tokens == reference(path, PROMPT)
    with astray.frozen():
        assert engine.answer(other).tokens == reference(path, other)
    assert engine.results_of("load") == ["ok", "miss", "timeout"]
    assert start(path, store).answer(other) == (reference(path, other), HIT)
