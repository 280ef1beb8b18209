"""Caches as vLLM's GPU backends allocate them, for machines that have a GPU but no vLLM.

tests/engines/vllm/test_layouts.py holds each row to what vLLM's own allocator gives.
"""

from typing import NamedTuple

import torch

from kvferry.vllm._layout import LayerCache

LAYERS = 3
BLOCKS = 13


class Allocation(NamedTuple):
    backend: str
    dtype: str
    axes: str  # vLLM's name for their order
    block_tokens: int
    shape: tuple  # of one layer: the kernels' blocks, heads, tokens, bytes
    strides: tuple  # in bytes
    layer_stride: int

    @property
    def is_plain(self):
        return self.dtype != "fp8_ds_mla"


_ROWS = [
    ("FLASH_ATTN", "bfloat16", "LBNHC", 48, (13, 8, 48, 512), (196608, 512, 4096, 1), 2555904),
    ("FLASH_ATTN", "bfloat16", "LHBNC", 32, (13, 8, 32, 512), (16384, 212992, 512, 1), 1703936),
    ("FLASH_ATTN", "bfloat16", "BLNHC", 32, (13, 8, 32, 512), (393216, 512, 4096, 1), 131072),
    ("FLASHINFER", "bfloat16", "LBHNC", 128, (26, 8, 64, 512), (262144, 32768, 512, 1), 6815744),
    ("FLASHINFER", "bfloat16", "BHLNC", 32, (13, 8, 32, 512), (393216, 49152, 512, 1), 16384),
    ("FLASH_ATTN", "fp8_e4m3", "LBNHC", 32, (13, 8, 32, 256), (65536, 256, 2048, 1), 851968),
    ("FLASHINFER", "fp8_e4m3", "LBHNC", 64, (13, 8, 64, 256), (131072, 16384, 256, 1), 1703936),
    ("FLASHMLA", "bfloat16", "LBNHC", 64, (13, 1, 64, 1152), (73728, 1152, 1152, 1), 958464),
    ("FLASHINFER_MLA", "bfloat16", "BLHNC", 32, (13, 1, 32, 1152), (110592, 36864, 1152, 1), 36864),
    ("FLASHMLA_SPARSE", "fp8_ds_mla", "LBNHC", 64, (13, 1, 64, 656), (41984, 656, 656, 1), 545792),
]
ALLOCATIONS = [Allocation(*row) for row in _ROWS]


def allocate(allocation, device):
    """The layers' caches, full of noise."""
    shape, layer_stride = allocation.shape, allocation.layer_stride
    size = LAYERS * torch.Size(shape).numel()
    memory = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    return [
        LayerCache(
            name=f"model.layers.{layer}.attn",
            group=0,
            tensor=memory.as_strided(shape, allocation.strides, layer * layer_stride),
            block_count=BLOCKS,
            block_tokens=allocation.block_tokens,
            backend=allocation.backend,
            dtype=allocation.dtype,
            model_heads=shape[1],
            plain_entry_bytes=shape[3] if allocation.is_plain else None,
        )
        for layer in range(LAYERS)
    ]
