"""What KV means: fingerprints, namespaces and prompts. None of it needs a store."""

from __future__ import annotations

import ctypes
import enum
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from kvferry import _abi, _convert
from kvferry._convert import Integers, text, unsigned
from kvferry._errors import InvalidError
from kvferry._handle import ExclusiveHandle, Handle, Resource
from kvferry._library import check, library

if TYPE_CHECKING:
    import torch

MAX_CHUNK_TOKENS: int = _abi.KVF_MAX_CHUNK_TOKENS

WIDE_DTYPES = ("bfloat16", "float16", "float32")
NAMESPACE_DTYPES = (*WIDE_DTYPES, "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")  # all that the library has
_TORCH_DTYPES = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


def dtype_name(dtype: str | torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _TORCH_DTYPES.get(name, name)


def fingerprint(checkpoint: str | os.PathLike[str]) -> bytes:
    """The 32-byte fingerprint of the weight files in a checkpoint folder, or of one file."""
    digest = _abi.kvf_digest()
    check(library().kvf_fingerprint(_convert.path("checkpoint", checkpoint), digest))
    return bytes(digest)


class Attention(enum.Enum):
    """Which earlier tokens a layer needs: all, a window of them, or one snapshot (Mamba)."""

    FULL = 0
    SLIDING = 1
    STATE = 2


@dataclass(frozen=True)
class LayerSpec:
    """One layer's cache in the whole model, however ranks share it out.

    `entry_bytes` is what one KV head keeps for one token: K then V, or MLA's latent then its RoPE
    part, then any scales of that token. The scales here are the static ones of fp8.
    """

    head_count: int
    entry_bytes: int
    _: KW_ONLY
    attention: Attention = Attention.FULL
    window_tokens: int = 0
    key_scale: float = 1.0
    value_scale: float = 1.0


def _describe_spec(spec: LayerSpec) -> _abi.kvf_layer_spec:
    return _abi.kvf_layer_spec(
        attention=Attention(spec.attention).value,
        window_tokens=unsigned("window_tokens", spec.window_tokens),
        head_count=unsigned("head_count", spec.head_count),
        entry_bytes=unsigned("entry_bytes", spec.entry_bytes),
        key_scale=spec.key_scale,
        value_scale=spec.value_scale,
    )


def _config_json(config: Mapping[str, Any] | str) -> str:
    try:
        return config if isinstance(config, str) else json.dumps(dict(config))
    except (TypeError, ValueError) as error:
        raise InvalidError(f"config cannot be written as JSON: {error}") from None


class Namespace(Resource):
    """The identity of a model's KV. A difference in anything but `name` is a miss.

    `config` is the checkpoint's config.json, as text or a mapping, with your overrides and any
    other setting that changes KV. `dtype` is that of the cache. `opaque_layout` names the byte
    order of pages that cannot be read by head or by token, and is required with state layers.
    """

    def __init__(
        self,
        *,
        fingerprint: bytes,
        config: Mapping[str, Any] | str,
        dtype: str | torch.dtype,
        layers: Sequence[LayerSpec],
        name: str | None = None,
        chunk_tokens: int | None = None,
        opaque_layout: str | None = None,
        opaque_block_tokens: int | None = None,
    ) -> None:
        self._dtype = dtype_name(dtype)
        self._layers = tuple(layers)
        self._chunk_tokens = unsigned("chunk_tokens", chunk_tokens) or MAX_CHUNK_TOKENS
        specs = [_describe_spec(spec) for spec in self._layers]
        params = _abi.kvf_namespace_params(
            name=text("name", name),
            fingerprint=_convert.digest("fingerprint", fingerprint),
            config_json=text("config", _config_json(config)),
            dtype=text("dtype", self._dtype),
            layers=(_abi.kvf_layer_spec * len(specs))(*specs),
            layer_count=len(specs),
            chunk_tokens=self._chunk_tokens,
            opaque_layout=text("opaque_layout", opaque_layout),
            opaque_block_tokens=unsigned("opaque_block_tokens", opaque_block_tokens),
        )
        pointer = ctypes.c_void_p()
        check(library().kvf_namespace_create(params, pointer))
        self._handle = Handle("Namespace", pointer.value, library().kvf_namespace_free)

    @property
    def id(self) -> bytes:
        digest = _abi.kvf_digest()
        with self._handle as space:
            library().kvf_namespace_id(space, digest)
        return bytes(digest)

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self._layers

    @property
    def chunk_tokens(self) -> int:
        return self._chunk_tokens


class Prompt(Resource):
    """A growing run of token ids, and the chain of keys that names their KV.

    Prompts share KV only if their `tenant`, `salt` and `adapter` are equal. `adapter` is a hash
    of a LoRA's content, never its name.
    """

    def __init__(
        self,
        namespace: Namespace,
        tokens: Integers | None = None,
        *,
        tenant: str | None = None,
        salt: str | None = None,
        adapter: bytes | None = None,
    ) -> None:
        adapter = None if adapter is None else _convert.binary("adapter", adapter)
        params = _abi.kvf_prompt_params(
            tenant=text("tenant", tenant),
            salt=text("salt", salt),
            adapter=adapter,
            adapter_bytes=len(adapter or b""),
        )
        pointer = ctypes.c_void_p()
        with namespace._handle as space:
            check(library().kvf_prompt_create(space, params, pointer))
        self._handle = ExclusiveHandle("Prompt", pointer.value, library().kvf_prompt_free)
        if tokens is not None:
            self.append(tokens)

    def append(self, tokens: Integers) -> None:
        """Adds token ids from a list, a numpy array or a tensor of one dimension."""
        ids = _convert.integers("tokens", tokens, signed=False)
        with self._handle as prompt:
            check(library().kvf_prompt_append(prompt, *ids.buffer_info()))

    def append_keys(self, keys: bytes) -> None:
        """Adds a whole chunk for each 32 bytes, for an engine that hashes tokens itself.

        A key must cover all that its chunk's KV depends on, and names that chunk wherever it
        stands in a prompt. A prompt takes either keys, or tokens and extras.
        """
        keys = _convert.binary("keys", keys)
        count, rest = divmod(len(keys), _abi.KVF_DIGEST_BYTES)
        if rest:
            raise InvalidError(
                f"keys are {_abi.KVF_DIGEST_BYTES} bytes each, not {len(keys)} in all"
            )
        digests = (_abi.kvf_digest * count).from_buffer_copy(keys)
        with self._handle as prompt:
            check(library().kvf_prompt_append_keys(prompt, digests, count))

    def add_extra(self, first_token: int, token_count: int, content: bytes) -> None:
        """Declares that these tokens stand for `content`, such as an image or its hash."""
        first_token = unsigned("first_token", first_token)
        token_count = unsigned("token_count", token_count)
        content = _convert.binary("content", content)
        add_extra = library().kvf_prompt_add_extra
        with self._handle as prompt:
            check(add_extra(prompt, first_token, token_count, content, len(content)))

    def key(self, end_token: int) -> bytes:
        """The key of the chunk that ends at `end_token`. With 0, the root of the chain."""
        digest = _abi.kvf_digest()
        with self._handle as prompt:
            check(library().kvf_prompt_key(prompt, unsigned("end_token", end_token), digest))
        return bytes(digest)

    def __len__(self) -> int:
        with self._handle as prompt:
            return int(library().kvf_prompt_length(prompt))
