"""Keeps the KV cache that a language model has computed, and brings it back.

A load gives exactly the bytes that were stored under that identity, or fails. This package binds
the C API of kvferry.h. It takes torch tensors, but importing it does not import torch.
"""

from kvferry._client import Change, Client, Match, Tier
from kvferry._errors import Error, InvalidError, Status, UnavailableError, UnsupportedError
from kvferry._handoff import Handoff, HandoffState
from kvferry._identity import MAX_CHUNK_TOKENS, Attention, LayerSpec, Namespace, Prompt, fingerprint
from kvferry._layout import LayerPages, rank_heads
from kvferry._library import command_path, library_version
from kvferry._pages import NO_BLOCK, Op, Pages

__version__ = "0.1.0"

__all__ = [
    "MAX_CHUNK_TOKENS",
    "NO_BLOCK",
    "Attention",
    "Change",
    "Client",
    "Error",
    "Handoff",
    "HandoffState",
    "InvalidError",
    "LayerPages",
    "LayerSpec",
    "Match",
    "Namespace",
    "Op",
    "Pages",
    "Prompt",
    "Status",
    "Tier",
    "UnavailableError",
    "UnsupportedError",
    "command_path",
    "fingerprint",
    "library_version",
    "rank_heads",
]
