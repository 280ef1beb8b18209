"""What picks the kernels that write a pool, and so how its bytes are scaled, rotated and packed."""

from __future__ import annotations

import os
import re
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import attention_backends
from sglang.srt.utils import device

from kvferry.sglang._model import setting

KERNEL_SETTINGS = (
    "device",
    "dsa_decode_backend",
    "dsa_prefill_backend",
    "dsv4_attn_backend",
    "enable_dsa_fused_indexer",
    "kv_cache_dtype",
    "linear_attn_backend",
    "linear_attn_decode_backend",
    "linear_attn_prefill_backend",
    "mamba_backend",
)
# SGLang has hundreds of switches. Taking one too many costs only hits, so whole families count.
_KERNEL_VARIABLES = re.compile("AITER|_COMPRESS|DSA|DSV4|GDN|INDEX|KDA|KV_FORMAT|LAYOUT|QSA")


def describe_kernels() -> dict[str, Any]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if _KERNEL_VARIABLES.search(name) and hasattr(envs, name)
    }
    return {name: setting(name) for name in KERNEL_SETTINGS} | {
        "attention_backends": list(attention_backends()),
        "capability": list(device.get_device_capability()),
        "variables": variables,
    }
