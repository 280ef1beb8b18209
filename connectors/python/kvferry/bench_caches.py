"""Measures `kvferry serve` with long contexts, sliding windows, MLA and fp8, on seeded weights."""

from __future__ import annotations

import json
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import kvferry
from kvferry._servers import Server, running
from kvferry._suites import Figures, make_parser, run_suites
from kvferry.bench_transformers import SHAPES, medians_ms

BLOCK_TOKENS = 16
VOCABULARY = 1024
USED_BLOCKS = 'engine_kv_blocks{state="used"}'

GEMMA_3_4B: dict[str, Any] = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
}
DEEPSEEK_V2_LITE: dict[str, Any] = {
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
}
LLAMA: dict[str, Any] = SHAPES["llama-3.1-8b"] | {"model_type": "llama", "head_dim": 128}
NARROW = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


class Bench:
    def __init__(self, shrink: int, runs: int, folder: Path) -> None:
        self.shrink, self.runs, self.folder = shrink, runs, folder
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.socket = folder / "sock"

    def tokens(self, count: int) -> int:
        return count // self.shrink

    def choose_model(self, shape: dict[str, Any]) -> dict[str, Any]:
        config = shape | {"max_position_embeddings": 131072, "eos_token_id": None}
        config |= NARROW if self.device.type == "cpu" else {}
        (self.folder / "config.json").write_text(json.dumps(config))
        return config

    @contextmanager
    def serving(self, pool_tokens: int, ram_bytes: int, *more: object) -> Iterator[Server]:
        flags = ["--model", self.folder, "--served-model-name", "seeded", "--seeded-weights"]
        flags += ["--no-tokenizer", "--device", self.device.type, "--dtype", "bfloat16"]
        flags += ["--kv-blocks", pool_tokens // BLOCK_TOKENS, "--max-num-seqs", 64]
        store = ["--ram", ram_bytes + (64 << 20), "--socket", self.socket]
        with running(["serve", *flags, *(store if ram_bytes else ["--no-store"]), *more]) as server:
            if ram_bytes and self.device.type == "cuda":
                server.await_log("the RAM tier is pinned|cannot pin")
            yield server

    def stat(self) -> Any:
        with kvferry.Client(self.socket, lookup_only=True) as client:
            return client.stat()

    def bus_bytes_per_ms(self) -> float:
        source = torch.ones(self.tokens(1 << 28), pin_memory=self.device.type == "cuda")
        target = torch.empty_like(source, device=self.device)

        def copy() -> float:
            start = time.perf_counter()
            target.copy_(source)[0].item()
            return (time.perf_counter() - start) * 1000

        return source.nbytes / medians_ms([copy], 5, self.device)[0]

    def step_ms(self, server: Server, prompts: list[list[int]], steps: int) -> float:
        """The difference that more new tokens make, with the prompts cached."""
        return statistics.median(
            (server.complete(prompts, 2 + steps)[0] - server.complete(prompts, 2)[0]) / steps
            for _ in range(self.runs)
        )

    def long(self) -> Figures:
        config = self.choose_model(LLAMA)
        token_bytes = config["num_hidden_layers"] * layer_bytes(config)
        count, pool = self.tokens(131072), self.tokens(32768)
        prompt = make_prompt(count - BLOCK_TOKENS)
        with self.serving(count, 0) as server:
            resident_ms = server.complete(prompt, 1)[0]
        bound_ms = (count - pool) * token_bytes / self.bus_bytes_per_ms()
        figures: Figures = {"resident_prefill_ms": resident_ms, "decode_bound_ms": bound_ms}
        for compression in ("off", "on"):
            ram_bytes = count * token_bytes * 6 // 5
            with self.serving(pool, ram_bytes, "--compression", compression) as server:
                prefill_ms = server.complete(prompt, 1)[0]
                step_ms = self.step_ms(server, [prompt], 8)
                figures[f"compression_{compression}"] = {
                    "prefill_ms": prefill_ms,
                    "of_resident": prefill_ms / resident_ms,
                    "prefill_target": 1.25,
                    "step_ms": step_ms,
                    "of_bound": bound_ms / step_ms,
                    "step_target": 0.8,
                    "stored_share": self.stat()["used_bytes"]["ram"] / count / token_bytes,
                    "lost_streams": server.counter("engine_lost_streams_total"),
                } | beside(server, prompt)
        return figures

    def windows(self) -> Figures:
        config = self.choose_model(GEMMA_3_4B)
        layers, count = config["num_hidden_layers"], self.tokens(32768) - 64
        full = layers // config["sliding_window_pattern"]
        least = full * count + (layers - full) * min(count, config["sliding_window"])
        prompt, samples = make_prompt(count), []
        ram_bytes = 4 * count * layers * layer_bytes(config)
        pool = max(count // 2, 1536)
        with self.serving(pool, ram_bytes, "--compression", "off") as server:
            with ThreadPoolExecutor(1) as thread:
                answer = thread.submit(server.complete, prompt, 60)
                while not answer.done():
                    decodes = server.counter("engine_generated_tokens_total") > 0
                    samples.append((decodes, server.counter(USED_BLOCKS) * BLOCK_TOKENS * layers))
            for _ in range(4 * pool // count):
                server.complete(make_prompt(count), 1)  # these push it off the device
            hit_ms, reply = server.complete(prompt, 1)
            loaded_bytes = self.stat()["read_bytes"]["ram"]
        with self.serving(max(least * 11 // 10 // layers, 1344), ram_bytes) as server:
            tight_ms = server.complete(prompt, 60)[0]
            streamed = server.counter("engine_streamed_tokens_total")
        decoding = statistics.median(used for decodes, used in samples if decodes)
        return {
            "least_mib": least * layer_bytes(config) / 2**20,
            "device_while_decoding": decoding / least,
            "device_at_most": max(used for _, used in samples) / least,
            "loaded": loaded_bytes / layer_bytes(config) / least,
            "target": 1.1,
            "ram_tokens": reply["usage"]["prompt_tokens_details"]["ram_tokens"],
            "cold_ms": answer.result()[0],
            "hit_ms": hit_ms,
            "in_a_pool_of_the_target": {"cold_ms": tight_ms, "streamed_tokens": streamed},
        }

    def kv_of_dtype(self, kv_dtype: str, token_bytes: int) -> Figures:
        batch, count = max(self.tokens(64), 2), self.tokens(2048)
        prompts = [make_prompt(count) for _ in range(batch)]
        pool, flags = batch * (count + 64), ["--kv-dtype", kv_dtype, "--compression", "off"]
        with self.serving(pool, pool * token_bytes, *flags) as server:
            size = server.await_log(r"with (\S+) (.)iB of")
            prefill_ms = server.complete(prompts, 1)[0]
            return {
                "pool_mib": float(size[1]) * 1024 ** ("KMG".index(size[2]) - 1),
                "prefill_tokens_per_s": batch * count / prefill_ms * 1000,
                "step_ms": self.step_ms(server, prompts, 32),
            }

    def fp8(self) -> Figures:
        figures: Figures = {}
        for name, shape, target in (("llama", LLAMA, 1.9), ("mla", DEEPSEEK_V2_LITE, 1.75)):
            config = self.choose_model(shape)
            token_bytes = config["num_hidden_layers"] * layer_bytes(config)
            wide, narrow = (self.kv_of_dtype(each, token_bytes // 4) for each in ("auto", "fp8"))
            gain = wide["pool_mib"] / narrow["pool_mib"]
            figures[name] = {"bfloat16": wide, "fp8": narrow, "gain": gain, "target": target}
        return figures


def make_prompt(count: int) -> list[int]:
    return random.choices(range(VOCABULARY), k=count)


def layer_bytes(config: dict[str, Any]) -> int:
    """Of one token, in 16 bits."""
    if "kv_lora_rank" in config:
        return int(2 * (config["kv_lora_rank"] + config["qk_rope_head_dim"]))
    return int(4 * config["num_key_value_heads"] * config["head_dim"])


def beside(server: Server, long_prompt: list[int]) -> Figures:
    """A short request's time for each token, alone and while the long one decodes."""
    steps = 64
    alone_ms = server.complete(make_prompt(16), steps)[0]
    streamed = server.counter("engine_streamed_tokens_total")
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(server.complete, long_prompt, 8)
        while server.counter("engine_streamed_tokens_total") == streamed and not answer.done():
            time.sleep(0.001)
        beside_ms = server.complete(make_prompt(16), steps)[0]
    return {"short_step_ms": beside_ms / steps, "short_step_alone_ms": alone_ms / steps}


SUITES = ("long", "windows", "fp8")


def main() -> None:
    parser = make_parser("bench_caches", __doc__, SUITES, runs=3)
    run_suites(parser, SUITES, lambda options, folder: Bench(options.shrink, options.runs, folder))


if __name__ == "__main__":
    main()
