"""Equal keys hit only under equal weights, settings and tenant."""

import json
import shutil
import time
from unittest import mock

import checkpoints
import pools
import pytest
import safetensors.torch
import sglang
import torch
from rig import make_keys
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.scheduler_components import weight_updater as scheduler_updates
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_executor.weight_checker import WeightChecker
from sglang.srt.runtime_context import get_context, process_model_config
from sglang.srt.utils import device

import kvferry
from kvferry.sglang import _kernels, _model

KEYS = make_keys(2)


def stored(rank):
    assert rank.backend.batch_exists(KEYS) == 0
    assert rank.store(KEYS) == [True, True]
    return rank


def hits(rank):
    return rank.backend.batch_exists(KEYS) == len(KEYS)


def test_weights_count_and_their_name_and_path_do_not(make_rank, model, tmp_path):
    stored(make_rank())
    copy = str(shutil.copytree(model, tmp_path / "copy"))
    assert hits(make_rank(model_path=copy, served_model_name="other"))
    checkpoints.save(copy, seed=1)
    assert not hits(make_rank(model_path=copy))


def test_files_replaced_while_the_server_started_are_no_identity(make_rank, tmp_path):
    checkpoints.save(tmp_path)
    with pytest.raises(kvferry.InvalidError, match="safetensors has changed since SGLang started"):
        make_rank(model_path=str(tmp_path), started_ns=_model._process_start_ns())


def test_a_config_edited_under_a_running_server_does_not_name_its_kv(make_rank, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    arguments = {"model_path": str(folder), "options": {"fingerprint": "a"}}

    def edit_once_loaded():
        process_model_config()
        config["rope_parameters"]["rope_theta"] = 5e5
        (folder / "config.json").write_text(json.dumps(config))
        return pools.mha()()

    stored(make_rank(edit_once_loaded, started_ns=time.time_ns() - 10**9, **arguments))
    assert not hits(make_rank(**arguments))


def test_scales_replaced_while_the_server_started_are_no_identity(make_rank, tmp_path):
    (tmp_path / "scales.json").write_text("2")
    with pytest.raises(kvferry.InvalidError, match="json has changed since SGLang started"):
        make_rank(
            options={"fingerprint": "a"},
            later={"quantization_param_path": str(tmp_path / "scales.json")},
            started_ns=_model._process_start_ns(),
        )


def test_each_setting_that_shapes_kv_is_a_miss(make_rank):
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})
    for changes in [
        {},
        {"json_model_override_args": rope},
        {"dtype": "bfloat16"},
        {"later": {"quantization": "fp8"}},
        {"later": {"load_format": "pt"}},
        {"later": {"forward_hooks": [{"target_modules": ["*.mlp"], "hook_factory": "a:steer"}]}},
        {"later": {"enable_hisparse": True}},
        {"options": {"tenant": "a"}},
        {"options": {"fingerprint": "step 1"}},
        {"options": {"fingerprint": "step 2"}},
    ]:
        stored(make_rank(**changes))
        assert hits(make_rank(**changes))


def test_the_dtype_scales_and_kernels_of_8_bit_kv_count(make_rank, tmp_path):
    def make(dtype=torch.float8_e4m3fn, **later):
        return make_rank(pools.mha(dtype=dtype), kv_dtype=dtype, later=later)

    stored(make())
    stored(make(torch.float8_e5m2))
    stored(make(torch.float8_e4m3fnuz))
    stored(make(attention_backend="triton"))
    for scale in ("0.5", "2"):
        (tmp_path / "scales.json").write_text(scale)
        stored(make(quantization_param_path=str(tmp_path / "scales.json")))


def test_whatever_picks_the_kernels_of_an_opaque_pool_counts(make_rank, monkeypatch):
    def is_new(**later):
        rank = make_rank(pools.mla(), pools.indexer(), later=later)
        was_held = rank.load(KEYS, name="indexer") == [True, True]
        assert rank.store(KEYS, name="indexer") == [True, True]
        return not was_held

    assert is_new()
    monkeypatch.setenv("SGLANG_DSV4_SERVICE_HOST", "set by Kubernetes for a service of that name")
    assert not is_new()
    # Without the fused kernel, SGLang rotates the indexer's keys before it caches them.
    monkeypatch.setenv("SGLANG_DISABLE_DSA_INDEXER_FUSION", "1")
    assert is_new()
    assert is_new(dsv4_attn_backend="trtllm")
    assert is_new(linear_attn_decode_backend="flashinfer")
    monkeypatch.setattr(device, "get_device_capability", lambda: (10, 0))
    assert is_new()


def test_a_diffusion_models_block_size_counts(make_rank, tmp_path):
    for size in (4, 8):
        (tmp_path / "blocks.yaml").write_text(f"block_size: {size}")
        stored(make_rank(later={"dllm_algorithm_config": str(tmp_path / "blocks.yaml")}))


