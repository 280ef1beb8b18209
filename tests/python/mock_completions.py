"""An OpenAI-compatible server on loopback, which keeps what it was asked and what it answered."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = 'the "mock"'
HOLD_S = 30
PIECES = [' "é\\', "\n😀", "\0."]  # each needs care to go back into a prompt


def tokens_of(prompt):
    return prompt if isinstance(prompt, list) else prompt.split()


def shared_tokens(prompt, other):
    pairs = list(zip(tokens_of(prompt), tokens_of(other), strict=False))
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, code, body):
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def is_allowed(self, path):
        key = self.server.api_key
        if self.path != path:
            self.reply(404, b'{"detail": "Not Found"}')
        elif self.headers["Authorization"] != (key and f"Bearer {key}"):
            self.reply(401, b'{"error": {"message": "wrong key"}}')
        else:
            return True
        return False

    def do_GET(self):
        if self.is_allowed("/v1/models"):
            self.reply(200, json.dumps({"data": [{"id": MODEL}, {"id": "other"}]}).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_allowed("/v1/completions"):
            return
        number, events = self.server.complete(request)
        if fault := self.server.faults.get(number):
            fault(self)
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.send_chunk(b": a comment\r\n\r\n")
        for place, event in enumerate(events):
            self.server.before_event(place)
            line = f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode()
            self.send_chunk(line[:40], line[40:])
        self.send_chunk(b"data: [DONE]\n\n", b"")

    def send_chunk(self, *chunks):
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks))


class Completions(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.answers, self.usages = [], [], []
        self.api_key = None
        self.omitted = set()  # of "usage", "prompt_tokens_details" and "token_ids"
        self.faults = {}  # by the request's number: a function that answers in the mock's place
        self.before_event = lambda place: None
        self.closed = threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.005]).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    @property
    def prompts(self):
        return [request["prompt"] for request in self.requests]

    def complete(self, request):
        """The first event is empty, as some servers' is, and each that follows has a token."""
        prompt, count = request["prompt"], request["max_tokens"]
        with self._lock:
            number = len(self.requests)
            ids = list(range(100 * number, 100 * number + count))
            texts = [f"{PIECES[token % len(PIECES)]}{token}" for token in ids]
            has_ids = request.get("return_token_ids")
            cached = max((shared_tokens(prompt, old) for old in self.prompts[-2:]), default=0)
            usage = self._trim(
                prompt_tokens=len(tokens_of(prompt)),
                completion_tokens=count,
                prompt_tokens_details={"cached_tokens": cached},
            )
            self.requests.append(request)
            self.answers.append(ids if has_ids else "".join(texts))
            self.usages.append(usage)
        choices = [{"text": "", "finish_reason": None}]
        for token, text in zip(ids, texts, strict=True):
            choices.append(self._trim(text="", token_ids=[token]) if has_ids else {"text": text})
        choices[-1]["finish_reason"] = "length"
        events = [{"choices": [choice], "usage": None} for choice in choices]
        return number, [*events, self._trim(choices=[], usage=usage)]

    def _trim(self, **fields):
        return {name: value for name, value in fields.items() if name not in self.omitted}
