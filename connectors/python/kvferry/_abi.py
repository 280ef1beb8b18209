"""kvferry.h in ctypes, under the header's own names. A test compares the two."""

import ctypes
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

KVF_DIGEST_BYTES = 32
KVF_MAX_CHUNK_TOKENS = 256
KVF_MAX_PARTS = 4
KVF_NO_BLOCK = -1
KVF_NODE_BYTES = 272
KVF_CLIENT_LOOKUP_ONLY = 1 << 0
KVF_CLIENT_EMBED = 1 << 1
KVF_CLIENT_REQUIRE_STORE = 1 << 2
KVF_CLIENT_WATCH = 1 << 3
KVF_MEMORY_HOST = 0
KVF_MEMORY_CUDA = 1
KVF_LOOKUP_LOCAL = 1 << 0
KVF_TRANSFER_UNORDERED = 1 << 0
KVF_TRANSFER_WAIT_FOR_ROOM = 1 << 1
KVF_TRANSFER_BY_LAYER = 1 << 2
KVF_TRANSFER_AGAIN = 1 << 3
KVF_HANDOFF_EARLY = 1 << 0
KVF_HANDOFF_NO_WAIT = 1 << 1

kvf_log_handler = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)


class Growable(ctypes.Structure):
    """A structure that begins with its own size, as KVF_INIT fills it in."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class kvf_digest(ctypes.Structure):
    _fields_ = (("bytes", c_uint8 * KVF_DIGEST_BYTES),)


class kvf_layer_spec(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("attention", c_int),
        ("window_tokens", c_uint32),
        ("head_count", c_uint32),
        ("entry_bytes", c_uint32),
        ("key_scale", c_float),
        ("value_scale", c_float),
    )


class kvf_namespace_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("fingerprint", kvf_digest),
        ("config_json", c_char_p),
        ("dtype", c_char_p),
        ("layers", POINTER(kvf_layer_spec)),
        ("layer_count", c_uint32),
        ("chunk_tokens", c_uint32),
        ("opaque_layout", c_char_p),
        ("opaque_block_tokens", c_uint32),
    )


class kvf_prompt_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("tenant", c_char_p),
        ("salt", c_char_p),
        ("adapter", c_char_p),
        ("adapter_bytes", c_size_t),
    )


class kvf_client_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("socket_path", c_char_p),
        ("store_flags", POINTER(c_char_p)),
        ("flags", c_uint32),
        ("host_threads", c_uint32),
        ("staging_bytes", c_uint64),
    )


class kvf_change(Growable):
    _fields_ = (("size", c_size_t), ("key", kvf_digest), ("tier", c_int))


class kvf_purge_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("namespace_id", POINTER(kvf_digest)),
        ("tenant", c_char_p),
        ("salt", c_char_p),
        ("all", c_bool),
        ("local", c_bool),
        ("timeout_ms", c_uint32),
        ("missed_nodes", POINTER(c_void_p)),
    )


class kvf_part(ctypes.Structure):
    _fields_ = (
        ("base", c_void_p),
        ("extent_bytes", c_uint64),
        ("block_stride", c_uint64),
        ("token_stride", c_uint64),
        ("head_stride", c_uint64),
        ("entry_bytes", c_uint64),
    )


class kvf_layer_pages(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("layer", c_uint32),
        ("table", c_uint32),
        ("first_head", c_uint32),
        ("head_count", c_uint32),
        ("block_count", c_uint32),
        ("block_tokens", c_uint32),
        ("part_count", c_uint32),
        ("parts", kvf_part * KVF_MAX_PARTS),
    )


class kvf_pages_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("layers", POINTER(kvf_layer_pages)),
        ("layer_count", c_uint32),
        ("memory", c_int),
    )


class kvf_lookup_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("spare_tokens", c_uint32),
        ("token_multiple", c_uint32),
        ("timeout_ms", c_uint32),
        ("flags", c_uint32),
    )


class kvf_match(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_uint32),
        ("stored_tokens", c_uint32),
        ("ram_tokens", c_uint32),
        ("peer_tokens", c_uint32),
        ("ram_prefix_tokens", c_uint32),
        ("fetch_ms", c_uint32),
        ("peers_unasked", c_bool),
    )


class kvf_prefetch_params(Growable):
    _fields_ = (("size", c_size_t), ("first_token", c_uint32), ("end_token", c_uint32))


class kvf_hold_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("id", c_uint64),
        ("end_token", c_uint32),
        ("timeout_ms", c_uint32),
    )


class kvf_block_table(ctypes.Structure):
    _fields_ = (("blocks", c_void_p), ("count", c_size_t))


class kvf_transfer_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("prompt", c_void_p),
        ("tables", POINTER(kvf_block_table)),
        ("table_count", c_uint32),
        ("first_token", c_uint32),
        ("end_token", c_uint32),
        ("stored_tokens", c_uint32),
        ("first_layer", c_uint32),
        ("layer_count", c_uint32),
        ("stream", c_void_p),
        ("timeout_ms", c_uint32),
        ("flags", c_uint32),
    )


class kvf_handoff_params(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("id", c_uint64),
        ("prompt", c_void_p),
        ("end_token", c_uint32),
        ("timeout_ms", c_uint32),
        ("node", c_char_p),
        ("flags", c_uint32),
    )


class kvf_handoff_state(Growable):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_uint32),
        ("peer_tokens", c_uint32),
        ("node", c_char * KVF_NODE_BYTES),
    )


_status = c_int
_object = c_void_p
_result = POINTER(c_void_p)

# name: (return type, argument types...)
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "kvf_version": (c_char_p,),
    "kvf_status_name": (c_char_p, _status),
    "kvf_last_error": (c_char_p,),
    "kvf_log_set_handler": (None, kvf_log_handler, c_void_p),
    "kvf_fingerprint": (_status, c_char_p, POINTER(kvf_digest)),
    "kvf_namespace_create": (_status, POINTER(kvf_namespace_params), _result),
    "kvf_namespace_id": (None, _object, POINTER(kvf_digest)),
    "kvf_namespace_free": (None, _object),
    "kvf_prompt_create": (_status, _object, POINTER(kvf_prompt_params), _result),
    "kvf_prompt_append": (_status, _object, c_void_p, c_size_t),
    "kvf_prompt_add_extra": (_status, _object, c_uint32, c_uint32, c_char_p, c_size_t),
    "kvf_prompt_append_keys": (_status, _object, POINTER(kvf_digest), c_size_t),
    "kvf_prompt_length": (c_uint32, _object),
    "kvf_prompt_key": (_status, _object, c_uint32, POINTER(kvf_digest)),
    "kvf_prompt_free": (None, _object),
    "kvf_client_open": (_status, POINTER(kvf_client_params), _result),
    "kvf_client_connected": (c_bool, _object),
    "kvf_client_wait_ready": (_status, _object, c_uint32),
    "kvf_client_flush": (_status, _object, c_uint32),
    "kvf_client_stat": (_status, _object, c_uint32, _result),
    "kvf_client_next_change": (_status, _object, POINTER(kvf_change)),
    "kvf_client_purge_mark": (c_uint64, _object),
    "kvf_client_purge": (_status, _object, POINTER(kvf_purge_params), POINTER(c_uint64)),
    "kvf_client_close": (None, _object),
    "kvf_rank_heads": (_status, c_uint32, c_uint32, c_uint32, POINTER(c_uint32), POINTER(c_uint32)),
    "kvf_pages_register": (_status, _object, _object, POINTER(kvf_pages_params), _result),
    "kvf_pages_free": (None, _object),
    "kvf_lookup": (_status, _object, _object, POINTER(kvf_lookup_params), POINTER(kvf_match)),
    "kvf_prefetch": (_status, _object, _object, POINTER(kvf_prefetch_params)),
    "kvf_hold": (_status, _object, _object, POINTER(kvf_hold_params)),
    "kvf_unhold": (None, _object, c_uint64),
    "kvf_store": (_status, _object, POINTER(kvf_transfer_params), _result),
    "kvf_load": (_status, _object, POINTER(kvf_transfer_params), _result),
    "kvf_op_poll": (_status, _object),
    "kvf_op_wait": (_status, _object),
    "kvf_op_done_token": (c_uint32, _object),
    "kvf_op_done_layer": (c_uint32, _object),
    "kvf_op_wait_layer": (_status, _object, c_uint32, c_uint32),
    "kvf_op_cancel": (None, _object),
    "kvf_op_released": (c_bool, _object),
    "kvf_op_free": (None, _object),
    "kvf_give": (_status, _object, POINTER(kvf_handoff_params), _result),
    "kvf_take": (_status, _object, POINTER(kvf_handoff_params), _result),
    "kvf_handoff_poll": (_status, _object, POINTER(kvf_handoff_state)),
    "kvf_handoff_wait": (_status, _object),
    "kvf_handoff_finish": (None, _object),
    "kvf_handoff_free": (None, _object),
}
