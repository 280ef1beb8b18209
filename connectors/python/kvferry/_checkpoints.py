"""The files of a Hugging Face checkpoint: where they are, and what they say of the model's KV."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvferry._errors import InvalidError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# Loading or saving sets these. The namespace has the dtype that counts, that of the cache.
_SET_BY_LOADING = ("_name_or_path", "transformers_version", "dtype", "architectures")


def fingerprint_of_text(text: str) -> bytes:
    """64 hex digits are a fingerprint as they stand, so that `kvferry stat`'s can be pasted."""
    if len(text) == 64 and not text.strip("0123456789abcdef"):
        return bytes.fromhex(text)
    return hashlib.sha256(b"kvferry named weights 1\0" + text.encode()).digest()


def hub_repository(model: str, download_dir: str | None = None) -> Path:
    """Where the hub's cache keeps all revisions of a model, if it has any."""
    from huggingface_hub import constants

    return Path(download_dir or constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))


def checkpoint_path(
    model: str, revision: str | None = None, download_dir: str | None = None
) -> Path:
    """The folder or file that an engine has loaded `model` from. It downloads nothing."""
    if Path(model).exists():
        return Path(model)
    repository = hub_repository(model, download_dir)
    branch = repository / "refs" / (revision or "main")
    commit = branch.read_text().strip() if branch.is_file() else revision
    if commit and (repository / "snapshots" / commit).is_dir():
        return repository / "snapshots" / commit
    raise InvalidError(
        f"cannot find the files of {model!r} in {repository.parent}: identify its weights with "
        'kvferry\'s option "fingerprint"'
    )


def is_newer(file: Path, time_ns: int) -> bool:
    """The files of the hub's cache never change, though an engine may only just have got them."""
    return file.resolve().parent.name != "blobs" and file.stat().st_ctime_ns > time_ns


def changed_since(checkpoint: Path, time_ns: int) -> Path | None:
    """A weight file written after that time."""
    for file in checkpoint.iterdir() if checkpoint.is_dir() else [checkpoint]:
        if file.suffix in _WEIGHT_SUFFIXES and is_newer(file, time_ns):
            return file
    return None


def plain_json(value: Mapping[str, Any]) -> dict[str, Any]:
    """Standard JSON values only: no tuples, dtypes or infinities."""
    plain: dict[str, Any] = json.loads(json.dumps(value, default=str), parse_constant=str)
    return plain


def read_config(folder: Path) -> dict[str, Any]:
    """A checkpoint's config.json as it is written, without the defaults that a loader adds."""
    try:
        return plain_json(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot read {folder / 'config.json'}: {error}") from None


def describe_config(config: Any, folder: Path | None) -> dict[str, Any]:
    """The folder's config.json, with the values that `config` changes relative to loading it.

    transformers fills in defaults, which other engines that read the same file would not see.
    """
    live = plain_json(config.to_dict())
    for key in _SET_BY_LOADING:
        live.pop(key, None)
    if folder is None or not (folder / "config.json").exists():
        return live
    described = read_config(folder)
    loaded = plain_json(type(config).from_pretrained(folder).to_dict())
    for key in (live.keys() | loaded.keys()) - set(_SET_BY_LOADING):
        if live.get(key) != loaded.get(key):
            described[key] = live.get(key)
            if key == "rope_parameters":  # it has absorbed the keys of transformers 4
                described.pop("rope_theta", None)
                described.pop("rope_scaling", None)
    return described
