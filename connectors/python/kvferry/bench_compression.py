"""Counts the tokens of a model's real bfloat16 KV that a RAM budget holds, coded and raw."""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import kvferry

CHUNK = kvferry.MAX_CHUNK_TOKENS
TURNOVER = 4  # so many times the budget is stored, for holes to form
SAVED_WIDTH = 128  # of a key and of a value, in the shape that `kvferry bench` moves
TARGET = 1.33


def capture(name: str, files: list[Path], token_count: int) -> torch.Tensor:
    """The KV of each file's first tokens: [file, layer, key or value, token, head, channel].

    It is computed in float32 and then rounded, since few processors are quick at bfloat16.
    """
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    captured = []
    for file in files:
        ids = tokenizer(file.read_text(), truncation=True, max_length=token_count).input_ids
        if len(ids) < token_count:
            raise ValueError(f"{file} has {len(ids)} tokens, fewer than --tokens")
        with torch.no_grad():
            cache = model(torch.tensor([ids]), logits_to_keep=1).past_key_values
        layers = [torch.cat([layer.keys, layer.values]) for layer in cache.layers]
        captured.append(torch.stack(layers).transpose(2, 3).bfloat16())
    return torch.stack(captured)


def held_tokens(kv: torch.Tensor, ram_bytes: int, compression: str) -> int:
    """Stores prompts of any length until the store has turned over, and sees what still hits."""
    file_count, layer_count, _, token_count, heads, width = kv.shape
    space = kvferry.Namespace(
        fingerprint=bytes([1] * 32),
        config={},
        dtype=kv.dtype,
        layers=[kvferry.LayerSpec(head_count=heads, entry_bytes=4 * width)] * layer_count,
    )
    lengths = random.Random(0)
    prompts: list[kvferry.Prompt] = []
    with (
        tempfile.TemporaryDirectory(prefix="kvferry-bench-") as folder,
        kvferry.Client(
            Path(folder, "sock"), embed=True, ram=ram_bytes, compression=compression
        ) as client,
    ):
        views = [[kv[:, layer, 0], kv[:, layer, 1]] for layer in range(layer_count)]
        pages = kvferry.Pages(client, space, views)
        stored_bytes = 0
        while stored_bytes < TURNOVER * ram_bytes:
            length = lengths.randint(token_count // 2, token_count)
            prompts.append(kvferry.Prompt(space, range(length), salt=str(len(prompts))))
            pages.store(prompts[-1], [len(prompts) % file_count]).wait()
            stored_bytes += length * kv[0, :, :, 0].nbytes
        return sum(client.lookup(prompt, timeout_ms=60_000).tokens for prompt in prompts)


def save_cells(kv: torch.Tensor, path: Path, most_bytes: int) -> None:
    """Every few cells of the KV, its heads joined or cut to the saved width."""
    whole_chunks = torch.unflatten(kv[:, :, :, : kv.shape[3] // CHUNK * CHUNK], 3, (-1, CHUNK))
    channels = whole_chunks.permute(2, 4, 0, 3, 1, 5, 6).flatten(2)  # [2, token, all the rest]
    count = channels.shape[2] // SAVED_WIDTH
    cells = torch.unflatten(channels[:, :, : count * SAVED_WIDTH], 2, (count, SAVED_WIDTH))
    cells = cells.permute(2, 1, 0, 3)
    chosen = torch.linspace(0, count - 1, min(count, most_bytes // cells[0].nbytes)).long()
    path.write_bytes(cells[chosen].contiguous().view(torch.uint8).numpy().tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvferry.bench_compression", description=__doc__
    )
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("texts", nargs="+", type=Path, help="files of prose or code")
    parser.add_argument("--tokens", type=int, default=2048, help="of each file (%(default)s)")
    parser.add_argument("--ram-mib", type=int, default=2048, help="the budget (%(default)s)")
    parser.add_argument("--save", type=Path, help="write 16 MiB of the KV, for kvferry bench --kv")
    options = parser.parse_args()
    if options.tokens < CHUNK or options.ram_mib < 1:
        parser.error(f"--tokens must be at least {CHUNK}, and --ram-mib at least 1")
    try:
        kv = capture(options.model, options.texts, options.tokens).contiguous()
        coded, raw = (held_tokens(kv, options.ram_mib << 20, each) for each in ("on", "off"))
        if options.save:
            save_cells(kv, options.save, 16 << 20)
    except (OSError, ValueError, kvferry.Error) as error:
        parser.exit(1, f"the benchmark failed: {error}\n")
    print(json.dumps({"tokens": coded, "raw_tokens": raw, "ratio": coded / raw, "target": TARGET}))


if __name__ == "__main__":
    main()
