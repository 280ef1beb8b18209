"""Loads a prefix straight into new cache tensors, a few layers at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kvferry._client import Client, Match
from kvferry._errors import Status
from kvferry._identity import Namespace, Prompt
from kvferry._log import logger
from kvferry._pages import Op, Pages
from kvferry.transformers._cache import LayerKv, as_pages
from kvferry.transformers._model import LayerShape


class LoadFailedError(Exception):
    """Abandons a forward pass that reached a layer whose load failed."""


def allocate(shapes: Sequence[LayerShape], tokens: int, device: torch.device) -> list[LayerKv]:
    """Room for what each layer needs to go on after `tokens` tokens."""
    layers = []
    for shape in shapes:
        first_token = shape.first_needed(tokens)
        size = (1, shape.head_count, tokens - first_token)
        keys = torch.empty((*size, shape.key_width), dtype=shape.dtype, device=device)
        values = torch.empty((*size, shape.value_width), dtype=shape.dtype, device=device)
        layers.append(LayerKv(keys, values, first_token))
    return layers


class Loading:
    """The loads of one match. The model may run on the first layers while the others arrive."""

    def __init__(
        self,
        client: Client,
        namespace: Namespace,
        prompt: Prompt,
        match: Match,
        layers: list[LayerKv],
        stage_count: int,
        timeout_ms: int | None,
    ) -> None:
        self.layers = layers
        self._tokens = match.tokens
        self._stage_layers = -(-len(layers) // stage_count)
        self._verified_stages = 0
        views, tables = as_pages(layers, match.tokens)
        self._pages = Pages(client, namespace, views)
        self._stages: list[Op] = [
            self._pages.load(
                prompt,
                *tables,
                end_token=match.tokens,
                stored_tokens=match.stored_tokens,
                first_layer=first,
                layer_count=min(self._stage_layers, len(layers) - first),
                timeout_ms=timeout_ms,
            )
            for first in range(0, len(layers), self._stage_layers)
        ]

    def await_layer(self, layer: int) -> None:
        """Returns once this layer is verified, or raises LoadFailedError."""
        while self._verified_stages <= layer // self._stage_layers:
            if self._stages[self._verified_stages].wait(check=False) is not Status.OK:
                raise LoadFailedError
            self._verified_stages += 1
            if self._verified_stages == len(self._stages):
                self.close()

    def finish(self) -> list[LayerKv]:
        """Waits for the end, and returns the prefix that is verified in every layer, if any."""
        failures = {stage.wait(check=False) for stage in self._stages} - {Status.OK}
        tokens = min(stage.done_token for stage in self._stages)
        layers = self.layers
        self.close()
        if not failures:
            return layers
        if any(layer.first_token for layer in layers):
            tokens = 0  # a shorter prefix has another window
        causes = ", ".join(sorted(status.name.lower() for status in failures))
        logger.warning(
            "restored %d of %d tokens (%s); computing the rest", tokens, self._tokens, causes
        )
        if not tokens:
            return []
        return [LayerKv(kv.keys[:, :, :tokens], kv.values[:, :, :tokens], 0) for kv in layers]

    def close(self) -> None:
        """Lets go of the tensors, which the cache replaces as it grows."""
        self._pages.close()
        self.layers = []
