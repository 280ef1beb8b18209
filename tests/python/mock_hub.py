"""A Hugging Face hub on loopback, with a second server that stands for its CDN."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "team/tiny"
HOLD_S = 30


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def etag(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


@dataclass
class Request:
    server: str
    method: str
    path: str
    authorization: str | None
    range: str | None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, code, body=b"", headers=(), sent_bytes=None):
        self.send_response(code)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent_bytes])
        self.close_connection = sent_bytes is not None

    def do_GET(self):
        self.server.hub.answer(self)

    def do_HEAD(self):
        self.server.hub.answer(self)


class Hub:
    """A test makes it misbehave through the attributes that follow `requests`."""

    def __init__(self, tls=None):
        self.commits, self.refs = {}, {}
        self.requests = []
        self.refusal = None  # (code, headers) for every request
        self.token = None  # that files need: the model is gated
        self.is_silent = False
        self.ignores_ranges = False
        self.lies = {}  # headers to put on large files
        self.faults = []  # one for each download of a large file, while they last
        self.released = threading.Event()  # ends a silence or a "hold"
        self._servers = []
        self.url = self._listen("hub", tls)
        self.cdn_url = self._listen("cdn", None)

    def _listen(self, name, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.name = self, name
        server.handle_error = lambda *_: None  # clients hang up, and are killed
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        self._servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def close(self):
        self.released.set()
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def publish(self, files, ref="main"):
        commit = git_hash(repr(sorted(files.items())).encode())
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def downloads(self, server=None):
        """The requests for files' contents."""
        return [
            request
            for request in self.requests
            if request.method == "GET"
            and request.path.startswith("/content/")
            and server in (None, request.server)
        ]

    def answer(self, http):
        path, headers = urlsplit(http.path).path, http.headers
        self.requests.append(
            Request(
                http.server.name, http.command, path, headers["Authorization"], headers["Range"]
            )
        )
        if self.is_silent:
            self.released.wait(HOLD_S)
        elif self.refusal:
            http.reply(self.refusal[0], b"no", self.refusal[1])
        else:
            self._route(http, path)

    def _route(self, http, path):
        routes = {
            f"/api/models/{MODEL}/revision/": self._list,
            f"/api/models/{MODEL}/tree/": self._list_tree,
            f"/{MODEL}/resolve/": self._resolve,
            "/content/": self._send,
        }
        for prefix, handle in routes.items():
            if path.startswith(prefix):
                revision, _, name = map(unquote, path.removeprefix(prefix).partition("/"))
                commit = self.refs.get(revision, revision)
                if commit not in self.commits:
                    return http.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
                return handle(http, commit, name)
        return http.reply(401, headers={"X-Error-Message": "Invalid username or password."})

    def _list(self, http, commit, _):
        names = [{"rfilename": name} for name in self.commits[commit]]
        http.reply(200, json.dumps({"id": MODEL, "sha": commit, "siblings": names}).encode())

    def _list_tree(self, http, commit, _):
        entries = []
        for name, content in self.commits[commit].items():
            size = len(content)
            large = {"oid": etag(name, content), "size": size, "pointerSize": 134}
            entry = {"type": "file", "path": name, "size": size, "oid": git_hash(content)}
            entries.append(entry | ({"lfs": large} if is_large(name) else {}))
        http.reply(200, json.dumps(entries).encode())

    def _resolve(self, http, commit, name):
        headers = {"X-Repo-Commit": commit}
        if self.token and http.headers["Authorization"] != f"Bearer {self.token}":
            return http.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in self.commits[commit]:
            return http.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = self.commits[commit][name]
        place = "/content/" + http.path.partition("/resolve/")[2]
        headers |= {"X-Linked-ETag": f'"{etag(name, content)}"', "Location": place}
        if is_large(name):
            headers |= {"X-Linked-Size": len(content), "Location": self.cdn_url + place}
            headers |= self.lies
        return http.reply(302 if is_large(name) else 307, b"moved", headers)

    def _send(self, http, commit, name):
        content = self.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'W/"{etag(name, content)}"'}
        fault = self.faults.pop(0) if is_large(name) and self.faults else None
        if fault == "busy":
            return http.reply(503, b"busy")
        code, body = 200, content
        if http.headers["Range"] and not self.ignores_ranges:
            start = int(http.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            code, body = 206, content[start:]
        body = {"flip": body[:-1] + bytes([body[-1] ^ 1]), "long": body + b"more"}.get(fault, body)
        half = len(body) // 2
        http.reply(code, body, headers, half if fault in ("cut", "hold") else None)
        if fault == "hold":
            self.released.wait(HOLD_S)
            http.wfile.write(body[half:])
        return None
