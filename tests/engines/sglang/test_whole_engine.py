"""Whole SGLang engines on the CPU. A hit must give the tokens that computing gives."""

import re

import checkpoints
import pytest
from checkpoints import make_prompt, reference_tokens
from engine import NEW_TOKENS, PAGE_TOKENS, Engine, extra_config
from sglang.srt.models import deepseek_v2

from support import eventually

PROMPT = make_prompt(200)
STORED = len(PROMPT) // PAGE_TOKENS * PAGE_TOKENS


def flush(engine):
    """Empties SGLang's own tiers. It refuses until the engine's stores have ended."""
    eventually(lambda: engine.call("flush_cache").success)


def test_engines_of_other_layouts_and_parallel_sizes_share_a_prefix(model, store):
    tokens = reference_tokens(model, PROMPT, NEW_TOKENS)
    options = {"socket": store.socket}
    with Engine(model, options, tp_size=2) as writer:
        assert writer.generate(PROMPT) == (tokens, 0)
        flush(writer)
    store.stop()
    store.start()
    for changes in [
        {"hicache_mem_layout": "layer_first"},
        {"pp_size": 2},
        {"hicache_host_memory_mode": "buffer_only"},
    ]:
        with Engine(model, options, **changes) as reader:
            assert reader.generate(PROMPT) == (tokens, STORED)


def test_an_engine_on_another_node_hits(model, two_nodes):
    with Engine(model, {"socket": two_nodes[0].socket}) as writer:
        tokens, _ = writer.generate(PROMPT)
        flush(writer)
    with Engine(model, {"socket": two_nodes[1].socket}) as reader:
        assert reader.generate(PROMPT) == (tokens, STORED)
    assert two_nodes[1].stat()["hit_tokens"]["peer"] == STORED


def test_an_embedded_store_outlives_its_engine_on_disk(model, folder):
    options = {"ram": "16MiB", "disk": folder / "disk", "disk_size": "16MiB"}
    with Engine(model, options, tp_size=2) as writer:
        tokens, _ = writer.generate(PROMPT)
        flush(writer)
        assert writer.manage("detach_hicache_storage").success
    with Engine(model, options) as reader:
        assert reader.generate(PROMPT) == (tokens, STORED)


def test_salts_faults_and_clearing_cost_hits_and_never_tokens(model, store, client):
    tokens = reference_tokens(model, PROMPT, NEW_TOKENS)
    with Engine(model, {"socket": store.socket}, enable_metrics=True) as engine:
        assert engine.generate(PROMPT, cache_salt="a") == (tokens, 0)
        flush(engine)
        assert engine.generate(PROMPT, cache_salt="a") == (tokens, STORED)
        assert engine.generate(PROMPT, cache_salt="b") == (tokens, 0)
        flush(engine)
        assert engine.manage("clear_hicache_storage").success
        assert client.stat()["chunks"] == 0

        store.kill()
        assert engine.generate(PROMPT) == (tokens, 0)
        flush(engine)
        store.start()
        eventually(lambda: client.connected and client.stat()["clients"] == 2)
        assert engine.generate(PROMPT) == (tokens, 0)
        flush(engine)

        store.stop()
        with open(store.disk / "data", "r+b") as file:
            for shard in re.finditer(b"KVFS", file.read()):
                file.seek(shard.start() + 1000)
                file.write(b"damaged!")
        store.start()
        eventually(lambda: client.connected and client.stat()["clients"] == 2)
        assert engine.generate(PROMPT) == (tokens, 0)
        assert client.stat()["checksum_failures"] > 0