def test_another_adapter_under_one_name_and_path_is_a_miss(make_rank, tmp_path):
    for weight, alpha in [(1.0, 8), (2.0, 8), (2.0, 16)]:
        weights = {"lora_A": torch.tensor(weight)}
        safetensors.torch.save_file(weights, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        adapters = [LoRARef(lora_id="fixed", lora_name="a", lora_path=str(tmp_path))]
        stored(make_rank(later={"lora_paths": adapters}))
        assert hits(make_rank(later={"lora_paths": adapters}))


def test_another_draft_model_is_a_miss(make_rank, tmp_path):
    later = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(tmp_path)}
    for seed in (1, 2):
        checkpoints.save(tmp_path, seed=seed)
        stored(make_rank(later=later))
    stored(make_rank(later=later | {"speculative_draft_load_format": "dummy"}))


def test_another_release_is_a_miss_and_says_that_it_is_untested(make_rank, monkeypatch, caplog):
    stored(make_rank())
    assert "untested" not in caplog.text
    monkeypatch.setattr(sglang, "__version__", "9.9")
    assert not hits(make_rank())
    assert "untested with SGLang 9.9" in caplog.text


def test_every_setting_in_the_identity_is_one_that_sglang_has(make_rank):
    make_rank()
    lists = [_model.KV_SETTINGS, _model.KV_FILES, _model.DRAFT_SETTINGS, _model.OUTSIDE_WEIGHTS]
    lists.append(_kernels.KERNEL_SETTINGS)
    known = get_context().resolved_server_args_dict()
    assert [name for names in lists for name in names if name not in known] == []


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ({"load_format": "dummy"}, "--load-format is dummy"),
        ({"load_format": "remote_instance"}, "--load-format is remote_instance"),
        ({"weight_cache_mode": "client"}, "cache daemon"),
        ({"kt_weight_path": "experts"}, "--kt-weight-path"),
        ({"hicache_storage_backend": None}, "running server"),
    ],
)
def test_weights_that_may_differ_from_their_files_need_a_fingerprint(make_rank, later, cause):
    with pytest.raises(kvferry.InvalidError, match=f'{cause}.*"fingerprint"'):
        make_rank(later=later)
    stored(make_rank(later=later, options={"fingerprint": "mine"}))


def test_even_a_failed_weight_update_ends_all_sharing(make_rank, client, caplog):
    rank = stored(make_rank())
    with pytest.raises(AttributeError):
        WeightUpdater.begin_weight_update(None)
    assert not hits(rank)
    assert rank.load(KEYS) == rank.store(make_keys(2, seed=1)) == [False, False]
    assert client.stat()["chunks"] == len(KEYS)
    assert "the weights have been updated" in caplog.text


def test_weights_scrambled_by_sglangs_checker_end_all_sharing(make_rank):
    rank = stored(make_rank())
    weight = torch.zeros(8)
    checker = mock.Mock(_model_state=lambda: [("weight", weight)])
    WeightChecker._reset_tensors(checker)
    assert weight.any()
    assert rank.store(make_keys(2, seed=1)) == [False, False]


@pytest.mark.parametrize(
    ("saver", "backup", "survives"),
    [(True, False, False), (True, True, True), (False, False, True)],
)
def test_released_weights_are_trusted_only_if_they_come_back(
    make_rank, monkeypatch, saver, backup, survives
):
    later = {"enable_memory_saver": saver, "enable_weights_cpu_backup": backup}
    rank = stored(make_rank(later=later))
    monkeypatch.setattr(scheduler_updates, "control_request_barrier", lambda: None)
    monkeypatch.setattr(scheduler_updates, "control_request_all_gather_object", lambda own: [own])
    monkeypatch.setattr(torch, "get_device_module", lambda: torch.cpu)
    release = scheduler_updates.SchedulerWeightUpdaterManager.release_memory_occupation
    for tag, is_trusted in [("cuda_graph", True), ("weights", survives)]:
        assert release(mock.MagicMock(offload_tags=set()), mock.Mock(tags=[tag])).success
        assert hits(rank) == is_trusted


def test_clear_takes_all_pools_and_spares_other_tenants_and_weights(make_rank, client):
    rank = stored(make_rank(pools.mha(), pools.mamba()))
    assert rank.store(KEYS, name="mamba") == [True, True]
    others = [stored(make_rank(options=each)) for each in ({"tenant": "a"}, {"fingerprint": "b"})]
    client.flush()
    rank.backend.clear()
    assert rank.load(KEYS, name="mamba") == [False, False]
    assert [hits(each) for each in (rank, *others)] == [False, True, True]
    assert client.purge(tenant="a") == len(KEYS)
    assert not hits(others[0])
    stored(rank)
