"""Checks that a call's KV will follow from its token ids alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig

from kvferry._errors import InvalidError, UnsupportedError

# Arguments of `generate` that are neither generation settings nor inputs of the model.
_HARMLESS_ARGUMENTS = (
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
)
# Settings under which `generate` does more than extend one sequence, and the value that is safe.
_REQUIRED_SETTINGS = {
    "assistant_early_exit": None,
    "cache_implementation": None,
    "dola_layers": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "prefill_chunk_size": None,
    "prompt_lookup_num_tokens": None,
    "token_healing": False,
    "use_cache": True,
    "use_mtp": False,
}
_SETTINGS = frozenset(vars(GenerationConfig()))


def one_sequence(name: str, ids: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU, shaped (tokens,), of a batch of one."""
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.numel() == 0:
        found = tuple(ids.shape) if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise InvalidError(f"{name} must be a tensor shaped (1, tokens), not {found}")
    if len(ids) != 1:
        raise UnsupportedError(f"{name} is a batch of {len(ids)}; only one sequence is supported")
    return ids[0].to("cpu", copy=True)


def setting(model: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """The value of a generation setting that `generate` would use."""
    if name in arguments:
        return arguments[name]
    value = getattr(arguments.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value


def check_no_padding(
    model: Any, tokens: torch.Tensor, mask: torch.Tensor | None, arguments: Mapping[str, Any]
) -> None:
    if mask is not None:
        if mask.shape != (1, len(tokens)):
            raise InvalidError(f"attention_mask is {tuple(mask.shape)}, not (1, {len(tokens)})")
        if not mask.eq(1).all():
            raise UnsupportedError("attention_mask has padding; pass the prompt without it")
        return
    pad, ends = (setting(model, arguments, name) for name in ("pad_token_id", "eos_token_id"))
    if (
        pad is not None
        and pad not in (ends if isinstance(ends, list) else [ends])
        and pad in tokens
    ):
        raise UnsupportedError(
            f"input_ids holds the padding token {pad}, which generate would mask; remove it, or "
            "pass an attention_mask of ones"
        )


def check_generate_arguments(model: Any, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in _SETTINGS and name not in _HARMLESS_ARGUMENTS:
            raise UnsupportedError(f"{name} may change KV in a way that token ids do not show")
    for name, required in _REQUIRED_SETTINGS.items():
        value = setting(model, arguments, name)
        if value is not None and value != required:
            raise UnsupportedError(f"{name}={value!r} is not supported; pass {name}={required!r}")
