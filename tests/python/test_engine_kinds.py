"""Every kind of cache through every tier: sliding windows, MLA's latent, and fp8."""

import re

import pytest
import torch
import transformers

from handoffs import Cluster, prefill
from kvferry.transformers import PromptCache
from models import generate_counting
from serving import (
    Server,
    assert_alike,
    assert_same,
    cached,
    failures,
    ids_of,
    logprobs_of,
    make_prompt,
    save_model,
    settle,
    sources,
)

# One token more than whole blocks, so that a hit in any tier leaves the same work to do.
PROMPT = make_prompt(57 * 16 + 1)
HIT = len(PROMPT) - 1
FP8 = ["--kv-dtype", "fp8"]
KINDS = {
    "mistral": ("sliding", []),
    "qwen": ("hybrid", []),
    "gemma": ("gemma", []),
    "deepseek-v2": ("deepseek-v2", []),
    "deepseek-v3": ("deepseek-v3", []),
    "llama-fp8": ("llama", FP8),
    "gemma-fp8": ("gemma", FP8),
    "deepseek-v3-fp8": ("deepseek-v3", FP8),
}


def serve(folder, *flags):
    return Server(folder, "--no-tokenizer", *flags)


@pytest.mark.parametrize(("kind", "flags"), KINDS.values(), ids=KINDS)
def test_cold_equals_ram_disk_peer_and_handoff(kind, flags, folder, device):
    save_model(folder, kind)
    flags = [*flags, "--device", device, "--always-load"]

    def answer_of(store, **fields):
        with serve(folder, "--store", store.socket, "--max-num-seqs", 2, *flags) as server:
            return server.complete(PROMPT, max_tokens=4, **fields)

    with Cluster(folder) as cluster:
        home = cluster.add_store("--disk", folder / "disk", "--disk-size", "16M")
        other = cluster.add_store()
        cold, from_ram, from_peer = answer_of(home), answer_of(home), answer_of(other)
        giver = cluster.add_engine(folder, "--tp", 2, *flags, store=home)
        params = prefill(giver, PROMPT, cache_salt="handed")
        handed = answer_of(other, cache_salt="handed", kv_transfer_params=params)
        giver.stop()
        other.stop()
        home.stop()
        home.start()
        from_disk = answer_of(home)
    assert [sources(each) for each in (cold, from_ram)] == [(0, 0, 0), (0, HIT, 0)]
    assert sum(sources(from_disk)) == HIT
    assert min(sources(from_disk)[2], cached(from_peer, "peer"), cached(handed, "peer")) > 0
    for answer in from_peer, handed:
        assert cached(answer) == HIT
    assert logprobs_of(from_ram) == logprobs_of(from_disk) == logprobs_of(from_peer)
    if device.type == "cpu":
        assert_same(from_ram, cold, device)
    # Other sums differ in their last bits, which may tip an fp8 value over.
    tolerance = 0.1 if "fp8" in flags else 1e-3
    for answer in from_ram, handed:
        assert_alike(answer, cold, tolerance)


def test_a_window_frees_its_blocks_so_a_small_pool_serves_any_length(folder, device):
    save_model(folder, "sliding")
    with serve(folder, "--device", device, "--no-store") as server:
        expected = server.complete(PROMPT, max_tokens=100)
    for flags in (["--kv-blocks", 5, "--no-store"], ["--kv-blocks", 20]):
        with serve(folder, "--device", device, *flags) as server:
            assert_same(server.complete(PROMPT, max_tokens=100), expected, device)
            assert server.metric("engine_streamed_tokens_total") == 0


def test_a_hit_loads_only_the_chunks_of_the_window(folder, store):
    save_model(folder, "hybrid")
    for _ in range(2):
        with serve(folder, "--store", store.socket) as server:
            answer = server.complete(PROMPT, max_tokens=1)
    assert sources(answer) == (0, HIT, 0)
    two_layers_bytes = 512
    least = (HIT + HIT % 256) * two_layers_bytes
    assert least <= store.stat()["read_bytes"]["ram"] < 1.1 * least


