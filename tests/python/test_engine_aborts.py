"""A client that leaves gives back what its request held, on the device and in the store."""

import contextlib
import json

from handoffs import is_idle
from models import make_ids
from serving import Server, assert_same, save_model, settle
from support import eventually

ENDLESS_TOKENS = 20_000  # more than there is time to generate
SHORT = make_ids(40, seed=2)[0].tolist()
LONGER_THAN_THE_POOL = make_ids(1000)[0].tolist()


@contextlib.contextmanager
def asking(server, prompt, **fields):
    """The client leaves when the block ends."""
    body = {"prompt": prompt, "max_tokens": ENDLESS_TOKENS, "ignore_eos": True} | fields
    with server.connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        yield


def jobs(server):
    return [server.metric(f'engine_jobs{{state="{state}"}}') for state in ("running", "waiting")]


def await_nothing_left(server, store):
    eventually(lambda: jobs(server) == [0, 0])
    settle(server)
    eventually(lambda: is_idle(store))


def test_an_abort_leaves_no_block_and_no_pin(folder, store):
    save_model(folder / "model", max_position_embeddings=2 * ENDLESS_TOKENS)
    flags = ["--no-tokenizer", "--kv-blocks", 32, "--max-num-seqs", 2, "--store", store.socket]
    with Server(folder / "model", *flags) as server:
        cold = server.complete(SHORT)

        with asking(server, SHORT, n=3):  # the third answer is queued
            eventually(lambda: server.metric("engine_preemptions_total") > 0)
        await_nothing_left(server, store)

        streamed = server.metric("engine_streamed_tokens_total")
        with asking(server, LONGER_THAN_THE_POOL):
            eventually(lambda: server.metric("engine_streamed_tokens_total") > streamed)
            eventually(lambda: store.stat()["pins"] > 0)
        await_nothing_left(server, store)

        assert server.metric("engine_generated_tokens_total") < ENDLESS_TOKENS
        assert_same(server.complete(SHORT), cold, "cpu")
