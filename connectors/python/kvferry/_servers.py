"""Runs `kvferry serve`, `route` and `store`, for the benchmarks."""

from __future__ import annotations

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import kvferry

TIMEOUT_S = 600


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._process, self._log, self.pid = process, log, process.pid
        self.port = int(self.await_log(r"on http://\S+:(\d+)\s")[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def await_log(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + TIMEOUT_S
        while not (found := re.search(pattern, self._log.read_text(), re.DOTALL)):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise OSError(self._log.read_text())
            time.sleep(0.01)
        return found

    def counter(self, name: str) -> int:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_S)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"kvferry_{name} "))

    def complete(
        self, prompt: list[int] | list[list[int]], max_tokens: int, **more: object
    ) -> tuple[float, Any]:
        """The milliseconds that it took, and the reply."""
        fields = {"model": "seeded", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body = json.dumps(fields | more).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_S)) as connection:
            start = time.perf_counter()
            connection.request("POST", "/v1/completions", body)
            reply = json.load(connection.getresponse())
            elapsed_ms = (time.perf_counter() - start) * 1000
        if "error" in reply:
            raise OSError(reply["error"]["message"])
        return elapsed_ms, reply


@contextmanager
def running(words: Sequence[object]) -> Iterator[Server]:
    command = [str(kvferry.command_path()), *map(str, words), "--port", "0", "--log-level", "info"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()


@contextmanager
def running_store(ram_bytes: int) -> Iterator[tuple[Path, int]]:
    """Its socket, and its process id."""
    with tempfile.TemporaryDirectory(prefix="kvferry-bench-") as folder:
        socket = Path(folder, "store.sock")
        flags = ["--socket", str(socket), "--ram", str(ram_bytes)]
        flags += ["--compression", "off"]  # seeded KV says nothing of how real KV shrinks
        with subprocess.Popen(
            [kvferry.command_path(), "store", *flags], stdout=sys.stderr
        ) as store:
            try:
                while not socket.exists():
                    if store.poll() is not None:
                        raise OSError(f"the store exited with status {store.returncode}")
                    time.sleep(0.01)
                yield socket, store.pid
            finally:
                store.terminate()
