"""Tiny seeded checkpoints, with weights large enough that wrong KV gives other tokens."""

import torch
import transformers

VOCABULARY = 256

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
KINDS = {
    "llama": ("llama", {}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "sliding": ("mistral", {"sliding_window": 48}),
    "hybrid": (
        "gemma3_text",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 40,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "tie_word_embeddings": False,
        },
    ),
}


def save(folder, kind="llama", seed=0, **changes):
    """Save a model of one of KINDS, with `changes` to its configuration. Returns its path."""
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    return str(folder)


def make_prompt(tokens, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (tokens,), generator=generator).tolist()


def generate_reference(path, prompts, new_tokens):
    """The tokens with which transformers continues each prompt, greedily and in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    return [
        model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts
    ]
