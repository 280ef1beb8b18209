"""The engine's answers, against those of transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers

from models import VOCABULARY
from references import TOLERANCE, check_rounding, load, reference, serve
from serving import MODEL_NAME, Server, change_json, ids_of, logprobs_of, make_prompt, save_model

TRAINED = {"original_max_position_embeddings": 64, "rope_theta": 5000.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | TRAINED, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("llama", {"rope_parameters": YARN | TRAINED | {"beta_fast": 4, "truncate": False}}),
    "mistral": ("sliding", {"head_dim": 128, "num_key_value_heads": 1}),
    "qwen2": ("hybrid", {"rope_parameters": YARN | TRAINED, "hidden_size": 256}),
    "qwen3": ("qwen3", {"head_dim": 64, "rms_norm_eps": 1e-2, "tie_word_embeddings": True}),
}


def check_greedy(model, prompt, answer):
    expected = reference(model, prompt, ids_of(answer))
    assert ids_of(answer) == expected.argmax(-1).tolist()
    assert logprobs_of(answer) == pytest.approx(expected.amax(-1).tolist(), abs=TOLERANCE)


def write_as_transformers_4(folder):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_gives_the_same_tokens_in_a_mixed_batch(family, folder, device):
    kind, changes = FAMILIES[family]
    model = save_model(folder, kind, shard_size="100KB", **changes)
    assert len(list(folder.glob("*.safetensors"))) > 1
    prompts = [make_prompt(count, seed=count) for count in (1, 17, 150, 333)]
    for _ in ("transformers 5", "transformers 4"):
        with (
            serve(folder, device, "--max-num-batched-tokens", 100) as server,
            ThreadPoolExecutor(len(prompts)) as pool,
        ):
            answers = list(pool.map(lambda each: server.complete(each, max_tokens=20), prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            check_greedy(model, prompt, answer)
        if "rope_parameters" in (folder / "config.json").read_text():
            write_as_transformers_4(folder)


def leave_rope_scaling_empty(folder):
    change_json(folder / "config.json", rope_scaling={})


def name_the_tied_weight_as_the_head(folder):
    path = folder / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    safetensors.torch.save_file(weights, path)


@pytest.mark.parametrize("rewrite", [leave_rope_scaling_empty, name_the_tied_weight_as_the_head])
def test_what_other_tools_write_is_read_as_transformers_does(rewrite, folder, device):
    kind, changes = FAMILIES["llama3"]
    save_model(folder, kind, **changes)
    rewrite(folder)
    prompt = make_prompt(100)
    with serve(folder, device) as server:
        check_greedy(load(folder, torch.float32), prompt, server.complete(prompt))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama3", torch.bfloat16),
        ("mistral", torch.bfloat16),
        ("qwen2", torch.bfloat16),
        ("qwen3", torch.bfloat16),
        ("qwen3", torch.float16),
    ],
)
def test_16_bits_err_at_most_twice_as_much_as_transformers(family, dtype, folder, device):
    kind, changes = FAMILIES[family]
    save_model(folder, kind, dtype, initializer_range=0.05, **changes)
    prompt = make_prompt(200)
    with serve(folder, device) as server:
        answer = server.complete(prompt, max_tokens=100, temperature=1, seed=1)
        assert str(dtype).removeprefix("torch.") in server.log()
    check_rounding(folder, dtype, device, prompt, answer)


def test_smollm2_chats_as_in_transformers(smollm2, device):
    model = load(smollm2, torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    messages = [{"role": "user", "content": "Name the capital of France, and its river. 🙂"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with Server(smollm2, "--device", device.type, "--dtype", "float32") as server:
        answer = server.complete(prompt, max_tokens=40)
        body = {"model": MODEL_NAME, "messages": messages, "temperature": 0, "max_tokens": 40}
        chat = json.loads(server.request("/v1/chat/completions", body)[1])
    check_greedy(model, prompt, answer)
    text = chat["choices"][0]["message"]["content"]
    assert text == tokenizer.decode(ids_of(answer), skip_special_tokens=True)
    assert "Paris" in text


@pytest.mark.parametrize("flags", [("--steps-in-flight", 2), ("--draft-tokens", 4)])
def test_penalties_and_biases_change_the_logits_as_described(flags, folder, device):
    model = save_model(folder)
    prompt = make_prompt(30)
    favourite = 7
    fields = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    with serve(folder, device, *flags) as server:
        ids = ids_of(server.complete(prompt, max_tokens=80, logit_bias={favourite: 5}, **fields))
        stopped = server.complete(
            prompt,
            max_tokens=9,
            min_tokens=5,
            stop_token_ids=[favourite],
            logit_bias={favourite: 99},
        )
    assert ids_of(stopped).index(favourite) == 5
    assert ids.count(favourite) > 1
    with torch.no_grad():
        all_logits = model(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits[0]
    for place, logits in enumerate(all_logits):
        seen = list(set(prompt + ids[:place]))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.2, logits[seen] * 1.2)
        counts = torch.tensor(ids[:place], dtype=torch.long).bincount(minlength=VOCABULARY)
        logits -= 0.3 * counts + 0.7 * (counts > 0)
        logits[favourite] += 5
        assert ids[place] == logits.argmax()


def test_drafts_and_planning_ahead_change_no_answer(folder, device):
    save_model(folder)
    prompt = make_prompt(40)
    # With three tokens to choose from, an answer often repeats itself.
    fields = {"max_tokens": 120, "temperature": 2, "logit_bias": dict.fromkeys((3, 4, 5), 50)}
    answers = []
    for flags in [("--steps-in-flight", 1), ("--steps-in-flight", 2), ("--draft-tokens", 3)]:
        with serve(folder, device, *flags) as server:
            choices = server.complete(prompt, seed=9, n=3, **fields)["choices"]
            answers.append([choice["token_ids"] for choice in choices])
            accepted = server.metric("engine_accepted_tokens_total")
            drafted = server.metric("engine_drafted_tokens_total")
    assert answers[0] == answers[1] == answers[2]
    assert answers[0][0] != answers[0][1]
    assert 20 < accepted < drafted


def test_the_generation_config_gives_defaults_and_stop_tokens(folder, device):
    save_model(folder)
    prompt = make_prompt(10)
    with serve(folder, device) as server:
        greedy = ids_of(server.complete(prompt, max_tokens=12))
    settings = {"top_k": 1, "temperature": 1.5, "eos_token_id": [VOCABULARY, greedy[6]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with serve(folder, device) as server:
        assert (
            ids_of(server.complete(prompt, temperature=None))
            == greedy[: greedy.index(greedy[6]) + 1]
        )
        assert ids_of(server.complete(prompt, max_tokens=12, ignore_eos=True)) == greedy


def test_seeded_weights_need_only_a_config_and_are_the_same_each_time(folder, device):
    save_model(folder)
    (folder / "model.safetensors").unlink()
    answers = []
    for _ in range(2):
        with serve(folder, device, "--seeded-weights") as server:
            answers.append(ids_of(server.complete([1, 2, 3], max_tokens=30)))
    assert answers[0] == answers[1]
    assert len(set(answers[0])) > 3
