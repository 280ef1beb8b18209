"""Clients that leave, wait or read slowly, and a server that is told to stop."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import time

import pytest

from api_support import (
    ENDLESS,
    events_of,
    exchange,
    http_bytes,
    response_on,
    send,
    wait_for_jobs,
)
from api_support import checkpoint as checkpoint
from support import DEADLINE_S, eventually

COUNT = {"prompt": "@count"}
COUNTED = " one two three four"


@pytest.fixture(scope="module")
def server(checkpoint):
    with checkpoint.serve("--max-num-seqs", 1, "--max-waiting", 2) as server:
        yield server


def text_of(connection):
    with connection, response_on(connection) as response:
        return json.load(response)["choices"][0]["text"]


def departures(server):
    found = re.search(r'status="499"} (\d+)', server.request("/metrics")[1])
    return int(found[1]) if found else 0


@pytest.mark.parametrize("streams", [False, True])
def test_a_disconnect_aborts_jobs_that_run_and_jobs_that_wait(server, streams):
    tokens, left = server.metric("engine_generated_tokens_total"), departures(server)
    fields = ENDLESS | {"stream": streams}
    with send(server, fields | {"n": 2}):
        wait_for_jobs(server, running=1, waiting=1)
        with send(server, fields):
            wait_for_jobs(server, running=1, waiting=2)
        wait_for_jobs(server, running=1, waiting=1)
    wait_for_jobs(server, running=0, waiting=0)
    assert server.metric("engine_generated_tokens_total") - tokens < ENDLESS["max_tokens"]
    assert (departures(server) - left, server.metric("http_requests_open")) == (2, 0)


def test_a_disconnect_while_the_body_is_read_leaves_nothing(server):
    tokens, left = server.metric("engine_generated_tokens_total"), departures(server)
    for _ in range(2):
        send(server, ENDLESS | {"user": "u" * 2**21}).close()
    eventually(lambda: departures(server) == left + 2)
    eventually(lambda: exchange(server, COUNT | {"user": "u" * 2**21})[0] == 200)
    wait_for_jobs(server, running=0, waiting=0)
    assert server.metric("engine_generated_tokens_total") - tokens < ENDLESS["max_tokens"]


def test_a_stop_string_ends_the_job_too(server):
    tokens = server.metric("engine_generated_tokens_total")
    assert text_of(send(server, ENDLESS | COUNT | {"stop": " two"})) == " one"
    wait_for_jobs(server, running=0, waiting=0)
    assert server.metric("engine_generated_tokens_total") - tokens < ENDLESS["max_tokens"]


def test_a_full_queue_says_when_to_come_back(server):
    with send(server, ENDLESS):
        wait_for_jobs(server, running=1, waiting=0)
        first = send(server, COUNT)
        wait_for_jobs(server, running=1, waiting=1)
        assert exchange(server, COUNT | {"n": 2})[0] == 429
        second = send(server, COUNT)
        wait_for_jobs(server, running=1, waiting=2)
        status, headers, answer = exchange(server, COUNT | {"stream": True})
        assert (status, headers["Retry-After"], answer["error"]["code"]) == (429, "1", "queue_full")
        assert server.request("/tokenize", COUNT)[0] == 200
    assert text_of(first) == text_of(second) == COUNTED
    wait_for_jobs(server, running=0, waiting=0)
    assert len(exchange(server, COUNT | {"n": 5})[2]["choices"]) == 5


def test_one_connection_takes_requests_in_a_row(server):
    last = http_bytes(COUNT | {"stream": True}).replace(b"1.1", b"1.0\r\nConnection: keep-alive")
    data = http_bytes(COUNT | {"stream": True}) + b"HEAD /health HTTP/1.1\r\n\r\n"
    with send(server, data + http_bytes(COUNT) + last) as peer, peer.makefile("rb") as file:
        _, stream, health, whole, old = re.split(rb"HTTP/1\.\d 200 OK", file.read())
    assert stream.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")
    assert health.endswith(b"\r\n\r\n")
    assert COUNTED.encode() in whole
    assert old.endswith(b"[DONE]\n\n")
    assert b"Content-Length" not in old


def test_a_slow_reader_stalls_nobody_and_gets_every_byte_of_a_drain(checkpoint):
    choices, tokens = 100, 100  # some 7 MB of chunks, which is more than the kernel takes
    fields = ENDLESS | {"stream": True, "logprobs": 20, "n": choices, "max_tokens": tokens}
    with checkpoint.serve() as server, send(server, fields) as slow:
        eventually(lambda: server.metric("engine_generated_tokens_total") == choices * tokens)
        assert text_of(send(server, COUNT)) == COUNTED
        server.process.terminate()
        eventually(lambda: server.request("/health")[0] == 503)
        with response_on(slow) as response:
            events = events_of(response)
        assert server.process.wait(DEADLINE_S) == 0
    counts = [0] * choices
    for (choice,) in (event["choices"] for event in events):
        counts[choice["index"]] += len(choice["logprobs"]["tokens"])
        assert (choice["finish_reason"] is None) == (counts[choice["index"]] < tokens)
    assert counts == [tokens] * choices
    assert len(events) < choices * tokens


def test_a_drain_refuses_new_requests_and_finishes_the_others(checkpoint):
    with checkpoint.serve("--max-num-seqs", 1) as server, send(server, b""):
        with send(server, ENDLESS):
            wait_for_jobs(server, running=1, waiting=0)
            queued = send(server, COUNT)
            wait_for_jobs(server, running=1, waiting=1)
            server.process.send_signal(signal.SIGINT)
            eventually(lambda: server.request("/health")[0] == 503)
            status, headers, answer = exchange(server, COUNT)
            assert (status, answer["error"]["code"]) == (503, "shutting_down")
            assert headers["Connection"] == "close"
        assert text_of(queued) == COUNTED
        assert server.process.wait(DEADLINE_S) == 0
        assert "aborting" not in server.log()


@pytest.mark.parametrize(("timeout_ms", "cause"), [(1, "timeout-ms"), (10**6, "second signal")])
def test_a_drain_that_is_cut_short_tells_the_clients(checkpoint, timeout_ms, cause):
    with (
        checkpoint.serve("--drain-timeout-ms", timeout_ms) as server,
        send(server, ENDLESS) as whole,
        send(server, ENDLESS | {"stream": True}) as stream,
    ):
        wait_for_jobs(server, running=2, waiting=0)
        server.process.terminate()
        eventually(lambda: "draining" in server.log())
        if cause == "second signal":
            server.process.terminate()
        with response_on(whole) as response:
            assert (response.status, json.load(response)["error"]["code"]) == (503, "shutting_down")
        with response_on(stream) as response:
            assert events_of(response)[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(DEADLINE_S) == 0
        assert cause in server.log()


def test_running_out_of_descriptors_pauses_the_listener(server):
    pid = server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir(f"/proc/{pid}/fd")))
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (highest + 1, limits[1]))
        stack.callback(resource.prlimit, pid, resource.RLIMIT_NOFILE, limits)
        for _ in range(highest):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        late = send(server, COUNT)
        eventually(lambda: server.log().count("cannot accept") >= 2)
    assert text_of(late) == COUNTED
    # It tries five times a second, however slow the machine is.
    assert server.log().count("cannot accept") <= 2 + 5 * (time.monotonic() - started)
