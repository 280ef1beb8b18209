"""Times the backend's stores and loads beside a memcpy and SGLang's own file backends.

The KV has the shape of Llama-3.1-8B's, on shuffled pages of SGLang's host pool, in SGLang's
batches. Each backend gets the calls that SGLang's controller would make, and files lie in RAM.
"""

import argparse
import ctypes
import json
import os
import random
import statistics
import subprocess
import tempfile
import time

import on_cpu

# isort: split
import checkpoints
import pools
import torch
from rig import Rank, make_keys
from sglang.srt.managers.cache_controller import HiCacheController, PrefetchOperation
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageExtraInfo

import kvferry

LAYERS, HEADS, WIDTH = 32, 8, 128
TOKEN_BYTES = LAYERS * HEADS * 2 * WIDTH * 2


def controller_calls(rank, is_zero_copy):
    """The controller's own functions for a batch, without its threads."""
    controller = object.__new__(HiCacheController)
    controller.storage_backend, controller.storage_host_pool = rank.backend, rank.pool
    controller.page_size = rank.pool.page_size
    if is_zero_copy:
        return controller._page_set_zero_copy, controller._page_get_zero_copy
    return controller._generic_page_set, controller._generic_page_get


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_backend(rank, is_zero_copy, page_count, rounds):
    """Seconds for each round's store and load. Every load is compared with what was stored."""
    store_batch, load_batch = controller_calls(rank, is_zero_copy)
    operation = PrefetchOperation("bench", [])
    batches = [
        slice(first, first + STORAGE_BATCH_SIZE)
        for first in range(0, page_count, STORAGE_BATCH_SIZE)
    ]

    def store(keys, pages):
        for batch in batches:
            extra = HiCacheStorageExtraInfo(prefix_keys=keys[: batch.start])
            assert store_batch(keys[batch], rank.indices(pages[batch]), extra)

    def load(keys, pages):
        for batch in batches:
            count = load_batch(operation, keys[batch], rank.indices(pages[batch]))
            assert count == len(keys[batch])

    for seed in range(rounds):
        keys = make_keys(page_count, seed)
        pages = random.Random(seed).sample(range(2 * page_count), 2 * page_count)
        source, target = pages[:page_count], pages[page_count:]
        yield seconds(store, keys, source), seconds(load, keys, target)
        for stored, loaded in zip(source, target, strict=True):
            assert torch.equal(rank.page_bytes([stored]), rank.page_bytes([loaded]))
        rank.backend.clear()


def time_memcpy(size_bytes, rounds):
    source, target = torch.ones(2, size_bytes, dtype=torch.uint8)
    for _ in range(rounds):
        yield (seconds(ctypes.memmove, target.data_ptr(), source.data_ptr(), size_bytes),) * 2


def measure(flags, folder):
    page_count = flags.tokens // flags.page_size
    size_bytes = page_count * flags.page_size * TOKEN_BYTES
    pool = pools.mha(
        layers=range(LAYERS),
        head_num=HEADS,
        head_dim=WIDTH,
        page_tokens=flags.page_size,
        pages=2 * page_count,
    )
    model = checkpoints.save(f"{folder}/model")
    on_cpu.ignore_pinning()
    socket = f"{folder}/store.sock"
    os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = f"{folder}/files"
    cases = {
        "kvferry": ("dynamic", {"socket": socket}),
        "kvferry, 1 thread": ("dynamic", {"socket": socket, "host_threads": 1}),
        "SGLang file": ("file", {}),
        "SGLang fast_file": ("fast_file", {}),
    }
    rounds = 1 + flags.rounds  # the first faults memory in, and is left out
    times = {"memcpy, 1 thread": list(time_memcpy(size_bytes, rounds))}
    command = [kvferry.command_path(), "store", "--socket", socket, "--ram", str(2 * size_bytes)]
    with subprocess.Popen([*command, "--log-level", "warning"]) as store:
        try:
            with kvferry.Client(socket) as client:
                client.wait_ready()
            for name, (backend, options) in cases.items():
                rank = Rank(
                    pool, options=options, backend=backend, layout=flags.layout, model_path=model
                )
                times[name] = list(time_backend(rank, backend != "file", page_count, rounds))
                rank.backend.close()
        finally:
            store.terminate()
    return {
        name: [size_bytes / statistics.median(each) / 1e9 for each in zip(*pairs[1:], strict=True)]
        for name, pairs in times.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--layout", default="page_first")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kvf-", dir="/dev/shm") as folder:
        rates = measure(flags, folder)
    if flags.json:
        print(json.dumps({name: {"store": s, "load": g} for name, (s, g) in rates.items()}))
        return
    print(f"{'GB/s':20}{'store':>8}{'load':>8}")
    for name, (store, load) in rates.items():
        print(f"{name:20}{store:8.1f}{load:8.1f}")


if __name__ == "__main__":
    main()
