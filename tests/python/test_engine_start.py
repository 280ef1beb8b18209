"""What `kvferry serve` refuses at start, and how it says so."""

import json
import shutil
import socket

import pytest
import safetensors.torch
import torch

from serving import Server, change_json, refusal, save_chat_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_chat_model(folder)
    return folder


@pytest.fixture
def model(original, folder):
    return shutil.copytree(original, folder / "model")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantisation ('awq')"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 4}, "'linear_attention'"),
        ({"hidden_size": "64"}, "config.json: hidden_size must be a whole number"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"head_dim": 20}, "multiples of 8"),
        ({"intermediate_size": 104}, "layers.0.mlp.gate_proj.weight in"),
        ({"num_hidden_layers": 5}, "lacks model.layers.4.self_attn.q_proj.weight"),
    ],
)
def test_a_config_that_cannot_be_run(model, changes, words):
    change_json(model / "config.json", **changes)
    assert words in refusal(model)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "model.safetensors is truncated: it has"),
        (lambda data: data[:100], "model.safetensors is truncated"),
        (lambda data: b"", "model.safetensors is truncated"),
        (lambda data: b"version of a pointer\n", "Git LFS pointer"),
        (lambda data: data[:8] + b"[" + data[9:], "not a JSON object"),
        (lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[9,'), "does not have"),
    ],
)
def test_damaged_weights(model, damage, words):
    weights = model / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    assert words in refusal(model)


def test_weights_that_are_missing_or_of_another_kind(model):
    path = model / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.int8)
    safetensors.torch.save_file(weights, path)
    assert "lm_head.weight is of type 'I8'" in refusal(model)
    path.rename(model / "pytorch_model.bin")
    assert "neither model.safetensors nor" in refusal(model)
    for shard, words in [("gone.safetensors", "cannot open"), ("../a.safetensors", "beside it")]:
        index = {"weight_map": {"lm_head.weight": shard}}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
        assert words in refusal(model)


def test_a_tokenizer_or_a_template_that_is_not_implemented(model):
    (model / "chat_template.jinja").write_text("{% include 'other' %}")
    assert "include" in refusal(model)
    change_json(model / "tokenizer.json", model={"type": "Unigram", "vocab": []})
    assert "Unigram" in refusal(model)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--block-size", 24], "power of two"),
        (["--port", 70000], "--port must be from 0 to 65535"),
        (["--dtype", "int8"], "--dtype is 'int8'"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--max-model-len", 5000], "the model's context has 2048 tokens"),
        (["--max-model-len", 100, "--kv-blocks", 4, "--no-store"], "holds 64 tokens"),
        (["--max-model-len", 100, "--kv-blocks", 3], "raise --kv-blocks to 4"),
        (["--kv-dtype", "int4"], "--kv-dtype is 'int4'"),
        (["--kv-blocks", 100_000_000], "--kv-blocks asks for"),
        (["--store", "a.sock", "--ram", "1G"], "--ram cannot go with --store"),
        (["--store", "a.sock", "--no-store"], "--store cannot go with --no-store"),
        (["--disk", "somewhere"], "--disk needs a --disk-size"),
        (["--kv-block", 4], "did you mean --kv-blocks?"),
    ],
)
def test_wrong_flags(original, flags, words):
    assert words in refusal(original, *flags, status=2)


def test_a_port_in_use_and_a_missing_gpu(original):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal(original, "--port", taken.getsockname()[1])
    if not torch.cuda.is_available():
        assert "--device cuda" in refusal(original, "--device", "cuda")


def test_the_defaults_serve_and_leave_nothing_behind(model, folder, monkeypatch):
    config = model / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("KVFERRY_MAX_WAITING", "tcp://10.0.0.1:8000")  # as Kubernetes sets a port
    monkeypatch.setenv("KVFERRY_KV_BLOCKS", "4")
    with Server(model, "--device", "auto") as server:
        assert server.complete("Hello", max_tokens=3)["usage"]["total_tokens"] == 8
        assert "requests may have 64 tokens" in server.log()
        assert len(list(folder.glob("kvferry-*/store.sock"))) == 1
    assert list(folder.iterdir()) == [model]
