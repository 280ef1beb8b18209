"""Rebuilds keys and a shard from docs/formats.md alone, so that neither can drift unnoticed."""

import hashlib
import struct

import torch

import kvferry

CHUNK_TOKENS = 16
ROW_BYTES = 8


def sha(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def field(value):
    value = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(value)) + value


def u32(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def make_namespace(fingerprint):
    return kvferry.Namespace(
        fingerprint=fingerprint,
        config='{"z": [true, "x"], "use_cache": true, "a": 2}',
        dtype=torch.float32,
        chunk_tokens=CHUNK_TOKENS,
        layers=[kvferry.LayerSpec(head_count=1, entry_bytes=2 * ROW_BYTES)],
    )


def test_keys_are_as_described(folder):
    (folder / "model.safetensors").write_bytes(b"weights")
    fingerprint = sha(field("kvferry weights 1"), field("model.safetensors"), sha(b"weights"))
    assert kvferry.fingerprint(folder) == fingerprint

    layers = u32(0, CHUNK_TOKENS) + u32(0, 0, 1, 2 * ROW_BYTES)
    geometry = sha(field("kvferry geometry 1"), field("float32"), field(""), layers)
    scales = sha(field("kvferry scales 1"), struct.pack("<2f", 1, 1))
    members = [field("a"), b"0", struct.pack("<d", 2), field("z"), b"[", u32(2), b't"', field("x")]
    config = sha(field("kvferry config 1"), b"{", u32(2), *members)
    namespace = sha(field("kvferry namespace 1"), fingerprint, geometry, scales, config)
    space = make_namespace(fingerprint)
    assert space.id == namespace

    prompt = kvferry.Prompt(space, range(20), tenant="t", salt="s", adapter=b"lora")
    prompt.add_extra(17, 2, b"image")
    salt = sha(field("kvferry salt 1"), field("t"), field("s"))
    root = sha(field("kvferry root 1"), namespace, salt, field(b"lora"))
    first = sha(root, u32(*range(16)), u32(0, 16))
    extra = u32(17, 2) + sha(field("kvferry extra 1"), b"image")
    tail = sha(first, u32(*range(16, 20)), extra, u32(1, 4))
    assert [prompt.key(end) for end in (0, 16, 20)] == [root, first, tail]

    prompt = kvferry.Prompt(space, tenant="t", salt="s", adapter=b"lora")
    prompt.append_keys(b"a" * 32 + b"b" * 32)
    assert prompt.key(32) == sha(field("kvferry foreign key 1"), root, b"b" * 32)


def test_a_shard_on_disk_is_as_described(folder):
    space = make_namespace(b"\1" * 32)
    prompt = kvferry.Prompt(space, range(3))
    kv = torch.randn(2, 1, CHUNK_TOKENS, 1, ROW_BYTES // 4)
    options = {"ram": "1MiB", "disk": folder / "disk", "disk_size": "8MiB"}
    with kvferry.Client(folder / "sock", embed=True, **options) as client:
        kvferry.Pages(client, space, [[kv[0], kv[1]]]).store(prompt, [0]).wait()

    assert (folder / "disk/FORMAT").read_text() == "kvferry disk format 1\n"
    shard = (folder / "disk/data").read_bytes()[:4096]
    entries = torch.cat([kv[0, 0, :3], kv[1, 0, :3]], dim=-1).numpy().tobytes()
    assert shard[:48] == struct.pack("<4sH32s5H", b"KVFS", 1, prompt.key(3), 0, 0, 0, 1, 3)
    assert shard[56:256] == u32(256, 256, len(entries), 0).ljust(200, b"\0")
    assert shard[256:] == entries.ljust(4096 - 256, b"\0")
