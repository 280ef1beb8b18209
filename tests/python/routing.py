"""A real `kvferry route`, and mock replicas for it."""

import contextlib
import copy
import json
import os
import re
import socket
import socketserver
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler

import kvferry
from serving import Server
from support import DEADLINE_S, eventually

# A proxy in the environment must be ignored. Nothing listens at this one.
ENVIRONMENT = {"http_proxy": "http://127.0.0.1:0", "no_proxy": ""}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = DEADLINE_S

    def serve(self):
        replica = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/health":
            replica.requests.append(copy.copy(self))  # a handler serves a whole connection
            replica.answer(self)
        elif replica.health:
            self.reply(replica.health, b"")
        else:
            self.wait_for_hang_up()

    do_GET = do_HEAD = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def begin(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")

    def send(self, piece):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def drop(self):
        self.close_connection = True

    def wait_for_hang_up(self):
        with contextlib.suppress(ConnectionError):
            self.rfile.read(1)
        self.drop()
        self.server.hang_ups.append(self.path)


class Replica(socketserver.ThreadingTCPServer):
    """Answers with its address, until `answer` is replaced. With `health` None it is silent."""

    daemon_threads = True

    def __init__(self, host="127.0.0.1", port=0):
        super().__init__((host, port), Handler)
        self.port = self.server_address[1]
        self.address = f"{host}:{self.port}"
        self.url = f"http://{self.address}"
        self.health = 200
        self.requests = []
        self.hang_ups = []
        self.returned = []
        self.answer = lambda request: request.reply(200, self.address.encode())
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, *_):
        """The router hangs up whenever it likes."""

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()


class Router(Server):
    """Is made once it sees `healthy` replicas, by default one for each URL."""

    def __init__(self, urls, *flags, prefill=(), healthy=None, wrapper=()):
        roles = {"PREFILL": prefill, "DECODE": urls} if prefill else {"REPLICAS": urls}
        variables = {f"KVFERRY_{role}": ",".join(each) for role, each in roles.items()}
        healthy = len(urls) + len(prefill) if healthy is None else healthy
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed with the context
        self.process = subprocess.Popen(
            [*wrapper, kvferry.command_path(), "route", "--port", "0", *map(str, flags)],
            env=os.environ | ENVIRONMENT | variables,
            stderr=self._log,
        )
        try:
            eventually(self._find_port)
            self.url = f"http://127.0.0.1:{self.port}"
            eventually(lambda: len(self.healthy()) == healthy)
        except BaseException:
            self.kill()
            raise

    def _find_port(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"routing on http://127\.0\.0\.1:(\d+)\s", self.log())
        self.port = found and int(found[1])
        return found

    def healthy(self):
        pattern = r'^kvferry_route_replica_healthy\{\S*replica="([^"]+)",host="[^"]+"\} 1$'
        return set(re.findall(pattern, self.request("/metrics")[1], re.MULTILINE))

    def send_raw(self, data):
        client = socket.create_connection(("127.0.0.1", self.port), DEADLINE_S)
        client.sendall(data)
        return client

    def ask(self, prompt="hello"):
        return self.request("/v1/completions", {"prompt": prompt})

    def error(self, prompt="hello"):
        status, text = self.ask(prompt)
        return status, json.loads(text)["error"]["code"]
