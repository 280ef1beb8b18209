"""Tiny seeded checkpoints, with weights large enough that wrong KV gives other tokens."""

import peft
import PIL.Image
import tokenizers
import torch
import transformers

VOCABULARY = 256
# In a prompt for save_image_model's model, each IMAGE_TOKEN grows to IMAGE_TOKENS of them.
IMAGE_TOKEN = VOCABULARY
IMAGE_TOKENS = 36
_PATCH_PIXELS = 4
_IMAGE_PIXELS = 24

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
    "mla": (
        "deepseek_v3",
        {
            "num_key_value_heads": 8,
            "first_k_dense_replace": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 16,
            "v_head_dim": 16,
        },
    ),
    "mamba": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "position_embedding_type": "rope",
            "attention_multiplier": 0.25,
            "num_local_experts": 0,
            "shared_intermediate_size": 96,
            "mamba_expand": 1,
            "mamba_n_heads": 8,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
        },
    ),
}


def save(folder, kind="llama", seed=0, **changes):
    """Save a model of one of KINDS, with `changes` to its configuration. Returns its path."""
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        # As transformers initializes it, a Mamba state is forgotten within a few tokens.
        if name.endswith("A_log"):
            weight.data -= 6
    model.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, base, seed=0):
    """Save a LoRA adapter that changes the keys and values of the model at `base`."""
    model = load(base)
    targets = ["q_proj", "k_proj", "v_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=64, target_modules=targets, init_lora_weights=False)
    torch.manual_seed(seed)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return str(folder)


def save_image_model(folder, seed=0):
    """Save a LLaVA with its processor, for which vLLM needs skip_tokenizer_init=False."""
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_COMMON | {"vocab_size": VOCABULARY + 1}),
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=32,
            hidden_act="gelu",
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=_IMAGE_PIXELS,
            patch_size=_PATCH_PIXELS,
        ),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
    )
    torch.manual_seed(seed)
    model = transformers.LlavaForConditionalGeneration(config)
    # vLLM knows the vision tower only by the names that published checkpoints have.
    weights = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight
        for name, weight in model.state_dict().items()
    }
    model.save_pretrained(folder, state_dict=weights, save_original_format=False)
    make_image_processor().save_pretrained(folder)
    return str(folder)


def make_image_processor():
    words = {str(token): token for token in range(VOCABULARY)} | {"<image>": IMAGE_TOKEN}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<image>"])
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=_IMAGE_PIXELS, crop_size=_IMAGE_PIXELS),
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer),
        patch_size=_PATCH_PIXELS,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def make_prompt(tokens, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (tokens,), generator=generator).tolist()


def make_image(seed=1):
    generator = torch.Generator().manual_seed(seed)
    shape = (_IMAGE_PIXELS, _IMAGE_PIXELS, 3)
    return PIL.Image.fromarray(torch.randint(256, shape, generator=generator).byte().numpy())


def load(path):
    """The text model at `path` in transformers. An adapter's path gives its base with it."""
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def generate_reference(path, prompts, new_tokens):
    """The tokens with which transformers continues each prompt, greedily and in float32."""
    model = load(path)
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    return [
        model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts
    ]
