"""Times `kvferry serve` over HTTP with seeded weights, each figure beside its baseline."""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

import kvferry
from kvferry._servers import Server, running
from kvferry._suites import Figures, make_parser, run_suites
from kvferry._timing import FirstTokenTimer
from kvferry.bench_transformers import SHAPES, build_model, medians_ms

BLOCK_TOKENS = 16
CONVERSATIONS = 32
TURNS = 5
DECODE_STEPS = 64


class Bench:
    def __init__(self, shape: str, shrink: int, runs: int, compression: str, folder: Path) -> None:
        self.compression = compression
        self.shape, self.shrink, self.runs, self.folder = shape, shrink, runs, folder
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.config: Any = transformers.LlamaConfig(**SHAPES[shape], eos_token_id=None)
        self.config.save_pretrained(folder)
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self.kv_width: int = self.config.num_key_value_heads * self.config.head_dim
        self.token_bytes = 2 * self.config.num_hidden_layers * self.kv_width * self.dtype.itemsize

    def tokens(self, count: int) -> int:
        return max(count // self.shrink, 2)

    def prompt(self, count: int) -> list[int]:
        return random.choices(range(self.config.vocab_size), k=count)

    @contextmanager
    def serving(self, pool_tokens: int, ram_tokens: int = 0, *more: object) -> Iterator[Server]:
        ram_bytes = ram_tokens * self.token_bytes + (64 << 20)
        flags = ["--model", self.folder, "--served-model-name", "seeded"]
        flags += ["--seeded-weights", "--no-tokenizer", "--device", self.device.type]
        flags += ["--dtype", str(self.dtype).removeprefix("torch.")]
        flags += ["--kv-blocks", pool_tokens // BLOCK_TOKENS + 1]
        flags += ["--ram", ram_bytes] if ram_tokens else ["--no-store"]
        flags += ["--compression", self.compression] if ram_tokens else []
        with running(["serve", *flags, *more]) as server:
            if ram_tokens and self.device.type == "cuda":
                server.await_log("the RAM tier is pinned|cannot pin")
            yield server

    def prefill(self) -> Figures:
        count = self.tokens(8192)
        model = build_model(self.shape, self.device)

        def theirs() -> float:
            ids = torch.tensor([self.prompt(count)], device=self.device)
            timer = FirstTokenTimer()
            model.generate(ids, attention_mask=ids >= 0, max_new_tokens=1, streamer=timer)
            return timer.first_token_ms

        with self.serving(count + 1) as server:
            ways = [lambda: server.complete(self.prompt(count), 1)[0], theirs]
            ours_ms, theirs_ms = medians_ms(ways, self.runs, self.device)
        speed = theirs_ms / ours_ms
        return {"ms": ours_ms, "transformers_ms": theirs_ms, "speed_ratio": speed, "target": 1}

    def bytes_per_ms(self) -> float:
        """The faster of a copy, counting what it reads and writes, and a sum."""
        source = torch.ones(self.tokens(1 << 30), device=self.device)
        copy = torch.empty_like(source)

        def timed(copies: bool) -> float:
            start = time.perf_counter()
            for _ in range(10):
                result = copy.copy_(source) if copies else source.sum()
            result.flatten()[0].item()
            return (time.perf_counter() - start) * 1000 / 10 / (1 + copies)

        ways = [lambda: timed(True), lambda: timed(False)]
        return source.nbytes / min(medians_ms(ways, self.runs, self.device))

    def decode_steps(self, server: Server, batch: int, context: int, rate: float) -> Figures:
        """A step's time is the difference that more new tokens make, with the prompts cached."""
        prompts = [self.prompt(context) for _ in range(batch)]
        steps = self.tokens(DECODE_STEPS)
        short_ms, long_ms = medians_ms(
            [
                lambda: server.complete(prompts, steps)[0],
                lambda: server.complete(prompts, 2 * steps)[0],
            ],
            self.runs,
            self.device,
        )
        config = self.config
        layer_rows = 2 * (config.hidden_size + self.kv_width) + 3 * config.intermediate_size
        weights = config.hidden_size * (config.num_hidden_layers * layer_rows + config.vocab_size)
        read_bytes = weights * self.dtype.itemsize + batch * context * self.token_bytes
        step_ms, bound_ms = (long_ms - short_ms) / steps, read_bytes / rate
        return {"step_ms": step_ms, "bound_ms": bound_ms, "of_bound": bound_ms / step_ms}

    def decode(self) -> Figures:
        rate = self.bytes_per_ms()
        context = self.tokens(4096)
        with self.serving(64 * (context + 4 * DECODE_STEPS)) as server:
            return {
                "memory_gb_per_s": rate / 1e6,
                "batch_1": self.decode_steps(server, 1, self.tokens(128), rate) | {"target": 0.7},
                "batch_64": self.decode_steps(server, 64, context, rate) | {"target": 0.65},
            }

    def ram_hit(self) -> Figures:
        count = self.tokens(10_000)
        prompts = [self.prompt(count) for _ in range(2)]
        hits: list[int] = []

        def ask() -> float:
            prompts.reverse()  # each pushes the other off the device
            elapsed_ms, reply = server.complete(prompts[0], 1)
            hits.append(reply["usage"]["prompt_tokens_details"]["ram_tokens"])
            return elapsed_ms

        with self.serving(count, 4 * count) as server:
            (elapsed_ms,) = medians_ms([ask], self.runs, self.device)
        least = min(hits[-self.runs :])
        return {"prompt_tokens": count, "ram_tokens": least, "ms": elapsed_ms, "target_ms": 40}

    def overlap(self) -> Figures:
        """The load alone leaves one token to compute, and the compute alone has its KV at hand."""
        cached, new = self.tokens(32_768), self.tokens(1024)
        prefix, other = self.prompt(cached), self.prompt(cached + new)
        hits: list[int] = []

        def ask(new_count: int, from_ram: bool) -> float:
            if from_ram:
                server.complete(other, 1)  # pushes the prefix off the device
            elapsed_ms, reply = server.complete(prefix + self.prompt(new_count), 1)
            details = reply["usage"]["prompt_tokens_details"]
            hits.append(details["ram_tokens" if from_ram else "device_tokens"])
            return elapsed_ms

        with self.serving(cached + new, 5 * cached // 2) as server:
            ways = [lambda: ask(1, True), lambda: ask(new, True), lambda: ask(new, False)]
            load_ms, both_ms, compute_ms = medians_ms(ways, self.runs, self.device)
        return {
            "cached_tokens": min(hits[-3 * self.runs :]),
            "load_ms": load_ms,
            "compute_ms": compute_ms,
            "first_token_ms": both_ms,
            "ratio": both_ms / max(load_ms, compute_ms),
            "target": 1.15,
        }

    def slow_disk(self) -> Figures:
        """The first hit is the first request that a restarted engine gets."""
        cached, new = self.tokens(32_768), self.tokens(1024)
        prefix = self.prompt(cached)
        disk_bytes = (self.runs + 2) * (cached + new) * self.token_bytes + (64 << 20)
        disk: list[object] = ["--disk", self.folder / "disk", "--disk-size", disk_bytes]
        with self.serving(cached + new, cached, *disk) as server:
            server.complete(prefix, 1)
        disk += [
            "--disk-read-limit",
            "50MB",
            "--flush-timeout-ms",
            0,
            "--store-timeout-ms",
            1 << 20,
        ]
        hits_ms, colds_ms = [], []
        with self.serving(cached + new, cached, *disk) as server:
            time.sleep(0.5)  # the store is timing its drive
            for _ in range(self.runs):
                hits_ms.append(server.complete(prefix + self.prompt(new), 1)[0])
                colds_ms.append(server.complete(self.prompt(cached + new), 1)[0])
            passed_over = server.counter("engine_passed_over_tokens_total")
        cold_ms = statistics.median(colds_ms)
        return {
            "passed_over_share": passed_over / self.runs / cached,
            "cold_ms": cold_ms,
            "first_hit_ms": hits_ms[0],
            "hit_ms": statistics.median(hits_ms),
            "ratio": statistics.median(hits_ms) / cold_ms,
            "target": 1.05,
        }

    def converse(self, turns: int) -> tuple[Any, Any]:
        """What `kvferry bench serve` reports with the store, and without."""
        context, added, answer = self.tokens(8000), self.tokens(100), self.tokens(50)
        all_tokens = CONVERSATIONS * (context + turns * (added + answer))
        flags = ["--token-ids", "--json", "--vocabulary-size", self.config.vocab_size]
        flags += ["--conversations", CONVERSATIONS, "--turns", turns, "--context-tokens", context]
        flags += ["--input-tokens", added, "--output-tokens", answer]
        reports = []
        for ram_tokens in (all_tokens * 5 // 4, 0):
            with self.serving(all_tokens // 3, ram_tokens) as server:
                url = ["--url", server.url]
                command = [str(kvferry.command_path()), "bench", "serve", *url, *map(str, flags)]
                reports.append(json.loads(subprocess.check_output(command)))
        return reports[0], reports[1]

    def no_reuse(self) -> Figures:
        with_store, without = self.converse(1)
        return compare(with_store["all_turns"], without["all_turns"]) | {"target": 0.98}

    def multi_turn(self) -> Figures:
        with_store, without = self.converse(TURNS)
        groups = ("all_turns", "later_turns")
        return {each: compare(with_store[each], without[each]) for each in groups} | {"target": 3}

    def handoff(self) -> Figures:
        """The transfer alone is a decode's first token once the prefill is over."""
        count = self.tokens(8192)
        node: list[object] = ["--listen", "127.0.0.1:0", "--net-devices", "shm"]
        node += ["--max-num-batched-tokens", self.tokens(1024)]
        moved: list[int] = []

        def decode(server: Server, prompt: list[int], **fields: object) -> float:
            elapsed_ms, reply = server.complete(prompt, 1, **fields)
            moved.append(reply["usage"]["prompt_tokens_details"]["peer_tokens"])
            return elapsed_ms

        def transfer() -> float:
            prompt = self.prompt(count)
            _, reply = giver.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
            return decode(taker, prompt, kv_transfer_params=reply["kv_transfer_params"])

        with ExitStack() as stack:
            giver = stack.enter_context(self.serving(2 * count, 4 * count, *node))
            node += ["--peers", giver.await_log(r"reach this node at (\S+)")[1]]
            taker = stack.enter_context(self.serving(2 * count, 4 * count, *node))
            taker.await_log("is up")
            roles = ["--prefill", giver.url, "--decode", taker.url, "--min-prefill-tokens", 1]
            router = stack.enter_context(running(["route", *roles]))
            router.await_log("is up.*is up")
            ways = [
                lambda: giver.complete(self.prompt(count), 1)[0],
                transfer,
                lambda: decode(router, self.prompt(count)),
            ]
            prefill_ms, transfer_ms, routed_ms = medians_ms(ways, self.runs, self.device)
        return {
            "prompt_tokens": count,
            "peer_tokens": min(moved),
            "prefill_ms": prefill_ms,
            "transfer_ms": transfer_ms,
            "first_token_ms": routed_ms,
            "ratio": routed_ms / max(prefill_ms, transfer_ms),
            "target": 1.2,
        }


def compare(with_store: Figures, without: Figures) -> Figures:
    rate = "output_tokens_per_s"
    return {
        rate: with_store[rate],
        f"{rate}_without": without[rate],
        "ratio": with_store[rate] / without[rate],
        "cached_share": with_store["cached_share"],
        "cached_share_without": without["cached_share"],
    }


SUITES = (
    "prefill",
    "decode",
    "ram_hit",
    "overlap",
    "slow_disk",
    "no_reuse",
    "multi_turn",
    "handoff",
)


def main() -> None:
    parser = make_parser("bench_serve", __doc__, SUITES, runs=5)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument(
        "--compression",
        choices=["on", "off"],
        default="off",
        help="seeded KV shows what that costs, but not what it gains (%(default)s)",
    )

    def make_bench(options: argparse.Namespace, folder: Path) -> Bench:
        if not torch.cuda.is_available() and options.shape != "small":
            parser.error(f"{options.shape} needs a CUDA device; on a CPU pass --shape small")
        return Bench(options.shape, options.shrink, options.runs, options.compression, folder)

    run_suites(parser, SUITES, make_bench)


if __name__ == "__main__":
    main()
