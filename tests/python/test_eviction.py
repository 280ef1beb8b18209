"""What the store keeps: `kvferry replay`, the live store beside it, quotas and the disk's wear."""

import itertools
import json
import random
from collections import OrderedDict
from xml.etree import ElementTree

import pytest
import torch

import kvferry
from support import run
from traffic import KINDS, LONGEST, chats, just_once, loyal


def write_trace(folder, requests):
    lines = [json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}) for ids in requests]
    (folder / "trace").write_text("\n".join(lines) + "\n")
    return folder / "trace"


def replay(path, capacity):
    done = run("replay", path, "--capacity-blocks", capacity, "--json")
    return json.loads(done.stdout)["token_hit_rate"]


class Live:
    """A block is a chunk of one token, which takes one page."""

    def __init__(self, client):
        self.client = client
        self.space = kvferry.Namespace(
            fingerprint=b"1" * 32,
            config={},
            dtype="float32",
            layers=[kvferry.LayerSpec(1, 8)],
            chunk_tokens=1,
        )
        self.pages = kvferry.Pages(
            client, self.space, [[torch.zeros(1, LONGEST, 1, 1) for _ in "kv"]]
        )

    def held(self, ids, **origin):
        return self.client.lookup(kvferry.Prompt(self.space, ids, **origin)).tokens

    def serve(self, ids, **origin):
        prompt = kvferry.Prompt(self.space, ids, **origin)
        hit = self.client.lookup(prompt).tokens
        if hit:
            self.pages.load(prompt, [0], end_token=hit).wait()
        if hit < len(ids):
            self.pages.store(prompt, [0], first_token=hit).wait()
        return hit


def embed(folder, blocks, **flags):
    return kvferry.Client(folder / "store.sock", embed=True, ram=(blocks + 1) * 4096, **flags)


def test_lru_and_the_optimum_are_as_plain_models_have_them(folder):
    requests, capacity = list(chats(400, loyal)), 150
    recent, foreseen, hits = OrderedDict(), set(), {"lru": 0, "optimal": 0}
    for now, ids in enumerate(requests):
        hits["lru"] += sum(block in recent for block in ids)
        hits["optimal"] += sum(block in foreseen for block in ids)
        for block in reversed(ids):
            recent[block] = recent.pop(block, None)
        while len(recent) > capacity:
            recent.popitem(last=False)
        foreseen |= set(ids)
        future = dict.fromkeys(itertools.chain(*requests[now + 1 :]))
        foreseen = set([block for block in future if block in foreseen][:capacity])
    rates = replay(write_trace(folder, requests), capacity)
    for name, count in hits.items():
        assert rates[name] == pytest.approx(count / sum(map(len, requests)), abs=1e-6)


