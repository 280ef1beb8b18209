"""Times the worker's half of the vLLM connector beside one contiguous copy. It needs no vLLM."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from typing import Any

import numpy
import torch

from kvferry._engines import Options
from kvferry._errors import Error, Status
from kvferry.vllm._layout import LayerCache, RankLayout
from kvferry.vllm._messages import Identity, Job, Step, Table, Traits
from kvferry.vllm._weights import WeightLog
from kvferry.vllm._worker import Worker

TARGET_RATIO = 0.9
RUNS = 9
LAYERS = 32
# Backend, KV heads, entry bytes, block tokens, and whether tokens lie outside heads in memory.
CASES = {
    "FlashAttention": ("FLASH_ATTN", 8, 512, 16, True),
    "FlashInfer": ("FLASHINFER", 8, 512, 16, False),
    "FlashMLA": ("FLASHMLA", 1, 1152, 64, True),
}


def allocate(case: str, tokens: int, device: torch.device) -> list[LayerCache]:
    """Random pages, with room for two copies of the tokens after the null block."""
    backend, heads, entry_bytes, block_tokens, is_token_major = CASES[case]
    block_count = 1 + 2 * tokens // block_tokens
    page = (block_tokens, heads) if is_token_major else (heads, block_tokens)
    memory = torch.randint(
        256, (LAYERS, block_count, *page, entry_bytes), dtype=torch.uint8, device=device
    )
    return [
        LayerCache(
            name=str(index),
            group=0,
            tensor=tensor.transpose(1, 2) if is_token_major else tensor,
            block_count=block_count,
            block_tokens=block_tokens,
            backend=backend,
            dtype="bfloat16",
            model_heads=heads,
            plain_entry_bytes=entry_bytes,
        )
        for index, tensor in enumerate(memory)
    ]


def run_step(worker: Worker, step: Step) -> None:
    """From the step's metadata until the worker reports its job, polling as vLLM does."""
    worker.begin_step(step)
    while (report := worker.take_report()) is None:
        time.sleep(0.0004)
        worker.poll(set())
    if report.outcomes[0].status is not Status.OK:
        raise Error(f"a transfer ended as {report.outcomes[0].status.name.lower()}")


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def measure(case: str, size_bytes: int, device: torch.device, options: Options) -> dict[str, Any]:
    _, heads, entry_bytes, block_tokens, _ = CASES[case]
    tokens = size_bytes // (LAYERS * heads * entry_bytes) // 256 * 256
    size_bytes = tokens * LAYERS * heads * entry_bytes
    caches = allocate(case, tokens, device)
    layout = RankLayout(caches, rank=0, rank_count=1)
    arguments = {"fingerprint": b"\1" * 32, "config": {}, "dtype": "bfloat16"}
    identity = Identity(arguments | {"layers": [each.spec for each in layout.reports]}, (0,))
    shuffled = numpy.random.default_rng(0).permutation(2 * tokens // block_tokens) + 1
    source, target = (half.tolist() for half in numpy.split(shuffled, 2))
    ids = array("I", range(tokens))
    host = torch.zeros(size_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    flat = torch.zeros_like(host, device=device)

    worker = Worker(options, layout, 0, WeightLog())
    try:
        worker.wait_ready()
        store = Job(0, 0, Traits(), ids, 0, tokens, [Table(0, source)])
        run_step(worker, Step(1, identity, [store]))
        loads, copies = [], []
        for run in range(1, RUNS + 1):  # each a new request, whose keys the worker must derive
            load = Job(run, run, Traits(), ids, 0, tokens, [Table(0, target)], tokens, "request")
            step = Step(run + 1, jobs=[load], ended_sequences=[run - 1])
            loads.append(seconds_of(lambda: run_step(worker, step), device))  # noqa: B023
            copies.append(seconds_of(lambda: flat.copy_(host, non_blocking=True), device))
    finally:
        worker.close()
    if not all(cache.tensor[source].equal(cache.tensor[target]) for cache in caches):
        raise Error("the bytes that came back differ")
    load_s, copy_s = statistics.median(loads), statistics.median(copies)
    return {
        "layout": case,
        "tokens": tokens,
        "load_gb_per_s": round(size_bytes / load_s / 1e9, 1),
        "copy_gb_per_s": round(size_bytes / copy_s / 1e9, 1),
        "ratio": round(copy_s / load_s, 3),
        "target_ratio": TARGET_RATIO,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvferry.vllm.bench_worker", description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="of KV to load (%(default)s)")
    parser.add_argument("--staging-bytes", type=int, help="the connector's option of that name")
    arguments = parser.parse_args()
    size_bytes = arguments.mib << 20
    if size_bytes < 32 << 20:
        parser.error("--mib must be at least 32")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    with tempfile.TemporaryDirectory(prefix="kvferry-bench-") as folder:
        given = {"socket": f"{folder}/store.sock", "embed": True, "ram": 2 * size_bytes}
        given["compression"] = "off"  # the baseline is a raw copy, and this KV is not real
        for case in CASES:
            try:
                options = Options.parse(given | {"staging_bytes": arguments.staging_bytes})
                result = measure(case, size_bytes, device, options)
            except Error as error:
                sys.exit(f"the benchmark failed: {error}")
            print(json.dumps({"device": name} | result))


if __name__ == "__main__":
    main()
