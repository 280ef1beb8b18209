"""Tiny seeded checkpoints, with weights large enough that wrong KV gives other tokens."""

import json

import safetensors.torch
import torch
import transformers

VOCABULARY = 256
LAYERS, HEADS, WIDTH = 4, 4, 16

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": HEADS,
    "head_dim": WIDTH,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}


def save(folder, model_type="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, seed):
    """A LoRA for the default checkpoint, in PEFT's format."""
    torch.manual_seed(seed)
    rank, hidden = 8, _COMMON["hidden_size"]
    widths = {"q_proj": hidden, "k_proj": HEADS * WIDTH, "v_proj": HEADS * WIDTH}
    weights = {}
    for layer in range(LAYERS):
        for module, width in widths.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = torch.randn(rank, hidden) / 4
            weights[f"{name}.lora_B.weight"] = torch.randn(width, rank) / 4
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(widths)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def make_prompt(length, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()


def reference_tokens(path, prompt, count):
    """What transformers generates greedily, with no cache of ours."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()
