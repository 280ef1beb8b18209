"""`kvferry route` in front of mock replicas, and of real ones."""

import http.client
import json
import select
import subprocess
import threading

import openai
import pytest

from routing import Handler, Replica, Router
from serving import MODEL_NAME, Server, save_chat_model
from support import DEADLINE_S, eventually, run

RARE_CHECKS = ("--health-interval-ms", 600000)
QUICK_CHECKS = ("--health-interval-ms", 10)


@pytest.fixture
def one():
    with Replica() as replica:
        yield replica


@pytest.fixture
def two():
    with Replica() as replica:
        yield replica


@pytest.fixture
def router(one):
    with Router([one.url], "--max-body-size", "1MiB") as router:
        yield router


def home_first(router, *replicas):
    """The replicas, with the one in front that has the default prompt from now on."""
    _, address = router.ask()
    return sorted(replicas, key=lambda replica: replica.address != address)


def start(connection):
    connection.request("POST", "/v1/completions", b'{"prompt": "hello"}')
    return connection.getresponse()


def stream_until(gate, then=lambda request: request.send(b"")):
    def answer(request):
        request.begin()
        request.send(b"first")
        gate.wait(DEADLINE_S)
        then(request)

    return answer


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "DELETE"])
def test_only_what_is_about_the_connection_changes(router, one, method):
    page = b"<HTML><BODY>\xff</BODY></HTML>\n"
    one.answer = lambda request: request.reply(418, page, X_Id="7", Connection="X-Own", X_Own="1")
    body = b"\0not JSON" * 5000 if method == "POST" else b""
    kept = {"Authorization": "Bearer k", "X-Empty": "", "Accept-Encoding": "gzip"}
    dropped = {"Connection": "x-hop", "X-Hop": "1", "TE": "trailers", "Proxy-Authorization": "p"}
    with router.connect() as connection:
        for _ in range(2):
            pieces = iter([body]) if body else None
            connection.request(method, "/a/../%2f/completions?q=%20", pieces, kept | dropped)
            answer = connection.getresponse()
            assert (answer.status, answer.read()) == (418, b"" if method == "HEAD" else page)
            assert set(answer.headers) == {"Server", "Date", "X-Id", "Content-Length"}
    seen = one.requests[-1]
    assert (seen.command, seen.path, seen.body) == (method, "/a/../%2f/completions?q=%20", body)
    length = {"Content-Length": str(len(body))} if body else {}
    assert dict(seen.headers) == kept | length | {"Host": one.address}


def test_conversations_spread_and_then_stay(one, two):
    def chat(number, turn_count):
        messages = [{"role": "system", "content": "Be brief. " * 2000}]
        messages += [{"role": "user", "content": f"{number} {turn}"} for turn in range(turn_count)]
        return router.request("/v1/chat/completions", {"messages": messages})[1]

    with Router([one.url, two.url]) as router:
        homes = [chat(number, 1) for number in range(12)]
        assert 4 <= homes.count(one.address) <= 8
        assert [chat(number, 2) for number in range(12) for _ in "ab"][::2] == homes


@pytest.mark.parametrize("fault", [429, 502, 503, "drop", "half a head", "not HTTP", "refuse"])
def test_a_request_that_has_no_answer_yet_is_retried(one, two, fault):
    def fail(request):
        request.drop()
        if isinstance(fault, int):
            request.reply(fault, b"no")
        elif fault != "drop":
            request.wfile.write(b"HTTP/1.1 200 OK\r\nA: b\r\n" if "head" in fault else b"hello\n")

    with Router([one.url, two.url], *RARE_CHECKS) as router:
        one.answer = two.answer = lambda request: request.reply(
            200, request.server.address.encode(), Connection="close"
        )
        home, other = home_first(router, one, two)
        home.answer = fail
        if fault == "refuse":
            home.stop()
        assert router.ask() == (200, other.address)
        assert json.loads(other.requests[0].body) == {"prompt": "hello"}
        assert router.metric("route_retries_total") == 1
        assert (home.address in router.healthy()) == (fault != "refuse")


