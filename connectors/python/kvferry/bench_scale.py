"""Runs jobs at their usual size and at ten times that, to show how time and memory grow."""

from __future__ import annotations

import gc
import http.client
import json
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

import kvferry
from kvferry._servers import TIMEOUT_S, Server, running, running_store
from kvferry._suites import Figures, make_parser, run_suites

FACTOR = 10
SHARD_BYTES = 4096
ENTRY_BYTES = 8
MODEL = {
    "model_type": "mistral",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1 << 21,
    "sliding_window": 256,  # or attention itself would grow with the square
}


def usage_of(pid: int) -> tuple[float, float]:
    """Processor seconds, and MiB of private memory, which leaves out the RAM tier."""
    status = Path(f"/proc/{pid}/status").read_text()
    # The clock of another process, as clock_getcpuclockid makes it.
    seconds = time.clock_gettime(~pid << 3 | 2)
    return seconds, int(status.partition("RssAnon:")[2].split()[0]) / 1024


@contextmanager
def measuring(pid: int, figures: Figures) -> Iterator[None]:
    """The time is that of the processors, for the server and this process together."""
    (seconds, mib), own_seconds = usage_of(pid), time.process_time()
    gc.freeze()  # or a collection walks all of torch, which only the longer runs would meet
    try:
        yield
    finally:
        gc.unfreeze()
    end_seconds, end_mib = usage_of(pid)
    figures["seconds"] = end_seconds - seconds + time.process_time() - own_seconds
    figures |= {"mib": end_mib, "added_mib": end_mib - mib}


class Bench:
    def __init__(self, shrink: int, runs: int, folder: Path) -> None:
        self.shrink, self.runs, self.folder = shrink, runs, folder
        layers = [kvferry.LayerSpec(1, ENTRY_BYTES)]
        self.space = kvferry.Namespace(
            fingerprint=b"\1" * 32, config={}, dtype=torch.float32, layers=layers
        )
        (folder / "config.json").write_text(json.dumps(MODEL))
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def compare(self, job: Callable[[int], Figures], usual: int) -> Figures:
        sizes = [max(usual // self.shrink, 1) * times for times in (1, FACTOR)]
        # They take turns, and the median is fair to both: a short run has the luckier best.
        rounds = [[{"size": size} | job(size) for size in sizes] for _ in range(self.runs)]
        small, large = (
            sorted(runs, key=lambda run: run["seconds"])[self.runs // 2]
            for runs in zip(*rounds, strict=True)
        )
        growth = {name: large[name] / small[name] for name in ("seconds", "mib")}
        return {"usual": small, "tenfold": large, "growth": growth}

    def round_trips(self, prompt_count: int, chunk_count: int, held_count: int) -> Figures:
        """Stores, finds and loads each prompt."""
        figures: Figures = {}
        kv = torch.ones(chunk_count, kvferry.MAX_CHUNK_TOKENS, 1, ENTRY_BYTES // 4)
        tokens, blocks = torch.arange(kv.shape[:2].numel()), torch.arange(chunk_count)
        with (
            running_store(held_count * SHARD_BYTES + (1 << 20)) as (socket, pid),
            kvferry.Client(socket) as client,
        ):
            pages = kvferry.Pages(client, self.space, [[kv]])
            client.wait_ready()  # the RAM tier is touched once, at the start
            with measuring(pid, figures):
                for salt in map(str, range(prompt_count)):
                    with kvferry.Prompt(self.space, tokens, salt=salt) as prompt:
                        pages.store(prompt, blocks).wait()
                        if client.lookup(prompt, timeout_ms=10_000).tokens != len(tokens):
                            raise OSError("a lookup fell short")
                        pages.load(prompt, blocks).wait()
        return figures

    def chunks(self) -> Figures:
        """Twice as many as the store holds pass through it."""
        return self.compare(lambda held: self.round_trips(2 * held // 500, 500, held), 100_000)

    def prompt(self) -> Figures:
        def job(tokens: int) -> Figures:
            chunk_count = tokens // kvferry.MAX_CHUNK_TOKENS
            return self.round_trips(40, chunk_count, 4 * chunk_count)

        return self.compare(job, 131_072)

    def clients(self) -> Figures:
        def job(count: int) -> Figures:
            figures: Figures = {}
            prompt = kvferry.Prompt(self.space, range(4096))
            with (
                running_store(1 << 20) as (socket, pid),
                ExitStack() as stack,
                measuring(pid, figures),
            ):
                clients = [
                    stack.enter_context(
                        kvferry.Client(socket, lookup_only=True, require_store=True)
                    )
                    for _ in range(count)
                ]
                for client in clients * 50:
                    client.lookup(prompt)
            return figures

        return self.compare(job, 100)

    @contextmanager
    def serving(self, figures: Figures) -> Iterator[Server]:
        flags = "--served-model-name seeded --seeded-weights --no-tokenizer --device cpu"
        flags += " --threads 1 --kv-blocks 1024 --ram 16MiB --max-waiting 100000"
        with (
            running(["serve", "--model", self.folder, *flags.split()]) as server,
            measuring(server.pid, figures),
        ):
            yield server

    def engine_prompt(self) -> Figures:
        def job(tokens: int) -> Figures:
            figures: Figures = {}
            with self.serving(figures) as server:
                server.complete(torch.randint(256, (tokens,)).tolist(), 64)
            return figures

        return self.compare(job, 131_072)

    def engine_connections(self) -> Figures:
        def job(count: int) -> Figures:
            figures: Figures = {}
            with ExitStack() as stack, self.serving(figures) as server:
                links = [
                    http.client.HTTPConnection("127.0.0.1", server.port, TIMEOUT_S)
                    for _ in range(count)
                ]
                for link in links:
                    body = {"prompt": torch.randint(256, (64,)).tolist(), "max_tokens": 32}
                    stack.enter_context(closing(link)).request(
                        "POST", "/v1/completions", json.dumps(body)
                    )
                if any("error" in json.load(link.getresponse()) for link in links):
                    raise OSError("a request failed")
            return figures

        return self.compare(job, 256)


SUITES = ("chunks", "prompt", "clients", "engine_prompt", "engine_connections")


def main() -> None:
    parser = make_parser("bench_scale", __doc__, SUITES, runs=3)
    run_suites(parser, SUITES, lambda options, folder: Bench(options.shrink, options.runs, folder))


if __name__ == "__main__":
    main()
