"""Gemma 3 and DeepSeek: their answers against those of transformers, and what is refused."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers

from models import make_model
from references import TOLERANCE, check_rounding, chosen, reference, serve
from serving import ids_of, logprobs_of, make_prompt, refusal, save_model

PROMPTS = [make_prompt(count, seed=count) for count in (1, 17, 150)]
SMALL = ("--max-num-batched-tokens", 64, "--max-num-seqs", 4, "--kv-blocks", 128, "--share-gpus")
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}
V2_GROUPS = {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2}
FAMILIES = {
    "gemma": ("gemma", {"rope_parameters": GEMMA_ROPES, "attention_bias": True}),
    "v2-lite": ("deepseek-v2", {"rope_parameters": YARN, "n_group": 1, "topk_group": 1}),
    "v2": (
        "deepseek-v2",
        V2_GROUPS
        | {"q_lora_rank": 104, "v_head_dim": 24, "routed_scaling_factor": 3.0}
        | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
    ),
    "v3": ("deepseek-v3", {"rope_parameters": YARN | {"mscale": 1.0}, "kv_lora_rank": 72}),
}
REAL_LATENTS = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}


def ask(folder, device, *flags):
    """Sampled answers, since a greedy one may repeat a token that any arithmetic would give."""

    def complete(prompt):
        return server.complete(prompt, max_tokens=12, temperature=2, seed=len(prompt))

    with serve(folder, device, *SMALL, *flags) as server, ThreadPoolExecutor(3) as pool:
        return list(pool.map(complete, PROMPTS))


def check(model, answers):
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = ids_of(answer)
        expected = chosen(reference(model, prompt, ids), ids).tolist()
        assert logprobs_of(answer) == pytest.approx(expected, abs=TOLERANCE)


def rewrite_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def as_transformers_4(config):
    ropes = config.pop("rope_parameters")
    if "sliding_attention" in ropes:
        config["rope_local_base_freq"] = ropes["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = config.pop("_sliding_window_pattern")
        del config["layer_types"]
        ropes = ropes["full_attention"]
    else:
        ropes["type"] = ropes.pop("rope_type")
        config["moe_layer_freq"] = 1
        config["scoring_func"] = "softmax" if config["model_type"] == "deepseek_v2" else "sigmoid"
        del config["head_dim"], config["qk_head_dim"]
    config["rope_theta"] = ropes.pop("rope_theta")
    config["rope_scaling"] = None if "default" in ropes.values() else ropes


def tensor_names(folder):
    return safetensors.torch.load_file(folder / "model.safetensors").keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_on_one_rank_and_on_two(family, folder, device):
    kind, changes = FAMILIES[family]
    model = save_model(folder, kind, **changes)
    check(model, ask(folder, device))
    rewrite_config(folder, as_transformers_4)
    check(model, ask(folder, device, "--tp", 2))


def test_experts_may_be_saved_apart_or_in_one_tensor(folder, device):
    model = save_model(folder, "deepseek-v3", first_k_dense_replace=0, norm_topk_prob=False)
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in tensor_names(folder)
    model.save_pretrained(folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensor_names(folder)
    check(model, ask(folder, device, "--tp", 2))


@pytest.mark.parametrize(
    ("prefix", "ties"), [("language_model.model", True), ("model.language_model", False)]
)
def test_gemma_with_vision_serves_its_text_model(prefix, ties, folder, device):
    text = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 7}
    text |= {"sliding_window": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16}
    config = transformers.Gemma3Config(
        text_config=text | {"initializer_range": 0.1},
        vision_config=vision,
        mm_tokens_per_image=1,
        tie_word_embeddings=ties,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder, save_original_format=prefix.startswith("language_model"))
    assert f"{prefix}.norm.weight" in tensor_names(folder)

    # Published configs leave out whatever is the class's default.
    if ties:
        (folder / "config.json").write_text(
            json.dumps({"model_type": "gemma3", "text_config": text})
        )
    check(model, ask(folder, device))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma", {"head_dim": 256, "query_pre_attn_scalar": 256}),
        # With all experts chosen, no rounding can tip a choice.
        ("deepseek-v2", REAL_LATENTS | {"n_routed_experts": 3}),
    ],
)
def test_bfloat16_errs_at_most_twice_as_much_as_transformers(kind, changes, folder, device):
    save_model(folder, kind, torch.bfloat16, initializer_range=0.05, **changes)
    prompt = PROMPTS[-1]
    with serve(folder, device, *SMALL) as server:
        answer = server.complete(prompt, max_tokens=60, temperature=1, seed=1)
        assert "bfloat16" in server.log()
    check_rounding(folder, torch.bfloat16, device, prompt, answer)


@pytest.mark.parametrize("kind", ["gemma", "deepseek-v3"])
def test_seeded_weights_are_the_same_on_two_ranks(kind, folder, device):
    make_model(kind).config.save_pretrained(folder)
    flags = ("--seeded-weights", "--dtype", "float32")
    one, two = (ask(folder, device, *flags, "--tp", count) for count in (1, 2))
    for alone, together in zip(one, two, strict=True):
        assert logprobs_of(together) == pytest.approx(logprobs_of(alone), abs=TOLERANCE)
        assert max(logprobs_of(alone)) - min(logprobs_of(alone)) > 0.5


def test_on_the_cpu_no_bit_depends_on_the_batch_or_the_threads(folder):
    save_model(folder, "deepseek-v3", kv_lora_rank=72)
    answers = []
    for rows, threads in (7, 1), (200, 3):
        flags = ("--max-num-batched-tokens", rows, "--threads", threads)
        with serve(folder, torch.device("cpu"), *flags) as server:
            answers.append(logprobs_of(server.complete(PROMPTS[-1], max_tokens=4)))
    assert answers[0] == answers[1]


REFUSALS = {
    "gemma": [
        ({"attn_logit_softcapping": 50.0}, "soft-capping (attn_logit_softcapping)"),
        ({"final_logit_softcapping": 30.0}, "soft-capping (final_logit_softcapping)"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ({"layer_types": None, "sliding_window_pattern": 0}, "sliding_window_pattern"),
        ({"rope_parameters": {"rope_type": "default"}}, "for each type of layer"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}, "'dynamic'"),
        ({"model_type": "gemma3", "architectures": None, "text_config": 1}, "text_config"),
    ],
    "deepseek-v2": [
        ({"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ({"scoring_func": "sigmoid"}, "scoring_func 'sigmoid'"),
        ({"norm_topk_prob": True}, "norm_topk_prob"),
        ({"topk_method": "group_limited_greedy"}, "n_group is missing"),
        ({"moe_layer_freq": 2}, "moe_layer_freq of 2"),
        ({"n_shared_experts": None}, "n_shared_experts is missing"),
        ({"moe_intermediate_size": 44}, "moe_intermediate_size must be a multiple of 8"),
        ({"n_routed_experts": 1024}, "n_routed_experts goes up to"),
        ({"q_lora_rank": 16}, "lacks model.layers.0.self_attn.q_a_proj.weight"),
    ],
    "deepseek-v3": [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantisation ('fp8')"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank goes up to 512"),
        ({"v_head_dim": 20}, "v_head_dim must be multiples of 8"),
        ({"topk_method": "greedy"}, "topk_method 'greedy'"),
        ({"n_group": 5}, "n_group must divide"),
        ({"n_group": 12}, "groups of 2 or more"),
        ({"topk_group": 5}, "topk_group is more than n_group"),
        ({"num_experts_per_tok": 7}, "more than the 6 experts"),
    ],
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_what_cannot_be_run_is_refused_by_name(kind, folder):
    save_model(folder, kind)
    config = json.loads((folder / "config.json").read_text())
    for changes, words in REFUSALS[kind]:
        (folder / "config.json").write_text(json.dumps(config | changes))
        assert words in refusal(folder, "--no-tokenizer")


def test_experts_that_do_not_fit_are_refused(folder):
    model = save_model(folder, "deepseek-v2", moe_intermediate_size=16)
    words = "4 heads and an MLP 16 wide: this model takes 1, 2"
    assert words in refusal(folder, "--no-tokenizer", "--tp", 4, status=2)
    model.save_pretrained(folder, save_original_format=False)
    path = folder / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    name = "model.layers.2.mlp.experts.down_proj"
    safetensors.torch.save_file(weights | {name: weights[name][:-1]}, path)
    assert "does not have the 12 x 64 x 16 values" in refusal(folder, "--no-tokenizer")
