"""Rebuilds keys and a shard from docs/formats.md alone, so that neither can drift unnoticed."""

import bisect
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


def decode(cell, channel_count, value_count):
    def padded(size):
        return -(-size // 64) * 64

    segment_count, section_count = -(-value_count // 512), -(-value_count // 2048)
    ends = struct.unpack_from(f"<{section_count}I", cell, padded(channel_count))
    segments = padded(channel_count) + padded(4 * section_count)
    exceptions = struct.unpack_from(f"<{ends[-1]}H", cell, segments + 704 * segment_count)
    high_bits = {
        2048 * bisect.bisect_right(ends, i) + exception % 2048: exception >> 11 << 3
        for i, exception in enumerate(exceptions)
    }
    assert high_bits, "the data must have exceptions"
    for i in range(value_count):
        segment, (row, column) = segments + i // 512 * 704, divmod(i % 512, 64)
        planes = [cell[segment + 512 + 64 * p + column] for p in range(3)]
        if row < 6:
            drop = planes[row // 2] >> row % 2 * 3 & 7
        else:
            drop = sum((plane >> row & 1) << p for p, plane in enumerate(planes))
        exponent = (cell[i % channel_count] - drop - high_bits.get(i, 0)) % 256
        rest = cell[segment + i % 512]
        yield rest >> 7 << 15 | exponent << 7 | rest & 127


def test_a_coded_cell_is_as_described(folder):
    tokens, channels = 201, 24
    space = kvferry.Namespace(
        fingerprint=b"\1" * 32,
        config={},
        dtype=torch.bfloat16,
        layers=[kvferry.LayerSpec(head_count=1, entry_bytes=2 * channels)],
    )
    noise = torch.randn(1, 256, 1, channels, generator=torch.Generator().manual_seed(0))
    kv = (noise * 3.0 ** torch.arange(channels)).bfloat16()
    options = {"ram": "1MiB", "disk": folder / "disk", "disk_size": "8MiB"}
    with kvferry.Client(folder / "sock", embed=True, **options) as client:
        kvferry.Pages(client, space, [[kv]]).store(kvferry.Prompt(space, range(tokens)), [0]).wait()

    shard = (folder / "disk/data").read_bytes()
    offset, stored_bytes, raw_bytes, codec = struct.unpack_from("<4I", shard, 56)
    assert (raw_bytes, codec) == (2 * tokens * channels, 1)
    cell, bits = shard[offset : offset + stored_bytes], kv[0, :tokens, 0].view(torch.uint16).int()
    assert list(decode(cell, channels, tokens * channels)) == bits.flatten().tolist()
    assert list(cell[:channels]) == ((bits.flip(0)[::8] & 0x7FFF).amax(0) + 32 >> 7).tolist()
