"""Times the first token of a seeded Llama in transformers, cold and restored from a store's RAM."""

from __future__ import annotations

import argparse
import hashlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

import kvferry
from kvferry._servers import running_store
from kvferry._timing import FirstTokenTimer
from kvferry.transformers import PromptCache
from kvferry.transformers._model import GENERATE_CACHE_KEYWORD

TARGET_SPEEDUP = 5.0
WARM_UP_RUNS = 2
SEED = 0

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "small": {
        "vocab_size": 1024,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
    },
}


def build_model(shape: str, device: torch.device) -> Any:
    """Random weights, drawn on the device itself."""
    torch.manual_seed(SEED)
    config = transformers.LlamaConfig(**SHAPES[shape], eos_token_id=None)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def medians_ms(ways: Sequence[Callable[[], float]], runs: int, device: torch.device) -> list[float]:
    """The ways take turns, since a shared host's speed drifts."""
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(WARM_UP_RUNS + runs):
        for way, samples in zip(ways, times, strict=True):
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples.append(way())
    return [statistics.median(samples[WARM_UP_RUNS:]) for samples in times]


def same_bits(restored: Any, computed: Any) -> bool:
    tokens = restored.restored_tokens
    return tokens > 0 and all(
        found.view(torch.uint8).equal(wanted[:, :, :tokens].view(torch.uint8))
        for ours, theirs in zip(restored.layers, computed.layers, strict=True)
        for found, wanted in ((ours.keys, theirs.keys), (ours.values, theirs.values))
    )


def measure(model: Any, prompts: PromptCache, ids: torch.Tensor, runs: int) -> dict[str, Any]:
    options: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1}
    computed = prompts.restore(ids)
    model.generate(ids, **options, **{GENERATE_CACHE_KEYWORD: computed})
    prompts.save(computed)
    identical = same_bits(prompts.restore(ids), computed)
    del computed
    hits = []

    def cold() -> float:
        timer = FirstTokenTimer()
        model.generate(ids, streamer=timer, **options)
        return timer.first_token_ms

    def restored() -> float:
        before = prompts.restored_tokens
        timer = FirstTokenTimer()
        prompts.generate(ids, streamer=timer, save=False, **options)
        hits.append(prompts.restored_tokens - before)
        return timer.first_token_ms

    def resident() -> float:
        """The floor: what `generate` takes with the KV on the device already."""
        cache = prompts.restore(ids)
        hits.append(cache.restored_tokens)
        timer = FirstTokenTimer()
        model.generate(ids, streamer=timer, **options, **{GENERATE_CACHE_KEYWORD: cache})
        return timer.first_token_ms

    def restore_alone() -> float:
        start = time.perf_counter()
        hits.append(prompts.restore(ids).restored_tokens)
        return (time.perf_counter() - start) * 1000

    cold_ms, restored_ms, resident_ms, restore_alone_ms = medians_ms(
        [cold, restored, resident, restore_alone], runs, ids.device
    )
    return {
        "restored_tokens": min(hits),
        "bit_identical": identical,
        "cold_first_token_ms": round(cold_ms, 2),
        "restored_first_token_ms": round(restored_ms, 2),
        "resident_first_token_ms": round(resident_ms, 2),
        "restore_alone_ms": round(restore_alone_ms, 2),
        "speedup": round(cold_ms / restored_ms, 2),
        "speedup_if_resident": round(cold_ms / resident_ms, 2),
        "target_speedup": TARGET_SPEEDUP,
    }


def benchmark(shape: str, device: torch.device, tokens: int, runs: int) -> dict[str, Any]:
    model = build_model(shape, device)
    config = model.config
    ids = torch.randint(config.vocab_size, (1, tokens)).to(device)
    token_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    kv_bytes = tokens * token_values * model.dtype.itemsize
    with running_store(2 * kv_bytes + (64 << 20)) as (socket, _), kvferry.Client(socket) as client:
        # The store lives and dies with these weights, so the seed identifies them.
        identity = hashlib.sha256(f"{shape}, seed {SEED}".encode()).digest()
        prompts = PromptCache(model, client, fingerprint=identity)
        client.wait_ready(timeout_ms=20_000)
        return {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "shape": shape,
            "dtype": prompts.namespace.dtype,
            "prompt_tokens": tokens,
            "kv_bytes": kv_bytes,
            "runs": runs,
            **measure(model, prompts, ids, runs),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kvferry.bench_transformers", description=__doc__
    )
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--tokens", type=int, default=8192, help="in the prompt (%(default)s)")
    parser.add_argument("--runs", type=int, default=7, help="timed after warm-up (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    if options.tokens < 2 or options.runs < 1:
        parser.error("--tokens must be at least 2 and --runs at least 1")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and options.shape != "small":
        parser.error(f"{options.shape} needs a CUDA device; on a CPU pass --shape small")
    try:
        result = benchmark(options.shape, device, options.tokens, options.runs)
    except (kvferry.Error, OSError) as error:
        sys.exit(f"the benchmark failed: {error}")
    if options.json:
        print(json.dumps(result))
    else:
        for name, value in result.items():
            print(f"{name.replace('_', ' '):<25}{value}")
    if not result["bit_identical"] or result["restored_tokens"] != options.tokens - 1:
        sys.exit("the benchmark failed: the prompt's KV did not come back whole and identical")


if __name__ == "__main__":
    main()