@pytest.mark.parametrize("goes_on", [loyal, just_once])
def test_the_default_learns_what_comes_back(goes_on, folder):
    rates = replay(write_trace(folder, chats(8000, goes_on)), 500)
    assert rates["lru"] + 0.1 <= rates["default"] < rates["optimal"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_is_nowhere_half_a_point_under_lru(kind, folder):
    curve = json.loads(run("replay", write_trace(folder, KINDS[kind]()), "--json").stdout)["curve"]
    rates = [point["token_hit_rate"] for point in curve]
    assert min(rate["default"] - rate["lru"] for rate in rates) >= -0.005


@pytest.mark.parametrize(
    ("name", "flag", "margin"), [("lru", "lru", 1e-6), ("default", "learned", 0.01)]
)
def test_the_live_store_hits_as_the_replay_does(name, flag, margin, folder):
    requests = list(chats(4000, loyal))
    with embed(folder, 500, eviction=flag) as client:
        rate = sum(map(Live(client).serve, requests)) / sum(map(len, requests))
    assert rate == pytest.approx(replay(write_trace(folder, requests), 500)[name], abs=margin)


def test_a_sweep_is_drawn_and_ends_where_everything_fits(folder):
    path = write_trace(folder, chats(300, loyal))
    curve = json.loads(run("replay", path, "--json").stdout)["curve"]
    assert curve[1] == {"capacity_blocks": 250, "token_hit_rate": replay(path, 250)}
    assert len(set(curve[-1]["token_hit_rate"].values())) == 1
    shown = run("replay", path, "--token-size", "128KiB", "--svg", folder / "curve.svg").stdout
    assert "15.6 GiB" in shown
    assert shown.count("%") == 3 * len(curve)
    lines = ElementTree.parse(folder / "curve.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [len(curve)] * 3


def test_how_a_trace_was_saved_changes_nothing(folder):
    path = write_trace(folder, chats(300, loyal))
    plain = replay(path, 200)
    text = path.read_text().replace("{", '{"note": "é", ').replace("\n", "\r\n \r\n").rstrip()
    path.write_bytes(text.encode("utf-8-sig"))
    assert replay(path, 200) == plain


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"input_length": 512', "not a JSON object"),
        ('{"hash_ids": [1]}', "input_length"),
        ('{"input_length": 512}', "hash_ids"),
        ('{"input_length": 512, "hash_ids": ["a"]}', "hash_ids[0]"),
        ('{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--block-tokens"),
    ],
)
def test_a_bad_line_is_named(line, words, folder):
    (folder / "trace").write_text('{"input_length": 3, "hash_ids": [1]}\n\n' + line)
    done = run("replay", folder / "trace", status=2)
    assert done.stdout == ""
    assert "line 3: " in done.stderr
    assert words in done.stderr


def test_a_tenant_over_its_quota_gives_way_and_may_use_idle_room(folder):
    prompts = [list(range(start, start + 10)) for start in range(0, 1000, 10)]
    with embed(folder, 300, quota="noisy=20%") as client:
        live = Live(client)
        for ids in prompts[:10]:
            live.serve(ids, tenant="quiet")
        for ids in prompts:
            live.serve(ids, tenant="noisy")
        assert sum(live.held(ids, tenant="quiet") for ids in prompts) == 100
        assert sum(live.held(ids, tenant="noisy") for ids in prompts) == 200
        for ids in prompts[10:24]:
            live.serve(ids, tenant="quiet")
        assert sum(live.held(ids, tenant="noisy") for ids in prompts) == 60


@pytest.mark.parametrize(
    "flags",
    [
        ("--eviction", "fifo"),
        ("--quota", "a=20"),
        ("--quota", "a=101%"),
        ("--quota", "a=1%", "--quota", "a=2%"),
    ],
)
def test_a_wrong_setting_is_named(flags, folder):
    done = run("store", "--socket", folder / "store.sock", *flags, status=2)
    assert flags[0] in done.stderr


def test_a_limit_on_writes_keeps_its_last_half_for_what_comes_back(folder):
    prompts = [list(range(start, start + 10)) for start in range(0, 200, 10)]
    disk = {"disk": folder / "disk", "disk_size": "8MiB"}
    with embed(folder, 300, disk_writes_per_day=24 * 99 * 4096, **disk) as client:
        live = Live(client)
        for ids in prompts:
            live.serve(ids)
        client.flush()
        written = client.stat()["used_bytes"]["disk"] // 4096
        assert 50 <= written <= 52
        assert client.stat()["declined_chunks"] == 200 - written
        for ids in reversed(prompts):
            live.serve(ids)
        client.flush()
        assert 99 <= client.stat()["used_bytes"]["disk"] // 4096 <= 102
    with embed(folder, 300, **disk) as client:
        assert Live(client).held(prompts[-1]) == 10


def test_a_full_disk_declines_what_has_not_been_coming_back(folder):
    chance, ids = random.Random(0), itertools.count(10**6)
    documents = [list(range(start, start + 4)) for start in range(0, 3000, 4)]
    written = {}
    for name in "lru", "learned":
        with embed(folder, 900, eviction=name, disk=folder / name, disk_size="8MiB") as client:
            live = Live(client)
            for turn in range(1500):
                live.serve(chance.choice(documents))
                live.serve([next(ids) for _ in range(24)])
                if turn % 25 == 0:
                    client.flush()
            written[name] = client.stat()["written_bytes"]["disk"]
    assert written["learned"] < 0.8 * written["lru"]
