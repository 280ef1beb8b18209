"""Finds the files that a model was loaded from."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kvferry._checkpoints import hub_repository
from kvferry._errors import InvalidError
from kvferry._identity import fingerprint

_REMEDY = (
    "pass checkpoint= with the folder that it was loaded from, or for weights that differ from "
    "their files fingerprint=hash_weights(model.state_dict())"
)
_COMPARED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SLICE_VALUES = 1 << 22  # compared at a time, so that no weight is copied whole


def candidate_folders(model: Any, checkpoint: str | os.PathLike[str] | None) -> list[Path]:
    """Where the model may have come from. It does not record which revision of a hub id it is."""
    if checkpoint is not None:
        if not Path(checkpoint).is_dir():
            raise InvalidError(f"checkpoint {os.fspath(checkpoint)!r} is not a folder")
        return [Path(checkpoint)]
    name = str(model.name_or_path or "")
    if not name:
        return []
    if Path(name).is_dir():
        return [Path(name)]
    return sorted(config.parent for config in hub_repository(name).glob("snapshots/*/config.json"))


def identify(model: Any, folders: list[Path]) -> tuple[bytes, Path]:
    """The fingerprint and the folder of the checkpoint whose weights the model holds.

    A name or a path proves nothing: the folder may have been overwritten, or the model trained or
    built from the config alone. So the model is compared with the files.
    """
    if not folders:
        raise InvalidError(f"cannot find the files of this {type(model).__name__}: {_REMEDY}")
    objections = {folder: _objection(model, folder) for folder in folders}
    found = {fingerprint(folder): folder for folder in folders if objections[folder] is None}
    if not found:
        causes = "; ".join(f"{folder}: {cause}" for folder, cause in objections.items())
        raise InvalidError(f"cannot match the model to a checkpoint ({causes}): {_REMEDY}")
    if len(found) > 1:
        raise InvalidError(f"the model fits each of {[str(f) for f in found.values()]}: {_REMEDY}")
    return found.popitem()


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    names = json.loads(index.read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def _objection(model: Any, folder: Path) -> str | None:
    """Compares every value of each weight that loading neither renames nor converts."""
    prefix = f"{model.base_model_prefix}."
    live = {
        name.removeprefix(prefix).replace(".base_layer.", "."): weight.data
        for name, weight in model.named_parameters(remove_duplicate=False)
        if type(weight.data) is torch.Tensor and weight.dtype in _COMPARED_DTYPES and weight.ndim
    }
    compared = 0
    try:
        for path in _weight_files(folder):
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    weight, stored = live.get(name.removeprefix(prefix)), file.get_slice(name)
                    if weight is None or stored.get_dtype() not in ("BF16", "F16", "F32"):
                        continue
                    if not _same_values(weight, stored):
                        return f"{name} differs"
                    compared += 1
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        return f"cannot read its safetensors: {error}"
    return None if compared else "no weight has the same name"


def _same_values(weight: torch.Tensor, stored: Any) -> bool:
    if list(weight.shape) != stored.get_shape():
        return False
    rows = max(1, _SLICE_VALUES // max(1, weight.shape[1:].numel()))
    for first in range(0, len(weight), rows):
        part = slice(first, min(first + rows, len(weight)))
        live, saved = weight[part].cpu(), stored[part].to(weight.dtype)
        # `equal` is the faster, but takes a NaN to differ from itself.
        if not live.equal(saved) and not live.allclose(saved, rtol=0, atol=0, equal_nan=True):
            return False
    return True
