"""The identity of weights in memory: base weights, PEFT adapters, and changes to either."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvferry._errors import InvalidError, UnsupportedError

_WATCHED_VALUES = 16  # of each parameter

# Where an adapter came from and how it is run, as opposed to what it computes.
_ADAPTER_LABELS = (
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "target_modules",  # the names of the weights say it
)


def _hash_tensor(tensor: torch.Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


def hash_weights(state_dict: Mapping[str, torch.Tensor]) -> bytes:
    """A fingerprint of every name, dtype, shape and byte of `model.state_dict()`."""
    names = sorted(state_dict)
    if not names:
        raise InvalidError("there are no weights to hash")
    for name in names:
        tensor = state_dict[name]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            raise UnsupportedError(f"cannot hash {name}: it is not a plain tensor that has data")
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        hashes = pool.map(lambda name: _hash_tensor(state_dict[name]), names)
        rows = [
            (name, str(state_dict[name].dtype), tuple(state_dict[name].shape), content)
            for name, content in zip(names, hashes, strict=True)
        ]
    return hashlib.sha256(json.dumps(rows).encode()).digest()


def hash_adapter(model: Any) -> bytes:
    """A hash of the weights and settings of the model's active PEFT adapters, whatever their names.

    Compute it again after switching, scaling or training an adapter.
    """
    if not getattr(model, "peft_config", None):
        raise InvalidError("the model has no PEFT adapter to hash")
    from peft import get_peft_model_state_dict

    active = model.active_adapters
    rows = []
    for name in active() if callable(active) else active:
        weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        settings = model.peft_config[name].to_dict()
        for label in _ADAPTER_LABELS:
            settings.pop(label, None)
        scales = [getattr(layer, "scaling", None) for layer in model.modules()]
        scales = [scale.get(name) for scale in scales if isinstance(scale, dict)]
        weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
        rows.append((hash_weights(weights).hex(), settings, scales))
    text = json.dumps(
        rows, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v)
    )
    return hashlib.sha256(text.encode()).digest()


def _walk(module: torch.nn.Module, weights: list[torch.Tensor]) -> bool:
    """Collects the parameters that are no adapter's, and says whether an adapter is in effect.

    It runs for every prompt, where `parameters()` and `modules()` would take milliseconds.
    """
    containers = getattr(type(module), "adapter_layer_names", ())
    adapted = bool(containers) and (
        not getattr(module, "disable_adapters", False) or getattr(module, "merged", False)
    )
    for weight in module._parameters.values():
        if weight is not None:
            weights.append(weight)
    for name, child in module._modules.items():
        if child is not None and name not in containers:
            adapted |= _walk(child, weights)
    return adapted


def _stamps(weights: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]


class WeightWatch:
    """Notices when a model's weights stop being those that were fingerprinted.

    Addresses and version counters show moves and updates. Writes through `.data`, as in merging
    a LoRA, leave both alone, so a few values of each parameter are compared as well.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        weights: list[torch.Tensor] = []
        _walk(model, weights)
        self._stamps = _stamps(weights)
        self._samples = [
            data.view(-1)[-_WATCHED_VALUES:].view(torch.uint8)
            for data in (weight.data for weight in weights)
            if type(data) is torch.Tensor and data.is_contiguous()
        ] or [torch.zeros(1)]
        self._values = torch.cat(self._samples)

    def check(self, adapter: bytes | None) -> None:
        weights: list[torch.Tensor] = []
        adapted = _walk(self._model, weights)
        if _stamps(weights) != self._stamps or not torch.cat(self._samples).equal(self._values):
            raise InvalidError(
                "the model's weights have changed or moved since this PromptCache was made: make "
                "another, with fingerprint=hash_weights(model.state_dict()) if they changed"
            )
        if adapted and not adapter:
            raise InvalidError("a PEFT adapter is active: pass adapter=hash_adapter(model)")
