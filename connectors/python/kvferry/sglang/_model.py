"""What SGLang's keys leave out: the weights, and the settings that shape their KV.

Its keys cover tokens, media, `cache_salt`, `extra_key` and the id of a LoRA.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.runtime_context import get_context, process_model_config

from kvferry._checkpoints import (
    changed_since,
    checkpoint_path,
    fingerprint_of_text,
    is_newer,
    plain_json,
    read_config,
)
from kvferry._errors import InvalidError
from kvferry._identity import fingerprint

# Server arguments that change what is computed, and not only how it is rounded.
KV_SETTINGS = (
    "context_length",
    "dllm_algorithm",
    "enable_decoder_swa_bounded_replay",
    "enable_deepseek_v4_fp4_indexer",
    "enable_deterministic_inference",
    "enable_dsa_fp4_indexer",
    "enable_encoder_swa_bounded_replay",
    "enable_fp4_indexer",
    "enable_hisparse",
    "enable_int8_mamba_checkpoint",
    "enable_mis",
    "enable_precise_embedding_interpolation",
    "engram_config",
    "experts_shared_outer_loras",
    "forward_hooks",
    "hisparse_config",
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "is_embedding",
    "mamba_ssm_dtype",
    "mm_process_config",
    "model_config_parser",
    "model_impl",
    "model_loader_extra_config",
    "modelopt_quant",
    "qsa_indexer_dtype",
    "quantization",
    "quantize_and_serve",
    "rl_on_policy_target",
    "rl_quant_profile",
    "training_free_loop",
)
# Those that name a file whose content does.
KV_FILES = (
    "decrypted_config_file",
    "decrypted_draft_config_file",
    "dllm_algorithm_config",
    "quantization_param_path",
)
DRAFT_SETTINGS = (
    "enable_multi_layer_eagle",
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_load_format",
    "speculative_draft_model_quantization",
    "speculative_draft_sink_size",
    "speculative_draft_window_size",
)
# With any of these, some weights come from elsewhere than the model's folder.
OUTSIDE_WEIGHTS = ("kt_weight_path", "modelopt_checkpoint_restore_path")

_PLAIN_LOADERS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_OTHER_FILE_LOADERS = ("pt", "gguf", "mistral", "bitsandbytes", "layered", "sharded_state")
_START_TIME_FIELD = 19  # in /proc/self/stat, after the command's name


def setting(name: str) -> Any:
    """A server argument as SGLang has resolved it; None if this release has no such argument."""
    try:
        return get_context().config_leaf(name)
    except ValueError:
        return None


def _load_format() -> str:
    value = setting("load_format")
    return str(getattr(value, "value", value))


def _why_files_do_not_count() -> str | None:
    if setting("hicache_storage_backend") is None:
        return "it is being attached to a running server, whose weights may have been updated"
    if _load_format() not in _PLAIN_LOADERS + _OTHER_FILE_LOADERS:
        return f"--load-format is {_load_format()}"
    if setting("weight_cache_mode") == "client":
        return "the weights come from a cache daemon"
    given = [name for name in OUTSIDE_WEIGHTS if setting(name)]
    return f"--{given[0].replace('_', '-')} is set" if given else None


def _find_checkpoint() -> Path:
    return checkpoint_path(setting("model_path"), setting("revision"), setting("download_dir"))


def _process_start_ns() -> int:
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    since_boot_ns = int(fields[_START_TIME_FIELD]) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot_ns


def _changed_error(file: Path) -> InvalidError:
    return InvalidError(
        f"{file} has changed since SGLang started, so it may not hold what is in use: "
        "start SGLang again"
    )


def _check_unchanged(file: Path) -> None:
    if is_newer(file, _process_start_ns()):
        raise _changed_error(file)


def _fingerprint_of_loaded(checkpoint: Path) -> bytes:
    """SGLang read these files some time ago, and they must still be what it read."""
    digest = fingerprint(checkpoint)
    if file := changed_since(checkpoint, _process_start_ns()):
        raise _changed_error(file)
    return digest


def _find_fingerprint(given: str | None) -> bytes:
    if given is not None:
        return fingerprint_of_text(given)
    if reason := _why_files_do_not_count():
        raise InvalidError(
            f"kvferry cannot know the weights by their files, since {reason}: identify them with "
            'the option "fingerprint"'
        )
    return _fingerprint_of_loaded(_find_checkpoint())


def _read_model_config() -> dict[str, Any]:
    """The file comes first: it is equal on all ranks, whereas loaders edit the parsed config."""
    try:
        folder = _find_checkpoint()
        config = read_config(folder)
        _check_unchanged(folder / "config.json")
    except InvalidError:  # a GGUF file, a model from elsewhere than a folder, or an edited config
        return plain_json(process_model_config().hf_config.to_dict())
    return config


def _describe_folder(path: Path, config_name: str) -> list[str]:
    config = path / config_name
    return [_fingerprint_of_loaded(path).hex(), _hash_file(config) if config.is_file() else ""]


def _hash_file(path: Path) -> str:
    content = path.read_bytes()
    _check_unchanged(path)
    return hashlib.sha256(content).hexdigest()


def _describe_adapters() -> dict[str, list[str]]:
    """SGLang derives these adapters' ids from name and path. One loaded later gets a random id."""
    paths = {adapter.lora_id: adapter.lora_path for adapter in setting("lora_paths") or ()}
    if setting("uno_lora_path"):
        paths["uno"] = setting("uno_lora_path")
    return {
        adapter_id: _describe_folder(checkpoint_path(path), "adapter_config.json")
        for adapter_id, path in paths.items()
    }


def _describe_draft(is_named: bool) -> dict[str, Any]:
    """A draft model's KV is stored with the target's. A given fingerprint stands for both."""
    if not setting("speculative_algorithm"):
        return {}
    draft = {name: setting(name) for name in DRAFT_SETTINGS}
    if (model := setting("speculative_draft_model_path")) and not is_named:
        revision = setting("speculative_draft_model_revision")
        folder = checkpoint_path(model, revision, setting("download_dir"))
        draft["weights"] = _describe_folder(folder, "config.json")
    return draft


@dataclass(frozen=True)
class Model:
    """The part of the identity that all of a server's host pools have in common."""

    name: str
    fingerprint: bytes
    config: dict[str, Any]
    settings: dict[str, Any]

    @classmethod
    def of_this_server(cls, given_fingerprint: str | None) -> Model:
        weights = _find_fingerprint(given_fingerprint)
        settings = {name: setting(name) for name in KV_SETTINGS}
        settings |= {name: _hash_file(Path(setting(name))) for name in KV_FILES if setting(name)}
        settings |= {
            # Any release may rotate, scale or order the values of an entry in another way.
            "version": sglang.__version__,
            "compute_dtype": process_model_config().dtype,
            "load_format": None if _load_format() in _PLAIN_LOADERS else _load_format(),
            "overrides": json.loads(setting("json_model_override_args") or "{}"),
            "adapters": _describe_adapters(),
            "draft": _describe_draft(is_named=given_fingerprint is not None),
        }
        name = setting("served_model_name") or setting("model_path")
        settings = {key: value for key, value in settings.items() if value not in (None, {})}
        return cls(name, weights, _read_model_config(), plain_json(settings))
