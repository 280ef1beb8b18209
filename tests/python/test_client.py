import json
import logging
import pickle

import pytest

import kvferry
from support import eventually, make_namespace, plain_layers, same_bits


def store_prompt(client, space, **identity):
    prompt = kvferry.Prompt(space, range(64), **identity)
    kvferry.Pages(client, space, plain_layers()).store(prompt, range(4)).wait()
    return prompt


def test_an_embedded_store_keeps_its_disks_for_the_next(folder):
    options = {"ram": "16MiB", "disk": [folder / "a", folder / "b"], "disk_size": 32 << 20}
    space, layers = make_namespace(), plain_layers()
    prompt = kvferry.Prompt(space, range(64))
    with kvferry.Client(folder / "sock", embed=True, **options) as client:
        kvferry.Pages(client, space, layers).store(prompt, range(4), wait_for_room=True).wait()
        client.flush()
    assert all((disk / "data").exists() for disk in options["disk"])

    with kvferry.Client(folder / "sock", embed=True, **options) as client:
        match = client.lookup(prompt)
        assert (match.tokens, match.ram_tokens) == (64, 0)
        kvferry.Pages(client, space, layers).load(prompt, range(4, 8)).wait()
    assert all(same_bits(part[4:], part[:4]) for layer in layers for part in layer)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ram": "1GiB"}, "need embed=True"),
        ({"embed": True, "ram": "plenty"}, "plenty"),
        ({"embed": True, "no_such_flag": 1}, "no-such-flag"),
    ],
)
def test_wrong_store_options_name_the_cause(folder, options, cause):
    with pytest.raises(kvferry.InvalidError, match=cause):
        kvferry.Client(folder / "sock", **options)


def test_a_failed_transfer_carries_the_stores_explanation(folder):
    space = make_namespace(chunk_tokens=256, layers=[kvferry.LayerSpec(4, 64)] * 24)
    layers = plain_layers(blocks=16) * 8
    with kvferry.Client(folder / "sock", embed=True, ram="1MiB") as client:
        op = kvferry.Pages(client, space, layers).store(
            kvferry.Prompt(space, range(256)), range(16)
        )
        with pytest.raises(kvferry.Error, match=r"the store failed: .*raise --ram") as caught:
            op.wait()
    assert caught.value.status is kvferry.Status.BUSY


def test_without_a_store_lookups_miss_and_transfers_fail(folder):
    space = make_namespace()
    with kvferry.Client(folder / "sock") as client:
        assert not client.connected
        match = client.lookup(kvferry.Prompt(space, range(64)))
        assert not match
        assert match.status is kvferry.Status.UNAVAILABLE
        with pytest.raises(kvferry.UnavailableError, match="no store"):
            store_prompt(client, space)
    with pytest.raises(kvferry.UnavailableError, match=str(folder / "sock")):
        kvferry.Client(folder / "sock", require_store=True)


def test_a_lookup_only_client_sees_what_others_store(store, client, monkeypatch):
    space = make_namespace()
    prompt = store_prompt(client, space)
    monkeypatch.setenv("KVFERRY_SOCKET", str(store.socket))
    with kvferry.Client(lookup_only=True) as scheduler:
        assert scheduler.lookup(prompt).tokens == 64
        with pytest.raises(kvferry.InvalidError, match=r"(?i)lookup"):
            kvferry.Pages(scheduler, space, plain_layers())


def test_a_purge_removes_what_it_names(client):
    space, other = make_namespace(), make_namespace(config={"model_type": "other"})
    prompts = [
        store_prompt(client, space, tenant="a"),
        store_prompt(client, space, salt="b"),
        store_prompt(client, other),
        store_prompt(client, space),
    ]
    purges = [{"tenant": "a"}, {"salt": "b"}, {"namespace": other}, {"all": True}]
    for count, purge in enumerate(purges, 1):
        assert client.purge(**purge) == 2
        assert [bool(client.lookup(each)) for each in prompts] == [n >= count for n in range(4)]
    with pytest.raises(kvferry.InvalidError):
        client.purge()


def test_stat_shows_a_namespace_by_name(client):
    name = 'a "model"\né'
    store_prompt(client, make_namespace(name=name))
    assert json.dumps(name) in json.dumps(client.stat())


def test_a_hold_outlasts_eviction_until_it_ends(folder):
    space, layers = make_namespace(), plain_layers(blocks=128)
    with kvferry.Client(folder / "sock", embed=True, ram="16MiB") as client:
        pages = kvferry.Pages(client, space, layers)

        def flood(name):
            for index in range(40):  # of 1.5 MiB each
                prompt = kvferry.Prompt(space, range(2048), salt=f"{name} {index}")
                pages.store(prompt, range(128)).wait()

        held, loose = store_prompt(client, space, salt="held"), store_prompt(client, space)
        client.hold(held, 2**63 + 1)
        flood("first")
        assert (client.lookup(held).tokens, client.lookup(loose).tokens) == (64, 0)
        client.unhold(2**63 + 1)
        flood("second")
        assert not client.lookup(held)


def test_the_library_logs_through_logging(folder, caplog, capfd):
    caplog.set_level(logging.INFO, "kvferry")
    socket = folder / "100%s.sock"
    with kvferry.Client(socket):
        eventually(lambda: str(socket) in caplog.text)
    assert str(socket) not in capfd.readouterr().err


def test_an_error_crosses_processes_with_its_status(client):
    space = make_namespace()
    op = kvferry.Pages(client, space, plain_layers()).load(kvferry.Prompt(space, [1]), [0])
    with pytest.raises(kvferry.Error) as caught:
        op.wait()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.status, str(copy)) == (kvferry.Status.MISS, str(caught.value))


def test_a_prompt_is_handed_from_one_node_to_another(two_nodes):
    space = make_namespace()
    prompt = kvferry.Prompt(space, range(64))
    with kvferry.Client(two_nodes[0].socket) as here, kvferry.Client(two_nodes[1].socket) as there:
        give = kvferry.Handoff.give(here, prompt, 2**63 + 1)
        node = give.wait().node
        take = kvferry.Handoff.take(there, prompt, 2**63 + 1, node=node)
        assert take.poll().status is kvferry.Status.PENDING
        kvferry.Pages(here, space, plain_layers()).store(prompt, range(4)).wait()
        give.finish()
        taken = take.wait()
        assert (taken.status, taken.tokens, taken.peer_tokens) == (kvferry.Status.OK, 64, 64)
        assert there.lookup(prompt, local=True).tokens == 64
        stranger = kvferry.Handoff.take(
            here, kvferry.Prompt(space, [7]), 5, node="nowhere:1"
        ).wait()
        assert "no member" in stranger.cause
