"""The same tokens under other weights, settings or content are a miss."""

import shutil

import checkpoints
import pytest
import safetensors.torch
from checkpoints import make_prompt
from engines import HIT, PROMPT, greedy, reference
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.lora.request import LoRARequest

import kvferry


def test_a_salt_and_a_tenant_keep_prompts_apart(start, store, checkpoint):
    engine = start(checkpoint(), store, {"tenant": "a"})

    def cached(salt):
        return engine.answer({"prompt_token_ids": PROMPT, "cache_salt": salt}).cached

    assert [cached(salt) for salt in ("x", "y", None, "x", None)] == [0, 0, 0, HIT, HIT]
    with kvferry.Client(store.socket) as client:
        client.purge(tenant="a", salt="x")
    assert [cached("x"), cached("y")] == [0, HIT]
    assert start(checkpoint(), store, {"tenant": "b"}).answer(PROMPT).cached == 0


def test_a_salt_that_no_key_can_hold_only_costs_the_cache(start, store, checkpoint):
    engine = start(checkpoint(), store)
    prompt = {"prompt_token_ids": PROMPT, "cache_salt": "a\0b"}
    assert [engine.answer(prompt) for _ in range(2)] == [(reference(checkpoint(), PROMPT), 0)] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "fp8"},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_dtype_or_rope_misses(start, store, checkpoint, change):
    start(checkpoint(), store).answer(PROMPT)
    engine = start(checkpoint(), store, **change)
    assert [engine.answer(PROMPT).cached for _ in range(2)] == [0, HIT]


def test_weights_are_known_by_their_bytes_and_not_by_their_path(start, store, checkpoint, folder):
    path = shutil.copytree(checkpoint(), folder / "model")
    start(checkpoint(), store).answer(PROMPT)
    assert start(str(path), store).answer(PROMPT).cached == HIT
    shutil.copy(f"{checkpoint(seed=1)}/model.safetensors", path)
    assert start(str(path), store).answer(PROMPT) == (reference(checkpoint(seed=1), PROMPT), 0)


def test_an_adapter_is_known_by_its_content(start, store, checkpoint, folder):
    base = checkpoint()
    first, second = (checkpoints.save_adapter(folder / str(n), base, seed=n) for n in (1, 2))
    copy = str(shutil.copytree(first, folder / "copy"))
    engine = start(base, store, enable_lora=True)
    assert engine.answer(PROMPT).cached == 0
    for number, (path, cached) in enumerate([(first, 0), (second, 0), (copy, HIT)], 1):
        answer = engine.answer(PROMPT, lora_request=LoRARequest("same name", number, path))
        assert answer == (reference(path, PROMPT), cached)


def test_an_adapter_overwritten_behind_vllm_poisons_nothing(start, store, checkpoint, folder):
    base = checkpoint()
    path, newer = (checkpoints.save_adapter(folder / str(n), base, seed=n) for n in (1, 2))
    expected = reference(path, PROMPT)
    request = LoRARequest("adapter", 1, path)
    engine = start(base, store, enable_lora=True)
    engine.llm.llm_engine.add_lora(request)
    shutil.copytree(newer, path, dirs_exist_ok=True)
    assert engine.answer(PROMPT, lora_request=request) == (expected, 0)  # vLLM has the old one
    answer = engine.answer(PROMPT, lora_request=LoRARequest("newer", 2, newer))
    assert answer == (reference(newer, PROMPT), 0)


def test_an_adapters_id_can_be_given_to_another(start, store, checkpoint, folder):
    base = checkpoint()
    paths = [checkpoints.save_adapter(folder / str(n), base, seed=n) for n in (1, 2)]
    engine = start(base, store, enable_lora=True)
    for path in paths:
        request = LoRARequest("adapter", 1, path)
        answers = [engine.answer(PROMPT, lora_request=request) for _ in range(2)]
        assert answers == [(reference(path, PROMPT), cached) for cached in (0, HIT)]
        engine.llm.llm_engine.remove_lora(1)


def ask_about_image(engine, seed, **more):
    ids = [*PROMPT[:70], checkpoints.IMAGE_TOKEN, *PROMPT[70:115]]
    media = {"image": checkpoints.make_image(seed)}
    return engine.answer({"prompt_token_ids": ids, "multi_modal_data": media} | more)


