"""A real `kvferry serve`, and small seeded checkpoints for it."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
import urllib.error
import urllib.request

import pytest
import tokenizers
import torch
import transformers

import kvferry
from models import make_ids, make_model
from support import DEADLINE_S, Store, eventually, run

MODEL_NAME = "tiny"
CONTEXT_TOKENS = 2048
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_model(folder, kind="llama", dtype=torch.float32, shard_size="1GB", **changes):
    """Saves a model whose norms and biases are random too, and returns it."""
    model = make_model(kind, dtype=dtype, **{"max_position_embeddings": CONTEXT_TOKENS} | changes)
    with torch.no_grad():
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector.add_(0.2 * torch.randn_like(vector))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def save_chat_model(folder, added_tokens=(), chat_template=CHAT_TEMPLATE, **changes):
    """A model with a token for each byte, then <|start|>, <|end|> (its EOS) and `added_tokens`.

    Returns its tokenizer.
    """
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    core.add_tokens(list(added_tokens))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    save_model(folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **changes)
    return tokenizer


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_prompt(token_count, seed=1):
    return make_ids(token_count, seed=seed)[0].tolist()


def ids_of(answer):
    return answer["choices"][0]["token_ids"]


def logprobs_of(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def cached(answer, tier="cached"):
    """The prompt's tokens that came from that tier, or from any."""
    return answer["usage"]["prompt_tokens_details"][f"{tier}_tokens"]


def sources(answer):
    tiers = tuple(cached(answer, tier) for tier in ("device", "ram", "disk"))
    assert cached(answer) == sum(tiers)
    return tiers


def failures(server, operation):
    return server.metric(f'engine_store_failures_total{{operation="{operation}"}}')


def settle(server):
    """Waits until what the engine has computed is in the store."""
    eventually(lambda: server.metric('engine_kv_blocks{state="used"}') == 0)


def assert_alike(answer, expected, tolerance=1e-3):
    assert ids_of(answer) == ids_of(expected)
    assert logprobs_of(answer) == pytest.approx(logprobs_of(expected), abs=tolerance, rel=0)


def assert_same(answer, cold, device):
    """The CPU's arithmetic is the same in any batch, so there a bit of KV would show."""
    assert_alike(answer, cold, 0 if str(device) == "cpu" else 1e-3)


@contextlib.contextmanager
def running_store(folder, ram="160MiB", disk_size=None, flags=()):
    """By default it has no disk."""
    store = Store(folder, ram, disk_size, flags)
    store.start()
    try:
        yield store
    finally:
        store.stop()


def serve_command(model, *flags):
    """Flags that are not given keep a test's server small, and on the CPU."""
    flags = [str(flag) for flag in flags]
    defaults = {"--port": "0", "--device": "cpu", "--served-model-name": MODEL_NAME}
    if not {"--store", "--no-store"} & set(flags):
        defaults["--ram"] = "64MiB"
    for flag, value in defaults.items():
        flags += [] if flag in flags else [flag, value]
    return [kvferry.command_path(), "serve", "--model", str(model), *flags]


def refusal(model, *flags, status=1):
    """The last line of a server that does not start."""
    return run(*serve_command(model, *flags)[1:], status=status).stderr.splitlines()[-1]


class Server:
    """Serves from when it is made. As a context, it must stop well at the end, unless killed."""

    def __init__(self, model, *flags):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed with the context
        self.process = subprocess.Popen(serve_command(model, *flags), stderr=self._log)
        try:
            eventually(self._find_port)
        except BaseException:
            self.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"

    def _find_port(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"serving .* on http://\S+:(\d+)\s", self.log())
        self.port = found and int(found[1])
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._log:
            if self.process.returncode is None:
                self.stop()

    def log(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def stop(self):
        self.process.terminate()
        try:
            assert self.process.wait(DEADLINE_S) == 0, self.log()
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, DEADLINE_S))

    def request(self, path, body=None):
        """The status and the text of the answer. With a body it is a POST."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=DEADLINE_S) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def complete(self, prompt, **fields):
        """A greedy completion, with its token ids and log-probabilities."""
        defaults = {"model": MODEL_NAME, "temperature": 0, "logprobs": 0, "return_token_ids": True}
        status, text = self.request("/v1/completions", defaults | {"prompt": prompt} | fields)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name):
        """`name` has its labels, and no "kvferry_" in front."""
        _, text = self.request("/metrics")
        return float(re.search(rf"^kvferry_{re.escape(name)} (\S+)$", text, re.MULTILINE)[1])
