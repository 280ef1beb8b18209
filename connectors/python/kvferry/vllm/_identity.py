"""The namespace of an engine: its checkpoint, its settings, and the layers of all its ranks."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import vllm

from kvferry._checkpoints import (
    changed_since,
    checkpoint_path,
    describe_config,
    fingerprint_of_text,
    plain_json,
)
from kvferry._engines import Options
from kvferry._errors import InvalidError, UnsupportedError
from kvferry._identity import MAX_CHUNK_TOKENS, NAMESPACE_DTYPES, Attention, dtype_name, fingerprint
from kvferry.vllm._messages import Identity, LayerReport, RankReport

# Their KV is tested to be that of transformers. Another model's code may order or scale a key in
# its own way, so its KV stays with one release of vLLM.
PORTABLE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")

_FORMATS_OF_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt")
_FORMATS_OF_OTHER_FILES = ("mistral", "sharded_state", "runai_streamer")
_REMEDY = 'identify them with kvferry\'s option "fingerprint"'


def identify(
    config: Any, options: Options, reports: Mapping[tuple[int, int], RankReport], boot_id: str
) -> Identity:
    """`reports` are keyed by pipeline rank and tensor-parallel rank."""
    if any(report.boot_id != boot_id for report in reports.values()):
        raise UnsupportedError("kvferry needs all the ranks of an engine on one machine")
    stages = [reports[stage, 0].layers for stage in sorted({stage for stage, _ in reports})]
    layers = list(itertools.chain(*stages))
    if not layers:
        raise UnsupportedError("this model keeps no KV cache for kvferry to store")
    model = config.model_config
    folder = find_checkpoint(config, model, required=options.fingerprint is None)
    dtypes = [layer.dtype for layer in layers if layer.spec.attention is not Attention.STATE]
    has_one_dtype = len(set(dtypes)) == 1 and dtypes[0] in NAMESPACE_DTYPES
    settings = describe_config(model.hf_config, folder) | _engine_settings(config, options, layers)
    if not has_one_dtype:
        settings["kvferry_kv_dtypes"] = dtypes
    opaque_block_tokens = _opaque_block_tokens(layers)
    arguments = {
        "name": str(model.served_model_name or model.model),
        "fingerprint": _fingerprint(config, options, folder),
        "config": settings,
        "dtype": dtypes[0] if has_one_dtype else dtype_name(model.dtype),
        "layers": [layer.spec for layer in layers],
        "chunk_tokens": _chunk_tokens(options, layers, opaque_block_tokens or 1),
        "opaque_layout": _opaque_layout(layers),
        "opaque_block_tokens": opaque_block_tokens,
    }
    return Identity(arguments, tuple(itertools.accumulate(map(len, stages), initial=0)))


def find_checkpoint(config: Any, model: Any, *, required: bool) -> Path | None:
    try:
        return checkpoint_path(model.model, model.revision, config.load_config.download_dir)
    except InvalidError:
        if required:
            raise
        return None


def _fingerprint(config: Any, options: Options, folder: Path | None) -> bytes:
    if options.fingerprint is not None:
        return fingerprint_of_text(options.fingerprint)
    assert folder is not None
    load_format = config.load_config.load_format
    if load_format not in _FORMATS_OF_FILES + _FORMATS_OF_OTHER_FILES:
        raise InvalidError(f"no files show the weights of --load-format {load_format}: {_REMEDY}")
    if config.model_config.model_weights:
        raise InvalidError(f"the weights come from {config.model_config.model_weights}: {_REMEDY}")
    found = fingerprint(folder)
    # vLLM read the files a while ago. Its instance id is the time at which it was configured.
    if config.instance_id.isdigit() and (file := changed_since(folder, int(config.instance_id))):
        raise InvalidError(f"{file} changed while vLLM was starting: start it again")
    return found


def _engine_settings(
    config: Any, options: Options, layers: Sequence[LayerReport]
) -> dict[str, Any]:
    """What changes KV and is not in config.json. The defaults add nothing, to share with others."""
    model = config.model_config
    text_config = model.hf_text_config
    rope = getattr(text_config, "rope_parameters", None) or {}
    is_quantised_on_load = getattr(model.hf_config, "quantization_config", None) is None
    drafts = config.speculative_config if config.num_lookahead_tokens else None
    is_portable = (
        model.hf_config.model_type in PORTABLE_MODEL_TYPES
        and not (drafts or model.model_class_overrides)
        and not model.trust_remote_code
    )
    load_format = config.load_config.load_format
    settings = {
        "vllm": None if is_portable else vllm.__version__,
        "layer_order": None if is_portable else _digest([layer.name for layer in layers]),
        "model_classes": model.model_class_overrides,
        "code_revision": model.code_revision,
        "load_format": load_format if load_format in _FORMATS_OF_OTHER_FILES else None,
        "quantization": model.quantization if is_quantised_on_load else None,
        "quantization_settings": model.quantization_config and repr(model.quantization_config),
        # vLLM picks one set of factors at start, by the longest context that it is to serve.
        "longrope_context": model.max_model_len if rope.get("rope_type") == "longrope" else None,
        "drafter": drafts and _describe_drafter(config, options),
    }
    described = {f"kvferry_{name}": value for name, value in settings.items() if value}
    # It counts where the cache has another dtype than the model.
    return plain_json(described) | dict.fromkeys(["dtype", "torch_dtype"], dtype_name(model.dtype))


def _describe_drafter(config: Any, options: Options) -> dict[str, Any]:
    drafts = config.speculative_config
    model = drafts.draft_model_config
    folder = find_checkpoint(config, model, required=options.fingerprint is None)
    is_apart = folder is not None and model.model != config.model_config.model
    return {
        "method": drafts.method,
        "tokens": drafts.num_speculative_tokens,
        "weights": fingerprint(folder).hex() if folder and is_apart else None,
        "config": _digest([model.hf_config.to_json_string()]),
    }


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _opaque_layout(layers: Sequence[LayerReport]) -> str | None:
    forms = [layer.opaque_form or "" for layer in layers]
    return f"{next(filter(None, forms))[:500]}; all: {_digest(forms)}" if any(forms) else None


def _opaque_block_tokens(layers: Sequence[LayerReport]) -> int | None:
    paged = [layer for layer in layers if layer.spec.attention is not Attention.STATE]
    opaque = next((layer for layer in paged if layer.opaque_form), None)
    if opaque is None:
        return None
    sizes = sorted({layer.block_tokens for layer in paged})
    if len(sizes) > 1 or sizes[0] > MAX_CHUNK_TOKENS:
        raise UnsupportedError(
            f"the pages of {opaque.name} ({opaque.opaque_form}) can only move whole, which needs "
            f"one block size of at most {MAX_CHUNK_TOKENS} tokens, and this engine has {sizes}"
        )
    return sizes[0]


def _chunk_tokens(options: Options, layers: Sequence[LayerReport], multiple: int) -> int:
    """No longer than a window, since vLLM frees the blocks behind one and a chunk needs all."""
    most = min(layer.spec.window_tokens or MAX_CHUNK_TOKENS for layer in layers)
    most = max(min(most, MAX_CHUNK_TOKENS) // multiple, 1) * multiple
    if options.chunk_tokens and options.chunk_tokens > most:
        raise InvalidError(f"chunk_tokens is {options.chunk_tokens}; this model allows {most}")
    return options.chunk_tokens or most
