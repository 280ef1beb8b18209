"""What a purge of the store takes from an engine that is serving, and what it leaves."""

from models import make_ids
from serving import Server, assert_same, settle, sources

BLOCKS = 48
PROMPT = make_ids(37 * 16 + 1)[0].tolist()


def test_purged_kv_stays_on_the_device_until_its_blocks_are_reused(checkpoint, store, client):
    flags = ["--no-tokenizer", "--kv-blocks", BLOCKS, "--store", store.socket]
    with Server(checkpoint, *flags) as server:

        def answer_and_purge():
            answer = server.complete(PROMPT, max_tokens=1, cache_salt="secret")
            settle(server)
            return answer, client.purge(salt="secret")

        cold, chunks = answer_and_purge()
        repeated, chunks_stored_again = answer_and_purge()
        assert sources(repeated) == (len(PROMPT) - 1, 0, 0)
        assert chunks_stored_again == chunks > 0

        # The blocks that this takes over must not be saved on their way out.
        server.complete(make_ids(BLOCKS * 16 - 1, seed=2)[0].tolist(), max_tokens=1)
        settle(server)
        computed, _ = answer_and_purge()
    assert sources(computed) == (0, 0, 0)
    assert_same(computed, cold, "cpu")
