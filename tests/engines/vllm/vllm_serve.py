"""A real `vllm serve` with the connector."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support import DEADLINE_S


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(self, path, body=None, **headers):
        data = body and json.dumps(body).encode()
        headers["Content-Type"] = "application/json"
        request = urllib.request.Request(self.url + path, data, headers)
        with self._opener.open(request, timeout=5 * DEADLINE_S) as reply:
            return reply.read().decode()

    def answer(self, ids, new_tokens=12, **headers):
        """The new tokens, and how many of the prompt's were cached."""
        body = {"prompt": ids, "max_tokens": new_tokens, "temperature": 0, "return_token_ids": True}
        reply = json.loads(self.fetch("/v1/completions", body, **headers))
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return reply["choices"][0]["token_ids"], cached

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextlib.contextmanager
def serve(model, connector, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--enforce-eager"]
    command += ["--max-model-len", "1024", "--kv-cache-memory-bytes", str(256 << 20)]
    command += ["--enable-prompt-tokens-details", "--worker-extension-cls", "worker_probes.Probes"]
    command += ["--kv-transfer-config", json.dumps(connector)]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    server = Server(port)
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 10 * DEADLINE_S
            while True:
                assert process.poll() is None, "vllm serve exited"
                assert time.monotonic() < deadline, "vllm serve never became ready"
                with contextlib.suppress(OSError):
                    server.fetch("/health")
                    break
                time.sleep(0.2)
            yield server
            process.terminate()
            process.wait(DEADLINE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
