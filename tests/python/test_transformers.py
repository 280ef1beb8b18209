"""Hits, misses and faults around `generate`. Plain transformers gives the right answer."""

import json

import pytest
import torch

import kvferry
from kvferry.transformers import PromptCache
from models import (
    CHUNK,
    GREEDY,
    KINDS,
    assert_same_kv,
    connect,
    generate_counting,
    make_ids,
    make_model,
)
from support import eventually, run_python

# `past_key_values` is the name that every release of transformers 5 accepts.
pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values.*:FutureWarning")

TOKENS = 3 * CHUNK + 20


class Recorder:
    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.tokens.append("end")


def expected_hit(kind, tokens):
    return tokens - tokens % CHUNK if kind == "narrow-window" else tokens


def restart(store, client, damaged=None):
    store.stop()
    eventually(lambda: not client.connected)
    if damaged is not None:
        store.damage(damaged.cpu().contiguous().view(torch.uint8).numpy().tobytes())
    store.start()
    client.wait_ready()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_restored_kv_is_bit_identical(client, device, kind, dtype):
    model, ids = make_model(kind, device, dtype), make_ids(TOKENS, device)
    prompts = connect(model, client)
    computed = prompts.restore(ids)
    assert computed.restored_tokens == 0
    output = model.generate(ids, past_key_values=computed, **GREEDY)
    assert output.equal(model.generate(ids, **GREEDY))
    assert prompts.save(computed) == TOKENS

    restored = prompts.restore(ids)
    assert restored.restored_tokens == expected_hit(kind, TOKENS - 1)
    assert_same_kv(restored, computed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_restores_each_turn_and_gives_the_same_tokens(client, device, kind):
    model, ids = make_model(kind, device), make_ids(TOKENS, device)
    prompts = connect(model, client)
    known = 0
    for turn in range(4):
        expected = model.generate(ids, **GREEDY)
        output, restored = generate_counting(prompts, ids)
        assert restored >= known - known % CHUNK
        assert kind == "narrow-window" or restored == known
        assert output.equal(expected)

        cache = prompts.restore(ids)
        assert cache.restored_tokens > len(ids[0]) - 1 - CHUNK
        assert model.generate(ids, past_key_values=cache, **GREEDY).equal(expected)
        known = len(output[0]) - 1
        ids = torch.cat([output, make_ids(11, device, seed=turn)], dim=1)


def test_these_models_notice_wrong_kv(client):
    model, ids = make_model(), make_ids(TOKENS)
    prompts = connect(model, client)
    expected = prompts.generate(ids, **GREEDY)
    cache = prompts.restore(ids)
    cache.layers[1].values[:, :, CHUNK : 2 * CHUNK] = 0
    assert not model.generate(ids, past_key_values=cache, **GREEDY).equal(expected)


@pytest.mark.parametrize("kind", ["gqa", "hybrid"])
def test_a_prompt_that_diverges_restores_the_shared_chunks(client, device, kind):
    model, ids = make_model(kind, device), make_ids(TOKENS, device)
    prompts = connect(model, client)
    prompts.generate(ids, **GREEDY)
    other = torch.cat([ids[:, : 2 * CHUNK + 5], make_ids(30, device, seed=9)], dim=1)
    output, restored = generate_counting(prompts, other)
    assert restored == 2 * CHUNK
    assert output.equal(model.generate(other, **GREEDY))


def test_a_prompt_of_one_token_is_computed(client):
    model, ids = make_model(), make_ids(1)
    prompts = connect(model, client)
    for _ in range(2):
        output, restored = generate_counting(prompts, ids)
        assert restored == 0
        assert output.equal(model.generate(ids, **GREEDY))


def test_without_a_store_generation_is_cold(folder, device):
    model, ids = make_model(device=device), make_ids(TOKENS, device)
    with kvferry.Client(folder / "nobody.sock") as client:
        prompts = connect(model, client)
        output = prompts.generate(ids, return_dict_in_generate=True, **GREEDY)
        assert output.sequences.equal(model.generate(ids, **GREEDY))
        cache = prompts.restore(ids)
        model.generate(ids, past_key_values=cache, **GREEDY)
        assert (prompts.restored_tokens, prompts.save(cache)) == (0, 0)


@pytest.mark.parametrize("overlapped", [False, True], ids=["restore", "generate"])
@pytest.mark.parametrize("kind", ["gqa", "hybrid"])
def test_a_damaged_disk_gives_the_right_answer(store, client, device, kind, overlapped, caplog):
    model, ids = make_model(kind, device), make_ids(TOKENS, device)
    prompts = connect(model, client)
    computed = prompts.restore(ids)
    expected = model.generate(ids, past_key_values=computed, **GREEDY)
    prompts.save(computed)
    restart(store, client, damaged=computed.layers[-1].keys[0, 1, 3 * CHUNK - 2])
    assert client.lookup(kvferry.Prompt(prompts.namespace, ids[0])).tokens == TOKENS

    streamer = Recorder()
    if overlapped:
        output, restored = generate_counting(prompts, ids, streamer=streamer)
    else:
        cache = prompts.restore(ids)
        restored = cache.restored_tokens
        output = model.generate(ids, past_key_values=cache, streamer=streamer, **GREEDY)
        prompts.save(cache, output)
    assert restored == (2 * CHUNK if kind == "gqa" else 0)
    assert "corrupt" in caplog.text
    assert output.equal(expected)
    assert streamer.tokens == [*expected[0].tolist(), "end"]

    output, restored = generate_counting(prompts, ids)
    assert restored == TOKENS - 1
    assert output.equal(expected)


def test_a_new_process_hits_the_disk(folder, device):
    make_model().save_pretrained(folder / "model")
    code = """
        import json, sys
        import kvferry, transformers
        from kvferry.transformers import PromptCache
        from models import GREEDY, make_ids

        folder, device = sys.argv[1:]
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model").to(device)
        client = kvferry.Client(
            f"{folder}/sock", embed=True, ram="16MiB", disk=f"{folder}/disk", disk_size="16MiB"
        )
        prompts = PromptCache(model, client)
        output = prompts.generate(make_ids(600, device), **GREEDY)
        print(json.dumps([prompts.restored_tokens, output.tolist()]))
    """
    model, ids = make_model(device=device), make_ids(600, device)
    options = {"ram": "16MiB", "disk": folder / "disk", "disk_size": "16MiB"}
    with kvferry.Client(folder / "sock", embed=True, **options) as client:
        output = PromptCache(model, client, checkpoint=folder / "model").generate(ids, **GREEDY)
    printed = run_python(code, folder, device, PYTHONHASHSEED="7").stdout
    assert json.loads(printed) == [599, output.tolist()]
