"""`kvferry bench serve`: the shape of its load, and its sums."""

import json
import re
import subprocess
import threading
import time
from contextlib import closing

import pytest

import kvferry
from mock_completions import HOLD_S, MODEL, Completions, tokens_of
from serving import Server, save_chat_model
from support import DEADLINE_S

SMALL = "--context-tokens 40 --input-tokens 7 --output-tokens 3"
GROUPS = ["all_turns", "first_turns", "later_turns"]


def run(line, status=0, **environment):
    done = subprocess.run(
        [kvferry.command_path(), "bench", "serve", *line.split()],
        env=environment,
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert done.returncode == status, done.stderr
    assert "Sanitizer" not in done.stderr
    return done


def measure(server, line, status=0):
    return json.loads(run(f"--url {server.url} --json {line}", status).stdout)


@pytest.fixture
def mock():
    with closing(Completions()) as server:
        yield server


@pytest.mark.parametrize("kind", ["", "--token-ids"])
def test_conversations_rotate_and_each_turn_extends_the_last(mock, kind):
    measure(mock, f"{SMALL} --conversations 4 --turns 3 --concurrency 1 {kind}")
    prompts = mock.prompts
    assert len(prompts) == 12
    assert [len(tokens_of(prompt)) for prompt in prompts[:4]] == [40] * 4
    assert len({str(tokens_of(prompt)[:8]) for prompt in prompts[:4]}) == 4
    for earlier, answer, later in zip(prompts, mock.answers, prompts[4:], strict=False):
        history = earlier + answer
        assert later[: len(history)] == history
        assert len(tokens_of(later[len(history) :])) == 7
    settings = {"model": MODEL, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    settings |= {"stream": True, "stream_options": {"include_usage": True}}
    settings |= {"return_token_ids": True} if kind else {}
    assert mock.requests == [settings | {"prompt": prompt} for prompt in prompts]


def test_each_document_is_asked_different_questions(mock):
    line = f"{SMALL} --documents 2 --questions 3 --concurrency 1 --token-ids --vocabulary-size 50"
    report = measure(mock, line)
    assert [prompt[:40] for prompt in mock.prompts] == [p[:40] for p in mock.prompts[:2]] * 3
    assert mock.prompts[0][:40] != mock.prompts[1][:40]
    assert len({tuple(prompt[40:]) for prompt in mock.prompts}) == 6
    assert all(len(prompt) == 47 and max(prompt) < 50 for prompt in mock.prompts)
    assert (report["workload"]["documents"], report["workload"]["questions"]) == (2, 3)


def test_the_defaults_keep_eight_long_prompts_in_flight(mock):
    together, lock = threading.Barrier(8, timeout=HOLD_S), threading.Lock()
    answered, in_flight = [], []

    def wait_for_the_others(place):
        if place == 0:
            with lock:
                in_flight.append(len(mock.requests) - len(answered))
            together.wait()
            answered.append(place)

    mock.before_event = wait_for_the_others
    report = measure(mock, "--turns 1")
    assert max(in_flight) == 8
    assert [len(tokens_of(prompt)) for prompt in mock.prompts] == [8000] * 32
    assert report["all_turns"]["output_tokens"] == 32 * 50
    assert report["all_turns"]["cached_share"] < 0.001
    assert report["later_turns"]["completed"] == 0
    assert report["later_turns"]["first_token_median_ms"] is None


def test_a_run_has_new_prompts_unless_it_is_given_a_seed(mock):
    line = f"{SMALL} --conversations 1 --turns 1"
    seed = measure(mock, line)["workload"]["seed"]
    measure(mock, line)
    measure(mock, f"{line} --seed {seed}")
    assert mock.prompts[0] == mock.prompts[2] != mock.prompts[1]


def test_the_figures_add_up_what_the_server_said(mock):
    report = measure(mock, f"{SMALL} --conversations 2 --turns 3 --concurrency 1")
    for group, usages in zip(GROUPS, [mock.usages, mock.usages[:2], mock.usages[2:]], strict=True):
        figures = report[group]
        prompt = sum(usage["prompt_tokens"] for usage in usages)
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        output, seconds = 3 * len(usages), figures["duration_s"]
        expected = {"completed": len(usages), "failed": 0, "cached_share": cached / prompt}
        expected |= {"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": output}
        expected["output_tokens_per_s"] = output / seconds
        expected["total_tokens_per_s"] = (prompt + output) / seconds
        assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert report["later_turns"]["cached_share"] > 0.5


def test_an_empty_event_is_not_the_first_token(mock):
    """Only bounds that hold however slow the machine is."""
    mock.before_event = lambda place: time.sleep(0.05 if place in (1, 3) else 0)
    figures = measure(mock, f"{SMALL} --conversations 1 --turns 1")["all_turns"]
    first, gap = figures["first_token_median_ms"], figures["between_tokens_median_ms"]
    assert figures["first_token_p99_ms"] == first >= 50
    # The median of two gaps is their mean.
    assert 99.99 <= first + 2 * gap <= figures["duration_s"] * 1000 + 0.01
    assert gap <= figures["between_tokens_p99_ms"] <= 2 * gap


@pytest.mark.parametrize(
    ("omitted", "note", "prompt_tokens"),
    [("prompt_tokens_details", "cached_tokens.", 40), ("usage", "counts are unknown.", None)],
)
def test_what_the_server_does_not_report_is_not_made_up(mock, omitted, note, prompt_tokens):
    mock.omitted = {omitted}
    line = f"{SMALL} --conversations 1 --turns 1"
    figures = measure(mock, line)["all_turns"]
    assert (figures["cached_share"], figures["prompt_tokens"]) == (None, prompt_tokens)
    table = run(f"--url {mock.url} {line}").stdout
    assert re.search(r"^requests completed +1 +1 +0$", table, re.MULTILINE)
    assert re.search(r"^cached share +- +- +-$", table, re.MULTILINE)
    assert table.endswith(f"{note}\n")


@pytest.mark.parametrize(
    ("code", "body", "message"),
    [
        (400, b'{"error": {"message": "too\\nlong"}}', "HTTP 400: too\\x0along"),
        (502, b"<b>\xff gateway", "HTTP 502: <b>? gateway"),
        (200, b'data: {"error": {"message": "oom"}}\n\n', "the stream reports an error: oom"),
        (200, b"data: {oops\n\n", "an event is not a JSON object: {oops"),
        (200, b'data: {"choices": [{"text": "a"}]}\n\ndata: [DONE]\n\n', "the reply ended before"),
    ],
    ids=["refused", "not UTF-8", "error event", "not JSON", "unfinished"],
)
def test_a_failure_is_shown_and_ends_only_its_conversation(mock, code, body, message):
    mock.faults[2] = lambda http: http.reply(code, body)
    line = f"--url {mock.url} --json {SMALL} --conversations 2 --turns 3 --concurrency 1"
    done = run(line, status=1)
    report = json.loads(done.stdout)
    counts = [(report[group]["completed"], report[group]["failed"]) for group in GROUPS]
    assert counts == [(4, 1), (2, 0), (2, 1)]
    assert [key.startswith(message) for key in report["failures"]] == [True]
    assert f"1 failed: {message}" in done.stderr
    assert "1 of 6 requests failed, and 1 that would have followed" in done.stderr


def test_a_silent_or_absent_server_ends_the_run(mock):
    mock.faults[0] = lambda _: mock.closed.wait(HOLD_S)
    line = f"{SMALL} --conversations 1 --timeout 1"
    assert measure(mock, line, 1)["failures"] == {"no whole answer within the --timeout of 1 s": 1}
    mock.close()
    assert f"cannot get {mock.url}/v1/models: " in run(f"--url {mock.url}", 1).stderr
    assert measure(mock, f"{SMALL} --model m", 1)["all_turns"]["failed"] == 32


def test_token_ids_need_a_server_that_returns_them(mock):
    mock.omitted = {"token_ids"}
    [message] = measure(mock, f"{SMALL} --conversations 2 --token-ids", 1)["failures"]
    assert "leave out --token-ids" in message


def test_the_key_and_the_model_are_sent(mock):
    mock.api_key = "secret"
    line = f"--url {mock.url}/v1/ {SMALL} --conversations 1 --turns 1"
    assert "HTTP 401: wrong key" in run(line, 1, KVFERRY_API_KEY="secret").stderr
    run(f"{line} --api-key secret --model other --allow-eos")
    run(line, KVFERRY_BENCH_API_KEY="secret")
    sent = [(request["model"], "ignore_eos" in request) for request in mock.requests]
    assert sent == [("other", False), (MODEL, True)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name the server"),
        ("--url file:///", "--url must start with http://"),
        ("--url http://", "and a host"),
        ("--url {url} --turns 0", "--turns must be from 1"),
        ("--url {url} --concurrency 5000", "--concurrency must be from 1 to 1000"),
        ("--url {url} --documents 2 --turns 2", "do not go with"),
        ("--url {url} --documents 9999999 --context-tokens 9999999", "do not fit in memory"),
        ("--url {url} --api-key a\x01b", "--api-key is too long, or has a control character"),
    ],
)
def test_a_wrong_command_line_names_the_cause(mock, line, cause):
    assert cause in run(line.format(url=mock.url), 2).stderr
    assert mock.requests == []


def test_our_own_server_reuses_all_but_the_new_tokens(tmp_path):
    save_chat_model(tmp_path)
    sizes = "--context-tokens 256 --input-tokens 16 --output-tokens 32 --concurrency 2 --seed 1"
    line = f"{sizes} --conversations 3 --turns 2 --token-ids --vocabulary-size 256"
    with Server(tmp_path) as server:
        ids = measure(server, line)
        text = measure(server, f"{sizes} --documents 2 --questions 2")
        [refusal] = measure(server, "--conversations 1", 1)["failures"]
    assert (ids["first_turns"]["prompt_tokens"], ids["first_turns"]["cached_tokens"]) == (768, 0)
    assert ids["later_turns"]["prompt_tokens"] == 3 * (256 + 32 + 16)
    assert ids["later_turns"]["cached_tokens"] > 3 * 256  # so some of each answer too
    assert ids["all_turns"]["output_tokens"] == 6 * 32
    assert text["first_turns"]["cached_share"] < 0.1 < 0.8 < text["later_turns"]["cached_share"]
    assert refusal.startswith("HTTP 400: ")
    assert "2048" in refusal
