"""Small seeded models, with weights large enough that wrong KV gives other tokens."""

from pathlib import Path

import huggingface_hub as hub
import pytest
import torch
import transformers

from kvferry.transformers import PromptCache, hash_weights
from support import same_bits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 32
VOCABULARY = 256
GREEDY = {"max_new_tokens": 8, "do_sample": False}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_LATENTS = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
KINDS = {
    "gqa": ("llama", {}),
    "sliding": ("mistral", {"sliding_window": 48}),
    "narrow-window": ("mistral", {"sliding_window": 8}),
    "hybrid": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2},
    ),
    "mla": ("deepseek_v3", _LATENTS | {"first_k_dense_replace": 4}),
    "gemma": (
        "gemma3_text",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 40,
            "sliding_window_pattern": 3,
            "tie_word_embeddings": False,  # or it would mostly repeat its last token
        },
    ),
    "deepseek-v2": (
        "deepseek_v2",
        _LATENTS | _EXPERTS | {"q_lora_rank": None, "n_shared_experts": 2},
    ),
    "deepseek-v3": ("deepseek_v3", _LATENTS | _EXPERTS | {"n_group": 4, "topk_group": 2}),
}


def hub_file(model, name):
    """A real model's file. The test is skipped if it is neither cached nor within reach."""
    if isinstance(cached := hub.try_to_load_from_cache(model, name), str):
        return Path(cached)
    try:  # once, where a download would retry for minutes
        hub.get_hf_file_metadata(hub.hf_hub_url(model, name), timeout=10)
    except Exception as error:  # its type depends on the hub client's HTTP library
        pytest.skip(f"cannot reach {model}: {error}")
    return Path(hub.hf_hub_download(model, name))


def make_model(kind="gqa", device="cpu", dtype=torch.float32, seed=0, **changes):
    model_type, settings = KINDS.get(kind, (kind, {}))
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    return model.to(device).eval()


def connect(model, client):
    fingerprint = hash_weights(model.state_dict())
    return PromptCache(model, client, fingerprint=fingerprint, chunk_tokens=CHUNK)


def make_ids(tokens, device="cpu", seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (1, tokens), generator=generator).to(device)


def generate_counting(prompts, ids, **options):
    """The output, and how many tokens were restored for it."""
    before = prompts.restored_tokens
    output = prompts.generate(ids, **GREEDY | options)
    return output, prompts.restored_tokens - before


def assert_same_kv(restored, computed):
    end = restored.restored_tokens
    for ours, theirs in zip(restored.layers, computed.layers, strict=True):
        count = min(end, ours.sliding_window - 1) if ours.is_sliding else end
        assert same_bits(ours.keys, theirs.keys[:, :, end - count : end])
        assert same_bits(ours.values, theirs.values[:, :, end - count : end])
