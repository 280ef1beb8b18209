"""Stands between the benchmark and the cluster, and checks each streamed answer."""

import contextlib
import http.client
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from serving import ids_of, logprobs_of


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"logprobs": 0}
        try:
            status, text = self.server.cluster.request(self.path, body)
        except (OSError, http.client.HTTPException) as error:
            self.server.count("hung" if "timed out" in str(error) else "failed")
            self.send_error(502)
            return
        self.server.judge(body, text if status == 200 else "")
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Referee(ThreadingHTTPServer):
    def __init__(self, cluster, reference):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cluster, self._reference = cluster, reference
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.counts, self._lock = Counter(), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def count(self, name, amount=1):
        with self._lock:
            self.counts[name] += amount

    def judge(self, body, text):
        """An answer that broke off must be right as far as it went."""
        lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
        events = [json.loads(line) for line in lines]
        pieces = [
            event
            for event in events
            if event.get("choices") and event["choices"][0].get("token_ids")
        ]
        got = [
            pair for each in pieces for pair in zip(ids_of(each), logprobs_of(each), strict=True)
        ]
        right = self._reference.complete(body["prompt"], max_tokens=body["max_tokens"])
        expected = list(zip(ids_of(right), logprobs_of(right), strict=True))
        if got != expected[: len(got)]:
            self.count("wrong")
        else:
            self.count("right" if got == expected else "failed")
        for usage in (event["usage"] for event in events if event.get("usage")):
            for name, tokens in usage["prompt_tokens_details"].items():
                self.count(name, tokens)
