"""Reads kvferry's options out of --hicache-storage-backend-extra-config."""

from __future__ import annotations

from typing import Any

from kvferry._engines import Options
from kvferry._errors import InvalidError

LOOKUP_TIMEOUT_MS = 1_000
_MAX_TIMEOUT_MS = 50_000  # SGLang fails a rank whose storage threads take a minute to stop

# SGLang's own keys in the extra config. Not every path through it removes them.
_SGLANG_KEYS = (
    "allocator",
    "backend_name",
    "class_name",
    "hicache_storage_pass_prefix_keys",
    "interface_v1",
    "module_path",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "tp_lcm_size",
)
# Options of the vLLM connector that would do nothing here.
_NOT_APPLICABLE = {
    "chunk_tokens": "a chunk is a page: see --page-size",
    "staging_bytes": "the pages are in host memory",
    "handoff_timeout_ms": "there are no hand-offs",
    "max_recomputes": "there are no hand-offs",
}


def read_options(extra_config: dict[str, Any]) -> Options:
    options = Options.parse({k: v for k, v in extra_config.items() if k not in _SGLANG_KEYS})
    for name, why in _NOT_APPLICABLE.items():
        if extra_config.get(name) is not None:
            raise InvalidError(f"kvferry's option {name!r} does not apply to SGLang, where {why}")
    if options.timeout_ms > _MAX_TIMEOUT_MS:
        raise InvalidError(f"kvferry's option 'timeout_ms' must be at most {_MAX_TIMEOUT_MS}")
    # SGLang reads this once the backend exists, to choose the calls that copy nothing.
    if not extra_config.setdefault("interface_v1", 1):
        raise InvalidError('kvferry has only the zero-copy interface: leave out "interface_v1"')
    return options
