"""Stores in a cluster, as an operator runs them."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest

import kvferry
from models import make_ids
from serving import Server, ids_of, logprobs_of, save_model
from support import Store, eventually, make_namespace, plain_layers, run, same_bits

ON_LOOPBACK = ["--net-devices", "lo", "--peer-timeout-ms", "10000"]
LISTEN = ["--listen", "127.0.0.1:0", *ON_LOOPBACK]


@pytest.fixture
def start(folder):
    """Starts a store in a folder of its own."""
    stores = []

    def start(*flags, prefix=()):
        (folder / str(len(stores))).mkdir()
        stores.append(Store(folder / str(len(stores)), disk_size=None, flags=flags, prefix=prefix))
        stores[-1].start()
        return stores[-1]

    yield start
    for store in stores:
        if store.process.returncode is None:
            store.stop()


def cluster(store):
    return store.stat()["cluster"]


def await_peers(count, *stores):
    eventually(lambda: all(cluster(store)["peers_up"] == count for store in stores))


class Pair:
    """Stores prompts on one node, and loads them on another."""

    def __init__(self, stack, first, second):
        self.space = make_namespace()
        self.layers = plain_layers(), plain_layers()
        self.clients = [stack.enter_context(kvferry.Client(s.socket)) for s in (first, second)]
        self.pages = [
            kvferry.Pages(client, self.space, layers)
            for client, layers in zip(self.clients, self.layers, strict=True)
        ]

    def store(self, number):
        prompt = kvferry.Prompt(self.space, [number] * 128)
        self.pages[0].store(prompt, range(8)).wait()
        return prompt

    def loads(self, prompt):
        ours, theirs = ([part for layer in layers for part in layer] for layers in self.layers)
        for part in theirs:
            part.zero_()
        try:
            self.pages[1].load(prompt, range(8)).wait()
        except kvferry.Error as error:
            if error.status is not kvferry.Status.MISS:
                raise
            return False
        assert all(map(same_bits, ours, theirs))
        return True


def test_one_engine_answers_from_what_another_computed(folder):
    save_model(folder)
    prompt = make_ids(700)[0].tolist()
    with Server(folder, "--no-tokenizer", "--socket", folder / "a", *LISTEN) as first:
        cold = first.complete(prompt)
        with kvferry.Client(folder / "a", lookup_only=True) as client:
            address = client.stat()["cluster"]["address"]
        flags = ["--socket", folder / "b", "--block-size", 64, "--peers", address, *LISTEN]
        with (
            Server(folder, "--no-tokenizer", *flags) as second,
            kvferry.Client(folder / "a", lookup_only=True) as one,
            kvferry.Client(folder / "b", lookup_only=True) as other,
        ):

            def has_settled():
                states = [each.stat()["cluster"] for each in (one, other)]
                hints = sum(state["directory_hints"] for state in states)
                return hints == 4 and all(state["peers_up"] for state in states)

            eventually(has_settled)
            answer = second.complete(prompt)
    assert answer["usage"]["prompt_tokens_details"]["peer_tokens"] == 699
    assert (ids_of(answer), logprobs_of(answer)) == (ids_of(cold), logprobs_of(cold))


def test_stat_and_purge_show_the_cluster(start):
    with socket.socket() as unused, contextlib.ExitStack() as stack:
        unused.bind(("127.0.0.1", 0))
        away = f"127.0.0.1:{unused.getsockname()[1]}"
        first = start(*LISTEN)
        address = cluster(first)["address"]
        second = start(*LISTEN, "--peers", f"{address}, {away}")
        await_peers(1, first, second)
        pair = Pair(stack, first, second)
        prompt = pair.store(1)
        eventually(lambda: pair.clients[1].lookup(prompt).peer_tokens == 128)
        assert pair.loads(prompt)

        lines = run("stat", "--socket", second.socket).stdout.splitlines()
        assert any(line.startswith(address) and "ucx" in line for line in lines)
        assert any(line.startswith(away) and "DOWN" in line for line in lines)
        assert any("128 hit tokens" in line for line in lines)
        run("purge", "--socket", second.socket, "--all", "--local")
        assert pair.loads(prompt)
        done = run("purge", "--socket", second.socket, "--all", status=1)
        assert done.stdout == "purged 8 chunks\n"
        assert f"missed {away}" in done.stderr
        assert not pair.loads(prompt)


def test_a_node_with_another_key_stays_out(start, folder):
    keys = {name: folder / f"{name}.key" for name in ("old", "both", "new")}
    for name, lines in zip(keys, (["a"], ["b", "a"], ["b"]), strict=True):
        keys[name].write_text("".join(f"{letter * 40}\n" for letter in lines))
    old = start(*LISTEN, "--key-file", keys["old"])
    new = start(*LISTEN, "--key-file", keys["new"], "--peers", cluster(old)["address"])
    eventually(lambda: "key" in cluster(new)["peers"][0]["error"])
    addresses = ",".join(cluster(store)["address"] for store in (old, new))
    await_peers(2, start(*LISTEN, "--key-file", keys["both"], "--peers", addresses))
    await_peers(1, old, new)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--peers", "127.0.0.1:1"], "need a --listen"),
        ([*LISTEN, "--peers", "127.0.0.1"], "'127.0.0.1' is not HOST:PORT"),
        ([*LISTEN, "--peers", "127.0.0.1:1", "--etcd", "http://127.0.0.1:1"], "not both"),
        ([*LISTEN, "--transport", "pigeon"], "pigeon"),
        (["--listen", "0.0.0.0:0"], "key"),
    ],
)
def test_wrong_flags(folder, flags, words):
    done = run("store", "--socket", folder / "sock", "--ram", "8M", *flags, status=2)
    assert words in done.stderr


def test_nodes_find_each_other_through_etcd_and_outlive_it(start, folder):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        url, peer_url = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    flags = ["--data-dir", folder / "etcd", "--listen-client-urls", url]
    flags += ["--advertise-client-urls", url, "--listen-peer-urls", peer_url]
    flags += ["--heartbeat-interval", "10", "--election-timeout", "100"]
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(subprocess.Popen(["etcd", *flags], stderr=subprocess.DEVNULL))
        stack.callback(etcd.kill)
        stores = [start(*LISTEN, "--etcd", url) for _ in range(3)]
        await_peers(2, *stores)
        stores.pop().stop()
        eventually(lambda: len(cluster(stores[0])["peers"]) == 1)
        etcd.kill()
        eventually(lambda: not cluster(stores[0])["etcd_up"])
        pair = Pair(stack, *stores)
        prompt = pair.store(1)
        eventually(lambda: pair.loads(prompt))


@pytest.fixture
def hosts():
    """Two network namespaces, joined by the card `wire`. Gives the words that enter each."""
    names = [f"kvferry-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("cannot make a network namespace")
    try:
        steps = [f"netns add {names[1]}"]
        steps += [f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            steps += [f"-n {name} address add 192.0.2.{number}/24 dev wire"]
            steps += [f"-n {name} link set {card} up" for card in ("wire", "lo")]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        for name in names:
            show = ["ip", "-n", name, "link", "show", "wire"]
            eventually(lambda show=show: b"state UP" in subprocess.check_output(show))
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize("transport", ["ucx", "libfabric"])
def test_a_partition_is_a_miss_and_lost_packets_only_cost_time(transport, hosts, start, folder):
    (folder / "key").write_text("k" * 40)
    flags = ["--key-file", folder / "key", "--transport", transport, "--net-devices", "wire"]
    flags += ["--peers", "192.0.2.1:7400,192.0.2.2:7400", "--peer-stall-ms", "1000"]
    stores = [
        start("--listen", f"192.0.2.{number}:7400", *flags, prefix=host)
        for number, host in enumerate(hosts, 1)
    ]
    with contextlib.ExitStack() as stack:
        pair = Pair(stack, *stores)
        prompts = [pair.store(number) for number in range(3)]
        eventually(lambda: pair.loads(prompts[0]))

        subprocess.run([*hosts[0], "ip", "link", "set", "wire", "down"], check=True)
        assert not pair.loads(prompts[1])
        assert not pair.clients[1].lookup(prompts[1])
        await_peers(0, stores[1])
        subprocess.run([*hosts[0], "ip", "link", "set", "wire", "up"], check=True)
        eventually(lambda: pair.loads(prompts[1]))

        # A queue this short overflows at every burst.
        shape = [*hosts[0], "tc", "qdisc"]
        limit = ["root", "tbf", "rate", "20mbit", "burst", "4kb", "limit", "6kb"]
        if subprocess.run([*shape, "add", "dev", "wire", *limit]).returncode:
            pytest.skip("this kernel cannot drop packets")
        eventually(lambda: pair.loads(prompts[2]))
        shown = subprocess.check_output([*hosts[0], "tc", "-s", "qdisc", "show", "dev", "wire"])
        assert b"dropped 0," not in shown
        eventually(lambda: all(s.stat()["transfers"] + s.stat()["pins"] == 0 for s in stores))
