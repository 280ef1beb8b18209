"""Measures what a connector costs vLLM when nothing is reused, and what it saves on a hit.

The engines take turns in this process, so that the time in the connector's methods can be counted.
"""

from __future__ import annotations

import argparse
import functools
import gc
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import vllm
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, SupportsHMA

CONNECTORS = ("none", "kvferry", "offloading", "simple-offloading")


def transfer_config(connector: str, ram_bytes: int, folder: str) -> dict[str, Any] | None:
    if connector == "none":
        return None
    if connector == "kvferry":
        # The store is this run's own, and dummy weights have no files to name them.
        own = {"socket": f"{folder}/s", "embed": True, "ram": ram_bytes, "fingerprint": "bench"}
        return {
            "kv_connector": "KVFerryConnector",
            "kv_connector_module_path": "kvferry.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": own,
        }
    name = "OffloadingConnector" if connector == "offloading" else "SimpleCPUOffloadConnector"
    extra = {"cpu_bytes_to_use": ram_bytes}
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


class Stopwatch:
    """Adds up the processor time that vLLM's thread spends in a connector's methods."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._depth = 0

    def attach(self, connector: Any) -> None:
        for name, member in (vars(KVConnectorBase_V1) | vars(SupportsHMA)).items():
            is_ours = getattr(type(connector), name, member) is not member
            if callable(member) and not name.startswith("_") and is_ours:
                setattr(connector, name, functools.partial(self._time, getattr(connector, name)))

    def _time(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._depth += 1
        start = time.thread_time()
        try:
            return method(*arguments, **keywords)
        finally:
            self._depth -= 1
            if self._depth == 0:
                self.seconds += time.thread_time() - start


class Engine:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.llm = vllm.LLM(**arguments)
        self._scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        self._vocabulary = self.llm.llm_engine.model_config.get_vocab_size()
        self._chance = random.Random(0)
        self._request_count = 0
        self.stopwatch = Stopwatch()
        self.cached_tokens = 0

    def time_the_connector(self) -> None:
        if self._scheduler.connector is not None:
            self.stopwatch.attach(self._scheduler.connector)
            self.stopwatch.attach(get_kv_transfer_group())

    def make_prompt(self, tokens: int) -> list[int]:
        return self._chance.choices(range(self._vocabulary), k=tokens)

    def serve(self, prompts: list[list[int]], new_tokens: list[int]) -> tuple[float, int]:
        """The seconds and steps until the last answer. Then it lets the stores finish."""
        engine = self.llm.llm_engine
        start = time.perf_counter()
        for prompt, count in zip(prompts, new_tokens, strict=True):
            self._request_count += 1
            sampling = vllm.SamplingParams(
                temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
            )
            engine.add_request(str(self._request_count), {"prompt_token_ids": prompt}, sampling)
        steps = 0
        while engine.has_unfinished_requests():
            for result in engine.step():
                self.cached_tokens = result.num_cached_tokens
            steps += 1
        seconds = time.perf_counter() - start
        counted = self.stopwatch.seconds
        while self._scheduler.has_requests():
            engine.step()
        self.stopwatch.seconds = counted
        return seconds, steps

    def serve_new_prompts(self, options: argparse.Namespace) -> tuple[float, int, int]:
        """Their lengths vary, so that requests come and go in every step."""
        count = options.requests
        lengths = [options.new_tokens // 2 + i * 37 % options.new_tokens + 1 for i in range(count)]
        prompts = [self.make_prompt(options.prompt_tokens) for _ in range(count)]
        return *self.serve(prompts, lengths), sum(lengths)

    def first_token_ms(self, prompt: list[int]) -> float:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not empty its prefix cache")
        return self.serve([prompt], [1])[0] * 1000


def measure(engine: Engine, options: argparse.Namespace) -> dict[str, float]:
    prompt = engine.make_prompt(options.hit_tokens)
    engine.serve([engine.make_prompt(options.hit_tokens)], [8])
    seconds, _, tokens = engine.serve_new_prompts(options)
    engine.serve([prompt], [2])
    figures = {
        "tokens_per_s": tokens / seconds,
        "repeat_first_token_ms": statistics.median(engine.first_token_ms(prompt) for _ in range(3)),
        "repeat_cached_tokens": engine.cached_tokens,
    }
    engine.time_the_connector()  # last, since counting takes time too
    _, steps, _ = engine.serve_new_prompts(options)
    return figures | {"connector_us_per_step": engine.stopwatch.seconds / steps * 1e6}


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvferry.vllm.bench_engine", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--engine", type=json.loads, default={}, help="arguments of vllm.LLM, JSON")
    parser.add_argument("--connectors", nargs="+", choices=CONNECTORS, default=CONNECTORS[:2])
    for flag, default, meaning in [
        ("rounds", 3, "in which each engine runs once"),
        ("requests", 256, "of which 64 run at a time"),
        ("prompt-tokens", 1024, "of each"),
        ("new-tokens", 256, "of each, on average"),
        ("hit-tokens", 8192, "of the prompt that is repeated"),
        ("ram-mib", 8192, "for the connector"),
    ]:
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args()
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(prefix="kvferry-bench-") as folder:
        for connector in list(options.connectors) * options.rounds:
            config = transfer_config(connector, options.ram_mib << 20, folder)
            arguments = {"model": options.model, "max_num_seqs": 64, "kv_transfer_config": config}
            engine = Engine(arguments | options.engine)
            if connector == "kvferry":  # the others pin their RAM before they return
                get_kv_transfer_group().wait_ready()
            for name, value in measure(engine, options).items():
                figures[connector][name].append(round(value, 1))
            engine.llm.llm_engine.engine_core.shutdown()
            del engine
            gc.collect()
    for connector, runs in figures.items():
        medians = {name: statistics.median(values) for name, values in runs.items()}
        print(json.dumps({"connector": connector} | medians | {"runs": runs}))


if __name__ == "__main__":
    main()