def test_what_a_client_is_told_when_retries_do_not_help(one, two):
    with Router([one.url, two.url], *RARE_CHECKS) as router:
        for status, request_count in [(500, 1), (429, 3)]:
            one.answer = two.answer = lambda request, status=status: request.reply(status, b"why")
            assert router.ask() == (status, "why")
            assert len(one.requests + two.requests) == request_count
        one.answer = two.answer = Handler.drop
        assert router.error() == (502, "replica_failed")
    with Router([one.url, two.url], "--retries", 0, "--replica-timeout-ms", 100) as router:
        one.answer = two.answer = Handler.wait_for_hang_up
        assert router.error() == (504, "replica_timeout")


def test_a_stream_comes_at_once_and_breaks_when_its_replica_dies(one, two):
    gate = threading.Event()
    one.answer = two.answer = stream_until(gate, Handler.drop)
    with Router([one.url, two.url]) as router, router.connect() as connection:
        answer = start(connection)
        assert answer.read(5) == b"first"
        with router.send_raw(b"GET / HTTP/1.0\r\n\r\n") as old, old.makefile("rb") as stream:
            while stream.readline().strip():
                pass
            assert stream.read(5) == b"first"
            gate.set()
            with pytest.raises(ConnectionResetError):
                stream.read()
        with pytest.raises(http.client.IncompleteRead):
            answer.read()
        with router.connect() as again, pytest.raises(http.client.IncompleteRead) as broken:
            start(again).read()
        assert broken.value.partial == b"first"
        assert len(one.requests + two.requests) == router.metric("route_broken_answers_total") == 3


@pytest.mark.parametrize("begins", [False, True])
def test_a_client_that_leaves_ends_its_request(router, one, begins):
    one.answer = lambda request: (begins and request.begin(), request.wait_for_hang_up())
    with router.send_raw(b"GET /slow HTTP/1.1\r\n\r\n") as client:
        eventually(lambda: client.recv(1000) if begins else one.requests)
    eventually(lambda: one.hang_ups == ["/slow"])
    assert router.metric("route_requests_open") == 0


def test_a_slow_client_holds_up_only_its_own_replica_connection(router, one):
    pieces, stalled = [], threading.Event()

    def flood(request):
        request.begin()
        while len(pieces) < 32768 and select.select([], [request.connection], [], 0.2)[1]:
            pieces.append(b"%8d" % len(pieces) * 512)
            request.send(pieces[-1])
        stalled.set()
        request.send(b"")

    usual, one.answer = one.answer, flood
    with router.connect() as connection:
        answer = start(connection)
        assert stalled.wait(DEADLINE_S)
        assert len(pieces) < 32768, "the router took 128 MiB that its client did not"
        one.answer = usual
        assert router.ask() == (200, one.address)
        assert answer.read() == b"".join(pieces)


def test_health_follows_the_replicas(one, two):
    with Router([one.url, two.url], *QUICK_CHECKS) as router:
        home, other = home_first(router, one, two)
        home.health = 503
        eventually(lambda: router.healthy() == {other.address})
        assert (router.ask(), router.request("/health")[0]) == ((200, other.address), 200)
        other.stop()
        eventually(lambda: router.request("/health")[0] == 503)
        assert router.error() == (503, "no_healthy_replica")
        home.health = 200
        eventually(lambda: router.ask() == (200, home.address))


def test_a_request_leaves_a_frozen_replica(one, two):
    def freeze(request):
        request.server.health = None
        request.wait_for_hang_up()

    with Router([one.url, two.url], *QUICK_CHECKS, "--health-timeout-ms", 250) as router:
        home, other = home_first(router, one, two)
        home.answer = freeze
        assert router.ask() == (200, other.address)


