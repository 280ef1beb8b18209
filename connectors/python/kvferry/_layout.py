"""Describes tensors to the library by their real strides."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from kvferry import _abi
from kvferry._convert import unsigned
from kvferry._errors import InvalidError, UnsupportedError
from kvferry._identity import WIDE_DTYPES, Attention, Namespace, dtype_name
from kvferry._library import check, library

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class LayerPages:
    """Where one rank keeps one layer.

    `parts` are views shaped (blocks, block_tokens, heads, width) that in order make up an entry,
    such as K and V. Any strides will do if the last dimension is dense. `table` says which of a
    transfer's block tables addresses the layer, and `first_head` is this rank's first KV head.
    """

    parts: Sequence[torch.Tensor]
    _: KW_ONLY
    table: int = 0
    first_head: int = 0


def rank_heads(head_count: int, rank_count: int, rank: int) -> range:
    """The KV heads that a tensor-parallel rank holds. Ranks beyond the heads hold replicas."""
    first, count = ctypes.c_uint32(), ctypes.c_uint32()
    check(
        library().kvf_rank_heads(
            unsigned("head_count", head_count),
            unsigned("rank_count", rank_count),
            unsigned("rank", rank),
            first,
            count,
        )
    )
    return range(first.value, first.value + count.value)


class Layout:
    """The C description of a rank's layers, with references that keep their memory alive."""

    def __init__(
        self,
        namespace: Namespace,
        layers: Sequence[LayerPages | Sequence[torch.Tensor]],
        first_layer: int,
    ) -> None:
        first_layer = unsigned("first_layer", first_layer)
        if not 0 < len(layers) <= len(namespace.layers) - first_layer:
            raise InvalidError(
                f"got {len(layers)} layers from layer {first_layer}, but the namespace has "
                f"{len(namespace.layers)} layers"
            )
        self.views: list[torch.Tensor] = []
        described = [
            self._add_layer(
                namespace, index, layer if isinstance(layer, LayerPages) else LayerPages(layer)
            )
            for index, layer in enumerate(layers, first_layer)
        ]
        self.device = _common_device(self.views)
        self.params = _abi.kvf_pages_params(
            layers=(_abi.kvf_layer_pages * len(described))(*described),
            layer_count=len(described),
            memory=_abi.KVF_MEMORY_CUDA if self.device.type == "cuda" else _abi.KVF_MEMORY_HOST,
        )

    def _add_layer(
        self, namespace: Namespace, index: int, layer: LayerPages
    ) -> _abi.kvf_layer_pages:
        if not isinstance(layer.parts, Sequence) or not 0 < len(layer.parts) <= _abi.KVF_MAX_PARTS:
            raise InvalidError(f"layer {index} must be a list of 1 to {_abi.KVF_MAX_PARTS} tensors")
        parts = [_describe_part(f"layer {index}, part {n}", p) for n, p in enumerate(layer.parts)]
        shapes = {tuple(part.shape[:3]) for part in layer.parts}
        if len(shapes) > 1:
            raise InvalidError(
                f"the parts of layer {index} differ in (blocks, block_tokens, heads): {shapes}"
            )
        if namespace.layers[index].attention is not Attention.STATE:
            _check_dtype(index, layer.parts[0], namespace.dtype)
        # Views of our own still hold the memory if the caller rebinds `tensor.data`.
        self.views += [part.detach() for part in layer.parts]
        block_count, block_tokens, head_count = shapes.pop()
        return _abi.kvf_layer_pages(
            layer=index,
            table=unsigned("table", layer.table),
            first_head=unsigned("first_head", layer.first_head),
            head_count=unsigned("heads", head_count),
            block_count=unsigned("blocks", block_count),
            block_tokens=unsigned("block_tokens", block_tokens),
            part_count=len(parts),
            parts=tuple(parts),
        )


def _describe_part(name: str, view: torch.Tensor) -> _abi.kvf_part:
    if not hasattr(view, "data_ptr"):
        raise InvalidError(f"{name} must be a torch tensor, not {type(view).__name__}")
    shape, strides, item_bytes = view.shape, view.stride(), view.element_size()
    if len(shape) != 4 or 0 in shape:
        raise InvalidError(
            f"{name} must be shaped (blocks, block_tokens, heads, width), not {tuple(shape)}"
        )
    if shape[3] > 1 and strides[3] != 1:
        raise InvalidError(
            f"the last dimension of {name} must be dense, not of stride {strides[3]}"
        )
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    steps = [stride * item_bytes for stride in strides[:3]]
    return _abi.kvf_part(view.data_ptr(), span * item_bytes, *steps, shape[3] * item_bytes)


def _check_dtype(index: int, view: torch.Tensor, wanted: str) -> None:
    """bfloat16 and float16 have one size, so the library could not tell them apart."""
    found = dtype_name(view.dtype)
    if found != wanted and found in WIDE_DTYPES and wanted in WIDE_DTYPES:
        raise InvalidError(f"layer {index} holds {found}, but the namespace's dtype is {wanted}")


def _common_device(views: Sequence[torch.Tensor]) -> torch.device:
    devices = {view.device for view in views}
    if len(devices) > 1:
        raise InvalidError(f"pages must lie on one device, not on {sorted(map(str, devices))}")
    device = devices.pop()
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"pages must lie on the CPU or a CUDA device, not on {device}")
    return device
