"""A real vLLM with the connector, which a test can step through and look into."""

import functools
import time
from typing import NamedTuple

import checkpoints
import torch_platform
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group
from vllm.sampling_params import RequestOutputKind

from kvferry.vllm._stats import Stats
from support import DEADLINE_S

CHUNK = 32
NEW_TOKENS = 12
PROMPT = checkpoints.make_prompt(150)
HIT = 144  # its whole blocks


class Answer(NamedTuple):
    tokens: list
    cached: int


def transfer_config(socket, options=None, role="kv_both"):
    return {
        "kv_connector": "KVFerryConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"socket": socket and str(socket), "chunk_tokens": CHUNK}
        | (options or {}),
    }


def engine_arguments(path, socket, options=None, role="kv_both", **changes):
    return (
        torch_platform.ENGINE_ARGS
        | {"model": path, "worker_extension_cls": "worker_probes.Probes"}
        | {"kv_transfer_config": transfer_config(socket, options, role)}
        | changes
    )


def greedy(new_tokens=NEW_TOKENS, **options):
    return vllm.SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        **options,
    )


@functools.cache
def _reference(path, prompt, new_tokens):
    return checkpoints.generate_reference(path, [list(prompt)], new_tokens)[0]


def reference(path, prompt, new_tokens=NEW_TOKENS):
    """What transformers answers."""
    return _reference(path, tuple(prompt), new_tokens)


class Engine:
    def __init__(self, arguments):
        try:
            self.llm = vllm.LLM(**arguments)
        except BaseException:
            ensure_kv_transfer_shutdown()  # vLLM would give the next engine this one's connector
            cleanup_dist_env_and_memory()
            raise
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.results = {}
        self.handoffs = {}  # the kv_transfer_params of those results
        self.transfers = []  # direction, result and tokens, from the connector's own statistics
        self._names = {}
        take_stats = self.scheduler.connector.get_kv_connector_stats

        def record_stats():
            stats = take_stats()
            for direction, transfers in stats.data.items() if isinstance(stats, Stats) else ():
                self.transfers += [(direction, result, tokens) for result, tokens, _ in transfers]
            return stats

        self.scheduler.connector.get_kv_connector_stats = record_stats

    def close(self):
        torch_platform.shut_down(self.llm)

    @property
    def is_connected(self):
        """Both halves, of an engine with one rank."""
        halves = self.scheduler.connector._scheduler, get_kv_transfer_group()._worker
        return all(half._client.connected for half in halves)

    def add(self, prompt, sampling=None, **options):
        """Returns the name under which its result will appear."""
        name = str(len(self._names))
        prompt = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
        engine = self.llm.llm_engine
        self._names[name] = engine.add_request(name, prompt, sampling or greedy(), **options)
        return name

    def request(self, name):
        return self.scheduler.requests.get(self._names[name])

    def abort(self, name):
        self.llm.llm_engine.abort_request([name])

    def step(self):
        for result in self.llm.llm_engine.step():
            assert result.outputs[0].finish_reason in ("length", "stop")
            tokens = list(result.outputs[0].token_ids)
            self.results[result.request_id] = Answer(tokens, result.num_cached_tokens)
            self.handoffs[result.request_id] = result.kv_transfer_params

    def step_until(self, condition):
        deadline = time.monotonic() + DEADLINE_S
        while not condition():
            assert time.monotonic() < deadline, "the engine never got there"
            self.step()

    def settle(self):
        """Steps for as long as vLLM's own loop would. Then every block must be free."""
        self.step_until(lambda: not self.scheduler.has_requests() and not self.core.batch_queue)
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1
        assert not any(block.ref_cnt for block in self.pool.blocks)

    def answer_all(self, prompts, sampling=None, **options):
        """vLLM's own prefix cache is emptied first, so what is cached came from the store."""
        assert self.llm.reset_prefix_cache()
        names = [self.add(prompt, sampling, **options) for prompt in prompts]
        self.settle()
        return [self.results[name] for name in names]

    def answer(self, prompt, sampling=None, **options):
        return self.answer_all([prompt], sampling, **options)[0]

    def results_of(self, direction):
        return [result for each, result, _ in self.transfers if each == direction]
