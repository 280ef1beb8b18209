"""A router that follows the KV events believes only what the store can load."""

import msgspec
import pytest
from checkpoints import make_prompt, save_adapter
from engines import HIT, PROMPT, greedy
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch
from vllm.lora.request import LoRARequest

import kvferry
from support import eventually

EVENTS = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


class Router:
    """Rebuilds prefixes from the events alone, as they would cross the wire."""

    def __init__(self, engine):
        self.engine = engine
        self.blocks = {}  # by hash and medium: the tokens up to its end
        self.descriptions = {}  # by hash and medium, whether or not it is still there
        self._prefixes = {None: []}
        engine.scheduler.kv_event_publisher.publish = self._receive

    def _receive(self, batch):
        for event in msgspec.msgpack.decode(
            msgspec.msgpack.encode(batch), type=KVEventBatch
        ).events:
            if isinstance(event, AllBlocksCleared):
                self.blocks = {key: ids for key, ids in self.blocks.items() if key[1] != "GPU"}
            elif isinstance(event, BlockRemoved):
                for each in event.block_hashes if event.medium != "GPU" else ():
                    del self.blocks[each, event.medium]
            else:
                self._add(event)

    def _add(self, event):
        size, parent = event.block_size, event.parent_block_hash
        if event.medium == "GPU" and event.kv_cache_spec_kind != "full_attention":
            return
        assert len(event.token_ids) == size * len(event.block_hashes)
        for index, each in enumerate(event.block_hashes):
            tokens = event.token_ids[index * size : (index + 1) * size]
            self.descriptions[each, event.medium] = (
                parent,
                tokens,
                event.extra_keys[index],
                (event.lora_id, event.lora_name, event.group_idx, event.kv_cache_spec_kind),
            )
            if event.medium != "GPU":
                assert (each, event.medium) not in self.blocks
                self._prefixes[each] = self._prefixes[parent] + tokens
                self.blocks[each, event.medium] = self._prefixes[each]
            parent = each

    def believes(self, prompt, mediums=("CPU", "STORAGE")):
        """How much of the prompt it takes the store to have, once the engine has stepped."""
        self.engine.add([0], greedy(1))
        self.engine.settle()
        held = [ids for (_, medium), ids in self.blocks.items() if medium in mediums]
        return max((len(ids) for ids in held if ids == prompt[: len(ids)]), default=0)


def test_the_stores_blocks_are_described_as_vllm_describes_its_own(
    start, store, checkpoint, folder
):
    adapter = LoRARequest("adapter", 3, save_adapter(folder / "adapter", checkpoint()))
    engine = start(checkpoint(), store, enable_lora=True, **EVENTS)
    router = Router(engine)
    engine.answer({"prompt_token_ids": PROMPT, "cache_salt": "x"}, greedy(40), lora_request=adapter)
    by_medium = {"GPU": {}, "CPU": {}}
    for (each, medium), description in router.descriptions.items():
        by_medium[medium][each] = description
    assert len(by_medium["CPU"]) == 189 // 16
    assert by_medium["CPU"] == by_medium["GPU"]


@pytest.mark.parametrize("kind", ["llama", "hybrid", "mamba"])
def test_every_advertised_block_can_be_loaded_though_the_store_evicts(
    start, start_store, checkpoint, kind
):
    store = start_store(ram="1MiB", disk_size=None)
    engine = start(checkpoint(kind), store, **EVENTS)
    router = Router(engine)
    prompts = [PROMPT[: 25 * (seed % 3)] + make_prompt(150, seed) for seed in range(2, 14)]
    for prompt in prompts:
        engine.add(prompt, greedy(1))
        engine.settle()
    assert store.stat()["evictions"]["ram"] > 0
    believed = [router.believes(prompt) for prompt in prompts]
    assert believed[-1] >= 128 > min(believed)
    consumer = start(checkpoint(kind), store, role="kv_consumer")
    cached = [consumer.answer(prompt).cached for prompt in prompts]
    # A prefix that another prompt shares is advertised for the whole chunk that holds it.
    assert all(hit >= tokens for hit, tokens in zip(cached, believed, strict=True) if tokens > 50)


def test_blocks_follow_their_chunks_to_disk_and_go_with_a_purge_or_a_restart(
    start, start_store, checkpoint
):
    store = start_store(ram="1MiB")
    engine = start(checkpoint(), store, **EVENTS)
    router = Router(engine)
    with kvferry.Client(store.socket, lookup_only=True) as client:
        for seed in range(1, 7):
            engine.add(make_prompt(150, seed), greedy(1))
            engine.settle()
            client.flush()
        eventually(lambda: router.believes(PROMPT, ["CPU"]) == 0)
        assert router.believes(PROMPT, ["STORAGE"]) == HIT

        store.stop()
        store.start()
        eventually(lambda: engine.is_connected and client.connected)
        assert router.believes(PROMPT) == 0
        assert engine.answer(PROMPT).cached == HIT  # a hit advertises what it found
        assert router.believes(PROMPT, ["CPU"]) == HIT

        client.purge(all=True)
        eventually(lambda: router.believes(PROMPT) == 0)
    assert {medium for _, medium in router.blocks} == set()
