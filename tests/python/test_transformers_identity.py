"""What makes a hit a miss, and what the adapter refuses."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants

import kvferry
from kvferry.transformers import PromptCache, _checkpoint, hash_adapter, hash_weights
from models import GREEDY, connect, generate_counting, make_ids, make_model

pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values.*:FutureWarning")

IDS = make_ids(70)
HIT = 69
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def checkpoint(tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def restored_tokens(model, client, **options):
    return generate_counting(PromptCache(model, client), IDS, **options)[1]


def with_lora(model, seed=0, name="default", **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings
    )
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config, adapter_name=name).eval()


def test_another_salt_tenant_dtype_or_setting_is_a_miss(client, checkpoint):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    scaled = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
    quantised = load(checkpoint)
    quantised.config.quantization_config = {"quant_method": "fp8"}
    variants = [
        (load(checkpoint), {}),
        (load(checkpoint), {"salt": "a"}),
        (load(checkpoint), {"tenant": "a"}),
        (load(checkpoint, dtype=torch.bfloat16), {}),
        (load(checkpoint, dtype=torch.float16), {}),
        (load(checkpoint).bfloat16(), {}),  # this rounds RoPE's frequencies too
        (load(checkpoint, rope_parameters=rope), {}),
        (load(checkpoint, rope_parameters=scaled), {}),
        (load(checkpoint, rms_norm_eps=0.1), {}),
        (quantised, {}),
    ]
    for expected in (0, HIT):
        hits = [restored_tokens(model, client, **options) for model, options in variants]
        assert hits == [expected] * len(variants)


def test_the_namespace_is_that_of_the_files_own_config(client, checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"], config["attention_bias"]
    config |= {"rope_theta": 20000.0, "rope_scaling": None}
    (checkpoint / "config.json").write_text(json.dumps(config))

    def as_another_engine_would(config):
        return kvferry.Namespace(
            fingerprint=kvferry.fingerprint(checkpoint),
            config=config,
            dtype="bfloat16",
            layers=[kvferry.LayerSpec(head_count=2, entry_bytes=2 * 16 * 2)] * 4,
        ).id

    plain = load(checkpoint, dtype=torch.bfloat16, attn_implementation="eager")
    assert PromptCache(plain, client).namespace.id == as_another_engine_would(config)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    changed = load(checkpoint, dtype=torch.bfloat16, rope_parameters=rope)
    expected = as_another_engine_would(config | {"rope_theta": 500.0})
    assert PromptCache(changed, client).namespace.id == expected


def test_turning_off_a_default_that_the_file_omits_is_a_miss(client, tmp_path):
    make_model("gemma2", head_dim=16).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["attn_logit_softcapping"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    changes = [{}, {"attn_logit_softcapping": None}, {}]
    models = [load(tmp_path, attn_implementation="eager", **change) for change in changes]
    assert [restored_tokens(model, client) for model in models] == [0, 0, HIT]


def test_a_checkpoint_is_its_bytes_and_not_its_path(client, checkpoint, tmp_path):
    moved = shutil.copytree(checkpoint, tmp_path / "moved")
    first = load(checkpoint)
    assert restored_tokens(first, client) == 0
    shutil.rmtree(checkpoint)
    make_model(seed=1).save_pretrained(checkpoint, max_shard_size="200KB")
    assert restored_tokens(load(checkpoint), client) == 0
    assert restored_tokens(load(moved), client) == HIT
    with pytest.raises(kvferry.InvalidError, match=r"weight differs.*fingerprint="):
        PromptCache(first, client)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.2.mlp.up_proj.weight"])
def test_one_edited_value_parts_a_model_from_its_checkpoint(client, checkpoint, monkeypatch, name):
    monkeypatch.setattr(_checkpoint, "_SLICE_VALUES", 1000)
    model = load(checkpoint)
    PromptCache(model, client)
    weight = model.get_parameter(name).data
    for row in (1, len(weight) // 2, len(weight) - 1):
        original = weight[row, 7].item()
        weight[row, 7] += 0.01
        with pytest.raises(kvferry.InvalidError, match=f"{name} differs"):
            PromptCache(model, client)
        weight[row, 7] = original


def test_a_hub_id_means_the_revision_that_was_loaded(client, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshots = [tmp_path / "models--team--model" / "snapshots" / (n * 40) for n in "ab"]
    for seed, snapshot in enumerate(snapshots):
        make_model(seed=seed).save_pretrained(snapshot)
    for snapshot in snapshots:
        model = load(
            "team/model", revision=snapshot.name, cache_dir=tmp_path, local_files_only=True
        )
        assert model.name_or_path == "team/model"
        assert restored_tokens(model, client) == 0
        assert restored_tokens(load(snapshot), client) == HIT


def test_weights_in_memory_need_a_fingerprint(client, checkpoint):
    with pytest.raises(kvferry.InvalidError, match=r"cannot find the files.*hash_weights"):
        PromptCache(make_model(), client)
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    torch.manual_seed(5)
    with pytest.raises(kvferry.InvalidError, match="differs"):
        PromptCache(transformers.AutoModelForCausalLM.from_config(config).eval(), client)

    weights = make_model().state_dict()
    original = hash_weights(weights)
    assert hash_weights(make_model().state_dict()) == original
    weights["model.layers.2.mlp.up_proj.weight"][40, 7] += 1e-6
    assert hash_weights(weights) != original


@pytest.mark.parametrize(
    "update",
    [
        lambda model: model.lm_head.weight.detach()[3].zero_(),
        lambda model: model.model.norm.weight.data.mul_(2),
        lambda model: model.half(),
        lambda model: with_lora(model).merge_and_unload(),
    ],
    ids=["in place", "through data", "cast", "merged LoRA"],
)
def test_weights_that_change_later_are_noticed(client, device, update):
    model = make_model(device=device)
    prompts = connect(model, client)
    update(model)
    with pytest.raises(kvferry.InvalidError, match="weights have changed"):
        prompts.restore(IDS)


def test_an_adapter_is_its_content_and_not_its_name(client, checkpoint):
    assert restored_tokens(load(checkpoint), client) == 0
    cases = [({}, 0), ({"seed": 1}, 0), ({"lora_alpha": 32}, 0), ({"name": "renamed"}, HIT)]
    for settings, expected in cases:
        model = with_lora(load(checkpoint), **settings)
        prompts = PromptCache(model, client)
        output, restored = generate_counting(prompts, IDS, adapter=hash_adapter(model))
        assert restored == expected
        assert output.equal(model.generate(input_ids=IDS, **GREEDY))
    with model.disable_adapter():
        assert generate_counting(prompts, IDS)[1] == HIT


def test_an_adapter_added_later_needs_its_hash(client):
    peft = pytest.importorskip("peft")
    model = make_model()
    prompts = connect(model, client)
    prompts.generate(IDS, **GREEDY)
    model.add_adapter(peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    with pytest.raises(kvferry.InvalidError, match="adapter=hash_adapter"):
        prompts.restore(IDS)
    assert prompts.restore(IDS, adapter=hash_adapter(model)).restored_tokens == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"max_position_embeddings": 64, "rope": {"rope_type": "dynamic", "factor": 8.0}},
        {
            "max_position_embeddings": 256,
            "rope": {
                "rope_type": "longrope",
                "original_max_position_embeddings": 64,
                "factor": 4.0,
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
            },
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_depends_on_the_length_is_cached_only_below_its_limit(client, settings):
    model = make_model(
        max_position_embeddings=settings["max_position_embeddings"],
        rope_parameters=settings["rope"] | {"rope_theta": 10000.0},
    )
    reference = copy.deepcopy(model)
    prompts = connect(model, client)
    for tokens, expected in [(70, 0), (40, 0), (40, 39), (70, 0), (60, 40), (60, 40)]:
        output, restored = generate_counting(prompts, IDS[:, :tokens], max_new_tokens=6)
        assert restored == expected
        assert output.equal(reference.generate(IDS[:, :tokens], max_new_tokens=6))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input_ids": IDS.repeat(2, 1)}, "batch of 2"),
        ({"input_ids": IDS[0]}, r"shaped \(1, tokens\)"),
        ({"attention_mask": torch.arange(70).ne(0).long()[None]}, "padding"),
        ({"pad_token_id": int(IDS[0, 3])}, "padding token"),
        ({"num_beams": 2}, "num_beams"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2)}, "num_beams"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"use_cache": False}, "use_cache"),
        ({"position_ids": torch.arange(5, 75)[None]}, "position_ids"),
        ({"inputs_embeds": torch.zeros(1, 70, 64)}, "inputs_embeds"),
    ],
)
def test_a_call_that_is_not_understood_is_refused_by_name(client, arguments, cause):
    with pytest.raises(kvferry.Error, match=cause):
        connect(make_model(), client).generate(**{"input_ids": IDS} | GREEDY | arguments)


def test_a_cache_serves_only_its_own_prompt(client):
    model = make_model()
    prompts = connect(model, client)
    with pytest.raises(kvferry.UnsupportedError, match="num_beams"):
        model.generate(IDS, past_key_values=prompts.restore(IDS), num_beams=2, **GREEDY)
    cache = prompts.restore(IDS)
    output = model.generate(make_ids(70, seed=2), past_key_values=cache, **GREEDY)
    with pytest.raises(kvferry.InvalidError, match="does not begin with the prompt"):
        prompts.save(cache, output)
    with pytest.raises(kvferry.InvalidError, match="same model"):
        connect(make_model(seed=1), client).save(cache)
    with pytest.raises(kvferry.UnsupportedError, match="cropped"):
        cache.crop(-1)
    with torch.autocast("cpu"), pytest.raises(kvferry.UnsupportedError, match="autocast"):
        prompts.restore(IDS)
    assert prompts.restore(IDS).restored_tokens == 0


def spread_model():
    model = make_model()
    model.model.layers[3].to("meta")
    return model


def encoder_decoder():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=2, num_layers=1)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: make_model().train(), "training mode"),
        (lambda: make_model(is_causal=False), "not causal"),
        (
            lambda: make_model("lfm2", layer_types=["conv", "full_attention"] * 2),
            "layer 0 .*Linear",
        ),
        (spread_model, "spread over devices"),
        (encoder_decoder, "encoder-decoder"),
    ],
)
def test_a_model_that_is_not_understood_is_refused_by_name(client, build, cause):
    with pytest.raises(kvferry.Error, match=cause):
        PromptCache(build(), client, fingerprint=bytes(range(32)))
