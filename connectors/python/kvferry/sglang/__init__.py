"""A HiCache storage backend for SGLang. docs/sglang.md has the command that loads it."""

from kvferry.sglang._backend import KVFerryStorage

__all__ = ["KVFerryStorage"]
