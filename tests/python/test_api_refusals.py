"""Bad requests, limits and the key. tests/unit/api_fields.c goes through the plain fields."""

import json

import openai
import pytest

from api_support import CONTEXT_TOKENS, connect_openai, exchange, http_bytes, response_on, send
from api_support import checkpoint as checkpoint
from serving import MODEL_NAME

# The client warns of every use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MAX_BODY_BYTES = 2**20
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def server(checkpoint):
    with checkpoint.serve("--max-body-size", MAX_BODY_BYTES) as server:
        yield server


def refusal(server, data):
    status, headers, answer = exchange(server, data)
    assert headers["Content-Type"] == "application/json"
    assert list(answer["error"]) == ["message", "type", "param", "code"]
    return status, answer["error"]


def saying(**message):
    return {"messages": [*HELLO, message]}


@pytest.mark.parametrize(
    ("path", "fields", "param", "code"),
    [
        (TEXT, {"prompt": ""}, "prompt", "invalid_value"),
        (TEXT, {"prompt": "a" * CONTEXT_TOKENS}, "prompt", "context_length_exceeded"),
        (TEXT, {"prompt": [10**6], "stream": True}, "prompt", "invalid_value"),
        (TEXT, {"prompt": ["a"] * 1025}, "prompt", "invalid_value"),
        (TEXT, {"prompt": "a", "stop": ["b"] * 65}, "stop", "invalid_value"),
        (TEXT, {"prompt": "a", "stop": "b" * 1025}, "stop", "invalid_value"),
        (TEXT, {"prompt": "a", "messages": HELLO}, "messages", "unknown_parameter"),
        (TEXT, {"prompt": "a", "metadata": [[]] * 100000}, None, "invalid_json"),
        (TEXT, {"prompt": "\ud800"}, None, "invalid_json"),
        (TEXT, {"prompt": "a", "é" * 200: 1}, "é" * 63 + "\ufffd", "unknown_parameter"),
        (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 20}, "stream", "invalid_value"),
        (CHAT, {"messages": None}, "messages", "missing_required_parameter"),
        (CHAT, {"messages": []}, "messages", "invalid_value"),
        (CHAT, {"messages": ["hi"]}, "messages[0]", "invalid_type"),
        (CHAT, saying(role="usr", content="a"), "messages[1].role", "invalid_value"),
        (CHAT, saying(role="user"), "messages[1].content", "missing_required_parameter"),
        (CHAT, saying(role="user", content="raise"), "messages", "invalid_value"),
        (
            CHAT,
            saying(role="user", content=[{"type": "image_url", "image_url": {"url": "data:,"}}]),
            "messages[1].content[0].type",
            "unsupported_parameter",
        ),
        (
            CHAT,
            saying(role="assistant", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
            "messages[1].tool_calls[0].function.arguments",
            "invalid_value",
        ),
        (
            CHAT,
            {"max_completion_tokens": CONTEXT_TOKENS},
            "max_completion_tokens",
            "context_length_exceeded",
        ),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "invalid_value"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type", "unsupported_parameter"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "strict": True}}]},
            "tools[0].function.strict",
            "unsupported_parameter",
        ),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "unsupported_parameter"),
        (CHAT, {"tools": [TOOL], "tool_choice": TOOL}, "tool_choice", "unsupported_parameter"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "invalid_value"),
        ("/tokenize", {"prompt": [1]}, "prompt", "invalid_type"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "invalid_value"),
    ],
)
def test_a_wrong_field_is_named(server, path, fields, param, code):
    usual = {"messages": HELLO} if path == CHAT else {}
    status, error = refusal(server, http_bytes(usual | fields, path))
    assert (status, error["param"], error["code"]) == (400, param, code)
    assert error["type"] == "invalid_request_error"
    assert (param or "JSON") in error["message"]


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (http_bytes({"prompt": "a", "model": "big"}), 404, "'big'"),
        (http_bytes({"prompt": "ab"}).replace(b"ab", b"a\xff"), 400, "not UTF-8"),
        (http_bytes({"prompt": "ab"}).replace(b"}", b","), 400, "at byte"),
        (b"POST /v1/completions HTTP/1.1\r\n\r\n", 400, "empty"),
        (b"GET /v1/%ff%0a HTTP/1.1\r\n\r\n", 404, "no route '/v1/\ufffd\n'"),
        (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405, "only POST"),
        (b"DELETE /v1/models/tiny HTTP/1.1\r\n\r\n", 405, "only GET"),
        (b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n", 404, "no route"),
        (b"hello there, server\r\n\r\n", 400, "malformed"),
        (b"GET /health HTTP/1.1\r\nLong: " + b"a" * 20000 + b"\r\n\r\n", 400, "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_gets_json_too(server, data, status, words):
    got, error = refusal(server, data)
    assert got == status
    assert words in error["message"]


def body_of(size_bytes):
    return json.dumps({"prompt": "@count"}).encode().ljust(size_bytes)


def head(*lines):
    return "\r\n".join([f"POST {TEXT} HTTP/1.1", *lines, "", ""]).encode()


def test_a_body_past_the_limit_is_refused_however_it_comes(server):
    just_over = f"Content-Length: {MAX_BODY_BYTES + 1}"
    far_over = body_of(24 * MAX_BODY_BYTES)  # more than the kernel's buffers take
    for data in (
        head(just_over),
        head(just_over, "Expect: 100-continue"),
        head(f"Content-Length: {len(far_over)}") + far_over,
        head("Transfer-Encoding: chunked") + b"%x\r\n" % len(far_over) + far_over,
    ):
        status, error = refusal(server, data)
        assert (status, error["code"]) == (413, "request_too_large")
        assert "--max-body-size" in error["message"]
    assert server.metric('http_requests_total{status="413"}') == 4


def test_a_body_at_the_limit_is_asked_for_and_taken(server):
    with send(server, head(f"Content-Length: {MAX_BODY_BYTES}", "Expect: 100-continue")) as peer:
        assert peer.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        peer.sendall(body_of(MAX_BODY_BYTES))
        with response_on(peer) as response:
            assert json.load(response)["choices"][0]["text"] == " one two three four"


def test_a_key_guards_all_but_health_and_metrics(checkpoint):
    with checkpoint.serve("--api-key", "sesame", "--served-model-name", "org/tiny") as server:
        for key in ("sesam", "sesame!", "Sesame"):
            with connect_openai(server, key) as api, pytest.raises(openai.AuthenticationError):
                api.models.list()
        for path in (TEXT, CHAT, "/tokenize", "/detokenize", "/v1/models/x", "/health/", "/other"):
            assert server.request(path, {})[0] == 401
        assert server.request("/health")[0] == server.request("/metrics")[0] == 200
        with connect_openai(server, "sesame") as api:
            assert api.models.retrieve("org/tiny").id == "org/tiny"
            assert api.completions.create(model="org/tiny", prompt="@euro").choices[0].text == "€!"
        assert "sesam" not in server.log()


def test_tools_that_the_template_would_drop_are_refused(checkpoint, tmp_path):
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}@count")
    with checkpoint.serve("--chat-template", tmp_path / "plain.jinja") as server:
        status, error = refusal(server, http_bytes({"messages": HELLO, "tools": [TOOL]}, CHAT))
        assert (status, error["param"]) == (400, "tools")
        assert server.request(CHAT, {"messages": HELLO, "tools": []})[0] == 200


def test_without_a_tokenizer_only_ids_come_and_go(checkpoint):
    with checkpoint.serve("--no-tokenizer") as server, connect_openai(server) as api:
        prompt, *expected = checkpoint.tokenizer.encode("@count one two")
        choice = server.complete([prompt], max_tokens=2)["choices"][0]
        assert (choice["text"], choice["token_ids"]) == ("", expected)
        assert (
            len(list(api.completions.create(model=MODEL_NAME, prompt=[prompt], stream=True))) == 5
        )
        for path, fields in [
            (TEXT, {"prompt": "a"}),
            (TEXT, {"prompt": [1], "echo": True}),
            (CHAT, {"messages": HELLO}),
            ("/detokenize", {"tokens": [1]}),
        ]:
            status, error = refusal(server, http_bytes(fields, path))
            assert status == 400
            assert "needs a tokenizer" in error["message"]