def test_images_and_their_processing_count_from_their_position_on(start, store, folder):
    path = checkpoints.save_image_model(folder / "model")
    engine = start(path, store, skip_tokenizer_init=False)
    first, second = ask_about_image(engine, 1), ask_about_image(engine, 2)
    assert (first.cached, second.cached) == (0, 64)
    assert first.tokens != second.tokens
    engine = start(path, store, skip_tokenizer_init=False)
    assert ask_about_image(engine, 1) == (first.tokens, HIT)
    assert ask_about_image(engine, 2) == (second.tokens, HIT)

    file = folder / "model" / "processor_config.json"
    file.write_text(file.read_text().replace('"do_normalize": true', '"do_normalize": false'))
    assert ask_about_image(start(path, store, skip_tokenizer_init=False), 1).cached == 64


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"enable_prefix_caching": False, "mm_processor_cache_gb": 0}, {}),
        ({}, {"multi_modal_uuids": {"image": ["first"]}}),
    ],
    ids=["numbered by vLLM", "named by the client"],
)
def test_an_image_that_is_not_hashed_means_nothing_to_another_engine(
    start, store, folder, settings, names
):
    path = checkpoints.save_image_model(folder / "model")
    first, second = (
        ask_about_image(start(path, store, skip_tokenizer_init=False, **settings), seed, **names)
        for seed in (1, 2)
    )
    assert second.cached == 64
    assert first.tokens != second.tokens


def test_prompt_embeddings_count_where_token_ids_would(start, store, checkpoint):
    path = checkpoint()
    table = checkpoints.load(path).get_input_embeddings().weight.detach()
    engine = start(path, store, enable_prompt_embeds=True)
    fork = PROMPT[:70] + make_prompt(80, seed=2)
    for ids, cached in (PROMPT, 0), (fork, 64), (PROMPT, HIT):
        assert engine.answer({"prompt_embeds": table[ids]}) == (reference(path, ids), cached)
    assert engine.answer([0] * 150).cached == 0  # the ids that vLLM puts in their place


def reload_from_disk(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def load_into_the_model(engine, path):
    weights = safetensors.torch.load_file(f"{path}/model.safetensors")
    engine.llm.apply_model(lambda model: model.load_weights(weights.items()))


@pytest.mark.parametrize("update", [reload_from_disk, load_into_the_model])
@pytest.mark.parametrize("is_async", [False, True])
def test_weights_updated_live_get_a_namespace_of_their_own(
    start, store, checkpoint, update, is_async
):
    old, new = checkpoint(), checkpoint(seed=1)
    other = make_prompt(150, seed=2)
    engine = start(old, store, async_scheduling=is_async)
    engine.answer(PROMPT)
    update(engine, new)
    answers = engine.answer_all([PROMPT, other])  # before the scheduler has heard of it
    assert [each.tokens for each in answers] == [reference(new, PROMPT), reference(new, other)]
    assert engine.answer(other) == (reference(new, other), HIT)
    engine = start(old, store)
    assert engine.answer(other) == (reference(old, other), 0)
    assert engine.answer(PROMPT) == (reference(old, PROMPT), HIT)


def test_named_weights_are_shared_but_never_what_the_old_ones_computed(start, store, checkpoint):
    old, new = checkpoint(), checkpoint(seed=1)
    cached_by_vllm, running, fresh = (make_prompt(150, seed) for seed in (2, 3, 4))
    engine = start(old, store)
    engine.answer(cached_by_vllm)
    name = engine.add(running, greedy(60))
    engine.step_until(lambda: engine.request(name).num_output_tokens > 2)
    reload_from_disk(engine, new)
    engine.llm.collective_rpc("kvferry_name_weights", args=("step 2",))
    engine.add(cached_by_vllm)  # with no reset between, vLLM serves it from the old KV
    engine.add(fresh)
    engine.settle()

    engine = start(new, store, {"fingerprint": "step 2"})
    answers = engine.answer_all([cached_by_vllm, running, fresh])
    assert [each.cached for each in answers] == [0, 0, HIT]
    assert answers[2].tokens == reference(new, fresh)


def test_resetting_the_connector_forgets_all_but_leaves_other_engines_theirs(
    start, store, checkpoint
):
    engine = start(checkpoint(), store)
    engine.answer(PROMPT)
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    assert [engine.answer(PROMPT).cached for _ in range(2)] == [0, HIT]
    assert start(checkpoint(), store).answer(PROMPT).cached == HIT


def test_a_pause_keeps_the_namespace_only_if_told_that_the_weights_stay(start, store, checkpoint):
    engine = start(checkpoint(), store)
    for resets_connector, cached in (False, HIT), (True, 0):
        prompt = make_prompt(150, seed=10 + cached)
        engine.add(prompt, greedy(1))
        engine.step_until(engine.scheduler.connector.has_pending_push_work)  # a store is queued
        engine.core.pause_scheduler(reset_connector=resets_connector)
        get_kv_transfer_group().unregister_kv_caches()  # as sleep does, and wake_up the next
        engine.core._set_kv_connector_handshake_metadata()
        engine.core.resume_scheduler()
        engine.settle()
        assert engine.answer(prompt) == (reference(checkpoint(), prompt), cached)
