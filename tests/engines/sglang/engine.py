"""A whole SGLang engine with kvferry as its storage, in processes of its own."""

import json
import multiprocessing
import os
import signal
import tempfile
import traceback

import on_cpu
import sglang.srt.entrypoints.engine

# Imported here once, and not by every rank of every engine.
import sglang.srt.mem_cache.unified_radix_cache
import sglang.srt.models.registry
from rig import LOADER

PAGE_TOKENS = 16
NEW_TOKENS = 8
DEADLINE_S = 300

_processes = multiprocessing.get_context("fork")


def extra_config(**options):
    tuning = {"hicache_storage_pass_prefix_keys": True, "prefetch_threshold": PAGE_TOKENS}
    return json.dumps(LOADER | tuning | options, default=str)


def _serve(connection, arguments, folder):
    os.setsid()
    on_cpu.ignore_pinning()
    rank_count = arguments.get("tp_size", 1) * arguments.get("pp_size", 1)
    processors = ",".join(map(str, os.sched_getaffinity(0)))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([processors] * rank_count)
    # The default rendezvous listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    tempfile.tempdir = folder
    # A spawned rank would spend half a minute on imports.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **keywords: None

    engine = sglang.srt.entrypoints.engine.Engine(**arguments)
    connection.send((True, None))
    while True:
        owner, method, keywords = connection.recv()
        try:
            if owner == "engine":
                result = getattr(engine, method)(**keywords)
            else:
                call = getattr(engine.tokenizer_manager, method)(**keywords)
                result = engine.loop.run_until_complete(call)
            connection.send((True, result))
        except Exception:
            connection.send((False, traceback.format_exc()))


class Engine:
    def __init__(self, model, options, **changes):
        arguments = {
            "model_path": model,
            "device": "cpu",
            "dtype": "float32",
            "attention_backend": "torch_native",
            "skip_tokenizer_init": True,
            "disable_overlap_schedule": True,
            "disable_custom_all_reduce": True,
            "sleep_on_idle": True,
            "max_total_tokens": 2048,
            "max_running_requests": 8,
            "page_size": PAGE_TOKENS,
            "log_level": "warning",
            "enable_hierarchical_cache": True,
            "hicache_ratio": 2,
            "hicache_io_backend": "direct",
            "hicache_mem_layout": "page_first_direct",
            "hicache_write_policy": "write_through",
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config": extra_config(**options),
        }
        self._connection, theirs = _processes.Pipe()
        self._folder = tempfile.TemporaryDirectory(prefix="kvf-")
        self._process = _processes.Process(
            target=_serve, args=(theirs, arguments | changes, self._folder.name)
        )
        self._process.start()
        theirs.close()

    def __enter__(self):
        try:
            self._answer()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            os.killpg(self._process.pid, signal.SIGKILL)
        except ProcessLookupError:
            self._process.kill()
        self._process.join(DEADLINE_S)
        self._folder.cleanup()

    def _answer(self):
        assert self._connection.poll(DEADLINE_S), "the engine does not answer"
        is_ok, result = self._connection.recv()
        assert is_ok, result
        return result

    def call(self, method, **keywords):
        self._connection.send(("engine", method, keywords))
        return self._answer()

    def manage(self, method, **keywords):
        """Calls what the HTTP server's admin routes call."""
        self._connection.send(("manager", method, keywords))
        return self._answer()

    def generate(self, prompt, **keywords):
        """The new tokens, and how many of the prompt's came from storage."""
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        answer = self.call("generate", input_ids=prompt, sampling_params=sampling, **keywords)
        sources = answer["meta_info"].get("cached_tokens_details") or {}
        return answer["output_ids"], sources.get("storage", 0)
