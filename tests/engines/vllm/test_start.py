"""What the connector does with its options, and what it refuses, when an engine starts."""

import logging
import os
import shutil
import tempfile

import checkpoints
import pytest
import vllm
from engines import HIT, PROMPT, reference, transfer_config
from vllm.config import PoolerConfig, SpeculativeConfig
from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

import kvferry
from kvferry._engines import Options
from kvferry.vllm import _identity


def test_without_a_store_it_embeds_one_whose_disk_outlives_the_engine(
    start, checkpoint, folder, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    options = {"ram": "16MiB", "disk": str(folder / "disk"), "disk_size": "16MiB"}
    assert start(checkpoint(), None, options).answer(PROMPT).cached == 0
    socket = folder / f"kvferry-{os.geteuid()}" / "store.sock"
    with kvferry.Client(socket, lookup_only=True, require_store=True) as client:
        assert client.stat()["capacity_bytes"]["ram"] == 16 << 20
    start.stop()
    assert not socket.exists()
    answer = start(checkpoint(), None, options).answer(PROMPT)
    assert answer == (reference(checkpoint(), PROMPT), HIT)


@pytest.mark.parametrize(
    ("kind", "options", "changes", "words"),
    [
        ("llama", {"sockets": "x"}, {}, "no option 'sockets'"),
        ("llama", {"ram": "1GiB"}, {}, 'add "embed": true'),
        ("llama", {"embed": True, "ram": "lots"}, {}, "'lots'"),
        ("llama", {}, {"load_format": "dummy"}, 'option "fingerprint"'),
        ("hybrid", {"chunk_tokens": 64}, {}, "this model allows 40"),
        ("mamba", {}, {"enable_prefix_caching": False}, "--enable-prefix-caching"),
    ],
)
def test_what_cannot_work_is_refused_by_name(
    start, store, checkpoint, kind, options, changes, words
):
    with pytest.raises(kvferry.Error, match=words):
        start(checkpoint(kind), store, options, **changes)


def test_a_cache_kind_that_it_does_not_know_is_refused(start, store, checkpoint, monkeypatch):
    class OwnRules(FullAttentionManager):
        pass

    monkeypatch.setattr(FullAttentionManager, "layer_config", OwnRules.layer_config)
    with pytest.raises(kvferry.UnsupportedError, match="OwnRules"):
        start(checkpoint(), store)


def test_a_model_that_needs_every_prompt_computed_whole_is_refused(
    start, store, folder, checkpoint, monkeypatch
):
    path = checkpoints.save(folder / "model")
    checkpoints.make_image_processor().tokenizer.save_pretrained(path)
    mean = {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type="MEAN")}
    with pytest.raises(kvferry.UnsupportedError, match="pools all tokens"):
        start(path, store, skip_tokenizer_init=False, **mean)
    prefix_lm = type(PrefillPrefixLMAttention.__name__, (Attention,), {})
    monkeypatch.setattr("vllm.model_executor.models.transformers.base.Attention", prefix_lm)
    with pytest.raises(kvferry.UnsupportedError, match="PrefillPrefixLMAttention"):
        start(checkpoint(), store)


def test_a_checkpoint_overwritten_during_the_start_is_refused(
    start, store, checkpoint, folder, monkeypatch
):
    path = shutil.copytree(checkpoint(), folder / "model")
    newer = f"{checkpoint(seed=1)}/model.safetensors"

    def overwrite_then_fingerprint(files):
        shutil.copy(newer, path)
        return kvferry.fingerprint(files)

    monkeypatch.setattr(_identity, "fingerprint", overwrite_then_fingerprint)
    with pytest.raises(kvferry.InvalidError, match="changed while vLLM was starting"):
        start(str(path), store)


def test_an_untested_version_says_so_and_shares_nothing_with_the_tested(
    start, store, checkpoint, monkeypatch, caplog
):
    start(checkpoint(), store).answer(PROMPT)
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with caplog.at_level(logging.WARNING, "kvferry"):
        engine = start(checkpoint(), store)
    assert "untested with vLLM 0.99.0" in caplog.text
    assert [engine.answer(PROMPT).cached for _ in range(2)] == [0, HIT]


def test_a_model_that_is_not_known_to_match_transformers_keeps_to_itself(
    start, store, folder, monkeypatch
):
    monkeypatch.setitem(checkpoints.KINDS, "other", ("phi3", {}))
    path = checkpoints.save(folder / "model", "other")
    engine = start(path, store)
    assert [engine.answer(PROMPT).cached for _ in range(2)] == [0, HIT]
    config = store.stat()["namespaces"][0]["description"]["config"]
    assert config["kvferry_vllm"] == vllm.__version__


def test_it_works_beside_another_connector(start, start_store, checkpoint):
    stores = [start_store(name) for name in "ab"]
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [transfer_config(s.socket) for s in stores]},
    }
    expected = (reference(checkpoint(), PROMPT), HIT)
    start(checkpoint(), stores[1]).answer(PROMPT)
    # The second loads, and the first must not store the blocks before that is done.
    engine = start(checkpoint(), None, kv_transfer_config=both)
    assert engine.scheduler.recompute_kv_load_failures
    assert engine.answer(PROMPT) == expected
    assert start(checkpoint(), stores[0]).answer(PROMPT) == expected


def test_a_draft_model_is_known_by_its_weights(checkpoint):
    """vLLM's CPU runner cannot speculate, so this goes no further than the config."""
    config = vllm.EngineArgs(checkpoint(), skip_tokenizer_init=True).create_engine_config()

    def describe(seed):
        config.speculative_config = SpeculativeConfig(
            method="draft_model",
            model=checkpoint(seed=seed),
            num_speculative_tokens=2,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        return _identity._engine_settings(config, Options(), [])["kvferry_drafter"]

    assert describe(1) == describe(1)
    assert describe(1)["weights"] != describe(2)["weights"]