def test_replicas_follow_a_name(one, tmp_path):
    """In a mount namespace whose resolver reads a hosts file of ours, and asks nobody."""
    hosts, switch = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.write_text("")
    switch.write_text("hosts: files\n")
    mounts = f"mount --bind {hosts} /etc/hosts && mount --bind {switch} /etc/nsswitch.conf"
    wrapper = ["unshare", "-Urm", "sh", "-c", f'{mounts} && RESOLV_MULTI=on exec "$@"', "sh"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode != 0:
        pytest.skip("cannot make a mount namespace")
    name, gate = f"engines.test:{one.port}", threading.Event()
    with (
        Replica("127.0.0.2", one.port) as two,
        Router([f"http://{name}"], "--dns-interval-ms", 10, healthy=0, wrapper=wrapper) as router,
        router.connect() as connection,
    ):
        hosts.write_text("127.0.0.1 engines.test\n127.0.0.2 engines.test\n")
        eventually(lambda: router.healthy() == {one.address, two.address})
        home, other = home_first(router, one, two)
        assert home.requests[0].headers["Host"] == name
        home.answer = stream_until(gate)
        answer = start(connection)
        hosts.write_text(f"{other.server_address[0]} engines.test\n")
        eventually(lambda: router.healthy() == {other.address})
        gate.set()
        assert answer.read() == b"first"
        assert home.address not in router.request("/metrics")[1]
        failure_count = router.metric("route_dns_failures_total")
        hosts.write_text("")
        eventually(lambda: router.metric("route_dns_failures_total") > failure_count + 1)
        assert router.ask() == (200, other.address)


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_drains_and_a_second_one_aborts(router, one, finishes):
    gate = threading.Event()
    one.answer = stream_until(gate)
    with router.connect() as connection:
        answer = start(connection)
        router.process.terminate()
        eventually(lambda: router.request("/health")[0] == 503)
        assert router.error() == (503, "shutting_down")
        if finishes:
            gate.set()
            assert answer.read() == b"first"
        else:
            router.process.terminate()
            with pytest.raises(http.client.IncompleteRead):
                answer.read()
    gate.set()
    assert router.process.wait(DEADLINE_S) == 0, router.log()


def test_bad_requests_get_openai_errors_and_reach_no_replica(router, one):
    assert router.error("x" * 2**20) == (413, "request_too_large")
    for head, code in [
        (b"GET / HTTP/1.1\r\nTransfer-Encoding : chunked", "invalid_http"),
        (b"GET http://127.0.0.1:0/ HTTP/1.1", "invalid_http"),
        (b"TRACE / HTTP/1.1", "method_not_allowed"),
        (b"POST /health HTTP/1.1", "method_not_allowed"),
    ]:
        with router.send_raw(head + b"\r\n\r\n") as client:
            answer = http.client.HTTPResponse(client)
            answer.begin()
            assert json.load(answer)["error"]["code"] == code
    assert not one.requests


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--port 0", "--replicas is required"),
        ("--port 0 --prefill http://127.0.0.1:1", "or --prefill and --decode"),
        ("--port 0 --prefill 127.0.0.1:1 --decode http://127.0.0.1:1", "--prefill: "),
        ("--replicas http://127.0.0.1:1", "--port is required"),
        ("--port 0 --replicas 127.0.0.1:1", "is not http://HOST:PORT"),
        ("--port 0 --replicas http://127.0.0.1:1/v1", "must end after the port"),
        ("--port 0 --replicas http://a:secret@127.0.0.1:1", "a URL has a user"),
        ("--port 0 --replicas http://[::1]:1,http://[::1]:1/", "named twice"),
        ("--port 0 --replicas http://127.0.0.1:1 --retries 16", "from 0 to 15"),
    ],
)
def test_a_wrong_command_line_is_explained(words, message):
    assert message in run("route", *words.split(), status=2).stderr


def test_the_openai_client_over_two_engines(tmp_path):
    def chat(**fields):
        create = client.chat.completions.create
        return create(model=MODEL_NAME, messages=messages, max_tokens=8, temperature=0, **fields)

    save_chat_model(tmp_path)
    flags = ("--no-store", "--threads", 1, "--kv-blocks", 128, "--api-key", "key")
    messages = [{"role": "user", "content": "Tell me of ferries. " * 10}]
    with (
        Server(tmp_path, *flags) as first,
        Server(tmp_path, *flags) as second,
        Router([first.url, second.url], *RARE_CHECKS) as router,
        openai.OpenAI(
            base_url=f"{router.url}/v1",
            api_key="key",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client,
    ):
        assert [model.id for model in client.models.list()] == [MODEL_NAME]
        assert router.request("/tokenize", {"prompt": "a"})[0] == 401
        text = chat().choices[0].message.content
        assert "".join(part.choices[0].delta.content or "" for part in chat(stream=True)) == text
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "More."}]
        warm = chat()
        assert warm.usage.prompt_tokens_details.cached_tokens >= 192
        max(first, second, key=lambda s: s.metric('http_requests_total{status="200"}')).kill()
        cold = chat()
        assert cold.usage.prompt_tokens_details.cached_tokens == 0
        assert cold.choices[0].message.content == warm.choices[0].message.content
