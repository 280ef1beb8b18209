"""Three nodes under `kvferry bench serve`, killed and frozen at random: python soak.py MINUTES

Every answer is held against an engine that has no store, bit for bit. The first node and the
router are only ever frozen, so that a leak would have the whole time to show.
"""

import contextlib
import json
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from referee import Referee

import kvferry
from handoffs import is_idle
from routing import Router
from serving import Server, save_model, settle
from support import Store, eventually, frozen

ENGINE = ["--no-tokenizer", "--threads", 1, "--kv-blocks", 64, "--always-load"]
ENGINE += ["--store-timeout-ms", 3000, "--handoff-timeout-ms", 3000]
ROUTER = ["--min-prefill-tokens", 400, "--prefix-memory", "256KiB"]  # which fills at once
LOAD = "--token-ids --vocabulary-size 256 --conversations 6 --turns 3 --concurrency 3 --timeout 60"
LOAD += " --input-tokens 60 --output-tokens 12 --model tiny"
CONTEXTS = (200, 500, 700, 700, 1300)  # the last outgrows the pool
MOST_GROWTH = 1.1


def free_port():
    """Below those that the kernel deals out, so that it is still free after a restart."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.randrange(10000, 32000)))
            return probe.getsockname()[1]


class Node:
    def __init__(self, folder, model, address, peers):
        folder.mkdir()
        flags = ["--listen", address, "--peers", ",".join(peers), "--net-devices", "lo"]
        self.store = Store(folder, "16MiB", "48MiB", [*flags, "--log-level", "error"])
        self._flags = [model, *ENGINE, "--store", self.store.socket, "--port", free_port()]
        self.store.start()
        self.engine = Server(*self._flags)

    def kill(self, parts, seconds):
        for part in parts:
            getattr(self, part).kill()
        time.sleep(seconds)
        if "store" in parts:
            self.store.start()
        if "engine" in parts:
            self.engine.__exit__()
            self.engine = Server(*self._flags)


def do_harm(nodes, router, chance):
    node, seconds = chance.choice(nodes), chance.choice([0.05, 0.5, 2, 6])
    parts = chance.choice([["store"], ["engine"], ["store", "engine"]])
    if node is not nodes[0] and chance.random() < 0.6:
        node.kill(parts, seconds)
        return "kills"
    with contextlib.ExitStack() as stack:
        for victim in [router] if chance.random() < 0.1 else [getattr(node, p) for p in parts]:
            stack.enter_context(frozen(victim.process))
        time.sleep(seconds)
    return "freezes"


def keep_busy(url, stop, chance):
    """A seed comes back now and then, so that there is something to hit in every tier."""
    while not stop.is_set():
        seed = chance.randrange(1, 10) if chance.random() < 0.6 else chance.getrandbits(30)
        flags = ["--url", url, "--seed", seed, "--context-tokens", CONTEXTS[seed % len(CONTEXTS)]]
        command = [kvferry.command_path(), "bench", "serve", *LOAD.split(), *map(str, flags)]
        subprocess.run(command, capture_output=True, check=False)  # a kill fails requests
        stop.wait(1)


def footprint(process):
    """Its own memory in KiB, which leaves out the RAM tier; its descriptors; what it has mapped."""
    home = Path(f"/proc/{process.pid}")
    status = dict(line.split(":") for line in (home / "status").read_text().splitlines())
    touched, mapped = (int(status[name].split()[0]) for name in ("RssAnon", "VmData"))
    return touched, len(list((home / "fd").iterdir())), mapped


def growth(samples):
    """The medians of the second quarter and of the last."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: [statistics.median(sample[i] for sample in part) for part in (early, late)]
        for i, name in enumerate(("kib", "descriptors", "mapped_kib"))
    }


def soak(nodes, router, referee, minutes, chance):
    lasting = {"store": nodes[0].store, "engine": nodes[0].engine, "router": router}
    harms, samples, stop = Counter(), {name: [] for name in lasting}, threading.Event()
    load = threading.Thread(
        target=keep_busy, args=(referee.url, stop, random.Random(chance.random()))
    )
    load.start()
    try:
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            harms[do_harm(nodes, router, chance)] += 1
            time.sleep(chance.uniform(1, 4))
            for name, each in lasting.items():
                samples[name].append(footprint(each.process))
    finally:
        stop.set()
        load.join()
    for node in nodes:
        settle(node.engine)
        eventually(lambda node=node: is_idle(node.store))
        eventually(lambda node=node: node.store.stat()["cluster"]["peers_up"] == 2)
        assert node.store.stat()["quarantined_bytes"] == 0
    return harms | referee.counts, {name: growth(each) for name, each in samples.items()}


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    minutes, seed = float(sys.argv[1]), random.getrandbits(30)
    with tempfile.TemporaryDirectory(prefix="kvf-") as path, contextlib.ExitStack() as stack:
        model = Path(path, "model")
        save_model(model)
        addresses, nodes = [f"127.0.0.1:{free_port()}" for _ in range(3)], []
        for i, address in enumerate(addresses):
            nodes.append(Node(Path(path, f"node{i}"), model, address, addresses))
            stack.callback(lambda node=nodes[-1]: [node.engine.kill(), node.store.kill()])
        urls = [node.engine.url for node in nodes]
        router = stack.enter_context(Router(urls[::2], *ROUTER, prefill=[urls[1]]))
        alone = stack.enter_context(Server(model, "--no-tokenizer", "--no-store", "--threads", 1))
        referee = stack.enter_context(Referee(router, alone))
        counts, footprints = soak(nodes, router, referee, minutes, random.Random(seed))
    print(json.dumps({"seed": seed, **counts, **footprints}, indent=1))
    assert counts["wrong"] == counts["hung"] == 0
    assert min(counts[f"{tier}_tokens"] for tier in ("device", "ram", "disk", "peer")) > 0
    for each in footprints.values():
        assert each["kib"][1] <= MOST_GROWTH * each["kib"][0]
        assert each["descriptors"][1] <= each["descriptors"][0] + 8  # connections come and go


if __name__ == "__main__":
    main()
