"""Saves and restores a prompt's cache around `generate` of transformers 5.

prompts = PromptCache(model, kvferry.Client("kv.sock"))
output = prompts.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=32)
"""

from kvferry.transformers._cache import RestoredCache
from kvferry.transformers._prompt_cache import PromptCache
from kvferry.transformers._weights import hash_adapter, hash_weights

__all__ = ["PromptCache", "RestoredCache", "hash_adapter", "hash_weights"]
