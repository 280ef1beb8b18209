"""What a purge of the store takes from an engine that is serving, and what it leaves."""

from models import make_ids
from serving import Server, assert_same, settle, sources

PROMPT = make_ids(37 * 16 + 1)[0].tolist()


def test_purged_kv_comes_back_from_no_block_of_the_device(checkpoint, store, client):
    flags = ["--no-tokenizer", "--kv-blocks", 160, "--store", store.socket, "--always-load"]
    with Server(checkpoint, *flags) as server:

        def ask(salt):
            answer = server.complete(PROMPT, max_tokens=1, cache_salt=salt)
            settle(server)
            return answer

        cold = ask("secret")
        ask("spared")
        assert sources(ask("secret")) == (len(PROMPT) - 1, 0, 0)
        assert client.purge_mark == 0
        assert client.purge(salt="secret") > 0
        assert client.purge_mark > 0

        computed = ask("secret")
        assert sources(computed) == (0, 0, 0)
        assert_same(computed, cold, "cpu")
        assert sources(ask("spared")) == (0, len(PROMPT) - 1, 0)
        assert sources(ask("secret")) == (len(PROMPT) - 1, 0, 0)
