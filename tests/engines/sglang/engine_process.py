"""Runs a whole SGLang engine for `Engine`. It is imported once, by the server that forks them."""

import multiprocessing
import os
import traceback

import on_cpu  # noqa: F401

# isort: split
import sglang.srt.entrypoints.engine
import sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler
import sglang.srt.mem_cache.unified_radix_cache
import sglang.srt.models.registry


def serve(connection, arguments):
    os.setsid()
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
