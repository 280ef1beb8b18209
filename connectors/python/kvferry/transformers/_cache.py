"""The cache object that `generate` works on, and its view as kvferry pages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy
import torch
from numpy.typing import NDArray
from transformers.cache_utils import Cache, DynamicLayer

from kvferry._errors import UnsupportedError
from kvferry._identity import Namespace, Prompt
from kvferry._layout import LayerPages
from kvferry._pages import NO_BLOCK
from kvferry.transformers._model import LayerShape


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt, and what else decides its KV."""

    namespace_id: bytes
    tokens: torch.Tensor  # (tokens,) on the CPU
    tenant: str | None
    salt: str | None
    adapter: bytes | None

    def prompt(self, namespace: Namespace, tokens: torch.Tensor) -> Prompt:
        return Prompt(namespace, tokens, tenant=self.tenant, salt=self.salt, adapter=self.adapter)


@dataclass(frozen=True, eq=False)
class LayerKv:
    """Keys and values shaped (1, heads, tokens, width), of the tokens from `first_token` on."""

    keys: torch.Tensor
    values: torch.Tensor
    first_token: int


def as_pages(
    layers: Sequence[LayerKv], end_token: int
) -> tuple[list[LayerPages], list[NDArray[Any]]]:
    """Views with one token a block, and the block tables that address them."""
    firsts = sorted({layer.first_token for layer in layers})
    tables = [numpy.arange(-first, end_token - first).clip(min=NO_BLOCK) for first in firsts]
    pages = [
        LayerPages(
            [layer.keys.permute(2, 0, 1, 3), layer.values.permute(2, 0, 1, 3)],
            table=firsts.index(layer.first_token),
        )
        for layer in layers
    ]
    return pages, tables


class _WindowLayer(DynamicLayer):
    """Shows attention its window alone, but forgets no token: the store takes whole chunks."""

    is_sliding = True

    def __init__(self, shape: LayerShape, first_token: int) -> None:
        super().__init__()
        self.sliding_window = shape.window_tokens
        self.first_token = first_token
        self._shape = shape

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = super().update(key_states, value_states, *args, **kwargs)
        visible = self.sliding_window - 1 + key_states.shape[-2]
        return keys[:, :, -visible:], values[:, :, -visible:]

    def get_seq_length(self) -> int:
        return self.first_token + int(super().get_seq_length())

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        tokens = self.get_seq_length()
        offset = self._shape.first_needed(tokens)
        return tokens - offset + query_length, offset


class RestoredCache(Cache):
    """The cache of one prompt, from `PromptCache.restore`. It only grows.

    `restored_tokens` is how many of the prompt's tokens came from the store; 0 after a miss.
    """

    def __init__(
        self,
        request: Request,
        shapes: Sequence[LayerShape],
        restored: Sequence[LayerKv] = (),
        await_layer: Callable[[int], None] | None = None,
    ) -> None:
        layers = []
        for index, shape in enumerate(shapes):
            first_token = restored[index].first_token if restored else 0
            layer = _WindowLayer(shape, first_token) if shape.window_tokens else DynamicLayer()
            layer.is_croppable = False
            if restored:
                # What lazy_initialization sets, without its two allocations a layer.
                layer.keys, layer.values = restored[index].keys, restored[index].values
                layer.dtype, layer.device = shape.dtype, layer.keys.device
                layer.is_initialized = True
            layers.append(layer)
        super().__init__(layers=layers)
        self.restored_tokens: int = self.get_seq_length()
        self._request = request
        self._await_layer = await_layer

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if len(key_states) != 1:
            raise UnsupportedError(
                f"a batch of {len(key_states)} reached a cache of one sequence; num_beams and "
                "num_return_sequences must be 1"
            )
        if self._await_layer:
            self._await_layer(layer_idx)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def crop(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise UnsupportedError("a RestoredCache cannot be cropped, as assisted generation needs")

    def reset(self) -> NoReturn:
        raise UnsupportedError("a RestoredCache belongs to one prompt: restore another instead")

    def _layer_kv(self) -> list[LayerKv]:
        return [
            LayerKv(layer.keys, layer.values, getattr(layer, "first_token", 0))
            for layer in self.layers
        ]