@pytest.mark.parametrize(("group", "chunk"), [(0, 1), (1, 3)], ids=["full", "sliding"])
def test_one_group_that_fails_to_load_is_recomputed(group, chunk, folder, store, device):
    save_model(folder, "hybrid")
    flags = ["--device", device, "--store", store.socket]
    with serve(folder, *flags) as server:
        cold = server.complete(PROMPT, max_tokens=1)
    store.damage_in_ram(chunk, group=group, layer=1)
    with serve(folder, *flags) as server:
        answer = server.complete(PROMPT, max_tokens=1)
        assert failures(server, "load") == 1
    assert sources(answer) == (0, chunk * 256, 0)
    assert_same(answer, cold, device)


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_preempted_hybrids_resume_and_next_turns_hit(kind, folder, device):
    save_model(folder, kind)
    prompts = [make_prompt(300, seed=seed) for seed in range(3)]
    with serve(folder, "--device", device, "--kv-blocks", 48, "--steps-in-flight", 2) as server:
        alone = [server.complete(each, max_tokens=260, cache_salt="alone") for each in prompts]
        together = server.complete(prompts, max_tokens=260)
        assert server.metric("engine_preemptions_total") > 0
        assert server.metric("engine_resumed_tokens_total") > 0
        settle(server)
        turn = [*prompts[0], *ids_of(alone[0]), 7]
        hit, cold = (server.complete(turn, cache_salt=salt) for salt in ("alone", "new"))
    for choice, expected in zip(together["choices"], alone, strict=True):
        assert_same({"choices": [choice]}, expected, device)
    assert sum(sources(hit)) == len(turn) - 2
    assert_same(hit, cold, device)


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_transformers_shares_the_kv_of_a_hybrid(kind, folder, store, client):
    save_model(folder, kind)
    prompts = PromptCache(transformers.AutoModelForCausalLM.from_pretrained(folder), client)
    prompt = PROMPT[:769]
    with serve(folder, "--store", store.socket) as server:
        ours = server.complete(prompt, max_tokens=8)
    output, restored = generate_counting(prompts, torch.tensor([prompt]))
    assert (restored, output[0, 769:].tolist()) == (768, ids_of(ours))


def test_ranks_store_the_latent_once(folder, store):
    config = save_model(folder, "deepseek-v3").config
    with serve(folder, "--store", store.socket, "--tp", 2) as server:
        server.complete(PROMPT[:512], max_tokens=1)
    entry_bytes = 4 * (config.kv_lora_rank + config.qk_rope_head_dim)
    least = 512 * config.num_hidden_layers * entry_bytes
    assert least <= store.stat()["written_bytes"]["ram"] < 1.1 * least


@pytest.mark.parametrize(
    ("kind", "shape", "token_bytes", "gain"),
    [
        ("llama", {"head_dim": 64}, 2 * (128 + 4), 1.9),
        ("deepseek-v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 656, 1.75),
    ],
)
def test_fp8_takes_less_room_and_keeps_apart(kind, shape, token_bytes, gain, folder, store):
    layers = save_model(folder, kind, **shape).config.num_hidden_layers
    pool_mib = []
    for flags in (["--dtype", "bfloat16"], ["--dtype", "bfloat16", *FP8], FP8):
        with serve(folder, "--store", store.socket, "--kv-blocks", 4096, *flags) as server:
            assert sources(server.complete(PROMPT[:300], max_tokens=1)) == (0, 0, 0)
            pool_mib.append(float(re.search(r"with (\S+) MiB of", server.log())[1]))
    assert pool_mib[0] / pool_mib[1] >= gain
    spaces = [each["description"] for each in store.stat()["namespaces"]]
    sizes = [each["groups"][0]["token_bytes"] for each in spaces if "fp8" in each["dtype"]]
    assert sizes == [layers * token_bytes] * 2
