"""Registered pages, and the transfers that fill and empty them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvferry import _abi, _convert
from kvferry._convert import Integers, unsigned
from kvferry._errors import Status, error_for
from kvferry._handle import Handle, Resource
from kvferry._identity import Namespace, Prompt
from kvferry._layout import LayerPages, Layout
from kvferry._library import check, last_error, library

if TYPE_CHECKING:
    import torch

    from kvferry._client import Client

NO_BLOCK: int = _abi.KVF_NO_BLOCK

_CAUSES = {
    Status.MISS: "the store does not hold these tokens",
    Status.BUSY: "the store has no room at present",
    Status.CORRUPT: "a checksum failed, and the store has dropped the chunk",
    Status.TIMEOUT: "its deadline passed",
    Status.CANCELLED: "it was cancelled",
    Status.UNAVAILABLE: "no store is connected",
    Status.PURGED: "a purge overtook it",
}


class Op(Resource):
    """A transfer in flight, from `Pages.store` or `Pages.load`.

    It ends exactly once, by its deadline at the latest. Until it is `released`, do not reuse its
    blocks, nor write to those being stored. `close` cancels it and waits for the release; one
    that is just dropped runs to its end, even at exit, unless its pages or client are closed.
    """

    def __init__(self, pages: Pages, verb: str, handle: Handle) -> None:
        self._pages = pages  # dropping them would close this
        self._verb = verb
        self._handle = handle

    def poll(self) -> Status:
        """The result, or Status.PENDING."""
        with self._handle as op:
            return Status(library().kvf_op_poll(op))

    def wait(self, *, check: bool = True) -> Status:
        """Waits for the end. A failure raises, or with `check=False` is returned."""
        with self._handle as op:
            return self._judge(Status(library().kvf_op_wait(op)), check)

    def wait_layer(self, layer: int, *, check: bool = True) -> Status:
        """Waits until a load has brought and verified that layer of the namespace."""
        with self._handle as op:
            status = Status(library().kvf_op_wait_layer(op, unsigned("layer", layer), 0))
            return self._judge(status, check or status is Status.INVALID)

    def _judge(self, status: Status, check: bool) -> Status:
        if check and status is not Status.OK:
            cause = last_error()
            if status in _CAUSES:
                cause = f"{_CAUSES[status]} ({cause})"
            raise error_for(status, f"the {self._verb} failed: {cause}")
        return status

    def cancel(self) -> None:
        """Ends the transfer now, unless it has ended."""
        with self._handle as op:
            library().kvf_op_cancel(op)

    @property
    def done_token(self) -> int:
        """The token up to which the transfer is known to be complete, even after a failure."""
        with self._handle as op:
            return int(library().kvf_op_done_token(op))

    @property
    def done_layer(self) -> int:
        """The layer below which a load is complete, even after a failure."""
        with self._handle as op:
            return int(library().kvf_op_done_layer(op))

    @property
    def released(self) -> bool:
        """Whether no copy can touch the blocks any more."""
        with self._handle as op:
            return bool(library().kvf_op_released(op))


class Pages(Resource):
    """A rank's paged KV, on the CPU or on one CUDA device. It keeps the tensors alive.

    `layers` is an unbroken run of the namespace's layers from `first_layer`. Each is a
    `LayerPages`, or just its list of views. Do not resize the tensors while they are registered.
    """

    def __init__(
        self,
        client: Client,
        namespace: Namespace,
        layers: Sequence[LayerPages | Sequence[torch.Tensor]],
        *,
        first_layer: int = 0,
    ) -> None:
        layout = Layout(namespace, layers, first_layer)
        self._client = client  # dropping it would close this
        self._device = layout.device
        pointer = ctypes.c_void_p()
        with client._handle as connection, namespace._handle as space:
            check(library().kvf_pages_register(connection, space, layout.params, pointer))
            self._handle = Handle(
                "Pages",
                pointer.value,
                library().kvf_pages_free,
                parent=client._handle,
                keep=layout.views,
            )

    def store(
        self,
        prompt: Prompt,
        *tables: Integers,
        first_token: int = 0,
        end_token: int | None = None,
        wait_for_room: bool = False,
        stream: torch.cuda.Stream | None = None,
        ordered: bool = True,
        timeout_ms: int | None = None,
    ) -> Op:
        """Starts storing the KV of a range of tokens, by default the whole prompt.

        Entry i of a block table is the block of the tokens from i * block_tokens. The store starts
        with the chunk that `first_token` falls in, and skips what it holds already. On CUDA it
        follows the work queued on `stream`, by default torch's current one, unless `ordered` is
        false. With `wait_for_room` it waits for the disk rather than drop old chunks.
        """
        params = self._params(prompt, first_token, end_token, stream, ordered, timeout_ms)
        if wait_for_room:
            params.flags |= _abi.KVF_TRANSFER_WAIT_FOR_ROOM
        return self._start("store", prompt, tables, params)

    def load(
        self,
        prompt: Prompt,
        *tables: Integers,
        first_token: int = 0,
        end_token: int | None = None,
        stored_tokens: int | None = None,
        first_layer: int = 0,
        layer_count: int | None = None,
        by_layer: bool = False,
        stream: torch.cuda.Stream | None = None,
        ordered: bool = True,
        timeout_ms: int | None = None,
    ) -> Op:
        """Starts loading a range of tokens and of the namespace's layers, and writes no others.

        After a lookup, pass the match's `tokens` as `end_token`, and its `stored_tokens`. Once
        the load has ended well, its bytes are verified and visible to every stream. With `by_layer`
        the first layers of all tokens come first: see `Op.wait_layer`. The other arguments
        are those of `store`.
        """
        params = self._params(prompt, first_token, end_token, stream, ordered, timeout_ms)
        params.stored_tokens = unsigned("stored_tokens", stored_tokens)
        params.first_layer = unsigned("first_layer", first_layer)
        params.layer_count = unsigned("layer_count", layer_count)
        if by_layer:
            params.flags |= _abi.KVF_TRANSFER_BY_LAYER
        return self._start("load", prompt, tables, params)

    def _params(
        self,
        prompt: Prompt,
        first_token: int,
        end_token: int | None,
        stream: torch.cuda.Stream | None,
        ordered: bool,
        timeout_ms: int | None,
    ) -> _abi.kvf_transfer_params:
        if stream is None and ordered and self._device.type == "cuda":
            import torch

            stream = torch.cuda.current_stream(self._device)
        return _abi.kvf_transfer_params(
            first_token=unsigned("first_token", first_token),
            end_token=len(prompt) if end_token is None else unsigned("end_token", end_token),
            stream=None if stream is None else stream.cuda_stream,
            timeout_ms=unsigned("timeout_ms", timeout_ms),
            flags=0 if ordered else _abi.KVF_TRANSFER_UNORDERED,
        )

    def _start(
        self,
        verb: str,
        prompt: Prompt,
        tables: Sequence[Integers],
        params: _abi.kvf_transfer_params,
    ) -> Op:
        arrays = [_convert.integers("a block table", table, signed=True) for table in tables]
        params.tables = (_abi.kvf_block_table * len(arrays))(
            *(_abi.kvf_block_table(*blocks.buffer_info()) for blocks in arrays)
        )
        params.table_count = len(arrays)
        kvf = library()
        start = kvf.kvf_store if verb == "store" else kvf.kvf_load
        pointer = ctypes.c_void_p()
        with self._handle as pages, prompt._handle as params.prompt:
            check(start(pages, params, pointer))
            handle = Handle(
                "Op",
                pointer.value,
                kvf.kvf_op_free,
                parent=self._handle,
                cancel=kvf.kvf_op_cancel,
                finish=kvf.kvf_op_wait,
            )
        return Op(self, verb, handle)
