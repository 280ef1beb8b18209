"""A whole SGLang engine with kvferry as its storage, in processes of its own."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from pathlib import Path

LOADER = {"backend_name": "kvferry", "module_path": "kvferry.sglang", "class_name": "KvferryStorage"}
PAGE_TOKENS = 16
NEW_TOKENS = 8
DEADLINE_S = 300

_processes = multiprocessing.get_context("forkserver")


def begin_imports():
    # The fork server does not inherit sys.path.
    os.environ["PYTHONPATH"] = f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}"
    _processes.set_forkserver_preload(["engine_process"])
    multiprocessing.forkserver.ensure_running()


def extra_config(**options):
    tuning = {"hicache_storage_pass_prefix_keys": True, "prefetch_threshold": PAGE_TOKENS}
    return json.dumps(LOADER | tuning | options, default=str)


def _serve(connection, arguments):
    from engine_process import serve

    serve(connection, arguments)


class Engine:
    def __init__(self, model, options, **changes):
        arguments = {
            "model_path": model,
            "device": "cpu",
            "dtype": "float32",
            "attention_backend": "torch_native",
            "skip_tokenizer_init": True,
            "disable_overlap_schedule": True,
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
        self._process = _processes.Process(target=_serve, args=(theirs, arguments | changes))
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