def test_updated_weights_share_nothing_until_they_are_named(model, store, client, tmp_path):
    updated = checkpoints.save(tmp_path, seed=1)
    tokens = reference_tokens(updated, PROMPT, NEW_TOKENS)
    with Engine(model, {"socket": store.socket}) as engine:
        assert engine.generate(PROMPT)[0] != tokens
        flush(engine)
        engine.call("update_weights_from_disk", model_path=updated)
        assert engine.generate(PROMPT) == (tokens, 0)
        flush(engine)
        assert len(client.stat()["namespaces"]) == 1

        def attach(**options):
            return engine.manage(
                "attach_hicache_storage",
                hicache_storage_backend="dynamic",
                hicache_storage_backend_extra_config_json=extra_config(
                    socket=store.socket, **options
                ),
            )

        assert engine.manage("detach_hicache_storage").success
        assert '"fingerprint"' in attach().message
        assert attach(fingerprint="step 1").success
        assert engine.generate(PROMPT) == (tokens, 0)
        flush(engine)
        assert engine.generate(PROMPT) == (tokens, STORED)


WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2}
MLA = {
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "head_dim": 8,
    "num_key_value_heads": 8,
    "moe_layer_freq": 1,
    "first_k_dense_replace": checkpoints.LAYERS,
    "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
}


@pytest.mark.parametrize(
    ("model_type", "config", "pools"),
    [("olmo3", WINDOWS, ["kv", "swa"]), ("deepseek_v3", MLA, ["kv"])],
    ids=["windows", "mla"],
)
def test_other_kinds_of_attention(store, client, tmp_path, monkeypatch, model_type, config, pools):
    # The plain attention backend has no prefill on expanded heads, which SGLang would choose.
    monkeypatch.setattr(
        deepseek_v2.DeepseekV2AttentionMLA,
        "dispatch_attn_forward_method",
        lambda *arguments: deepseek_v2.AttnForwardMethod.MLA,
    )
    model = checkpoints.save(tmp_path, model_type, **config)
    with Engine(model, {"socket": store.socket}, tp_size=2) as writer:
        tokens, _ = writer.generate(PROMPT)
        # The tokens must depend on the part that is to be loaded.
        assert writer.generate(make_prompt(STORED, seed=2) + PROMPT[STORED:])[0] != tokens
        flush(writer)
    names = sorted(each["description"]["name"] for each in client.stat()["namespaces"])
    assert names == [f"{model} (SGLang {pool})" for pool in pools]
    with Engine(model, {"socket": store.socket}) as reader:
        assert reader.generate(PROMPT) == (tokens, STORED)


def test_state_is_restored_where_it_was_taken(store, client, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")
    arguments = {"page_size": 1, "max_mamba_cache_size": 32}
    layer_types = ["conv", "full_attention"] * 2
    model = checkpoints.save(
        tmp_path, "lfm2", layer_types=layer_types, block_auto_adjust_ff_dim=False
    )
    with Engine(model, {"socket": store.socket}, **arguments) as writer:
        answer, _ = writer.generate(PROMPT)
        flush(writer)
    assert len(client.stat()["namespaces"]) == 2
    next_turn = PROMPT + answer
    with Engine(model, {"socket": store.socket}, **arguments) as reader:
        tokens, hit = reader.generate(next_turn)
        assert tokens == reference_tokens(model, next_turn, NEW_TOKENS)
        assert hit >= len(PROMPT)
        assert reader.generate(PROMPT[:100])[1] == 0


def test_an_adapter_hits_only_its_own_kv_and_only_until_its_files_change(model, store, tmp_path):
    arguments = {"lora_paths": [f"a={tmp_path}"], "lora_backend": "torch_native"}
    checkpoints.save_adapter(tmp_path, seed=1)
    with Engine(model, {"socket": store.socket}, **arguments) as engine:
        plain, _ = engine.generate(PROMPT)
        flush(engine)
        adapted, hit = engine.generate(PROMPT, lora_path="a")
        assert (adapted != plain, hit) == (True, 0)
        flush(engine)
    with Engine(model, {"socket": store.socket}, **arguments) as engine:
        assert engine.generate(PROMPT, lora_path="a") == (adapted, STORED)
    checkpoints.save_adapter(tmp_path, seed=2)
    with Engine(model, {"socket": store.socket}, **arguments) as engine:
        assert engine.generate(PROMPT, lora_path="a")[1] == 0
