"""A checkpoint that can be made to say given things, and clients for its server."""

import http.client
import itertools
import json
import socket

import openai
import pytest
import safetensors.torch

from serving import MODEL_NAME, Server, save_chat_model
from support import DEADLINE_S, eventually

CONTEXT_TOKENS = 65536
ENDLESS = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True}

# After any of these tokens the model says the next, and after the last one it ends.
SCRIPTS = [
    ["@count", " one", " two", " three", " four"],
    ["@euro", "â", "Ĥ", "¬", "<|start|>", "!"],  # the three bytes of €, as the vocabulary has them
    [
        "@call",
        "Looking.\n<tool",
        '_call>\n{"name": "weather", "argu',
        'ments": {"city": "Zürich", "days": 0.1}}\n</tool_',
        'call>\n<tool_call>{"name": "time"}',
        "</tool_call>",
    ],
    ["@broken", 'See <tool_call>{"name": ', "oops}</tool_call> and <tool_ca"],
]

TEMPLATE = """\
{% if tools %}Say <tool_call>{"name": ..., "arguments": ...}</tool_call>
{{ tools | tojson }}
{% endif %}
{% for message in messages %}
{% if message.content == 'raise' %}{{ raise_exception('not that') }}{% endif %}
<|start|>{{ message.role }}
{{ message.content }}
{% if 'tool_calls' in message %}calls:{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}{% endif %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}{{ cue }}"""


class Checkpoint:
    def __init__(self, folder):
        self.folder = folder
        added = [word for script in SCRIPTS for word in script if word[1:] not in ("", "|start|>")]
        self.tokenizer = save_chat_model(
            folder, added, TEMPLATE, max_position_embeddings=CONTEXT_TOKENS, num_hidden_layers=1
        )
        self._write_scripts(folder / "model.safetensors")

    def _write_scripts(self, path):
        """Gives each word a dimension of its own, which only the word that follows reads."""
        pairs = []
        for script in SCRIPTS:
            ids = self.tokenizer.convert_tokens_to_ids([*script, "<|end|>"])
            pairs += itertools.pairwise(ids)
        weights = safetensors.torch.load_file(path)
        embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        embeddings[:, : len(pairs)] = head[:, : len(pairs)] = 0
        for name, weight in weights.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight[: len(pairs)] = 0
        for dimension, (word, following) in enumerate(pairs):
            embeddings[word, dimension] = 1000
            head[following, dimension] = 5
        safetensors.torch.save_file(weights, path, {"format": "pt"})

    def serve(self, *flags):
        return Server(self.folder, "--threads", 1, "--kv-blocks", 8192, *flags)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def server(checkpoint):
    with checkpoint.serve() as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    with connect_openai(server) as client:
        yield client


def connect_openai(server, key="none"):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        timeout=DEADLINE_S,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def http_bytes(fields, path="/v1/completions"):
    body = json.dumps({"model": MODEL_NAME} | fields).encode()
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def send(server, data):
    """A socket on which `data` has been sent: bytes, or the fields of a completion."""
    connection = socket.create_connection(("127.0.0.1", server.port), DEADLINE_S)
    connection.sendall(data if isinstance(data, bytes) else http_bytes(data))
    return connection


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def exchange(server, data):
    """The status, the headers and the JSON that come back."""
    with send(server, data) as connection, response_on(connection) as response:
        return response.status, response.headers, json.loads(response.read().decode())


def events_of(response):
    *events, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def jobs(server):
    return tuple(server.metric(f'engine_jobs{{state="{s}"}}') for s in ("running", "waiting"))


def wait_for_jobs(server, running, waiting):
    eventually(lambda: jobs(server) == (running, waiting))
