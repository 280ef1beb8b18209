"""A worker extension, through which tests reach each rank's half of the connector."""

import dataclasses

from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvferry.vllm import _layout
from kvferry.vllm._worker import Worker

# The test platform's backends read their pages as FlashAttention and FlashMLA do.
PLAIN_BACKENDS = {"TORCH_PAGED", "TORCH_PAGED_MLA"}
_layout.PLAIN_BACKENDS |= PLAIN_BACKENDS


class Probes:
    def move_to_store(self, rank, socket):
        """Gives one rank a store of its own, so that its storage alone can fail."""
        if self.rank == rank:
            connector = get_kv_transfer_group()
            old = connector._worker
            old.close()
            options = dataclasses.replace(old._options, socket=socket)
            new = Worker(options, old._layout, old._stage, old._weights)
            new._adopt(old._identity)
            connector._worker = connector._half = new
